"""A miniature BERT with random weights."""

import string

import torch

SPECIAL_PIECES = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"


def write_random_bert(directory, extra_pieces=(), do_lower_case=False):
    """Its pieces are the ASCII letters, some pairs of them, punctuation and `extra_pieces`."""
    import transformers

    texts = [*string.ascii_letters, *(a + b for a in "bdklmnrst" for b in "aeiou")]
    pieces = [*SPECIAL_PIECES, *texts, *(f"##{text}" for text in texts), *".,-", *extra_pieces]
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    transformers.BertTokenizer(vocab, do_lower_case=do_lower_case).save_pretrained(directory)
    config = transformers.BertConfig(
        vocab_size=len(vocab),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    return directory
