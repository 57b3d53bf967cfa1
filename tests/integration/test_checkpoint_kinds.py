"""Every kind of checkpoint from fairseq's translation tasks works, or is rejected in one line."""

import json
import shlex
import shutil

import pytest
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.sequence_generator import SequenceGenerator
from fairseq.trainer import Trainer

import checkpoint_helpers
from selfkd_plugin import Translator, registration  # noqa: F401
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.errors import UserError
from selfkd_plugin.export.formats import FORMATS
from selfkd_plugin.workflows.average import average
from selfkd_plugin.workflows.distill import distill
from selfkd_plugin.workflows.export import export

LINES = ["Lo kano videt.", "La kato dormit."]
EMBEDDINGS = "--encoder-embed-dim 16 --decoder-embed-dim 16"
SHAPE = (
    f"{EMBEDDINGS} --encoder-layers 1 --decoder-layers 1 --encoder-ffn-embed-dim 16 "
    "--decoder-ffn-embed-dim 16 --encoder-attention-heads 2 --decoder-attention-heads 2"
)
CONVOLUTIONS = (
    f"{EMBEDDINGS} --decoder-out-embed-dim 16 --encoder-layers [(16,3)] --decoder-layers [(16,3)]"
)
KERNELS = "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
TRANSFORMER = f"--arch transformer {SHAPE}"
ITERATIVE = f"--task translation_lev --criterion nat_loss {SHAPE} --arch"

FLAGS = {
    "transformer": TRANSFORMER,
    "lstm": f"--arch lstm {EMBEDDINGS} --decoder-out-embed-dim 16",
    "fconv": f"--arch fconv {CONVOLUTIONS}",
    "fconv_self_att": f"--arch fconv_self_att {CONVOLUTIONS} --self-attention True",
    "lightconv": f"--arch lightconv {SHAPE} {KERNELS}",
    "transformer_align": f"--arch transformer_align {SHAPE} --alignment-layer 0",
    "adaptive_softmax": f"{TRANSFORMER} --adaptive-softmax-cutoff 100 --criterion adaptive_loss "
    "--ddp-backend legacy_ddp",
    "bart": f"--arch bart_base {SHAPE}",
    "mhplstm": f"--task selfkd_translation --arch selfkd_mhplstm {SHAPE}",
    "hint_nat": f"--task hint_nat_translation --arch hint_nat {SHAPE}",
    "tagged": f"--task selfkd_multilingual_translation --arch selfkd_transformer {SHAPE}",
    "cmlm": f"{ITERATIVE} cmlm_transformer",
    "levenshtein": f"{ITERATIVE} levenshtein_transformer",
    "nonautoregressive": f"{ITERATIVE} nonautoregressive_transformer",
    "insertion": f"{ITERATIVE} insertion_transformer",
    "multilingual": "--task multilingual_translation --lang-pairs src-tgt "
    f"--arch multilingual_transformer {SHAPE}",
    "multi_simple_epoch": "--task translation_multi_simple_epoch --lang-pairs src-tgt "
    f"--encoder-langtok tgt {TRANSFORMER}",
    "mbart": f"--task translation_from_pretrained_bart --langs src,tgt --arch mbart_base {SHAPE}",
}
STANDARD_TRANSFORMERS = ["transformer", "args", "max_positions", "fp16", "hydra"]
OTHER_ARCHITECTURES = ["lstm", "fconv", "fconv_self_att", "lightconv", "transformer_align", "bart"]
DECODABLE = [*STANDARD_TRANSFORMERS, *OTHER_ARCHITECTURES, "adaptive_softmax"]
REJECTED = {
    "cmlm": "cmlm_transformer needs iterative refinement",
    "levenshtein": "levenshtein_transformer needs iterative refinement",
    "nonautoregressive": "nonautoregressive_transformer needs iterative refinement",
    "insertion": "insertion_transformer needs iterative refinement",
    "multilingual": "--task multilingual_translation",
    "multi_simple_epoch": "--task translation_multi_simple_epoch",
    "mbart": "--task translation_from_pretrained_bart",
}


