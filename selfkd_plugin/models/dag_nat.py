"""`dag_nat`: the Directed Acyclic Transformer, whose output is a path through its positions."""

from argparse import Namespace

from fairseq.models import register_model
from torch import Tensor

from ..modules.layout import PackedLayout
from ..modules.transitions import TransitionPredictor
from .decoder import DecoderOutput
from .encoder import PackedEncoder
from .nat import NAT_SIZES
from .transformer import register_architectures
from .upsampled_nat import DEFAULT_DECODER_INPUT, UpsampledDecoder, UpsampledNAT

# The paper's factor for the sizes that train on WMT, and half of it for those of small corpora.
UPSAMPLE_FACTORS = {"": 8, "_base": 8, "_big": 8, "_iwslt_de_en": 4, "_small": 4, "_tiny": 4}


@register_model("dag_nat")
class DAGNAT(UpsampledNAT):
    """Each decoder position is a vertex. The first one emits <s>, and the last one EOS."""

    model_name, criterion_name = "dag_nat", "dag_nat_loss"
    collapses_repeats = True

    def __init__(self, args: Namespace, encoder: PackedEncoder, decoder: UpsampledDecoder) -> None:
        super().__init__(args, encoder, decoder)
        self.transition_predictor = TransitionPredictor(
            decoder.embed_dim, self.cfg.decoder.attention_heads
        )

    def compute_transitions(self, output: DecoderOutput, layout: PackedLayout) -> Tensor:
        """Return the log-probability of each edge: (batch, vertices, vertices)."""
        position_table = self.decoder.get_position_table(layout.seq_len)
        return self.transition_predictor(output.layer_outputs.final_output, position_table, layout)


register_architectures(
    "dag_nat",
    {
        f"dag_nat{suffix}": {
            **size,
            **DEFAULT_DECODER_INPUT,
            "nat_upsample_factor": UPSAMPLE_FACTORS[suffix],
        }
        for suffix, size in NAT_SIZES.items()
    },
)
