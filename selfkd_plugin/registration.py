"""Import everything that registers with fairseq, and install the fixes and the hooks."""

from . import compat, fairseq_commands
from .checkpoint import ensembles
from .criterions import ctc_nat, dag_nat, hint_nat, self_distillation  # noqa: F401
from .generation import bleu_scorer, ctc_generator, dag_generator  # noqa: F401
from .generation import factory as generator_factory
from .models import mhplstm  # noqa: F401
from .tasks import multilingual, nat, translation  # noqa: F401
from .training import batches, lifecycle

compat.install()
fairseq_commands.install()
batches.install()
ensembles.install()
bleu_scorer.install()
generator_factory.install()
lifecycle.install()
