# Functions for all recipes. A recipe sets NAME, sources this file, defines a function stage_X for
# each stage, and ends with `run_stages X ...`. docs/recipes.md describes the variables.
# shellcheck shell=bash
set -euo pipefail
shopt -s inherit_errexit

EXAMPLES_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PLUGIN_DIR=$(python -c 'import selfkd_plugin; print(selfkd_plugin.__path__[0])')
WORK=${WORK:-runs/$NAME}
RAW=${RAW:-runs/downloads}
TEXT=$WORK/text
DATA=$WORK/data
RUN=$WORK/${SYSTEM:-selfkd}
NODES=${NODES:-${SLURM_JOB_NUM_NODES:-1}}
AVERAGE=${AVERAGE:-5}
read -r -a EXTRA_FLAGS <<<"${FLAGS:-}"
PAPER_NETWORK_FLAGS=(--normalize-residual --no-projection-bias --fan-in-init)

die() {
  echo "error: $*" >&2
  exit 1
}

get_marker_path() {
  case $1 in
    download | prepare | distill) echo "$WORK/.$1.done" ;;
    *) echo "$RUN/.$1.done" ;;
  esac
}

# Print the setting that a stage's result depends on, apart from the earlier stages.
get_stage_setting() {
  case $1 in
    download) echo "WITHOUT_CZENG=${WITHOUT_CZENG:-}" ;;
    distill) echo "TEACHER=$(cksum <"$TEACHER")" ;;
    train) echo "FLAGS=${FLAGS:-}" ;;
    average) echo "AVERAGE=$AVERAGE" ;;
  esac
}

