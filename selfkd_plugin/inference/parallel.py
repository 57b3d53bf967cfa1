"""Running batches in parallel threads.

On a CPU, the operators of a decoding step are too small for several threads to share one well.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import chain
from threading import get_ident
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .batching import iter_length_batches

Result = TypeVar("Result")

MAX_WORKERS = 4  # each holds the GIL for about a fifth of its time
MAX_FULL_BATCHES = 2  # more workers share the tokens of this many, which bounds the memory
MIN_BATCH_FRACTION = 1 / 8  # of the token limit: smaller batches cost more than parallelism saves


def map_batches(
    function: Callable[[list[int]], list[Result]],
    lengths: list[int],
    max_tokens: int,
    max_sentences: int | None,
    max_workers: int,
) -> list[Result]:
    """Call `function` on batches of indices into `lengths`, and return the result of each index.

    `function` may reorder its argument in place; its results are then in the new order.
    """
    worker_count = _choose_worker_count(max_workers)
    if worker_count > 1:  # so that a short input has a batch for each worker
        tokens_per_worker = max(sum(lengths) // worker_count, int(max_tokens * MIN_BATCH_FRACTION))
        max_tokens = min(tokens_per_worker, max_tokens * MAX_FULL_BATCHES // worker_count)
    batches = list(iter_length_batches(lengths, max_tokens, max_sentences))
    worker_count = _choose_worker_count(min(worker_count, len(batches)))
    if worker_count > 1:
        results = _map_in_threads(function, batches, worker_count)
    else:
        results = list(map(function, batches))
    result_by_index = dict(zip(chain(*batches), chain(*results), strict=True))
    return [result_by_index[index] for index in range(len(lengths))]


def _choose_worker_count(max_workers: int) -> int:
    """Return the most workers that can share torch's threads equally, with at most 1/4 unused."""
    thread_count = torch.get_num_threads()
    counts = range(1, min(max_workers, thread_count) + 1)
    return max((n for n in counts if thread_count % n <= thread_count // 4), default=1)


def _map_in_threads(
    function: Callable[[list[int]], Result], batches: list[list[int]], worker_count: int
) -> list[Result]:
    thread_count, worker_ids = torch.get_num_threads(), set()

    def initialize_worker() -> None:
        worker_ids.add(get_ident())
        torch.get_num_threads()  # runs torch's lazy initialisation, which would undo the next call
        torch.set_num_threads(thread_count // worker_count)

    def cancel_worker(module: nn.Module, inputs: object) -> None:
        if get_ident() in worker_ids:
            raise CancelledError

    executor = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        return list(executor.map(function, batches))
    finally:
        # After an error or Ctrl-C, each running batch ends at its next call of a module.
        with register_module_forward_pre_hook(cancel_worker):
            executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # a worker's call also set the default of new threads
