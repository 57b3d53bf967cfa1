"""`selfkd finetune`, on the trained miniature models of tests/fixtures."""

import copy
import json
import shlex
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import options

from checkpoint_helpers import unpack_stored_models
from commands import USER_DIR_FLAG
from selfkd_plugin import Translator
from selfkd_plugin.checkpoint.files import get_ema_state_dict, read_checkpoint
from selfkd_plugin.checkpoint.pruning import prune_layers, select_layer_indices
from selfkd_plugin.checkpoint.settings import get_config_group, get_model_settings
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.inference.fairseq_engine import FairseqEngine
from selfkd_plugin.inference.subword_engine import SearchResult
from selfkd_plugin.text.binarized_corpus import SideDecoder
from selfkd_plugin.text.data_directory import DataDirectory
from selfkd_plugin.workflows.finetune import run
from selfkd_plugin.workflows.finetune.flags import build_model_flags, choose_schedule
from selfkd_plugin.workflows.finetune.pretrained import PretrainedModel
from selfkd_plugin.workflows.score import score

LAST = "checkpoints/{}/checkpoint_last.pt"
AVERAGE = "data --path checkpoints/average.pt"
FAST = "--precision fp32 --save-interval-updates 5"


@pytest.fixture(autouse=True)
def set_up_run(tmp_path, monkeypatch, cli_runner):
    """Unpack the models, write a corpus whose targets have a new prefix, and fork fairseq-train."""
    unpack_stored_models(tmp_path)
    monkeypatch.chdir(tmp_path)
    pairs = zip(read_lines("text/train.src"), read_lines("text/train.tgt"), strict=True)
    prefix = "The young bird"
    Path("new.tsv").write_text("".join(f"{s}\t{prefix} {t}\n" for s, t in pairs), "utf-8")

    def run_forked(arguments, max_update, log_path):
        data, *flags = arguments
        for name in "--finetune-from-model", "--save-dir":
            index = flags.index(name) + 1
            flags[index] = str(Path(flags[index]).resolve())
        flags += [*shlex.split(USER_DIR_FLAG), "--max-update", str(max_update)]
        cli_runner.start("train", shlex.join(flags), data=data)()

    monkeypatch.setattr(run, "run_fairseq_train", run_forked)


def read_lines(path):
    return Path(path).read_text("utf-8").splitlines()


def run_finetune(arguments, flags="--max-update 2", out="out"):
    command = ["finetune", *shlex.split(arguments), "--cpu", "--out", out]
    return main([*command, f"--flags={FAST} {flags}"])


def read_result():
    return json.loads(Path("out/finetune.json").read_text())["result"]


def assert_equal_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


def test_finetuning_improves_resumes_and_rejects_other_inputs(monkeypatch, capsys):
    arguments, flags = f"{AVERAGE} --train new.tsv", "--max-update 40 --lr 0.01"
    assert run_finetune(arguments, flags) == 0
    table, result = capsys.readouterr().out, read_result()
    assert result["num_updates"] > 0
    assert result["after"]["valid"]["BLEU"] > result["before"]["valid"]["BLEU"]
    sources = read_lines("out/reference.valid.src")
    assert len(sources) == 40  # a tenth of the corpus
    translators = {"before": Translator("data", AVERAGE.split()[-1]), "after": Translator("out")}
    for stage, translator in translators.items():
        Path("hyp").write_text("\n".join(translator.translate(sources)) + "\n", "utf-8")
        (expected,) = score("out/reference.valid.tgt", ["hyp"])
        assert result[stage]["valid"] == pytest.approx(
            {"BLEU": expected.bleu, "chrF": expected.chrf}
        )
        assert f"{expected.chrf:.2f}" in table
    assert main(shlex.split("export out --path out/model.pt --format fairseq --out shipped")) == 0

    run_forked = run.run_fairseq_train

    def run_interrupted(arguments, max_update, log_path):
        run_forked(arguments, 15, log_path)
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "run_fairseq_train", run_interrupted)
    assert run_finetune(arguments, flags, "resumed") == 130
    assert run_finetune(arguments, flags) == 0  # a finished run does not train
    assert capsys.readouterr().out == table
    for other_arguments, other_flags, expected in [
        (arguments, "--max-update 40 --lr 0.02", "--flags"),
        (f"data --path {LAST.format('adam')} --train new.tsv", flags, "--path"),
        (f"{AVERAGE} --train text/train", flags, "train text"),
    ]:
        assert run_finetune(other_arguments, other_flags, "resumed") == 1
        error = capsys.readouterr().err.splitlines()[-1]
        assert expected in error
        assert error.endswith("choose another --out")
    monkeypatch.setattr(run, "run_fairseq_train", run_forked)
    assert run_finetune(arguments, flags, "resumed") == 0
    assert len(read_checkpoint("resumed/checkpoints/checkpoint_last.pt")["optimizer_history"]) > 1
    assert_equal_weights(*(read_checkpoint(f"{d}/model.pt")["model"] for d in ("resumed", "out")))


