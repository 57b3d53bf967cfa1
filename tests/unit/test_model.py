"""The packed model against fairseq's Transformer."""

from argparse import Namespace

import pytest
import torch
from fairseq.models import ARCH_CONFIG_REGISTRY
from torch.testing import assert_close

from checkpoint_helpers import drop_unused_weights
from factories import ARCHITECTURES, make_batch, make_model, make_pairs
from selfkd_plugin.compat.fairseq_0_12_2 import remove_fastpath_optimizer_state
from selfkd_plugin.errors import UserError
from selfkd_plugin.modules.dropout import Dropout
from selfkd_plugin.modules.initialization import SkipRandomInitialization
from selfkd_plugin.ops import padded_attention
from selfkd_plugin.ops.matmul import linear

FLAGS = [
    {},
    {"pre_norm": True, "share_all_embeddings": True},
    {"encoder_learned_pos": True, "decoder_learned_pos": True, "layernorm_embedding": True},
    {"no_token_positional_embeddings": True, "no_scale_embedding": True, "activation_fn": "gelu"},
    {"decoder_embed_dim": 24, "decoder_output_dim": 8, "decoder_attention_heads": 3},
    {"pre_norm": True, "no_decoder_final_norm": True, "share_decoder_input_output_embed": True},
]


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_same_seed_gives_upstream_weights_in_upstream_order(flags):
    packed, upstream = (make_model(arch, **flags) for arch in ARCHITECTURES)
    assert list(packed.state_dict()) == list(upstream.state_dict())
    assert list(dict(packed.named_parameters())) == list(dict(upstream.named_parameters()))
    assert_close(
        drop_unused_weights(packed.state_dict()),
        drop_unused_weights(upstream.state_dict()),
        atol=0,
        rtol=0,
    )


@pytest.mark.parametrize("max_bmm_key_length", [0, 256], ids=["fused attention", "two products"])
@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_logits_states_attention_and_gradients_match_upstream(
    flags, max_bmm_key_length, device, monkeypatch
):
    monkeypatch.setattr(padded_attention, "MAX_BMM_KEY_LENGTH", max_bmm_key_length)
    batch = make_batch(make_pairs(), device)
    non_pad_mask, results = batch["target"] != 1, []
    for arch in ARCHITECTURES:
        model = make_model(arch, device, **flags)
        logits, extra = model(**batch["net_input"])
        logits[non_pad_mask].square().mean().backward()
        source = batch["net_input"]["src_tokens"]
        encoder = model.encoder(source, return_all_hiddens=True)["encoder_states"]
        states = [state[non_pad_mask.T] for state in extra["inner_states"]]
        states += [state[source.T != 1] for state in encoder]
        gradients = [p.grad for p in model.parameters()]
        results.append((logits[non_pad_mask], extra["attn"][0][non_pad_mask], states, gradients))
    assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", (6, 6, 512, 2048, 8, False, 0.1)),
        ("_tiny", (4, 4, 128, 256, 4, False, 0.1)),
        ("_iwslt_de_en", (6, 6, 512, 1024, 4, False, 0.1)),
        ("_wmt_en_de", (6, 6, 512, 2048, 8, False, 0.1)),
        ("_shallow", (3, 3, 512, 2048, 8, False, 0.1)),
        ("_deep12", (12, 6, 512, 2048, 8, True, 0.1)),
        ("_deep18", (18, 6, 512, 2048, 8, True, 0.1)),
        ("_big", (6, 6, 1024, 4096, 16, False, 0.3)),
    ],
)
def test_architecture_has_its_documented_sizes(suffix, expected):
    args = Namespace()
    ARCH_CONFIG_REGISTRY[f"selfkd_transformer{suffix}"](args)
    for stack in "encoder", "decoder":
        names = "embed_dim", "ffn_embed_dim", "attention_heads", "normalize_before"
        shape = [getattr(args, f"{stack}_{name}") for name in names]
        assert (args.encoder_layers, args.decoder_layers, *shape, args.dropout) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quant_noise_pq": 0.1}, "do not support --quant-noise-pq"),
        ({"arch": "hint_nat", "decoder_embed_dim": 8}, r"equal --decoder-embed-dim \(8\)"),
        ({"arch": "hint_nat", "no_token_positional_embeddings": True}, "--no-token-positional"),
        ({"cross_self_attention": True}, "do not support --cross-self-attention"),
        (
            {"encoder_attention_heads": 3},
            r"\(16\) must be a multiple of --encoder-attention-heads \(3\)",
        ),
    ],
)
def test_unsupported_config_raises_user_error(flags, message):
    with pytest.raises(UserError, match=message):
        make_model(**flags)


