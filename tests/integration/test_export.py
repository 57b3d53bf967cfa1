"""Models that run without the plugin."""

import shutil
import subprocess
import sys

import fairseq
import pytest
import torch

from commands import REPO_ROOT, run_selfkd
from selfkd_plugin import Translator
from selfkd_plugin.errors import UserError
from selfkd_plugin.export.formats import FORMATS
from selfkd_plugin.workflows.export import export

TRANSLATE_WITHOUT_PLUGIN = """
import sys
sys.modules["selfkd_plugin"] = None
from fairseq.models.transformer import TransformerModel
hub = TransformerModel.from_pretrained(sys.argv[1]).eval()
print(*hub.translate(sys.stdin.read().splitlines(), beam=1), sep="\\n")
"""


def load_greedy(*model):
    return Translator(*model, beam=1, precision="fp32")


@pytest.fixture(scope="module")
def sources(demo_run):
    return (demo_run[0] / "synthetic" / "test.src").read_text().splitlines()


@pytest.mark.skipif(fairseq.__version__ == "0.12.2", reason="it needs the plugin on this torch")
def test_fairseq_export_loads_in_a_process_with_no_plugin(model_paths, sources, tmp_path):
    export(*model_paths, tmp_path / "export")
    moved = shutil.move(tmp_path / "export", tmp_path / "moved")
    command = [sys.executable, "-c", TRANSLATE_WITHOUT_PLUGIN, moved]
    process = subprocess.run(
        command, input="\n".join(sources), capture_output=True, text=True, cwd=tmp_path
    )
    assert process.stdout.splitlines() == load_greedy(*model_paths).translate(sources), (
        process.stderr[-2000:]
    )
    assert "last_optimizer_state" not in torch.load(moved / "model.pt")
    for file in moved.iterdir():
        for forbidden in str(tmp_path.parent), str(REPO_ROOT), "selfkd_tr", "user_dir":
            assert forbidden.encode() not in file.read_bytes(), file


@pytest.mark.parametrize("format", FORMATS)
def test_export_translates_multi30k_lines_as_the_plugin_does(
    model_paths, corpora_dir, tmp_path, format
):
    lines = (corpora_dir / "multi30k" / "valid.de").read_text().splitlines()[:100]
    export(*model_paths, tmp_path, format)
    pairs = zip(
        load_greedy(tmp_path).translate(lines),
        load_greedy(*model_paths).translate(lines),
        strict=True,
    )
    assert sum(actual == expected for actual, expected in pairs) >= 99


def test_int8_export_runs_from_the_command_line(model_paths, sources, tmp_path):
    export(*model_paths, tmp_path, "ctranslate2")
    size = (tmp_path / "model.bin").stat().st_size
    run_selfkd(
        "export",
        model_paths[0],
        "--path",
        model_paths[1],
        "--format=ctranslate2",
        "--int8",
        "--out",
        tmp_path,
    )
    assert (tmp_path / "model.bin").stat().st_size < 0.7 * size
    lines = [*sources, "", "</s> <blank>", " ".join(sources * 3).replace(".", "")]
    process = run_selfkd("translate", tmp_path, stdin="\n".join(lines))
    actual, expected = process.stdout.splitlines(), Translator(*model_paths).translate(sources)
    assert (len(actual), actual[100]) == (103, "")
    assert sum(a == b for a, b in zip(actual, expected, strict=False)) >= 97
    assert "line 103 has" in process.stderr
    with pytest.raises(UserError, match="does not support --ema"):
        Translator(tmp_path, ema=True)
    with pytest.raises(UserError, match="translates src to tgt"):
        Translator(tmp_path, source="tgt", target="src")


def test_all_formats_support_architecture_variants_and_external_subwords(
    cli_runner, data_dir, tmp_path
):
    flags = "--encoder-normalize-before --decoder-normalize-before --layernorm-embedding"
    flags += " --encoder-learned-pos --no-scale-embedding --activation-fn gelu --max-update 7"
    cli_runner.train(tmp_path, flags)
    external_dir = shutil.copytree(data_dir, tmp_path / "external_dir")
    (external_dir / "selfkd.json").unlink()
    lines, model = ["Lo kano grando las katas videt."], tmp_path / "checkpoint_last.pt"
    options = {"subword_model": data_dir / "sentencepiece.model"}
    expected = Translator(external_dir, model, beam=1, precision="fp32", **options).translate(lines)
    for format in FORMATS:
        export(external_dir, model, tmp_path / format, format, **options)
        assert load_greedy(tmp_path / format).translate(lines) == expected != [""]
    assert torch.load(tmp_path / "fairseq/model.pt")["cfg"]["bpe"]["_name"] == "sentencepiece"


@pytest.mark.parametrize(
    ("flags", "format", "cause"),
    [
        ("--arch selfkd_mhplstm", "fairseq", "selfkd_mhplstm"),
        ("--decoder-attention-heads 4", "ctranslate2", "--encoder-attention-heads different from"),
        ("--no-token-positional-embeddings", "ctranslate2", "--no-token-positional-embeddings"),
    ],
)
def test_unsupported_model_is_rejected_with_its_flag(
    cli_runner, data_dir, tmp_path, flags, format, cause
):
    cli_runner.train(tmp_path, f"{flags} --max-update 1 --selfkd-alpha 0")
    with pytest.raises(UserError, match=f"--format {format} does not support .*{cause}"):
        export(data_dir, tmp_path / "checkpoint_last.pt", tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_export_rejects_a_nat_model_fairseq_int8_and_a_non_empty_directory(
    demo_run, model_paths, tmp_path
):
    with pytest.raises(UserError, match="hint_nat_tiny"):
        export(model_paths[0], demo_run[0] / "nat" / "model.pt", tmp_path)
    with pytest.raises(UserError, match="does not support --int8"):
        export(*model_paths, tmp_path, int8=True)
    with pytest.raises(UserError, match="not an earlier export"):
        export(*model_paths, model_paths[0])
