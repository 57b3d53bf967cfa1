"""Generation options and raw text through fairseq-generate and fairseq-interactive."""

import shutil

import pytest

from commands import USER_DIR_FLAG
from selfkd_plugin.text.data_directory import DataDirectory

TASK_FLAGS = f"{USER_DIR_FLAG} --task selfkd_translation --precision fp32"


@pytest.fixture(scope="module")
def checkpoint(cli_runner, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("generation")
    cli_runner.train(save_dir, "--max-update 1 --selfkd-alpha 0")
    return save_dir / "checkpoint_last.pt"


@pytest.fixture
def run_interactive(cli_runner, checkpoint, tmp_path):
    def run_command(lines, flags=""):
        (tmp_path / "input").write_text("".join(f"{line}\n" for line in lines), "utf-8")
        files = "--path", checkpoint, "--input", tmp_path / "input"
        return cli_runner.start(
            "interactive", f"{TASK_FLAGS} --beam 2 --max-len-b 6 {flags}", *files
        )()

    return run_command


def get_texts(result, prefix):
    """Return the last column of the S-, T-, H- or D- lines."""
    lines = result.output.split("\n")
    return [line.split("\t")[-1] for line in lines if line.startswith(f"{prefix}-")]


def test_diverse_beam_search_runs_on_several_batches(cli_runner, checkpoint):
    flags = "--diverse-beam-groups 2 --nbest 2 --required-batch-size-multiple 1"
    batched = cli_runner.generate(
        checkpoint, f"{flags} --batch-size 5 --sacrebleu --precision fp32"
    )
    expected = cli_runner.generate(checkpoint, f"{flags} --batch-size 6", base=USER_DIR_FLAG)
    assert len(get_texts(batched, "H")) == 12
    assert sorted(get_texts(batched, "H")) == sorted(get_texts(expected, "H"))
    assert "BLEU = " in batched.output.splitlines()[-1]  # fairseq's own scorer prints BLEU4


def test_replace_unk_needs_no_file_and_no_raw_dataset(cli_runner, checkpoint):
    result = cli_runner.generate(checkpoint, "--unkpen -100 --replace-unk")
    pairs = list(zip(get_texts(result, "S"), get_texts(result, "H"), strict=True))
    assert len(pairs) == 6
    assert all(output and set(output.split()) <= set(source.split()) for source, output in pairs)


def test_replace_unk_copies_unknown_words_from_a_raw_dataset(cli_runner, checkpoint, tmp_path):
    data = shutil.copytree(cli_runner.data_dir, tmp_path / "data")
    (data / "raw.src-tgt.src").write_text("Zyx\nQwv Qwv\n")
    (data / "raw.src-tgt.tgt").write_text("Abc\nDef\n")
    flags = "--dataset-impl raw --gen-subset raw --unkpen -100 --replace-unk --max-len-b 1"
    result = cli_runner.generate(checkpoint, flags, data=data)
    actual = zip(*(get_texts(result, prefix) for prefix in "STH"), strict=True)
    assert sorted(actual) == [("Qwv Qwv", "Def", "Qwv"), ("Zyx", "Abc", "Zyx")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-len 10 --max-len-b 4", "--min-len must be from 0 to --max-len-b (4), got 10"),
        ("--constraints", "fairseq-generate does not support --constraints"),
    ],
)
def test_invalid_option_is_rejected_before_the_checkpoint_is_read(cli_runner, flags, message):
    cli_runner.generate("missing.pt", flags, check=False).assert_user_error(message)


def test_interactive_applies_the_subword_model_to_raw_lines_only(cli_runner, run_interactive):
    subwords = DataDirectory.open(cli_runner.data_dir).subwords()
    line = "Lo kano videt \N{DOG}."
    pieces = " ".join(subwords.encode([line])[0])
    result = run_interactive([line, pieces])
    assert get_texts(result, "S") == [pieces, pieces]
    first, second = get_texts(result, "H")
    assert first == second != subwords.decode(first.split())
    assert get_texts(result, "D") == [subwords.decode(first.split()), first]


def test_interactive_encodes_constraints_and_decodes_bytes_after_post_processing(run_interactive):
    result = run_interactive(["Lo\t\N{DOG}"], "--post-process sentencepiece --constraints")
    assert "<0xF0><0x9F><0x90><0x95>" in get_texts(result, "H")[0]
    assert "\N{DOG}" in get_texts(result, "D")[0]


def test_interactive_prefers_an_explicit_bpe_and_copies_unknown_tokens(run_interactive, tmp_path):
    (tmp_path / "codes").write_text("#version: 0.2\na b\n")
    flags = f"--bpe subword_nmt --bpe-codes '{tmp_path / 'codes'}' --unkpen -100 --replace-unk"
    result = run_interactive(["Ж Ж", "Ж"], flags)
    assert get_texts(result, "S") == ["Ж Ж", "Ж"]
    assert [set(text.split()) for text in get_texts(result, "D")] == [{"Ж"}, {"Ж"}]