def save_untrained(data, flags, path):
    """Save a new model as fairseq-train does, and return the command's `args`."""
    common = "--optimizer adam --cpu --max-source-positions 48 --max-target-positions 12"
    arguments = [str(data), *shlex.split(f"{common} {flags}")]
    args = options.parse_args_and_arch(options.get_training_parser(), arguments)
    cfg = convert_namespace_to_omegaconf(args)
    torch.manual_seed(1)
    task = tasks.setup_task(cfg.task)
    trainer = Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))
    trainer.consolidate_optimizer()
    trainer.save_checkpoint(str(path), {"train_iterator": {"epoch": 1}})
    return args


@pytest.fixture(scope="module")
def checkpoints(data_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kinds")
    paths = {kind: directory / f"{kind}.pt" for kind in [*FLAGS, *STANDARD_TRANSFORMERS]}
    all_args = {kind: save_untrained(data_dir, flags, paths[kind]) for kind, flags in FLAGS.items()}
    state, args = read_checkpoint(paths["transformer"]), all_args["transformer"]

    half_weights = {name: weight.half() for name, weight in state["model"].items()}
    torch.save(state | {"model": half_weights}, paths["fp16"])

    # fairseq-hydra-train stores the model's settings as a dict, with `_name` and no `arch`.
    settings = vars(state["cfg"]["model"]) | {"_name": "transformer"}
    settings = {name: value for name, value in settings.items() if name not in ("arch", "data")}
    torch.save(state | {"cfg": state["cfg"] | {"model": settings}}, paths["hydra"])

    # Up to fairseq 0.10: `args` and no `cfg`, in torch's legacy format.
    legacy = {key: state[key] for key in ("model", "optimizer_history", "extra_state")}
    torch.save(legacy | {"args": args}, paths["args"], _use_new_zipfile_serialization=False)
    del args.task, args.max_source_positions, args.max_target_positions
    args.max_positions = 48
    torch.save(legacy | {"args": args}, paths["max_positions"])
    return paths


def decode_with_fairseq(paths, sources):
    """Return the best hypothesis of upstream fairseq for each source, with fairseq's loader."""
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([str(path) for path in paths])
    generator = SequenceGenerator(models, task.tgt_dict, 2, 3, 20, unk_penalty=float("inf"))
    inputs = ({"src_tokens": x[None], "src_lengths": torch.tensor([len(x)])} for x in sources)
    return [generator.generate(models, {"net_input": x})[0][0]["tokens"].tolist() for x in inputs]


@pytest.mark.parametrize(
    "kinds", [*DECODABLE, "transformer lstm", "fconv lightconv transformer", "mhplstm lstm"]
)
def test_translate_matches_upstream_fairseq(data_dir, checkpoints, kinds):
    paths = [checkpoints[kind] for kind in kinds.split()]
    translator = Translator(data_dir, paths, beam=2, precision="fp32", batch_size=1, cpu=True)
    sources = [
        translator.engine.encode_pieces(pieces)
        for pieces in translator.engine.load_subwords().encode(LINES)
    ]
    assert translator.engine.generate(sources) == decode_with_fairseq(paths, sources)
    assert all(Translator(data_dir, paths, precision="bf16", cpu=True).engine.generate(sources))


@pytest.mark.parametrize("kind", DECODABLE)
def test_distill_writes_every_pair(data_dir, checkpoints, tmp_path, kind):
    distill(data_dir, checkpoints[kind], tmp_path, beam=1, cpu=True)
    assert len(checkpoint_helpers.load_training_pairs(tmp_path)) == len(
        checkpoint_helpers.load_training_pairs(data_dir)
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", DECODABLE)
def test_export_works_or_names_the_cause(data_dir, checkpoints, tmp_path, kind, format):
    path = checkpoints[kind]
    if kind in OTHER_ARCHITECTURES or (kind == "adaptive_softmax" and format != "fairseq"):
        with pytest.raises(UserError, match=f"not support .*({kind}|--adaptive-softmax-cutoff)"):
            export(data_dir, path, tmp_path, format)
        return
    export(data_dir, path, tmp_path, format)
    search = {"beam": 1, "precision": "fp32", "cpu": True}
    expected = Translator(data_dir, path, **search).translate(LINES)
    assert Translator(tmp_path, **search).translate(LINES) == expected
    for file in tmp_path.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file


@pytest.mark.parametrize(("kind", "cause"), REJECTED.items())
def test_undecodable_checkpoint_is_rejected_by_each_command(
    data_dir, checkpoints, tmp_path, kind, cause
):
    for command, *outputs in [(Translator,), (export, tmp_path / "a"), (distill, tmp_path / "b")]:
        with pytest.raises(UserError, match=f"cannot run .*{kind}.pt: .*{cause}"):
            command(data_dir, checkpoints[kind], *outputs)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("hint_nat", "non-autoregressive"),
        ("tagged", "another source dictionary"),
        ("cmlm", "iterative"),
    ],
)
def test_ensemble_of_incompatible_kinds_is_rejected(data_dir, checkpoints, kind, cause, step):
    with pytest.raises(UserError, match=cause):
        Translator(data_dir, [checkpoints["transformer"], checkpoints[kind]][::step])


