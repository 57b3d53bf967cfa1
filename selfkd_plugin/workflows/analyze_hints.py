"""`selfkd analyze hints`: a teacher's and its students' hidden states and attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from ..analysis.hints import capture_layer_snapshot, compute_repeat_rate, plot_layer_snapshots
from ..errors import UserError
from ..inference.datasets import load_dataset
from ..inference.fairseq_engine import FairseqEngine
from ..inference.options import EngineOptions
from ..models.nat import HintNAT
from ..models.transformer import SelfKDTransformer
from ..text.reading import normalize_line
from .analyze import lock_figure_output

MAX_SENTENCE_LENGTH = 200  # subwords


@dataclass(frozen=True)
class HintStatistics:
    name: str
    repeat_rate: float  # in the model's translation of the validation set
    mean_cosine: float  # on the analysed sentence
    attention_entropy: float  # on the analysed sentence


def analyze_hints(
    data: str | Path,
    teacher_path: str | Path,
    student_paths: Sequence[str | Path],
    sentence: str,
    out: str | Path,
    *,
    layer: int | None = None,
    head: int = 1,
    ema: bool = False,
    source: str | None = None,
    target: str | None = None,
    subword_model: str | Path | None = None,
) -> list[HintStatistics]:
    """Plot the teacher and each student on the teacher's translation of `sentence`."""
    paths = [str(path) for path in (teacher_path, *student_paths)]
    options = EngineOptions(
        cpu=True, precision="fp32", source=source, target=target, subword_model=subword_model
    )
    with lock_figure_output(out, data, paths, {"subword_model": subword_model}):
        # Training reads the teacher's weights, never its EMA.
        teacher = _load_engine(data, paths[0], options)
        engines = [
            teacher,
            *(_load_engine(data, path, replace(options, ema=ema)) for path in paths[1:]),
        ]

        (source_pieces,) = teacher.encode_text([normalize_line(sentence)])
        max_length = min(MAX_SENTENCE_LENGTH, teacher.max_source_length)
        if not 0 < len(source_pieces) <= max_length:
            raise UserError(
                f"--sentence must have 1 to {max_length} subwords, got {len(source_pieces)}"
            )
        (target_pieces,) = teacher.translate_pieces([source_pieces])
        source_ids = teacher.encode_pieces(source_pieces)
        target_ids = teacher.encode_pieces(target_pieces, "target")
        snapshots = [
            capture_layer_snapshot(path, engine.models[0], source_ids, target_ids, layer, head)
            for path, engine in zip(paths, engines, strict=True)
        ]
        plot_layer_snapshots(snapshots, [*source_pieces, "</s>"], [*target_pieces, "</s>"], out)

        valid_sources = _load_valid_sources(teacher)
        return [
            HintStatistics(
                snapshot.name,
                compute_repeat_rate(engine.decode(valid_sources)),
                snapshot.mean_cosine,
                snapshot.attention_entropy,
            )
            for snapshot, engine in zip(snapshots, engines, strict=True)
        ]


def _load_engine(data: str | Path, path: str, options: EngineOptions) -> FairseqEngine:
    engine = FairseqEngine(data, path, options)
    if not isinstance(engine.models[0], SelfKDTransformer | HintNAT) or engine.directions:
        raise UserError(f"{path} must be a bilingual standard transformer or a hint_nat model")
    return engine


def _load_valid_sources(engine: FairseqEngine) -> list[Tensor]:
    """Return the validation sources that fit the model."""
    sources = load_dataset(engine.data_dir.find_dataset_prefix("valid", "source"))
    return [
        sources[index].clone()
        for index in range(len(sources))
        if sources.sizes[index] <= engine.max_source_length + 1
    ]
