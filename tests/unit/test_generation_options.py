"""Every generation option on every model family: it has its effect, or is rejected by name."""

import shlex
from argparse import Namespace
from dataclasses import fields
from functools import cache

import pytest
import torch
from fairseq import options
from fairseq.data import Dictionary
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models.lstm import LSTMDecoder
from fairseq.models.lstm_lm import LSTMLanguageModel
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY
from fairseq.token_generation_constraints import pack_constraints
from omegaconf import OmegaConf

from factories import VOCAB_SIZE, make_batch, make_model, make_pairs, make_task
from generation_option_cases import (
    COMMAND_EFFECTS,
    EFFECTS,
    NAT_EFFECTS,
    NOT_COMPARABLE,
    REJECTED,
    SAMPLING,
)
from selfkd_plugin.errors import UserError, format_flag_name
from selfkd_plugin.generation.command_line import GenerationCommand

EOS, UNK = 2, 3
PAIRS = make_pairs([(length, 5) for length in (9, 7, 5, 4, 3)])
LANGUAGE_AWARE = {"language_aware_norm": True, "language_aware_transform": True}
# name -> (task, architecture, model flags)
FAMILIES = {
    "transformer": ("selfkd_translation", "selfkd_transformer", {}),
    "mhplstm": ("selfkd_translation", "selfkd_mhplstm", {}),
    "multilingual": ("selfkd_multilingual_translation", "selfkd_transformer", LANGUAGE_AWARE),
    "upstream model": ("selfkd_translation", "transformer", {}),
    "nat": ("hint_nat_translation", "hint_nat", {}),
    "ctc": ("hint_nat_translation", "ctc_nat", {}),
    "dag": ("hint_nat_translation", "dag_nat", {"nat_upsample_factor": 3}),
    "nat, other task": ("selfkd_translation", "hint_nat", {}),
    "upstream task": ("translation", "selfkd_transformer", {}),
    "nat, upstream task": ("translation", "hint_nat", {}),
    "upstream": ("translation", "transformer", {}),
}
AUTOREGRESSIVE = ["transformer", "mhplstm", "multilingual", "upstream model"]
NON_AUTOREGRESSIVE = ["nat", "nat, other task", "ctc", "dag"]
OPTION_NAMES = [field.name for field in fields(GenerationConfig) if field.name != "_name"]


def build_family(family):
    task_name, arch, flags = FAMILIES[family]
    dictionary = make_task().src_dict
    if family == "multilingual":
        symbols, dictionary = dictionary.symbols[4:], Dictionary()
        for symbol in *symbols, "<2a>", "<2b>":
            dictionary.add_symbol(symbol)
    cfg = OmegaConf.structured(TASK_DATACLASS_REGISTRY[task_name])
    if task_name != "translation":
        cfg.merge_with({"precision": "fp32", "fp16": False, "amp": False, "bf16": False})
    task = TASK_REGISTRY[task_name](cfg, dictionary, dictionary)
    model = make_model(arch, depth=1, task=task, dropout=0.3, **flags)
    with torch.no_grad():  # so that sentences end, at different steps
        model.decoder.output_projection.weight[EOS] *= 2.5
    return task, model


@pytest.fixture(scope="module")
def generate(tmp_path_factory, device):
    """Return a function that does what fairseq's commands do, on a miniature model."""
    data = tmp_path_factory.mktemp("options")
    for name in "lm.pt", "dict.txt":
        (data / name).touch()

    def parse_flags(family, flags, is_interactive=False):
        make_parser = options.get_interactive_generation_parser
        parser = make_parser() if is_interactive else options.get_generation_parser()
        flags = f"{data} --task {FAMILIES[family][0]} --path model.pt {flags.format(data=data)}"
        return options.parse_args_and_arch(parser, shlex.split(flags))

    @cache
    def generate_hypotheses(family, flags, max_len_b=12):
        limit = f"--max-len-b {max_len_b}" if max_len_b else ""
        args = parse_flags(family, f"{limit} {flags}", "--constraints" in flags)
        task, model = build_family(family)
        model.to(device).prepare_for_inference_(Namespace(generation=args))
        tag = torch.tensor([VOCAB_SIZE + 1] * (family == "multilingual"), dtype=torch.long)
        batch = make_batch([(torch.cat([tag, source]), target) for source, target in PAIRS], device)
        if family != "upstream":
            batch["id"] += 100  # as in a later batch of a dataset
        extra = {"lm_model": None, "lm_weight": args.lm_weight}
        if args.lm_path:
            extra["lm_model"] = build_language_model(task).to(device)
        generator = task.build_generator([model], args, extra_gen_cls_kwargs=extra)
        prefix = batch["target"][:, : args.prefix_size] if args.prefix_size else None
        constraints = None
        if args.constraints:
            constraints = pack_constraints([[torch.tensor([7, 8])]] * len(PAIRS)).to(device)
        torch.manual_seed(0)
        results = task.inference_step(
            generator, [model], batch, prefix_tokens=prefix, constraints=constraints
        )
        return [summarize_hypothesis(h) for hypotheses in results for h in hypotheses[: args.nbest]]

    generate_hypotheses.parse_flags = parse_flags
    return generate_hypotheses


