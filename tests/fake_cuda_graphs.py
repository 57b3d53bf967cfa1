"""Fake CUDA graphs on a CPU: reference attention replaces the kernels, and a call a replay."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F

from selfkd_plugin.training import gpu_path
from selfkd_plugin.training.cuda_graphs import CUDAGraphRunner, GraphCapturer


def reference_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, dropout=0.0, seed=0):
    """Attend one sentence at a time. q, k, v: (1, num_tokens, heads, head_dim)."""
    parts = []
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        for queries, keys in ((slice(*a), slice(*b)) for a, b in bounds if a[0] < a[1]):
            heads = (x.transpose(1, 2) for x in (q[:, queries], k[:, keys], v[:, keys]))
            parts.append(F.scaled_dot_product_attention(*heads, None, dropout, causal))
    return torch.cat(parts, 2).transpose(1, 2).contiguous()


def _check_offsets(q, k, cu_seqlens_q, cu_seqlens_k, max_q, max_k):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_q <= q.size(-3)
    assert cu_seqlens_k.diff().max() <= max_k <= k.size(-3)
    assert (cu_seqlens_q.diff() > 0).equal(cu_seqlens_k.diff() > 0)


def _compute_grads(grad_output, q, k, v, *arguments):
    with torch._C._PreserveDispatchKeyGuard():  # a kernel runs with autograd switched off
        for key in torch._C.DispatchKey.AutogradOther, torch._C.DispatchKey.AutogradFunctionality:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        _, grads = torch.autograd.functional.vjp(
            lambda *inputs: reference_varlen_attention(*inputs, *arguments), (q, k, v), grad_output
        )
    return [grad.contiguous() for grad in grads]


def efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **__):
    _check_offsets(q, k, cu_q, cu_k, max_q, max_k)
    assert not dropout
    logsumexp = torch.zeros(len(cu_q) - 1, q.size(2), -(-max_q // 32) * 32)
    rng_state = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return (
        reference_varlen_attention(q, k, v, cu_q, cu_k, bool(causal)),
        logsumexp,
        *rng_state,
        max_q,
        max_k,
    )


def efficient_backward(grad_output, q, k, v, bias, out, cu_q, cu_k, *arguments, **_):
    return *_compute_grads(grad_output, q, k, v, cu_q, cu_k, bool(arguments[6])), q.new_empty(())


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, *_, **__):
    _check_offsets(q, k, cu_q, cu_k, max_q, max_k)
    assert q.dim() == 3 and q.dtype in (torch.float16, torch.bfloat16)
    rng_state = torch.randint(2**62, (2,))
    out = reference_varlen_attention(
        q[None], k[None], v[None], cu_q, cu_k, causal, dropout, int(rng_state[0])
    )[0]
    return out, torch.zeros(q.size(1), len(q)), rng_state, rng_state.new_empty(()), q.new_empty(0)


def flash_backward(grad_output, q, k, v, out, logsumexp, cu_q, cu_k, *arguments, **_):
    _, _, dropout, causal, rng_state, _ = arguments
    batched = (x[None] for x in (grad_output, q, k, v))
    grads = _compute_grads(*batched, cu_q, cu_k, causal, dropout, int(rng_state[0]))
    return tuple(grad[0] for grad in grads)


@cache
def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_efficient_attention_forward", efficient_forward, "CPU")
    library.impl("_efficient_attention_backward", efficient_backward, "CPU")
    library.impl("_flash_attention_forward", flash_forward, "CPU")
    library.impl("_flash_attention_backward", flash_backward, "CPU")
    return library


class FakeGraphCapturer(GraphCapturer):
    """Reruns the function on each replay. It compiles nothing, which would take minutes."""

    def capture(self, function):
        _register_kernels()
        return function


def make_graph_runner(model, compile_layers=False, autocast=None):
    """Return a CUDAGraphRunner, with CUDA graphs on a GPU."""
    weight = next(model.parameters())
    runner = CUDAGraphRunner(model, autocast or weight.dtype, compile_layers)
    if not weight.is_cuda:
        runner.capturer = FakeGraphCapturer(weight.device, compile_layers)
    return runner


def install():
    """Make this process treat the CPU as a device with CUDA graphs."""
    gpu_path.supports_cuda_graphs = lambda device: True
    GraphCapturer.capture = FakeGraphCapturer.capture