def test_worse_model_is_replaced_by_the_original_and_mix_adds_original_pairs(capsys):
    path = LAST.format("adam")
    Path("few.tsv").write_text("\n".join(read_lines("new.tsv")[:50]), "utf-8")
    arguments = f"data --path {path} --ema --train few.tsv --valid text/valid --mix 2"
    assert run_finetune(arguments, "--max-update 3 --lr 1 --warmup-updates 1") == 0
    output, result = capsys.readouterr(), read_result()
    assert "keeps the initial weights" in output.err
    assert "original valid" in output.out
    assert (result["num_updates"], result["after"]) == (0, result["before"])
    expected = get_ema_state_dict(read_checkpoint(path), path)
    assert_equal_weights(read_checkpoint("out/model.pt")["model"], expected)
    assert "fine-tuning on 150 pairs" in output.err


@pytest.mark.parametrize(
    "arguments",
    [
        "export-fairseq --decoder-layers 1 --train new.tsv --tag new",
        f"data-multi --path {LAST.format('multi')} -s src -t tgt --train new.tsv",
        f"data-distilled --path {LAST.format('nat')} --train new.tsv",
    ],
    ids=["shallower-export", "multilingual", "nat"],
)
def test_model_family_trains_and_translates(arguments):
    assert run_finetune(f"{arguments} --valid-size 4") == 0
    assert len(Translator("out").translate(read_lines("input.src"))) == 10
    state = read_checkpoint("out/checkpoints/checkpoint_last.pt")
    assert state["optimizer_history"][-1]["num_updates"] == 2
    if "--decoder-layers" in arguments:
        settings = get_model_settings(read_checkpoint("out/model.pt"))
        assert (settings["encoder_layers"], settings["decoder_layers"]) == (2, 1)


@pytest.mark.parametrize("arch", ["ctc_nat", "dag_nat"])
def test_lattice_model_keeps_its_settings(arch, cli_runner):
    flags = (
        f"{USER_DIR_FLAG} --task hint_nat_translation --arch {arch}_tiny --criterion {arch}_loss "
        "--hint-hidden-weight 0 --hint-alignment-weight 0 --nat-upsample-factor 3 --precision fp32 "
        "--encoder-layers 1 --decoder-layers 2 --optimizer adam --max-tokens 100 --max-update 1 "
        "--disable-validation --num-workers 0"
    )
    save_dir = Path(arch).resolve()
    cli_runner.start("train", flags, "--save-dir", save_dir, data=Path("data").resolve())()
    path = save_dir / "checkpoint_last.pt"
    assert run_finetune(f"data --path {path} --train new.tsv --valid-size 2", "--mu 1") == 0
    original, adapted = map(read_checkpoint, (path, "out/checkpoints/checkpoint_last.pt"))
    assert get_model_settings(adapted) == get_model_settings(original)


def test_max_epoch_sets_the_length_and_saves_the_final_epoch():
    Path("few.tsv").write_text("\n".join(read_lines("new.tsv")[:10]), "utf-8")
    assert run_finetune(f"{AVERAGE} --train few.tsv", "--max-epoch 3") == 0
    state = read_checkpoint("out/checkpoints/checkpoint_last.pt")
    assert state["optimizer_history"][-1]["num_updates"] == 6  # batches of 8 pairs and of 1


@pytest.mark.parametrize("has_manifest", [True, False])
def test_moses_model_gets_each_text_tokenized_once(has_manifest, monkeypatch):
    manifest_path, arguments = Path("data/selfkd.json"), f"{AVERAGE} --train few.tsv --mix 1"
    manifest = json.loads(manifest_path.read_text())
    manifest["settings"]["moses"] = True
    manifest_path.write_text(json.dumps(manifest))
    if not has_manifest:
        manifest_path.unlink()
        arguments += " --subword-model data/sentencepiece.model --moses"
    Path("few.tsv").write_text("Lo kano, la kata.\tThe dog, the cat.\nLo viro.\tThe man.\n")
    Path("valid.tsv").write_text("La kata, lo kano.\tThe cat, the dog.\n")
    model_inputs = set()

    def copy_sources(engine, sources):
        model_inputs.update(map(engine.load_subwords().decode, sources))
        return [[SearchResult(list(source), None)] for source in sources]

    monkeypatch.setattr(FairseqEngine, "search_pieces", copy_sources)
    assert run_finetune(f"{arguments} --valid valid.tsv") == 0
    assert model_inputs == {"La kata , lo kano .", *read_lines("data/reference.valid.src")}
    train = SideDecoder(DataDirectory.open("out"), "train", "target")
    assert train.decode(0) == "The dog , the cat ."
    assert Translator("out").engine.uses_moses