@pytest.fixture(autouse=True)
def restore_commands(monkeypatch):
    monkeypatch.setattr(TASK_REGISTRY["translation"], "command_line", None, raising=False)
    for task_name in {task_name for task_name, _, _ in FAMILIES.values()} - {"translation"}:
        monkeypatch.setattr(TASK_REGISTRY[task_name], "command", GenerationCommand())


def build_language_model(task):
    torch.manual_seed(2)
    return LSTMLanguageModel(
        LSTMDecoder(task.tgt_dict, 8, 8, 8, encoder_output_units=0, attention=False)
    )


def summarize_hypothesis(hypothesis):
    alignment = hypothesis["alignment"]
    return {
        "tokens": hypothesis["tokens"].tolist(),
        "score": pytest.approx(float(hypothesis["score"]), rel=1e-4),
        "alignment": alignment if isinstance(alignment, list) else [],
    }


def assert_rejected(function, *args, fragment):
    with pytest.raises(UserError) as error:
        function(*args)
    assert fragment in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("name", OPTION_NAMES)
@pytest.mark.parametrize("family", AUTOREGRESSIVE + NON_AUTOREGRESSIVE)
def test_option_has_an_effect_or_is_rejected_by_name(generate, family, name):
    if name in REJECTED:
        flag = format_flag_name(name)
        assert_rejected(generate, family, f"{flag} {REJECTED[name]}", fragment=flag)
        return
    if name in COMMAND_EFFECTS:
        flag, expected = COMMAND_EFFECTS[name]
        assert expected.items() <= vars(generate.parse_flags(family, flag)).items()
        assert not expected.items() <= vars(generate.parse_flags(family, "")).items()
        return
    flag, context = EFFECTS[name]  # a KeyError here is an option that is in none of the tables
    limit = None if context is None else 12
    flags = f"{context or ''} {flag}"
    if family in NON_AUTOREGRESSIVE and name == "beam":  # the search is exact at any width
        assert generate(family, flags) == generate(family, "")
        if family == "dag":  # but for lookahead
            assert generate(family, "--beam 1") != generate(family, "")
    elif family in ("ctc", "dag") and name == "min_len":
        assert_rejected(generate, family, flags, fragment="--min-len")
    elif family in NON_AUTOREGRESSIVE and name not in NAT_EFFECTS:
        # An option that depends on another is rejected through that one.
        dependency = {"sampling_topk": "sampling", "sampling_topp": "sampling"}
        dependency |= {"diverse_beam_strength": "diverse_beam_groups", "lm_weight": "lm_path"}
        fragment = format_flag_name(dependency.get(name, name))
        assert_rejected(generate, family, flags, limit, fragment=fragment)
    else:
        actual = generate(family, flags, limit)
        assert actual != generate(family, context or "", 12)
        if family in ("transformer", "upstream model") and name not in NOT_COMPARABLE:
            assert actual == generate("upstream", flags, limit)


@pytest.mark.parametrize("family", ["upstream task", "nat, upstream task"])
def test_plugin_models_are_checked_under_the_upstream_task(generate, family):
    assert_rejected(
        generate, family, "--iter-decode-max-iter 9", fragment="--iter-decode-max-iter 9"
    )
    assert_rejected(generate, family, "--lenpen 400", fragment="from -10 to 10")
    for flag in "--replace-unk", "--sampling", "--sacrebleu", "--no-seed-provided":
        assert_rejected(generate, family, flag, fragment=flag)
    assert_rejected(generate, family, "--constraints --prefix-size 1", fragment="--prefix-size")


def test_upstream_model_under_the_upstream_task_is_not_checked(generate):
    assert generate("upstream", "--iter-decode-max-iter 9") == generate("upstream", "")


@pytest.mark.parametrize("family", [*AUTOREGRESSIVE, "nat"])
def test_output_lengths_respect_min_len_and_max_len(generate, family):
    for flags in "", "--no-repeat-ngram-size 9" * (family != "nat"):
        hypotheses = generate(family, f"--min-len 4 --max-len-b 5 {flags}")
        assert {len(h["tokens"]) - 1 for h in hypotheses} <= {4, 5}
        hypotheses = generate(family, f"--min-len 9 --max-len-a 0.1 --max-len-b 1 {flags}")
        assert {len(h["tokens"]) - 1 for h in hypotheses} == {9}


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", AUTOREGRESSIVE)
def test_no_ngram_is_repeated(generate, family, size):
    def count_repeats(flags):
        rows = [h["tokens"] for h in generate(family, f"--unkpen -20 --min-len 12 {flags}")]
        ngrams = [[tuple(row[i : i + size]) for i in range(len(row) - size + 1)] for row in rows]
        return sum(len(row) - len(set(row)) for row in ngrams)

    assert count_repeats("") > 0
    assert count_repeats(f"--no-repeat-ngram-size {size}") == 0


