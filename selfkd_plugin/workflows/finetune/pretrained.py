"""The model that fine-tuning starts from."""

import copy
from collections.abc import Mapping
from pathlib import Path

from fairseq.models.transformer import TransformerModel

from ...checkpoint.dictionaries import serialize_dictionaries
from ...checkpoint.files import PLUGIN_STATE_KEY, read_checkpoint
from ...checkpoint.pruning import prune_layers
from ...checkpoint.state import CheckpointState
from ...errors import UserError
from ...inference.fairseq_engine import FairseqEngine
from ...inference.options import DEFAULT_CHECKPOINT_FILE, EngineOptions, split_checkpoint_paths
from ...text.directions import Direction, format_directions
from ..average import build_average


class PretrainedModel:
    """A checkpoint that loads with the dictionaries of `data`, and the direction to adapt.

    `data` is a data directory or a fairseq-format export, and `path` defaults to its model.pt.
    """

    def __init__(
        self,
        data: str | Path,
        path: str | Path | None = None,
        *,
        ema: bool = False,
        source: str | None = None,
        target: str | None = None,
        subword_model: str | Path | None = None,
        moses: bool | None = None,
    ) -> None:
        self.data, self.ema, self.subword_model = Path(data), ema, subword_model
        self.path = Path(path or self.data / DEFAULT_CHECKPOINT_FILE)
        if path is None and not self.path.is_file():
            raise UserError(f"{self.path} does not exist; name a fairseq checkpoint with --path")
        if len(split_checkpoint_paths(self.path)) > 1:
            raise UserError(f"--path must be one checkpoint, not an ensemble, got {path}")
        options = EngineOptions(
            cpu=True, ema=ema, source=source, target=target, subword_model=subword_model
        )
        engine = FairseqEngine(data, [self.path], options)
        self.uses_moses = engine.uses_moses if moses is None else moses
        self.direction = _select_direction(engine, source, target)
        self._is_transformer = isinstance(engine.models[0], TransformerModel)
        self._task_state = serialize_dictionaries(
            engine.task.src_dict,
            engine.task.tgt_dict,
            (None, None) if engine.directions else self.direction,
        )
        if engine.directions:
            self._task_state[PLUGIN_STATE_KEY]["directions"] = [list(self.direction)]

    def build_initial_state(
        self, layer_counts: Mapping[str, int | None]
    ) -> tuple[CheckpointState, bool]:
        """Return the checkpoint to start from, and whether it has fewer layers than this model.

        `layer_counts` has the layers to keep of "encoder" and of "decoder"; None keeps all.
        """
        state = build_average({self.path: read_checkpoint(self.path)}, self.ema)
        state["task_state"] = copy.deepcopy(self._task_state)
        if self._is_transformer:
            is_pruned = [prune_layers(state, *item) for item in layer_counts.items()]
            return state, any(is_pruned)
        for stack, count in layer_counts.items():
            if count is not None:
                raise UserError(f"--{stack}-layers {count}: {self.path} is not a Transformer")
        return state, False


def _select_direction(engine: FairseqEngine, source: str | None, target: str | None) -> Direction:
    if not engine.directions:
        return engine.data_dir.source, engine.data_dir.target
    languages = sorted({language for direction in engine.directions for language in direction})
    if source and source not in languages:
        raise UserError(f"-s {source} is not among the model's languages: {', '.join(languages)}")
    if source and target:  # possibly a zero-shot direction
        return source, target
    if len(engine.selected_directions) != 1:
        raise UserError(
            f"the model translates {format_directions(engine.directions)}; "
            "select one direction with -s and -t"
        )
    return engine.selected_directions[0]
