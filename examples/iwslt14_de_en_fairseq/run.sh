#!/usr/bin/env bash
# IWSLT14 German-English with fairseq's usual model and settings, whose published BLEU is 34.89.
NAME=iwslt14_de_en_fairseq SRC=de TGT=en VOCAB_SIZE=10000 MOSES=none
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=examples/iwslt14.sh
source "$EXAMPLES_DIR/iwslt14.sh"

stage_train() {
  set_batch_flags 4096
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_translation --arch selfkd_transformer_iwslt_de_en --criterion selfkd_cross_entropy \
    --share-all-embeddings --label-smoothing 0.1 --dropout 0.3 --weight-decay 1e-4 \
    --optimizer adam --adam-betas '(0.9,0.98)' \
    --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-update 50000 \
    --save-interval-updates 1000 --keep-interval-updates "$AVERAGE" --no-epoch-checkpoints
}

stage_generate() {
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task selfkd_translation --path "$RUN/model.pt" \
    --beam 5 --max-len-a 1.2 --max-len-b 10 --post-process sentencepiece >"$RUN/generate.log"
}

run_stages download prepare train average generate score