# Run each stage that has not finished, or else those in STAGES.
run_stages() {
  local stage marker_path setting later_stage
  for stage in ${STAGES:-}; do
    [[ " $* " == *" $stage "* ]] || die "there is no stage $stage; STAGES accepts: $*"
  done
  check_paper_network
  mkdir -p "$WORK" "$RAW" "$TEXT" "$RUN"
  while (($#)); do
    stage=$1 && shift
    [[ -z ${STAGES:-} || " $STAGES " == *" $stage "* ]] || continue
    [[ $stage != distill ]] || train_teacher_if_missing
    marker_path=$(get_marker_path "$stage") setting=$(get_stage_setting "$stage")
    [[ $stage != train ]] || check_and_record_flags
    if [[ -z ${STAGES:-} && -e $marker_path && $(<"$marker_path") == "$setting" ]]; then
      continue
    fi
    echo "== $NAME: $stage" >&2
    for later_stage in "$stage" "$@"; do rm -f "$(get_marker_path "$later_stage")"; done
    "stage_$stage"
    [[ $stage == score ]] || printf '%s\n' "$setting" >"$marker_path"
  done
}

has_checkpoint() { [[ -e $RUN/checkpoints/checkpoint_last.pt ]]; }

has_started() { has_checkpoint || [[ -e $RUN/model.pt ]]; }

# Write the remaining arguments to FILE, one a line. Atomic, since several nodes may do so at once.
write_record() {
  local temp_path=$1.$HOSTNAME.$$
  printf '%s\n' "${@:2}" >"$temp_path"
  mv "$temp_path" "$1"
}

# Print the flags in $1 without --max-update and --max-epoch.
remove_stopping_flags() {
  local arguments
  read -r -a arguments <<<"$(sed -E 's/--max-(update|epoch)(=|[[:space:]]+)[0-9]+//g' <<<"$1")"
  echo "${arguments[*]}"
}

# Record FLAGS. Once a run has started they may differ only in the limit that ends the run.
check_and_record_flags() {
  local file=$RUN/flags.txt recorded requested=${FLAGS:-}
  if has_started && [[ -e $file ]]; then
    recorded=$(<"$file")
    if has_checkpoint; then
      recorded=$(remove_stopping_flags "$recorded") requested=$(remove_stopping_flags "$requested")
    fi
    [[ $recorded == "$requested" ]] ||
      die "$RUN was trained with other FLAGS ($(<"$file")); set another SYSTEM"
  fi
  write_record "$file" "${FLAGS:-}"
}

is_student_recipe() { [[ -n ${TEACHER_RECIPE:-} ]]; }

# Print those of PAPER_NETWORK_FLAGS that the run in the directory $1 has recorded, one a line.
print_recorded_network_flags() {
  grep -sxF -f <(printf '%s\n' "${PAPER_NETWORK_FLAGS[@]}") "$1/recipe.txt" || true
}

# Reject a PAPER_NETWORK that is invalid, or that differs from that of a run that has started.
check_paper_network() {
  local recorded=0
  [[ -n ${PAPER_NETWORK:-} ]] || return 0
  [[ $PAPER_NETWORK == [01] ]] || die "PAPER_NETWORK must be 0 or 1, got $PAPER_NETWORK"
  if is_student_recipe || ! has_started; then return; fi
  [[ -z $(print_recorded_network_flags "$RUN") ]] || recorded=1
  ((recorded == PAPER_NETWORK)) ||
    die "$RUN was trained with PAPER_NETWORK=$recorded; set another SYSTEM"
}

# Print the network's flags, one a line. A recipe's DEFAULT_PAPER_NETWORK applies unless FLAGS
# selects another block or model. A student that copies its teacher's encoder takes the teacher's.
print_network_flags() {
  local default=${DEFAULT_PAPER_NETWORK:-0} flags=" ${EXTRA_FLAGS[*]} "
  if is_student_recipe; then
    if [[ $flags =~ --nat-(preset[=\ ]tuned|init-from-teacher) ]]; then
      print_recorded_network_flags "$(dirname "$TEACHER")"
    fi
    return
  fi
  if [[ $flags =~ normalize-before|layernorm-embedding ]]; then default=0; fi
  if [[ $flags =~ \ (--arch|-a)[=\ ]([^ ]+) && ${BASH_REMATCH[2]} != selfkd_* ]]; then default=0; fi
  if ((${PAPER_NETWORK:-$default})); then printf '%s\n' "${PAPER_NETWORK_FLAGS[@]}"; fi
}

# Write the record FILE of a run that has none from the last command in its train.log, if any.
migrate_logged_command() {
  local pattern line arguments max_tokens num_batches tokens=$TOKENS_PER_UPDATE
  pattern='(fairseq-train .*) --max-tokens ([0-9]+) --update-freq ([0-9]+)'
  pattern+=' --distributed-world-size ([0-9]+) '
  line=$(LC_ALL=C grep -asoE "$pattern" "$RUN/train.log" | tail -n 1) || return 0
  [[ $line =~ $pattern ]] || return 0
  max_tokens=${BASH_REMATCH[2]} num_batches=$((BASH_REMATCH[3] * BASH_REMATCH[4]))
  # The logged --max-tokens was rounded down, so prefer the recipe's total if it gives that value.
  ((tokens / num_batches == max_tokens)) || tokens=$((max_tokens * num_batches))
  mapfile -t arguments < <(xargs printf '%s\n' <<<"${BASH_REMATCH[1]}")
  write_record "$1" "$tokens" "${arguments[@]}"
}

# Set TRAIN_COMMAND and BATCH_FLAGS from the arguments, `fairseq-train DATA FLAG...`, or from
# recipe.txt if the run has started. That file holds the tokens per update, then the command, one
# argument a line. Paths and the number of checkpoints to keep always come from the arguments.
resolve_train_command() {
  local file=$RUN/recipe.txt record index flag
  local -A current_values=()
  if has_started && [[ ! -e $file ]]; then migrate_logged_command "$file"; fi
  if ! has_started || [[ ! -e $file ]]; then write_record "$file" "$TOKENS_PER_UPDATE" "$@"; fi
  mapfile -t record <"$file"
  TRAIN_COMMAND=("$1" "$2" "${record[@]:3}")
  for ((index = 1; index < $#; index++)); do
    case ${!index} in
      --user-dir | --save-dir | --teacher-path | --keep-interval-updates | --keep-last-epochs)
        current_values[${!index}]=${*:index+1:1}
        ;;
    esac
  done
  for index in "${!TRAIN_COMMAND[@]}"; do
    flag=${TRAIN_COMMAND[index]}
    if [[ $flag == --* && -n ${current_values[$flag]:-} ]]; then
      TRAIN_COMMAND[index + 1]=${current_values[$flag]}
    fi
  done
  if [[ "${record[0]} ${TRAIN_COMMAND[*]}" != "$TOKENS_PER_UPDATE $*" ]]; then
    echo "note: the recipe has changed; $RUN keeps the flags in $file." \
      "Set another SYSTEM to train with the new ones" >&2
  fi
  set_batch_flags "${record[0]}"
}

# Download a file into RAW, and unpack it there if it is an archive.
download_file() {
  local url=$1 file=$RAW/${2:-${1##*/}}
  if [[ ! -e $file ]]; then
    curl --fail --location --retry 3 --continue-at - --output "$file.part" "$url" ||
      die "cannot download $url; put it at $file, or set RAW to a directory that has its files"
    mv "$file.part" "$file"
  fi
  case $file in
    *.tgz | *.tar.gz | *.tar)
      # Unpack into a temporary directory, so that a kill leaves no truncated file in RAW.
      rm -rf "$RAW/.unpacking"
      mkdir "$RAW/.unpacking"
      tar -xf "$file" -C "$RAW/.unpacking"
      cp -Rlf "$RAW/.unpacking/." "$RAW"
      rm -rf "$RAW/.unpacking"
      ;;
  esac
}

text_exists() { [[ -e $1 || -e $1.gz ]]; }

# Print FILE or FILE.gz, with no byte-order mark and with a final newline.
print_lines() {
  text_exists "$1" || die "there is no file $1 or $1.gz"
  if [[ -e $1 ]]; then cat "$1"; else gzip -dc "$1.gz"; fi |
    LC_ALL=C awk 'NR == 1 { sub(/^\357\273\277/, "") } 1'
}

# Print the <seg> elements of an SGML or XML test set.
print_segments() {
  print_lines "$1" | LC_ALL=C sed -nE 's/^[[:space:]]*<seg id="[0-9]+">(.*)<\/seg>[[:space:]]*$/\1/p'
}

check_aligned() {
  local source_count target_count
  source_count=$(print_lines "$1" | wc -l) target_count=$(print_lines "$2" | wc -l)
  ((source_count == target_count)) || die "$1 has $source_count lines but $2 has $target_count"
}

# Set BATCH_FLAGS to the flags for about $1 tokens per update on any number of GPUs.
set_batch_flags() {
  local tokens=$1 max_tokens=${MAX_TOKENS:-8192} devices update_freq
  TOKENS_PER_UPDATE=$tokens
  GPUS=${GPUS:-$(python -c 'import torch; print(torch.cuda.device_count())')}
  devices=$((GPUS > 0 ? GPUS * NODES : 1))
  update_freq=$(((tokens + devices * max_tokens - 1) / (devices * max_tokens)))
  BATCH_FLAGS=(--max-tokens $((tokens / (devices * update_freq))) --update-freq "$update_freq")
  BATCH_FLAGS+=(--distributed-world-size "$devices")
}

# Run a training command with the network's flags, BATCH_FLAGS and FLAGS appended, through torchrun
# if NODES > 1.
launch_training() {
  local network_flags
  mapfile -t network_flags < <(print_network_flags)
  resolve_train_command "$@" "${network_flags[@]}"
  local command=("${TRAIN_COMMAND[@]}" "${BATCH_FLAGS[@]}" "${EXTRA_FLAGS[@]}") master=${MASTER:-}
  if ((NODES > 1)); then
    if [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
      master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    fi
    [[ -n $master ]] || die "with NODES=$NODES, set MASTER to the first node's name"
    command=(torchrun --nnodes "$NODES" --nproc-per-node "$GPUS" --rdzv-backend c10d
      --rdzv-id "$NAME" --rdzv-endpoint "$master:${PORT:-29400}" --no-python "${command[@]}")
    if [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
      command=(srun --nodes "$NODES" --ntasks "$NODES" --ntasks-per-node 1 "${command[@]}")
    fi
  elif [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
    # Otherwise fairseq takes its world size from SLURM's task count instead of GPUS.
    command=(env -u SLURM_JOB_NODELIST -u SLURM_STEP_NODELIST "${command[@]}")
  fi
  { printf '%q ' "${command[@]}" && echo && "${command[@]}"; } 2>&1 | tee -a "$RUN/train.log"
}

# A recipe may override the following stages.

# A standard benchmark trains on all of its pairs, also those that occur in valid or test.
stage_prepare() {
  selfkd prepare -s "$SRC" -t "$TGT" --train "$TEXT/train" --valid "$TEXT/valid" \
    --test "$TEXT/test" --vocab-size "$VOCAB_SIZE" --keep-overlap --out "$DATA"
}

stage_average() {
  selfkd average "$RUN/checkpoints" --last "$AVERAGE" --out "$RUN/model.pt"
}

# Score generate.log, or the logs that are named. MOSES is `none` where the text is tokenised.
score_logs() {
  (($#)) || set -- "$RUN/generate.log"
  [[ ${MOSES:-} != none ]] || set -- --tokenize none "$@"
  selfkd score --ref "$DATA/reference.test.$TGT" --moses "${MOSES:-$TGT}" "$@" | tee "$RUN/scores.txt"
}

stage_score() { score_logs; }

# For a non-autoregressive student: the teacher is the model of another recipe, with these arguments.
set_teacher_recipe() {
  [[ -z ${TEACHER:-} || -e $TEACHER ]] || die "there is no file at TEACHER=$TEACHER"
  TEACHER_RECIPE=("$EXAMPLES_DIR/$1/run.sh" "${@:3}")
  TEACHER_WORK=${TEACHER_WORK:-runs/$2}
  TEACHER=${TEACHER:-$TEACHER_WORK/selfkd/model.pt}
  DATA=$WORK/distilled
}

train_teacher_if_missing() {
  [[ -e $TEACHER ]] ||
    env -u SYSTEM -u STAGES WORK="$TEACHER_WORK" FLAGS="${TEACHER_FLAGS:-}" bash "${TEACHER_RECIPE[@]}"
}

stage_distill() {
  selfkd distill "$TEACHER_WORK/data" --path "$TEACHER" --beam 4 --out "$DATA"
}
