#!/usr/bin/env bash
# OPUS-100, to and from English in one model, with the language-aware layers of Zhang et al. (2020).
NAME=opus100
DEFAULT_PAPER_NETWORK=1
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"

stage_download() {
  [[ -d $RAW/opus-100-corpus ]] ||
    download_file https://object.pouta.csc.fi/OPUS-100/v1.0/opus-100-corpus-v1.0.tar.gz
}

stage_prepare() {
  selfkd prepare --opus100 "$RAW" --vocab-size 64000 --keep-overlap --out "$DATA"
}

stage_train() {
  set_batch_flags 50000
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task selfkd_multilingual_translation --arch selfkd_transformer --criterion selfkd_cross_entropy \
    --language-aware-norm --language-aware-transform --skip-invalid-size-inputs-valid-test \
    --share-all-embeddings --label-smoothing 0.1 --dropout 0.1 --attention-dropout 0.1 \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr 7e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-update 500000 \
    --save-interval-updates 5000 --keep-interval-updates "$AVERAGE" --no-epoch-checkpoints
}

# The model is loaded once for all directions. One direction through fairseq is:
#   fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task selfkd_multilingual_translation \
#     -s en -t de --path "$RUN/model.pt" --beam 4 --post-process sentencepiece
stage_generate() {
  selfkd translate "$DATA" --path "$RUN/model.pt" --beam 4 --split test --output "$RUN/translations"
}

stage_score() {
  selfkd score --ref "$DATA" "$RUN/translations" | tee "$RUN/scores.txt"
}

run_stages download prepare train average generate score
