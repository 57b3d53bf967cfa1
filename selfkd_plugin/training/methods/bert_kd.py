"""--bert-kd: the flags, and the stored teacher logits of each batch."""

from dataclasses import dataclass
from typing import Optional

from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import FairseqDataclass
from fairseq.trainer import Trainer

from ...criterions.bert_kd import BertKDObjective
from ...data.collation import Sample
from ...data.teacher_logits import TeacherLogitsFile
from ...errors import UserError
from ...flags import make_flag_field
from ...losses.bert_kd import BertKDSettings
from ...text.data_directory import DataDirectory
from ..shards import get_shard_directories
from .base import TrainingMethod


@dataclass
class BertKDConfig(FairseqDataclass):
    bert_kd: bool = make_flag_field(
        "BERT-KD: learn from the logits that `selfkd bert-teacher` stored with the data", False
    )
    bert_kd_weight: Optional[float] = make_flag_field(
        "weight of the teacher's soft targets; the cross-entropy gets the rest (default: 0.5)"
    )
    bert_kd_temperature: Optional[float] = make_flag_field(
        "divisor of the teacher's logits (default: 10)"
    )


class BertKDMethod(TrainingMethod):
    name = "bert_kd"
    options = "weight", "temperature"
    incompatible_fields = "consistency_weight", "both_directions_updates"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        task, cfg = trainer.task, trainer.task.cfg
        self.settings = settings = BertKDSettings(**self.get_option_values(cfg))
        if settings.weight > 1:
            raise UserError(f"--bert-kd-weight must be from 0 to 1, got {settings.weight}")
        if not settings.temperature:
            raise UserError(f"--bert-kd-temperature must be > 0, got {settings.temperature}")
        directory, *other_shards = get_shard_directories(cfg.data)
        if other_shards or task.prepends_language_tag or task.training_split != "train":
            raise UserError(
                "--bert-kd needs --task selfkd_translation, --train-subset train and one data "
                f"directory, got {cfg._name}, {task.training_split} and {cfg.data}"
            )
        self.path = DataDirectory(directory, cfg.source_lang, cfg.target_lang).teacher_logits_path
        if not self.path.is_file():
            raise UserError(
                f"--bert-kd needs {self.path}: train on the --out directory of "
                "`selfkd bert-teacher`, in the same direction"
            )

    def on_train_begin(self, epoch_iterator: EpochBatchIterator) -> None:
        self.logits_file = TeacherLogitsFile.open(self.path, epoch_iterator.dataset.tgt_sizes)

    def prepare_sample(self, sample: Sample) -> Sample:
        token_ids, logits = self.logits_file.read(sample["id"].numpy())
        return {**sample, "teacher_logits": (token_ids, logits)}

    def build_objective(self, update_num: int, is_dry_run: bool) -> BertKDObjective:
        return BertKDObjective(self.settings)
