#!/usr/bin/env bash
# WMT14 with the non-autoregressive student of Li et al. (2019): `run.sh en de`, or `run.sh de en`.
# STUDENT=ctc and STUDENT=dag select the later students.
SRC=${1:-en} TGT=${2:-de}
NAME=wmt14_${SRC}_${TGT}_nat
# shellcheck source=examples/nat.sh
source "$(dirname "$0")/../nat.sh"
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
set_teacher_recipe wmt14_en_de "wmt14_${SRC}_$TGT" "$SRC" "$TGT"

stage_train() {
  set_batch_flags 25000
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task hint_nat_translation --arch "${STUDENT}_nat_base" --criterion "${STUDENT}_nat_loss" \
    --teacher-path "$TEACHER" --share-all-embeddings --dropout 0.1 --optimizer adam "${STUDENT_FLAGS[@]}" \
    --lr 4.94e-4 --lr-scheduler inverse_sqrt --warmup-updates 8000 --max-update 200000 \
    --save-interval-updates 1500 --keep-interval-updates "$AVERAGE" --no-epoch-checkpoints
}

stage_generate() {
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task hint_nat_translation --path "$RUN/model.pt" \
    --post-process sentencepiece >"$RUN/one-pass.log"
  fairseq-generate "$DATA" --user-dir "$PLUGIN_DIR" --task hint_nat_translation --path "$RUN/model.pt" \
    --teacher-path "$TEACHER" --nat-candidates 9 --post-process sentencepiece >"$RUN/rescored.log"
}

stage_score() { score_logs "$RUN/one-pass.log" "$RUN/rescored.log"; }

run_stages distill train average generate score
