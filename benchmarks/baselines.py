"""Reference implementations of the fairseq recipe steps that have no installed command."""

import sys
from pathlib import Path


def encode_subwords(train: str, valid: str, out: str, vocab_size: str) -> None:
    """Train a SentencePiece model and encode both splits, as spm_train and spm_encode do."""
    import sentencepiece

    inputs = [f"{train}.{language}" for language in ("de", "en")]
    sentencepiece.SentencePieceTrainer.train(
        input=inputs, model_prefix=out, vocab_size=int(vocab_size), model_type="bpe", minloglevel=2
    )
    model = sentencepiece.SentencePieceProcessor(f"{out}.model")
    for split, prefix in ("train", train), ("valid", valid):
        for language in "de", "en":
            lines = Path(f"{prefix}.{language}").read_text("utf-8").splitlines()
            text = "".join(" ".join(line) + "\n" for line in model.encode(lines, out_type=str))
            Path(f"{out}.{split}.{language}").write_text(text, "utf-8")


def average_checkpoints(out: str, *paths: str) -> None:
    """Load each checkpoint in full and average the weights, as fairseq's script does."""
    import fairseq  # noqa: F401  (the script imports it for its file access)
    import torch

    from selfkd_plugin.checkpoint.files import SAFE_GLOBALS

    torch.serialization.add_safe_globals(SAFE_GLOBALS)
    total: dict[str, torch.Tensor] = {}
    for path in paths:
        state = torch.load(path, "cpu")
        total = {name: total.get(name, 0) + weight for name, weight in state["model"].items()}
    torch.save(
        {**state, "model": {name: weight / len(paths) for name, weight in total.items()}}, out
    )


def convert_to_fairseq_arch(path: str, out: str) -> None:
    """Set a plugin checkpoint's architecture to "transformer", so that fairseq's layers run it."""
    import torch

    from selfkd_plugin.checkpoint.files import read_checkpoint

    state = read_checkpoint(path)
    state["cfg"]["model"].arch = state["cfg"]["model"]._name = "transformer"
    torch.save(state, out)


def binarize_test_set(data: str, text: str, out: str) -> None:
    """Binarize `text` as the test set of `out`, with the subwords and dictionary of `data`."""
    from fairseq import options
    from fairseq_cli import preprocess

    from selfkd_plugin.text.data_directory import DataDirectory
    from selfkd_plugin.text.reading import read_lines

    subwords = DataDirectory.open(data).subwords()
    for language in "de", "en":
        lines = subwords.encode(list(read_lines(f"{text}.{language}")))
        Path(f"{out}.{language}").write_text(
            "".join(" ".join(pieces) + "\n" for pieces in lines), "utf-8"
        )
    flags = ["-s", "de", "-t", "en", "--testpref", out, "--destdir", out, "--joined-dictionary"]
    flags += ["--srcdict", f"{data}/dict.de.txt"]
    preprocess.main(options.get_preprocessing_parser().parse_args(flags))


if __name__ == "__main__":
    steps = encode_subwords, average_checkpoints, convert_to_fairseq_arch, binarize_test_set
    next(step for step in steps if step.__name__ == sys.argv[1])(*sys.argv[2:])
