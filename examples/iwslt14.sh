# IWSLT14 German-English in its standard form: Moses tokens, lower case, every 23rd pair as valid.
# shellcheck shell=bash

# Use RAW/iwslt14/{train,valid,test}.LANG if that form exists, and else build it from the release.
stage_download() {
  local file
  if text_exists "$RAW/iwslt14/train.de"; then
    for file in {train,valid,test}.{de,en}; do print_lines "$RAW/iwslt14/$file" >"$TEXT/$file"; done
    return
  fi
  [[ -e $RAW/de-en/train.tags.de-en.de ]] ||
    download_file https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz
  python "$EXAMPLES_DIR/iwslt14_de_en/standard_text.py" "$RAW/de-en" "$TEXT"
}
