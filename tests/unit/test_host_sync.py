"""Training steps on meta tensors, which take the GPU's branches and raise on a synchronisation."""

import pytest
import torch
from fairseq import utils

from factories import make_augmented_batch, make_batch, make_model, make_pairs, make_task
from fake_cuda_graphs import FakeGraphCapturer
from selfkd_plugin.criterions.aio_kd import AIOKDObjective
from selfkd_plugin.criterions.bert_kd import BertKDObjective
from selfkd_plugin.criterions.ctc_nat import CTCNATLoss
from selfkd_plugin.criterions.dag_nat import DAGNATLoss
from selfkd_plugin.criterions.hint_nat import HintNATLoss
from selfkd_plugin.criterions.kd_objective import KD_LOSSES, KDObjective
from selfkd_plugin.criterions.seer_forcing import SeerForcingObjective
from selfkd_plugin.criterions.self_distillation import SelfKDCrossEntropy
from selfkd_plugin.criterions.step_context import HintLossConfig, StepContext
from selfkd_plugin.data.collation import add_layouts
from selfkd_plugin.losses.self_distillation import SelfKDSettings
from selfkd_plugin.models.seer import SeerDecoder
from selfkd_plugin.training.cuda_graphs import CUDAGraphRunner


def move_to_meta(sample):
    return utils.apply_to_sample(lambda x: x.to("meta"), sample)


def assert_step_runs(model, sample, step, criterion_class=SelfKDCrossEntropy):
    criterion = criterion_class(make_task(), False, 0.1, report_accuracy=True)
    with criterion.use_step_context(step):
        loss, _, _ = criterion(model.train(), move_to_meta(sample))
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("rdrop_weight", [0, 3])
@pytest.mark.parametrize("settings", [None, SelfKDSettings()])
def test_transformer_step_does_not_synchronise(settings, rdrop_weight, static):
    model = make_model(device="meta", dropout=0.1, attention_dropout=0.1, depth=2).bfloat16()
    flags = {"consistency_weight": rdrop_weight} if rdrop_weight else {}
    sample, _ = make_augmented_batch(make_pairs(), varlen=static, **flags)
    runner = None
    if static:
        runner = CUDAGraphRunner(model, torch.bfloat16, compile_layers=False)
        runner.capturer = FakeGraphCapturer(torch.device("meta"), compile_layers=False)
    assert_step_runs(
        model, sample, StepContext(settings, rdrop_weight=rdrop_weight, graph_runner=runner)
    )


@pytest.mark.parametrize("method", KD_LOSSES)
@pytest.mark.parametrize("teacher_count", [1, 2])
def test_step_with_a_teacher_does_not_synchronise(method, teacher_count):
    teacher = make_model(device="meta", depth=1).eval().requires_grad_(False)
    teachers = (teacher,) * teacher_count
    step = StepContext(None, kd_objective=KDObjective(KD_LOSSES[method], teachers))
    assert_step_runs(
        make_model(device="meta", depth=1), make_augmented_batch(make_pairs())[0], step
    )


@pytest.mark.parametrize("flags", [{}, {"consistency_weight": 3}])
def test_aio_kd_step_does_not_synchronise(flags):
    step = StepContext(
        kd_objective=AIOKDObjective(((1, 1), (2, 1))),
        rdrop_weight=flags.get("consistency_weight", 0),
    )
    sample, _ = make_augmented_batch(make_pairs(), **flags)
    assert_step_runs(make_model(device="meta", depth=2), sample, step)


def test_seer_forcing_step_does_not_synchronise():
    model = make_model(depth=2)
    model.seer_decoder = SeerDecoder(model.decoder)
    step = StepContext(kd_objective=SeerForcingObjective())
    assert_step_runs(model.to("meta"), make_augmented_batch(make_pairs())[0], step)


def test_bert_kd_step_does_not_synchronise():
    sample, _ = make_augmented_batch(make_pairs())
    logits = torch.zeros(sample["ntokens"], 8)
    sample["teacher_logits"] = logits.long(), logits.half()
    step = StepContext(kd_objective=BertKDObjective())
    assert_step_runs(make_model(device="meta", depth=1), sample, step)


def test_recurrent_decoder_step_does_not_synchronise():
    model = make_model("selfkd_mhplstm", device="meta", depth=2)
    assert_step_runs(model, make_augmented_batch(make_pairs())[0], StepContext(SelfKDSettings()))


def test_language_aware_step_does_not_synchronise():
    languages = {"first_tag": 2, "norm_languages": 46, "transform_languages": 46}
    model = make_model(device="meta", depth=2, **languages)
    assert_step_runs(model, make_augmented_batch(make_pairs())[0], StepContext(SelfKDSettings()))


def test_non_autoregressive_step_does_not_synchronise():
    teacher = make_model(device="meta", depth=1).eval().requires_grad_(False)
    model = make_model("hint_nat", device="meta", depth=1, nat_predict_length=True)
    step = StepContext(
        hint_config=HintLossConfig(
            teacher, hidden_weight=1, alignment_weight=1, regression_weight=1, glancing_ratio=0.5
        )
    )
    assert_step_runs(model, add_layouts(make_batch(make_pairs()), pad=1), step, HintNATLoss)


@pytest.mark.parametrize("ratio", [0, 0.5])
@pytest.mark.parametrize(("arch", "criterion"), [("ctc_nat", CTCNATLoss), ("dag_nat", DAGNATLoss)])
def test_lattice_step_synchronises_only_in_the_ctc_kernel(arch, criterion, ratio, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.ctc_loss", lambda x, *_, **__: x.sum((0, 2)))
    teacher = make_model(device="meta", depth=1).eval().requires_grad_(False)
    step = StepContext(hint_config=HintLossConfig(teacher, 1, 1, 1, glancing_ratio=ratio))
    batch = add_layouts(make_batch(make_pairs([(2, 3), (1, 1)])), pad=1)
    model = make_model(arch, device="meta", depth=1)
    model.decoder.output_projection.weight = model.decoder.embed_tokens.weight  # `to` untied them
    assert_step_runs(model, batch, step, criterion)


def test_batch_without_a_layout_does_synchronise():
    with pytest.raises((NotImplementedError, RuntimeError), match="nonzero"):
        assert_step_runs(make_model(device="meta"), make_batch(make_pairs()), StepContext(None))


def test_data_loader_builds_the_layouts(data_dir):
    task = make_task(
        data=str(data_dir),
        source_lang="src",
        target_lang="tgt",
        train_subset="train",
        dataset_impl="mmap",
        required_seq_len_multiple=1,
    )
    task = type(task).setup_task(task.cfg)
    task.load_dataset("train")
    for sample in task.get_batch_iterator(task.dataset("train"), max_sentences=5).next_epoch_itr():
        for side, tokens in ("source", "src_tokens"), ("target", "prev_output_tokens"):
            expected = sample["net_input"][tokens].flatten().ne(1).nonzero()[:, 0]
            assert sample[f"{side}_layout"]["token_indices"].equal(expected)
