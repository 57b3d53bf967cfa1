"""`ctc_nat`: a non-autoregressive Transformer whose output is a CTC alignment."""

from fairseq.models import register_model

from .nat import NAT_SIZES
from .transformer import register_architectures
from .upsampled_nat import DEFAULT_DECODER_INPUT, UpsampledNAT


@register_model("ctc_nat")
class CTCNAT(UpsampledNAT):
    """The blank is <s>, which no target contains, so the embeddings have a teacher's shape."""

    model_name, criterion_name = "ctc_nat", "ctc_nat_loss"


register_architectures(
    "ctc_nat",
    {
        f"ctc_nat{suffix}": {**size, **DEFAULT_DECODER_INPUT, "nat_upsample_factor": 2}
        for suffix, size in NAT_SIZES.items()
    },
)
