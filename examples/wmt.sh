# WMT's corpora and test sets: read from RAW in their archives' layout, or else downloaded.
# shellcheck shell=bash

STATMT_URL=https://www.statmt.org

# Add a corpus to the training text. PREFIX is its path in RAW; SOURCE is an archive's URL, or
# an identifier in mtdata's index.
append_corpus() {
  local prefix=$RAW/$1 source=$2 language
  if ! text_exists "$prefix.$SRC"; then
    if [[ $source == https://* ]]; then
      download_file "$source"
    else
      download_with_mtdata "$source" "$prefix"
    fi
  fi
  check_aligned "$prefix.$SRC" "$prefix.$TGT"
  for language in "$SRC" "$TGT"; do
    print_lines "$prefix.$language" >>"$TEXT/train.$language"
  done
}

reset_training_text() { rm -f "$TEXT/train.$SRC" "$TEXT/train.$TGT"; }

download_with_mtdata() {
  local id=$1 prefix=$2 directory=$RAW/.mtdata/$1 non_english=${1: -7:3}
  mtdata get --langs "$non_english-eng" --train "$id" --merge --out "$directory"
  mkdir -p "$(dirname "$prefix")"
  # The source side goes last, since it marks the corpus as present.
  for language in "$TGT" "$SRC"; do
    mv "$directory/train.$([[ $language == en ]] && echo eng || echo "$non_english")" "$prefix.$language"
  done
  rm -r "$directory"
}

# Write a split from the SGML files PREFIX-{src,ref}.LANG.sgm in RAW, or else from sacreBLEU's set.
write_test_set() {
  local split=$1 prefix=$RAW/$2 set=$3 side language
  for side in src ref; do
    language=$([[ $side == src ]] && echo "$SRC" || echo "$TGT")
    if text_exists "$prefix-$side.$language.sgm"; then
      print_segments "$prefix-$side.$language.sgm"
    elif text_exists "$prefix-src.$language.sgm"; then
      print_segments "$prefix-src.$language.sgm"
    elif text_exists "$prefix-ref.$language.sgm"; then
      print_segments "$prefix-ref.$language.sgm"
    else
      sacrebleu --test-set "$set" --language-pair "$SRC-$TGT" --echo "$side"
    fi >"$TEXT/$split.$language"
  done
}
