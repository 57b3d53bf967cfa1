#!/usr/bin/env bash
# Multi30k with the tiny model and self-distillation. `run.sh en fr` takes another pair.
SRC=${1:-de} TGT=${2:-en} VOCAB_SIZE=6000
NAME=multi30k_${SRC}_$TGT AVERAGE=${AVERAGE:-3}
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"

stage_download() {
  local base_url=https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw
  local pair split upstream language
  for pair in train:train valid:val test:test_2016_flickr; do
    split=${pair%:*}
    for language in "$SRC" "$TGT"; do
      upstream=${pair#*:}
      if text_exists "$RAW/$split.$language"; then upstream=$split; fi
      text_exists "$RAW/$upstream.$language" || download_file "$base_url/$upstream.$language.gz"
      print_lines "$RAW/$upstream.$language" >"$TEXT/$split.$language"
    done
  done
}

stage_train() {
  set_batch_flags 3000
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_translation --arch selfkd_transformer_tiny --criterion selfkd_cross_entropy \
    --share-all-embeddings --label-smoothing 0.1 --dropout 0.2 \
    --optimizer adam --adam-betas '(0.9,0.98)' \
    --lr 0.003 --lr-scheduler inverse_sqrt --warmup-updates 500 --max-epoch 18
}

stage_generate() {
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task selfkd_translation --path "$RUN/model.pt" \
    --beam 4 --max-len-a 3 --max-len-b 20 --post-process sentencepiece >"$RUN/generate.log"
}

run_stages download prepare train average generate score