def test_stock_lstm_trains_and_cannot_be_pruned(cli_runner, capsys):
    flags = (
        "--arch lstm --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 12 "
        "--encoder-bidirectional --optimizer adam --max-tokens 600 --max-update 1 --num-workers 0"
    )
    save_dir = Path("lstm").resolve()
    cli_runner.start("train", flags, "--save-dir", save_dir, data=Path("data").resolve())()
    arguments = "data --path lstm/checkpoint_last.pt --train new.tsv --valid-size 2"
    assert run_finetune(f"{arguments} --encoder-layers 1") == 1
    assert "is not a Transformer" in capsys.readouterr().err
    assert run_finetune(arguments) == 0


@pytest.mark.parametrize("name", ["adam", "muon", "mhplstm", "multi", "nat"])
def test_model_flags_reproduce_the_checkpoint_settings(name):
    state = read_checkpoint(LAST.format(name))
    state["cfg"]["task"]["left_pad_source"] = False
    flags = ["data", *build_model_flags(state, name)]
    parsed = options.parse_args_and_arch(options.get_training_parser(), flags)
    assert get_model_settings({"args": parsed}) == get_model_settings(state)
    assert parsed.task == get_config_group(state, "task")["_name"]
    assert parsed.criterion == get_config_group(state, "criterion")["_name"]
    assert (parsed.dropout, parsed.left_pad_source) == (0, False)


@pytest.mark.parametrize(
    ("arguments", "flags", "expected"),
    [
        ("export-ctranslate2", "", "--path"),
        (f"{AVERAGE}:{LAST.format('adam')}", "", "ensemble"),
        (
            f"{AVERAGE} --decoder-layers 3",
            "",
            "--decoder-layers must be from 1 to the checkpoint's 2",
        ),
        (f"{AVERAGE} -s tgt -t src", "", "translates src to tgt"),
        (f"{AVERAGE} --mix 0", "", "--mix must be > 0"),
        ("export-fairseq --mix 1", "", "original training data"),
        (f"data-multi --path {LAST.format('multi')}", "", "-s and -t"),
        (AVERAGE, "--save-dir=x", "--save-dir"),
        (AVERAGE, "--max-update many", "--max-update"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(arguments, flags, expected, capsys):
    assert run_finetune(f"{arguments} --train new.tsv", flags) == 1
    assert expected in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out").exists()


@pytest.mark.parametrize("out", ["data", "checkpoints", "export-fairseq", "text", "data-nmt"])
def test_existing_directory_is_left_unchanged(out, capsys):
    def read_files():
        return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}

    expected = read_files()
    assert run_finetune(f"{AVERAGE} --train new.tsv", out=out) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert read_files() == expected


def test_failed_start_accepts_corrected_flags(monkeypatch, capsys):
    def raise_error(*_):
        raise UserError("fairseq-train failed")

    with monkeypatch.context() as patch:
        patch.setattr(run, "run_fairseq_train", raise_error)
        assert run_finetune(f"{AVERAGE} --train new.tsv", "--no-such-flag") == 1
        assert run_finetune(f"{AVERAGE} --train new.tsv --valid-size 4") == 1
    assert capsys.readouterr().err.count("error: fairseq-train failed") == 2
    assert len(read_lines("out/reference.valid.src")) == 4


@pytest.mark.parametrize(
    ("depth", "count", "expected"),
    [(6, 1, [0]), (6, 2, [0, 5]), (12, 4, [0, 4, 7, 11]), (3, 3, [0, 1, 2])],
)
def test_layers_are_evenly_spaced(depth, count, expected):
    assert select_layer_indices(depth, count) == expected


@pytest.mark.parametrize(
    "config", [Namespace(decoder_layers=12), {"decoder_layers": 12}, {"decoder": {"layers": 12}}]
)
def test_pruning_renumbers_the_layers_and_updates_the_config(config):
    weights = {f"decoder.layers.{index}.fc1.bias": index for index in range(12)}
    state = {"cfg": {"model": copy.deepcopy(config)}, "model": weights | {"encoder.layers.5.x": -1}}
    assert prune_layers(state, "decoder", 2)
    expected = {"decoder.layers.0.fc1.bias": 0, "decoder.layers.1.fc1.bias": 11}
    assert state["model"] == expected | {"encoder.layers.5.x": -1}
    assert get_model_settings(state) == {"decoder_layers": 2}


def test_schedule_follows_the_width_and_the_corpus():
    state, _ = PretrainedModel("export-fairseq").build_initial_state({})
    state["cfg"]["model"]["decoder_embed_dim"] = 512
    small, large = (choose_schedule(state, count) for count in (50_000, 50_000_000))
    assert (small.learning_rate, small.max_tokens, small.validation_interval) == (1e-4, 1000, 50)
    assert (large.max_tokens, large.validation_interval) == (4096, 1000)
    assert small.optimizer == "adam"
    muon_state, _ = PretrainedModel("data", LAST.format("muon")).build_initial_state({})
    assert choose_schedule(muon_state, 50_000).optimizer == "muon"
