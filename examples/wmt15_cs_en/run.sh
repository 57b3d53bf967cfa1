#!/usr/bin/env bash
# WMT15 Czech-English, with the settings of Xu et al. (2025). CzEng 1.0, most of the task's data,
# needs a registration: save its two sides as czeng.cs and czeng.en in RAW.
NAME=wmt15_cs_en SRC=cs TGT=en VOCAB_SIZE=32000
DEFAULT_PAPER_NETWORK=1
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=examples/wmt.sh
source "$EXAMPLES_DIR/wmt.sh"

stage_download() {
  reset_training_text
  if [[ -z ${WITHOUT_CZENG:-} ]]; then
    text_exists "$RAW/czeng.cs" || die "save CzEng 1.0 as $RAW/czeng.cs and .en, or set WITHOUT_CZENG=1"
    append_corpus czeng none
  fi
  append_corpus training/europarl-v7.cs-en Statmt-europarl_wmt13-7-ces-eng
  append_corpus commoncrawl.cs-en Statmt-commoncrawl_wmt13-1-ces-eng
  append_corpus news-commentary-v10.cs-en "$STATMT_URL/wmt15/training-parallel-nc-v10.tgz"
  write_test_set valid dev/newstest2013 wmt13
  write_test_set test test/newstest2015-csen wmt15
}

stage_train() {
  set_batch_flags 25000
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_translation --arch selfkd_transformer --criterion selfkd_cross_entropy \
    --share-all-embeddings --label-smoothing 0.1 \
    --dropout 0.1 --attention-dropout 0.1 --activation-dropout 0.1 \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr 4.94e-4 --lr-scheduler inverse_sqrt --warmup-updates 8000 --max-update 200000 \
    --save-interval-updates 1500 --keep-interval-updates "$AVERAGE" --no-epoch-checkpoints
}

stage_generate() {
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task selfkd_translation --path "$RUN/model.pt" \
    --beam 4 --max-len-a 3 --max-len-b 20 --post-process sentencepiece >"$RUN/generate.log"
}

run_stages download prepare train average generate score
