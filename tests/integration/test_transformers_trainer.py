"""`add_self_distillation` in `transformers.Trainer`, against the float64 equations."""

import copy
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from commands import REPO_ROOT
from reference import ReferenceSettings, pair_layers, register_distillation_hook
from selfkd_plugin import add_self_distillation
from selfkd_plugin.errors import UserError

transformers = pytest.importorskip("transformers")

VOCAB_SIZE, PAD, EOS = 40, 1, 2
LENGTHS = (5, 3), (2, 7), (7, 2), (3, 4)
T5_TYPES = "t5", "mt5", "umt5"
LOG_KEYS = {
    "kd_pearson": "pearson",
    "kd_rank": "rank",
    "kd_weight": "weight",
    "kd_grad": "applied",
    "mt_grad": "main",
}


def make_model(model_type, **overrides):
    config = {"d_model": 16, "pad_token_id": PAD, "eos_token_id": EOS}
    config |= {"decoder_start_token_id": EOS}
    if model_type == "fsmt":
        config |= {"src_vocab_size": VOCAB_SIZE, "tgt_vocab_size": VOCAB_SIZE}
    else:
        config |= {"vocab_size": VOCAB_SIZE}
    if model_type in T5_TYPES:
        config |= {"d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2, "dropout_rate": 0.0}
    else:
        config |= {"dropout": 0.0, "attention_dropout": 0.0, "init_std": 0.3}
        for stack in "encoder", "decoder":
            config |= {f"{stack}_layers": 3, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
            config |= {f"{stack}_layerdrop": 0.0}
    torch.manual_seed(1)
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(model_type, **config | overrides)
    )
    for name, parameter in model.named_parameters():
        if "norm" in name:  # Pearson correlation is invariant to a norm with uniform weights
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def make_examples():
    generator = torch.Generator().manual_seed(0)

    def make_sentence(length):
        return F.pad(
            torch.randint(4, VOCAB_SIZE, (length - 1,), generator=generator), (0, 1), value=EOS
        )

    return [{"input_ids": make_sentence(s), "labels": make_sentence(t)} for s, t in LENGTHS]


def collate(examples):
    def pad(key, value):
        return torch.nn.utils.rnn.pad_sequence([x[key] for x in examples], True, value)

    input_ids = pad("input_ids", PAD)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PAD).long(),
        "decoder_input_ids": F.pad(pad("labels", PAD)[:, :-1], (1, 0), value=EOS),
        "labels": pad("labels", -100),
    }


def make_trainer(model, output_directory, compute_loss_func=None, **overrides):
    """With the defaults, one step of SGD subtracts the gradient of all examples."""
    arguments = {
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "max_steps": 1,
        "per_device_train_batch_size": len(LENGTHS),
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(output_directory, **arguments | overrides),
        collate,
        make_examples(),
        make_examples(),
        compute_loss_func=compute_loss_func,
    )


def train_one_step(trainer):
    """Return the gradient that the optimiser receives, as one vector."""
    gradients = []

    class GradientRecorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            gradients.append(flatten_gradients(model.parameters()))

    trainer.add_callback(GradientRecorder)
    trainer.train()
    return gradients[0]


def flatten_gradients(parameters):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    return torch.cat([grad.flatten() for grad in grads]).double()


def compute_reference(model, examples, settings, smoothing=0.0, dropped_layer=None):
    """Return the gradient of the summed loss and the statistics: float64, without padding."""
    # FSMT's causal mask overflows in float64.
    dtype = torch.float32 if model.config.model_type == "fsmt" else torch.float64
    model, totals = copy.deepcopy(model).to(dtype).eval(), Counter()
    parameters = list(model.parameters())
    stacks = model.get_encoder(), model.get_decoder()
    outputs = {}

    def record_output(module, inputs, output):
        hidden_states = output if torch.is_tensor(output) else output[0]
        outputs[module] = hidden_states.flatten(0, 1)  # the batch has one sentence
        hidden_states = outputs[module].view_as(hidden_states)
        return hidden_states if torch.is_tensor(output) else (hidden_states, *output[1:])

    modules = []
    for stack in stacks:
        layers = stack.block if model.config.model_type in T5_TYPES else stack.layers
        modules.append(dict(enumerate(layers, 1)))
        if dropped_layer:
            del layers[dropped_layer - 1], modules[-1][dropped_layer]
        for name in {"layer_norm", "final_layer_norm"} & dict(stack.named_children()).keys():
            modules[-1][max(modules[-1])] = getattr(stack, name)
        for module in modules[-1].values():
            module.register_forward_hook(record_output)
    for example in examples:
        batch = collate([example])
        labels = batch.pop("labels")[0]
        logits = model(**batch, use_cache=False).logits[0]
        selections = settings.encoder_layers, settings.decoder_layers
        for stack_modules, numbers in zip(modules, selections, strict=True):
            states = {number: outputs[module] for number, module in stack_modules.items()}
            for student, teacher in pair_layers(states, numbers, settings.teacher):
                if settings.alpha:
                    register_distillation_hook(student, teacher, settings, totals)
        F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing).backward()
    return flatten_gradients(parameters), totals


