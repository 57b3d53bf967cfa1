"""The task mixin that builds batch layouts in the data loader."""

from collections.abc import Callable
from functools import partial

from fairseq.data import FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import FairseqTask

from ..data.collation import LayoutCollater, Sample, add_layouts


class LayoutCollationMixin(FairseqTask):
    def get_batch_iterator(
        self, dataset: FairseqDataset, *args: object, **kwargs: object
    ) -> EpochBatchIterator:
        epoch_iterator = super().get_batch_iterator(dataset, *args, **kwargs)
        epoch_iterator.collate_fn = LayoutCollater(dataset.collater, self.get_layout_fn(dataset))
        return epoch_iterator

    def get_layout_fn(self, dataset: FairseqDataset) -> Callable[[Sample], Sample]:
        """Return the picklable function that adds layouts to the batches of `dataset`."""
        return partial(add_layouts, pad=self.target_dictionary.pad())
