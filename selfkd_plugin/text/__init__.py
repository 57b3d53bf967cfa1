"""Corpus readers, subword models and data directories. No module imports torch or fairseq."""
