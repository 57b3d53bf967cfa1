"""No output replaces an input, a checkpoint or a data directory's file."""

import os
import shutil

import pytest
import torch

from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.io.outputs import check_output_path


@pytest.fixture
def data_copy(data_dir, tmp_path):
    return shutil.copytree(data_dir, tmp_path / "data")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_input_is_protected_through_links(tmp_path, link):
    source, alias = tmp_path / "source", tmp_path / "alias"
    source.write_text("text\n")
    link(source, alias)
    for output, inputs in (source, [source]), (alias, [None, source]), (source, [alias]):
        with pytest.raises(UserError, match=r"--output .* would replace the input"):
            check_output_path(output, "--output", inputs)


def test_file_on_stdin_is_protected_only_if_it_is_read(tmp_path, monkeypatch):
    (path := tmp_path / "source").write_text("text\n")
    with path.open() as stream:
        monkeypatch.setattr("sys.stdin", stream)
        check_output_path(path, "--output")
        with pytest.raises(UserError, match="on stdin"):
            check_output_path(path, "--output", reads_stdin=True)


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_checkpoint_is_protected_whatever_its_name(tmp_path, is_zip_format):
    path = tmp_path / "weights.txt"
    torch.save({"model": torch.ones(2)}, path, _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(UserError, match="would replace a checkpoint"):
        check_output_path(path, "--output")
    check_output_path(path, "--out", replaces_checkpoint=True)


def test_every_file_of_a_data_directory_is_protected_though_it_is_not_read(data_copy, tmp_path):
    paths = list(data_copy.iterdir())
    assert paths
    for path in paths:
        (alias := tmp_path / path.name).symlink_to(path)
        for output in path, alias:
            with pytest.raises(UserError, match="a file of the data directory"):
                check_output_path(output, "--output")


def test_files_of_fairseq_preprocess_are_protected(data_copy):
    (data_copy / "selfkd.json").unlink()
    (data_copy / "valid.src-tgt.src").write_text("a raw dataset\n")
    for name in "dict.src.txt", "train.src-tgt.tgt.bin", "valid.src-tgt.src", "sentencepiece.model":
        with pytest.raises(UserError, match="a file of the data directory"):
            check_output_path(data_copy / name, "--output")


def test_earlier_translation_in_a_data_directory_may_be_replaced(data_copy):
    for name in "test.hyp", "test.src-tgt.hyp", "hyp.src-tgt.tgt":
        (data_copy / name).write_text("an earlier translation\n")
        check_output_path(data_copy / name, "--output", [data_copy])


def test_prepare_does_not_overwrite_the_references_that_it_reads(data_copy, capsys):
    before = {path.name: path.read_bytes() for path in data_copy.iterdir()}
    splits = f"--train={data_copy}/reference.test", f"--valid={data_copy}/reference.valid"
    assert main(["prepare", "-s=src", "-t=tgt", *splits, "--overwrite", f"--out={data_copy}"]) == 1
    assert "would replace the input" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in data_copy.iterdir()} == before
