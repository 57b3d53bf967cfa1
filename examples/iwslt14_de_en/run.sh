#!/usr/bin/env bash
# IWSLT14 German-English with the model of Araabi and Monz (2020), whom Xu et al. (2025) follow.
NAME=iwslt14_de_en SRC=de TGT=en VOCAB_SIZE=16000 MOSES=none
DEFAULT_PAPER_NETWORK=1
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
# shellcheck source=examples/iwslt14.sh
source "$EXAMPLES_DIR/iwslt14.sh"

stage_train() {
  set_batch_flags 4096
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_translation --arch selfkd_transformer --criterion selfkd_cross_entropy \
    --encoder-layers 5 --decoder-layers 5 --encoder-attention-heads 2 --decoder-attention-heads 2 \
    --share-all-embeddings --label-smoothing 0.4 --dropout 0.3 \
    --decoder-layerdrop 0.1 --find-unused-parameters \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr 4.94e-4 --lr-scheduler inverse_sqrt --warmup-updates 8000 --max-update 100000 \
    --save-interval-updates 1500 --keep-interval-updates "$AVERAGE" --no-epoch-checkpoints
}

stage_generate() {
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task selfkd_translation --path "$RUN/model.pt" \
    --beam 4 --max-len-a 3 --max-len-b 20 --post-process sentencepiece >"$RUN/generate.log"
}

run_stages download prepare train average generate score
