#!/usr/bin/env bash
# WMT14 English-German, with the settings of Xu et al. (2025). `run.sh de en` reverses the direction.
SRC=${1:-en} TGT=${2:-de} VOCAB_SIZE=32000
NAME=wmt14_${SRC}_$TGT
DEFAULT_PAPER_NETWORK=1
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=examples/wmt.sh
source "$EXAMPLES_DIR/wmt.sh"

stage_download() {
  reset_training_text
  append_corpus training/europarl-v7.de-en Statmt-europarl_wmt13-7-deu-eng
  append_corpus commoncrawl.de-en Statmt-commoncrawl_wmt13-1-deu-eng
  append_corpus training/news-commentary-v9.de-en "$STATMT_URL/wmt14/training-parallel-nc-v9.tgz"
  write_test_set valid dev/newstest2013 wmt13
  write_test_set test test-full/newstest2014-deen wmt14/full
}

stage_train() {
  set_batch_flags 25000
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_translation --arch selfkd_transformer_wmt_en_de --criterion selfkd_cross_entropy \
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
