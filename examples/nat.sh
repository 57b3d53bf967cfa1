# What the non-autoregressive recipes share. Source it before common.sh.
# shellcheck shell=bash

STUDENT=${STUDENT:-hint}
# The settings of Qian et al. (2021) and Huang et al. (2022), with our hints added.
LATTICE_FLAGS=(--nat-glancing --nat-decoder-input placeholder --decoder-learned-pos
  --activation-fn gelu --adam-betas '(0.9,0.999)' --weight-decay 0.01)
case $STUDENT in
  hint)
    SYSTEM=${SYSTEM:-hints}
    STUDENT_FLAGS=(--label-smoothing 0.1 --adam-betas '(0.9,0.98)' --adam-eps 1e-9)
    ;;
  ctc)
    SYSTEM=${SYSTEM:-ctc}
    STUDENT_FLAGS=("${LATTICE_FLAGS[@]}" --label-smoothing 0.1 --clip-norm 2)
    ;;
  dag)
    SYSTEM=${SYSTEM:-dag}
    MAX_TOKENS=${MAX_TOKENS:-2048} # its decoder has up to 8 positions for each source token
    STUDENT_FLAGS=("${LATTICE_FLAGS[@]}" --clip-norm 0.1)
    ;;
  *)
    echo "error: STUDENT must be hint, ctc or dag, got $STUDENT" >&2
    exit 1
    ;;
esac