def count_tokens(examples):
    return sum(len(example["labels"]) for example in examples)


def measure_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def check_against_reference(model, trainer, settings, tolerance=1e-4, **reference_options):
    examples = make_examples()
    expected, totals = compute_reference(model, examples, settings, **reference_options)
    plain, _ = compute_reference(model, examples, ReferenceSettings(alpha=0), **reference_options)
    actual = train_one_step(trainer) * count_tokens(examples)
    assert measure_error(actual, expected) < tolerance < measure_error(plain, expected) / 4
    logs = trainer.state.log_history[0]
    for key, name in LOG_KEYS.items():
        assert logs[key] == pytest.approx(totals[name] / totals["pairs"], rel=10 * tolerance), key


@pytest.mark.parametrize(
    "model_type", [*T5_TYPES, "bart", "marian", "m2m_100", "mbart", "pegasus", "fsmt"]
)
def test_gradient_and_logs_match_the_reference(model_type, tmp_path):
    model = make_model(model_type)
    trainer = make_trainer(model, tmp_path)
    add_self_distillation(trainer)
    check_against_reference(model, trainer, ReferenceSettings())


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_every_parameter_takes_effect(model_type, tmp_path):
    model = make_model(model_type)
    trainer = make_trainer(model, tmp_path)
    options = {"alpha": 0.5, "beta": 2.0, "teacher": "last", "adaptation": False}
    options |= {"encoder_layers": (1,), "decoder_layers": (1, 2)}
    add_self_distillation(trainer, rank_reduction="sum", **options)
    check_against_reference(model, trainer, ReferenceSettings(reduction="sum", **options))


@pytest.mark.parametrize(("model_type", "use_reentrant"), [("t5", True), ("bart", False)])
def test_gradient_checkpointing_changes_nothing(model_type, use_reentrant, tmp_path):
    model = make_model(model_type)
    trainer = make_trainer(
        model,
        tmp_path,
        activation_checkpointing=True,
        activation_checkpointing_kwargs={"use_reentrant": use_reentrant},
    )
    add_self_distillation(trainer)
    check_against_reference(model, trainer, ReferenceSettings())


def test_layerdrop_pairs_the_layers_that_ran(tmp_path, monkeypatch):
    model = make_model("mbart", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    trainer = make_trainer(model, tmp_path)
    add_self_distillation(trainer, encoder_layers=[2], decoder_layers=[1, 2])
    samples = iter([0.0, 1.0, 1.0] * 2)  # below the LayerDrop probability for layer 1
    monkeypatch.setattr(torch, "rand", lambda shape: torch.tensor(next(samples)))
    check_against_reference(model, trainer, ReferenceSettings(encoder_layers=(2,)), dropped_layer=1)


def compute_token_mean_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits.mT, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    ("model_type", "normalization"),
    [
        ("t5", "model"),
        ("bart", "model"),
        ("t5", "steps"),
        ("bart", "smoothing"),
        ("t5", "function"),
    ],
)
def test_accumulation_scales_both_losses_alike(model_type, normalization, tmp_path):
    model, examples = make_model(model_type), make_examples()
    smoothing = 0.1 if normalization == "smoothing" else 0.0

    def make_accumulating_trainer():
        trainer = make_trainer(
            copy.deepcopy(model),
            tmp_path,
            compute_token_mean_loss if normalization == "function" else None,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            label_smoothing_factor=smoothing,
        )
        trainer.model_accepts_loss_kwargs &= normalization != "steps"
        return trainer

    def compute_batch_gradients(settings):
        batches = examples[:2], examples[2:]
        gradients = [compute_reference(model, x, settings, smoothing)[0] for x in batches]
        return torch.stack(gradients, 1)

    # The factor of each batch's summed loss, from a run without distillation.
    plain = train_one_step(make_accumulating_trainer())
    factors = torch.linalg.lstsq(compute_batch_gradients(ReferenceSettings(alpha=0)), plain)[0]
    trainer = make_accumulating_trainer()
    add_self_distillation(trainer)
    expected = compute_batch_gradients(ReferenceSettings()) @ factors
    assert measure_error(train_one_step(trainer), expected) < 1e-4
    assert measure_error(plain, expected) > 1e-2


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_bf16_autocast_is_close_to_the_reference(model_type, tmp_path):
    model = make_model(model_type, **{"t5": {"feed_forward_proj": "gelu"}, "bart": {}}[model_type])
    trainer = make_trainer(model, tmp_path, bf16=True)
    add_self_distillation(trainer, alpha=10.0, beta=0.1)
    examples = make_examples()
    expected, _ = compute_reference(model, examples, ReferenceSettings(alpha=10.0, beta=0.1))
    plain, _ = compute_reference(model, examples, ReferenceSettings(alpha=0))
    error = measure_error(train_one_step(trainer) * count_tokens(examples), expected)
    assert 1e-3 < error < measure_error(plain, expected) / 4


