"""Model size and schedule presets, and their defaults for a corpus and a device."""

from dataclasses import dataclass

SCHEDULES = {"quick": 0.25, "standard": 1.0, "long": 3.0}  # multipliers of SizePreset.updates
NUM_VALIDATIONS = 12


@dataclass(frozen=True)
class SizePreset:
    suffix: str  # of the architecture's name
    vocab_size: int
    updates: int
    learning_rate: float
    # (min, max). The warm-up is updates // 6, capped at max. Below min the slope is kept, so the
    # peak learning rate is lower: a steeper slope can make a post-norm model ignore its source.
    warmup_range: tuple[int, int]
    flags: str


SIZE_PRESETS = {
    "tiny": SizePreset(
        "_tiny", 6000, 2400, 4e-3, (400, 1000), "--max-tokens 3000 --dropout 0.1 --weight-decay 0.2"
    ),
    "iwslt": SizePreset(
        "_iwslt_de_en", 16000, 50_000, 5e-4, (4000, 4000), "--max-tokens 4096 --dropout 0.3"
    ),
    "base": SizePreset("", 32000, 200_000, 5e-4, (4000, 8000), "--max-tokens 6250 --update-freq 4"),
    "big": SizePreset(
        "_big", 32000, 200_000, 3.5e-4, (4000, 8000), "--max-tokens 3125 --update-freq 8"
    ),
}


def get_default_size(word_count: int, has_gpu: bool) -> str:
    """Return the size preset for `word_count` words of training text, source plus target."""
    if not has_gpu or word_count < 2_000_000:
        return "tiny"
    return "iwslt" if word_count < 30_000_000 else "base"


def get_default_schedule(size: str, has_gpu: bool) -> str:
    return "long" if has_gpu and size == "tiny" else "standard"


def build_training_flags(size: SizePreset, updates: int, is_joint: bool = True) -> list[str]:
    """Return the fairseq-train flags common to all systems. The final model is the EMA.

    Without a joint dictionary, only the decoder's embeddings are tied.
    """
    sharing_flag = "--share-all-embeddings" if is_joint else "--share-decoder-input-output-embed"
    save_interval = max(1, updates // NUM_VALIDATIONS)
    warmup_updates = max(1, min(size.warmup_range[1], updates // 6))
    learning_rate = size.learning_rate * min(1, warmup_updates / size.warmup_range[0])
    return f"""
        {sharing_flag} --label-smoothing 0.1 {size.flags}
        --optimizer adam --adam-betas (0.9,0.98) --lr {learning_rate:.3g}
        --lr-scheduler inverse_sqrt --warmup-updates {warmup_updates} --max-update {updates}
        --store-ema --ema-decay {round(max(0, 1 - 12 / updates), 6)}
        --save-interval-updates {min(save_interval, 2000)} --keep-interval-updates 1
        --no-epoch-checkpoints --save-interval 1000000 --validate-interval 1000000
        --skip-invalid-size-inputs-valid-test
    """.split()