@pytest.mark.parametrize("family", AUTOREGRESSIVE)
def test_replace_unk_copies_source_tokens_or_their_translations(generate, family, tmp_path):
    original = generate(family, "--unkpen -20")
    replaced = generate(family, "--unkpen -20 --replace-unk")
    for (source, _), before, after in zip(PAIRS, original, replaced, strict=True):
        pairs = list(zip(before["tokens"], after["tokens"], strict=True))
        assert UNK in before["tokens"]
        assert all(new in source[:-1] if old == UNK else new == old for old, new in pairs)
    path = tmp_path / "alignments.txt"
    path.write_text("\ufeff" + "".join(f"w{i} w0\r\n" for i in range(VOCAB_SIZE)), "utf-8")
    translated = generate(family, f"--unkpen -20 --replace-unk {path}")
    expected = [[4 if token == UNK else token for token in h["tokens"]] for h in original]
    assert [h["tokens"] for h in translated] == expected


@pytest.mark.parametrize(
    "flags",
    [
        f"{SAMPLING} --temperature 0.001 --min-len 9",
        f"{SAMPLING} --temperature 0.001 --sampling-topp 0.5 --max-len-b 2",
        "--prefix-size 9 --print-alignment soft",
        "--prefix-size 9 --diverse-beam-groups 5 --print-alignment",
        "--prefix-size 3 --no-repeat-ngram-size 1",
        "--constraints unordered --print-alignment --beam 1",
        "--beam 47 --nbest 47 --max-len-b 1 --print-alignment",
        "--beam 23 --diversity-rate 1",
        "--min-len 0 --max-len-b 0",
        "--lenpen 10",
        "--lenpen -10",
        "--score-reference --print-alignment",
    ],
)
def test_extreme_options_give_finite_scores(generate, flags):
    hypotheses = generate("transformer", flags)
    assert len(hypotheses) >= len(PAIRS)
    assert all(h["tokens"][-1] == EOS and -1e30 < h["score"].expected <= 0 for h in hypotheses)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("transformer", "--lenpen 400", "--lenpen must be a number from -10 to 10, got 400"),
        ("transformer", "--min-len 10 --max-len-b 4", "from 0 to --max-len-b (4), got 10"),
        ("transformer", "--min-len 2000 --max-len-b 3000", "--min-len must be from 1 to 1023"),
        ("transformer", "--beam 100000000", "--beam must be an integer from 1 to 1000"),
        ("transformer", "--beam 48", "--beam must be from 1 to 47"),
        ("transformer", "--beam 24 --constraints", "--beam must be from 1 to 23"),
        ("transformer", "--beam 2 --nbest 3", "--nbest must be from 1 to 2"),
        ("transformer", "--temperature 0", "--temperature must be a number from 0.001"),
        ("transformer", "--unkpen nan", "--unkpen must be"),
        ("transformer", "--sampling", "--nbest (1) to equal --beam (5)"),
        ("transformer", "--sampling-topk 3", "--sampling-topk 3 requires --sampling"),
        ("transformer", f"{SAMPLING} --sampling-topk 49", "--sampling-topk must be from 1 to 48"),
        ("transformer", f"{SAMPLING} --sampling-topk 3 --sampling-topp 0.5", "cannot be combined"),
        ("transformer", "--constraints --diversity-rate 1", "cannot be combined"),
        ("transformer", "--constraints --max-len-b 1", "no output satisfies the options"),
        ("transformer", "--constraints --prefix-size 1", "interactive does not support --prefix"),
        ("transformer", "--diverse-beam-groups 2", "a divisor of --beam (5), got 2"),
        ("transformer", "--score-reference --lenpen 2", "does not support --lenpen"),
        ("transformer", "--lm-path missing.pt --lm-weight 1", "requires the file missing.pt"),
        ("transformer", "--replace-unk missing.txt", "--replace-unk missing.txt"),
        ("transformer", "--retain-dropout --retain-dropout-modules X", "TransformerDecoder"),
        ("nat", "--iter-decode-max-iter 10", "--iter-decode-max-iter 10"),
        ("nat", "--nat-candidates 100000000", "--nat-candidates must be an integer from 1 to 128"),
        ("nat", "--min-len 2000 --max-len-b 3000", "--min-len must be from 1 to 1023"),
    ],
)
def test_invalid_value_is_rejected_with_its_range(generate, family, flags, message):
    assert_rejected(generate, family, flags, fragment=message)


def test_non_autoregressive_model_in_an_ensemble_is_rejected():
    (task, transformer), (_, nat) = build_family("transformer"), build_family("nat")
    assert_rejected(task.build_generator, [transformer, nat], Namespace(), fragment="ensemble")
