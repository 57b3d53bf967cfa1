"""COMET (Rei et al. 2020), computed by the `unbabel-comet` package."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError


class CometScorer:
    def __init__(self, model: str, cpu: bool = False) -> None:
        """`model` is a name on the Hugging Face hub, or a checkpoint file."""
        try:
            import comet
            import torch
        except ImportError as error:
            raise UserError(
                f"--comet needs `pip install unbabel-comet 'setuptools<81'`: {error}"
            ) from None
        try:
            path = model if Path(model).is_file() else comet.download_model(model)
            self.model = comet.load_from_checkpoint(path)
        except Exception as error:  # the package raises bare Exceptions and KeyErrors
            raise UserError(f"cannot load the COMET model {model}: {error}") from error
        self.label, self.gpus = f"COMET ({model})", int(torch.cuda.is_available() and not cpu)

    def score(
        self, sources: Iterable[str], hypotheses: Iterable[str], references: Iterable[str]
    ) -> float:
        """Return the system's score, times 100."""
        triples = zip(sources, hypotheses, references, strict=True)
        samples = [
            {"src": source, "mt": hypothesis, "ref": reference}
            for source, hypothesis, reference in triples
        ]
        return 100 * self.model.predict(samples, gpus=self.gpus, progress_bar=False).system_score
