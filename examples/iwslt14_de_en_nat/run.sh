#!/usr/bin/env bash
# IWSLT14 German-English with the small non-autoregressive student of Li et al. (2019),
# or with STUDENT=ctc or STUDENT=dag. The teacher has the same width.
NAME=iwslt14_de_en_nat TGT=en MOSES=none
# shellcheck source=examples/nat.sh
source "$(dirname "$0")/../nat.sh"
# shellcheck source=examples/common.sh
source "$(dirname "$0")/../common.sh"
SMALL_MODEL_FLAGS="--encoder-embed-dim 256 --encoder-ffn-embed-dim 512 --encoder-attention-heads 4"
SMALL_MODEL_FLAGS+=" --decoder-attention-heads 4 --label-smoothing 0.1 --dropout 0.1 --decoder-layerdrop 0"
TEACHER_FLAGS="$SMALL_MODEL_FLAGS ${TEACHER_FLAGS:-}"
set_teacher_recipe iwslt14_de_en iwslt14_de_en_small

stage_train() {
  set_batch_flags 4096
  launch_training fairseq-train "$DATA" --user-dir "$PLUGIN_DIR" --save-dir "$RUN/checkpoints" \
    --task hint_nat_translation --arch "${STUDENT}_nat_small" --criterion "${STUDENT}_nat_loss" \
    --teacher-path "$TEACHER" --share-all-embeddings --dropout 0.1 --optimizer adam "${STUDENT_FLAGS[@]}" \
    --lr 7e-4 --lr-scheduler inverse_sqrt --warmup-updates 8000 --max-update 200000 \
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
