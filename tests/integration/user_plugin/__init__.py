"""A third-party plugin that adds self-distillation to its tasks, as documented."""

from dataclasses import dataclass

from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from selfkd_plugin import SelfDistillationConfig, SelfDistillationMixin


@dataclass
class CustomConfig(SelfDistillationConfig, TranslationConfig):
    pass


@register_task("custom_task", dataclass=CustomConfig)
class CustomTask(SelfDistillationMixin, TranslationTask):
    pass


@register_task("custom_legacy_task")
class CustomLegacyTask(SelfDistillationMixin, TranslationTask):
    """Its flags come from `add_args`, not from a dataclass."""

    @classmethod
    def add_args(cls, parser):
        super().add_args(parser)
        TranslationTask.add_args(parser)


@register_model("custom_model")
class CustomModel(TransformerModel):
    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        logits, extra = super().forward(src_tokens, src_lengths, prev_output_tokens, False)
        return logits * 0.5, extra


@register_model_architecture("custom_model", "custom_model")
def set_custom_defaults(args):
    pass
