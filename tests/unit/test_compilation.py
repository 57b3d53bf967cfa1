from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from factories import make_augmented_batch, make_model, make_pairs, make_task
from fake_cuda_graphs import FakeGraphCapturer
from selfkd_plugin.criterions.self_distillation import SelfKDCrossEntropy
from selfkd_plugin.criterions.step_context import StepContext
from selfkd_plugin.losses import self_distillation
from selfkd_plugin.losses.self_distillation import LayerOutputs, SelfDistillation, SelfKDSettings
from selfkd_plugin.ops.compilation import enable_compilation, maybe_compile
from selfkd_plugin.training.cuda_graphs import CUDAGraphRunner


def compute_distilled_grad(states, run_backward):
    leaf = states[0].clone().requires_grad_()
    student, teacher = leaf.clone(), states[1]
    distillation = SelfDistillation(SelfKDSettings(alpha=0.7, beta=0.5), states.new_zeros(6))
    stacks = LayerOutputs({1: student, 2: teacher}, teacher), LayerOutputs({}, teacher)
    run_backward(distillation.attach((student * states[2]).sum(), *stacks).backward)
    return leaf.grad


def test_distillation_hook_compiled_on_another_thread_reads_no_host_tensor(monkeypatch):
    """CUDA runs backward hooks on another thread. Meta tensors substitute for device tensors."""
    graph_inputs, original_compile = [], torch.compile

    def record_inputs(graph, inputs):
        graph_inputs.append([x.device.type for x in inputs if isinstance(x, torch.Tensor)])
        return graph

    def compile_with_recording(function, options, **settings):
        return original_compile(function, backend=record_inputs, **settings)

    monkeypatch.setattr(torch, "compile", compile_with_recording)
    hook = maybe_compile(self_distillation._adapt_gradient.__wrapped__)
    monkeypatch.setattr(self_distillation, "_adapt_gradient", hook)
    with ThreadPoolExecutor(1) as pool, enable_compilation(True, allow_recompile=True):
        for token_count in 16, 40:  # the first equals the width, which must not be assumed
            states = torch.empty(3, token_count, 16, device="meta")
            grad = compute_distilled_grad(states, lambda backward: pool.submit(backward).result())
            assert grad.shape == (token_count, 16)
    assert [set(devices) for devices in graph_inputs] == [{"meta"}]


@pytest.mark.parametrize("attention_dropout", [0.0, 0.1])
def test_one_compilation_serves_every_batch_shape(attention_dropout, monkeypatch):
    """Trace forward and backward on meta tensors. Only a GPU can generate and run the kernels."""
    original_compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, options, **settings: original_compile(
            function, backend="aot_eager", **settings
        ),
    )
    model = make_model(device="meta", depth=2, dropout=0.1, attention_dropout=attention_dropout)
    runner = CUDAGraphRunner(model.bfloat16().train(), torch.bfloat16, compile_layers=True)
    runner.capturer = FakeGraphCapturer(torch.device("meta"), compile_layers=True)
    criterion = SelfKDCrossEntropy(make_task(), False, 0.1)
    for lengths in [(5, 3), (2, 6)], [(600, 70), (30, 1000), *[(2, 2)] * 30]:
        sample, _ = make_augmented_batch(make_pairs(lengths), "meta", varlen=True)
        stance = "fail_on_recompile" if runner.graphs else "default"
        with (
            enable_compilation(True, allow_recompile=True),
            torch.compiler.set_stance(stance),
            criterion.use_step_context(StepContext(SelfKDSettings(), graph_runner=runner)),
        ):
            criterion(model, sample)
    assert len(runner.graphs) == 2