def test_loss_scaling_scales_distillation_and_overflow_is_not_logged(tmp_path):
    model, examples = make_model("t5").train(), make_examples()
    expected, totals = compute_reference(model, examples, ReferenceSettings())
    trainer = make_trainer(model, tmp_path)
    add_self_distillation(trainer)
    for loss_scale in float("inf"), 1024.0:
        model.zero_grad()
        (trainer.compute_loss(model, collate(examples)) * loss_scale).backward()
    actual = flatten_gradients(model.parameters()) / 1024 * count_tokens(examples)
    assert measure_error(actual, expected) < 1e-4
    trainer.log({"loss": 0.0})
    logged_norm = trainer.state.log_history[0]["mt_grad"]
    assert logged_norm == pytest.approx(totals["main"] / totals["pairs"], rel=1e-3)


@pytest.mark.parametrize(("warmup_steps", "first_step"), [(None, 3), (1, 2)])
def test_warmup_counts_optimizer_steps_across_a_resume(warmup_steps, first_step, tmp_path):
    arguments = {"max_steps": 3, "warmup_steps": 1, "learning_rate": 0.01, "save_steps": 1}
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        trainer = make_trainer(make_model("t5"), tmp_path, save_strategy="steps", **arguments)
        add_self_distillation(trainer, warmup_steps=warmup_steps)
        trainer.train(checkpoint)
        steps = [logs["step"] for logs in trainer.state.log_history if "kd_pearson" in logs]
        assert steps == list(range(first_step, 4))


def test_evaluation_and_the_saved_model_are_plain(tmp_path):
    trainer = make_trainer(make_model("bart"), tmp_path, learning_rate=0.01)
    add_self_distillation(trainer)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    assert not any(module._forward_hooks for module in trainer.model.modules())
    model, loading_info = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(loading_info.values())
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == make_trainer(model, tmp_path).evaluate()["eval_loss"]
    assert not LOG_KEYS.keys() & metrics.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha must be finite and >= 0, got -1"),
        ({"beta": float("nan")}, "beta must be"),
        ({"warmup_steps": 0.1}, "warmup_steps must be an integer, got 0.1"),
        ({"warmup_steps": 1}, "would never distil"),
        ({"teacher": "top"}, "teacher must be 'next' or 'last', got 'top'"),
        (
            {"encoder_layers": [0]},
            r"encoder_layers must be a list of layers from 1 to 3, got \[0\]",
        ),
        ({"decoder_layers": 2}, "decoder_layers must be a list"),
        ({"encoder_layers": [], "decoder_layers": [3]}, "no layer has a layer above it"),
    ],
)
def test_invalid_parameters_are_rejected(options, message, tmp_path):
    trainer = make_trainer(make_model("t5"), tmp_path)
    with pytest.raises(UserError, match=message):
        add_self_distillation(trainer, **options)
        trainer.train()


def test_unsupported_trainers_are_rejected(tmp_path):
    model = make_model("t5")
    with pytest.raises(UserError, match=r"must be a transformers\.Trainer, got T5For"):
        add_self_distillation(model)
    with pytest.raises(UserError, match="does not support the model T5EncoderModel"):
        add_self_distillation(make_trainer(transformers.T5EncoderModel(model.config), tmp_path))
    trainer = make_trainer(make_model("t5"), tmp_path)
    add_self_distillation(trainer)
    with pytest.raises(UserError, match="already called"):
        add_self_distillation(trainer)


def test_import_does_not_need_fairseq():
    code = "import sys; sys.modules['fairseq'] = None; from selfkd_plugin import "
    subprocess.run(
        [sys.executable, "-c", code + "add_self_distillation"], cwd=REPO_ROOT, check=True
    )
