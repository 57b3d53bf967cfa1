"""A file argument that is given twice is used or rejected."""

import pytest

from selfkd_plugin.cli.main import build_parser, main


def parse_arguments(text):
    return build_parser().parse_args(text.split())


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("prepare", "--valid --test --opus100 --out"),
        ("experiment", "--valid --test --out --comet --data"),
        ("demo", "--valid --out"),
        ("translate", "--path --teacher-path --input --output --subword-model --shortlist"),
        ("shortlist", "--out"),
        ("score", "--src"),
        ("average", "--out"),
        ("distill", "--path --out --input --teacher-data"),
        ("finetune", "--path --valid --test --out"),
        ("rescore", "--path --output"),
        ("report", "--comet"),
        ("bert-teacher", "--model --out --subword-model"),
        ("export", "--path --out"),
        ("analyze hints", "--teacher-path --out"),
    ],
)
def test_second_file_is_rejected_by_name(capsys, command, flags):
    for flag in flags.split():
        with pytest.raises(SystemExit, match="2"):
            parse_arguments(f"{command} {flag} first {flag}=second")
        (line,) = capsys.readouterr().err.splitlines()
        assert f"{flag}: given twice, as first and second" in line


def test_repeated_list_is_extended_and_repeated_setting_is_overridden():
    args = parse_arguments(
        "prepare --pairs a-b --pairs c-d e-f --out x --out x --vocab-size 400 --vocab-size 500"
    )
    assert (args.pairs, args.out.name, args.vocab_size) == (["a-b", "c-d", "e-f"], "x", 500)


def test_repeated_training_flags_are_all_passed_in_order(data_dir, tmp_path, capsys):
    splits = (f"--{split}={data_dir.parent / split}" for split in ("train", "valid"))
    command = ["experiment", "-s=src", "-t=tgt", *splits, f"--out={tmp_path}", "--cpu", "--dry-run"]
    assert main([*command, "--flags=--lr 1 --dropout 0.5", "--flags=--lr 2"]) == 0
    assert "--lr 1 --dropout 0.5 --lr 2 " in capsys.readouterr().out
