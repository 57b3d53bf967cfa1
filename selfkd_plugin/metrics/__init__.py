"""BLEU, chrF and significance tests. Nothing here imports torch or fairseq."""