@pytest.mark.parametrize("stores_dictionaries", [True, False])
def test_exported_checkpoint_is_rejected_with_another_dictionary(
    data_dir, checkpoints, tmp_path, stores_dictionaries
):
    model = export(data_dir, checkpoints["transformer"], tmp_path / "export") / "model.pt"
    if not stores_dictionaries:  # as selfkd_plugin 0.2.0 exported it
        state = torch.load(model)
        del state["task_state"]
        torch.save(state, model)
    assert all(Translator(data_dir, model).translate(LINES))
    other_data = shutil.copytree(data_dir, tmp_path / "other")
    first_symbol, _ = checkpoint_helpers.swap_dictionary_entries(other_data / "dict.tgt.txt")
    with pytest.raises(UserError, match=f"entry 4 is {first_symbol}"):
        Translator(other_data, model)


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_pair_keeps_its_target_when_the_teacher_reaches_the_length_limit(
    data_dir, checkpoints, tmp_path, caplog, kind
):
    sources = [source for source, _ in checkpoint_helpers.load_training_pairs(data_dir)]
    engine = Translator(data_dir, checkpoints[kind], beam=1, cpu=True).engine
    assert {len(tokens) for tokens in engine.generate(sources)} == {12}  # its target positions
    distill(data_dir, checkpoints[kind], tmp_path, beam=1, cpu=True)
    name = "train.src-tgt.tgt.bin"
    assert (tmp_path / name).read_bytes() == (data_dir / name).read_bytes()
    metadata = json.loads((tmp_path / "distilled.json").read_text())
    assert (metadata["num_original_targets"], metadata["num_pairs"]) == (24, 24)
    assert "24 of 24 pairs keep their original target" in caplog.text


def test_weights_that_mismatch_the_config_give_one_line(data_dir, checkpoints, tmp_path):
    state = read_checkpoint(checkpoints["lstm"])
    del state["model"]["encoder.lstm.weight_ih_l0"]
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"^cannot build the lstm in .*Missing key.*$"):
        Translator(data_dir, tmp_path / "model.pt")


@pytest.mark.parametrize("kind", sorted({*FLAGS, *STANDARD_TRANSFORMERS}))
def test_average_of_each_kind_is_its_mean(checkpoints, tmp_path, kind):
    state = read_checkpoint(checkpoints[kind])
    weights = {name: w.float() for name, w in state["model"].items() if w.is_floating_point()}
    tripled = {name: 3 * weight for name, weight in weights.items()}
    torch.save(state | {"model": state["model"] | tripled}, tmp_path / "tripled.pt")
    average([checkpoints[kind], tmp_path / "tripled.pt"], tmp_path / "mean.pt")
    actual = read_checkpoint(tmp_path / "mean.pt")["model"]
    for name, weight in checkpoint_helpers.drop_unused_weights(weights).items():
        torch.testing.assert_close(actual[name], 2 * weight)


@pytest.mark.parametrize("kinds", [*OTHER_ARCHITECTURES, "adaptive_softmax", "mhplstm lstm"])
def test_teacher_forcing_equals_the_score_of_beam_search(data_dir, checkpoints, kinds):
    paths = [checkpoints[kind] for kind in kinds.split()]
    engine = Translator(data_dir, paths, beam=2, precision="fp32", cpu=True).engine
    sources = engine.encode_text(LINES)
    results = [hypotheses[0] for hypotheses in engine.search_pieces(sources)]
    pairs = [(source, result.pieces) for source, result in zip(sources, results, strict=True)]
    expected = [result.score.log_prob for result in results]
    assert engine.compute_log_probs(pairs) == pytest.approx(expected, abs=1e-2)
