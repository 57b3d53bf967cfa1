"""A checkpoint's metadata about the run that wrote it."""

from dataclasses import asdict, dataclass, fields

from .files import get_num_updates
from .settings import get_config_group
from .state import CheckpointState

RUN_KEY = "selfkd_run"  # in a checkpoint's `extra_state`
_DERIVED_ID_PREFIX = "derived: "


@dataclass
class RunRecord:
    run_id: str | None  # inherited by every run that resumes or fine-tunes from this one
    first_complete_epoch: int = 1  # earlier epochs lack the last batch, which fairseq drops
    data_digest: str | None = None  # of the binary training data
    save_id: str | None = None  # shared by the files of one save
    # If False, --eval-bleu removes only what --eval-bleu-remove-bpe names, as fairseq does.
    removes_bleu_subwords: bool = False

    def write(self, state: CheckpointState) -> None:
        state["extra_state"][RUN_KEY] = asdict(self)


def read_run_record(state: CheckpointState) -> RunRecord:
    """Return the stored record, or derive one for a checkpoint that stores none."""
    if stored := state["extra_state"].get(RUN_KEY):
        names = stored.keys() & {field.name for field in fields(RunRecord)}
        return RunRecord(**{name: stored[name] for name in names})
    position = state["extra_state"].get("train_iterator") or {}
    next_epoch = position.get("epoch", 1) + bool(position.get("iterations_in_epoch"))
    seed, run_id = _get_seed(state), None
    if seed is not None:  # an export records no run
        save_dir = get_config_group(state, "checkpoint").get("save_dir")
        data = get_config_group(state, "task").get("data")
        run_id = f"{_DERIVED_ID_PREFIX}{[seed, save_dir, data]}"
    return RunRecord(run_id, next_epoch)


def is_same_run(earlier: CheckpointState, later: CheckpointState) -> bool:
    """Return whether two checkpoints descend from one run."""
    run_ids = [read_run_record(state).run_id for state in (earlier, later)]
    if None in run_ids:
        return False
    if run_ids[0] == run_ids[1]:
        return True
    # A derived ID changes when a run is moved and resumed. Each resume appends the update count
    # that it starts from to `optimizer_history`.
    resumes = later["optimizer_history"][len(earlier["optimizer_history"]) - 1 : -1]
    return (
        all(str(run_id).startswith(_DERIVED_ID_PREFIX) for run_id in run_ids)
        and _get_seed(earlier) == _get_seed(later)
        and any(entry["num_updates"] >= get_num_updates(earlier) for entry in resumes)
    )


def _get_seed(state: CheckpointState) -> object:
    return get_config_group(state, "common").get("seed")
