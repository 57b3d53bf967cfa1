"""Batches that run in parallel threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from fairseq.modules import SinusoidalPositionalEmbedding

from factories import make_model
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.parallel import map_batches


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_workers_run_at_once_and_share_the_threads(four_threads):
    barrier = threading.Barrier(2, timeout=60)

    def describe_batch(indices):
        barrier.wait()
        indices.reverse()
        return [(index, torch.get_num_threads()) for index in indices]

    # All of the input would fit in one batch.
    results = map_batches(describe_batch, [5] * 20, 100, None, max_workers=2)
    assert results == [(index, 2) for index in range(20)]
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4


@pytest.mark.parametrize(("lengths", "max_workers"), [([3, 4], 4), ([5] * 200, 1), ([], 4)])
def test_one_batch_or_one_worker_runs_in_the_calling_thread(lengths, max_workers, four_threads):
    results = map_batches(
        lambda indices: [threading.get_ident()] * len(indices), lengths, 100, None, max_workers
    )
    assert results == [threading.get_ident()] * len(lengths)


@pytest.mark.parametrize("error", [UserError, KeyboardInterrupt])
def test_error_is_raised_and_cancels_the_running_batches(error, four_threads):
    barrier, module, completed = threading.Barrier(2, timeout=60), torch.nn.Identity(), []

    def run_batch(indices):
        barrier.wait()
        if 0 in indices:
            raise error("first batch")
        for _ in range(6000):
            module(time.sleep(0.01))
        completed.append(indices)

    with pytest.raises(error, match="first batch"):
        map_batches(run_batch, [5] * 20, 100, None, 2)
    assert not completed and torch.get_num_threads() == 4
    assert module(1) == 1


def test_threads_cannot_shorten_each_others_position_table(four_threads, monkeypatch):
    decoder, barrier = make_model(depth=1).decoder, threading.Barrier(2)
    get_embedding = SinusoidalPositionalEmbedding.get_embedding
    concurrent_sizes = []

    def get_embedding_after_rendezvous(size, *args):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(0.3)
            concurrent_sizes.append(size)
        return get_embedding(size, *args)

    monkeypatch.setattr(
        SinusoidalPositionalEmbedding, "get_embedding", get_embedding_after_rendezvous
    )
    lengths = [1300, 1200]
    sizes = map_batches(
        lambda indices: [len(decoder.get_position_table(lengths[indices[0]]))], lengths, 2000, 1, 2
    )
    assert sizes == lengths and not concurrent_sizes
