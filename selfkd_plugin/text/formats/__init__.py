"""Corpus files: tables, translation memories and test-set markup.

To add a format, write a `Reader` and list its suffixes in `registry.READERS`.
"""

from .registry import is_corpus_file, is_test_set_markup, read_corpus_pairs, read_corpus_text

__all__ = ["is_corpus_file", "is_test_set_markup", "read_corpus_pairs", "read_corpus_text"]