def test_fastpath_weights_are_removed_on_load():
    weights = make_model("transformer", seed=2).state_dict()
    fastpath_weights = {
        f"encoder.layers.1.{name}": torch.zeros(1) for name in ("in_proj_bias", "fc1_weight")
    }
    model = make_model()
    model.load_state_dict({**weights, **fastpath_weights})
    assert_close(drop_unused_weights(model.state_dict()), drop_unused_weights(weights))


@pytest.mark.parametrize("flat", [False, True])
def test_fastpath_entries_are_removed_from_optimizer_state(flat):
    sizes = {"weight": 1, "encoder.layers.0.fc1_bias": 2, "bias": 1}
    moments = [torch.arange(4.0)] if flat else torch.arange(4.0).split([*sizes.values()])
    optimizer = {
        "param_groups": [{"params": list(range(len(moments)))}],
        "state": {k: {"step": 5, "exp_avg": moment} for k, moment in enumerate(moments)},
    }
    state = {
        "model": {k: torch.zeros(n) for k, n in sizes.items()},
        "last_optimizer_state": optimizer,
    }
    remove_fastpath_optimizer_state(state, torch.nn.Linear(1, 1))
    remaining = [optimizer["state"][k]["exp_avg"] for k in optimizer["param_groups"][0]["params"]]
    assert torch.cat(remaining).tolist() == [0, 3]


@pytest.mark.parametrize("rate", [0.1, 0.3])
@pytest.mark.parametrize("with_residual", [False, True])
def test_dropout_has_the_expected_rate_scale_and_gradient(rate, with_residual, device):
    x = torch.ones(999, 201, device=device, requires_grad=True)
    residual = torch.full_like(x, 5, requires_grad=True) if with_residual else None
    y = Dropout(rate)(x, residual) - 5 * with_residual
    grad_output = torch.randn_like(y)
    y.backward(grad_output)
    dropped = y.detach() == 0
    assert float(dropped.float().mean()) == pytest.approx(rate, abs=0.004)
    assert float((dropped[:, 1:] & dropped[:, :-1]).float().mean()) == pytest.approx(rate**2, 0.1)
    assert_close(y[~dropped], torch.full_like(y[~dropped], 1 / (1 - rate)), atol=1e-4, rtol=0)
    assert_close(x.grad, grad_output * y)
    assert residual is None or torch.equal(residual.grad, grad_output)


@pytest.mark.parametrize("row_count", [1, 4, 17, 50])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_matches_torch_for_any_row_count(row_count, with_bias, device):
    shapes = [(row_count, 5), (7, 5), (7,)][: 2 + with_bias]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    outputs = [function(*inputs) for function in (linear, torch.nn.functional.linear)]
    assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in outputs))


def test_dropout_is_seeded_and_disabled_in_eval_mode(device):
    x, dropout = torch.ones(64, 64, device=device), Dropout(0.5)
    torch.manual_seed(3)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(3)
    assert torch.equal(dropout(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(dropout.eval()(x), x)


def test_mode_and_update_count_reach_every_submodule():
    class UpdateCounter(torch.nn.Module):
        def set_num_updates(self, num_updates):
            self.num_updates = num_updates

    model = make_model()
    model.decoder.layers[1].counter = counter = UpdateCounter().eval()
    model.train().set_num_updates(7)
    assert counter.training and counter.num_updates == 7
    assert not any(module.training for module in model.eval().modules())


def test_model_for_a_checkpoint_draws_no_random_numbers():
    torch.manual_seed(1)
    state = torch.get_rng_state()
    with SkipRandomInitialization():
        model = make_model(seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    expected = make_model(seed=2).state_dict()
    model.load_state_dict(expected)
    assert_close(model.state_dict(), expected)
