"""The digest by which a finished run detects other training data."""

import shutil

import pytest

from selfkd_plugin.training.data_digest import compute_data_digest


@pytest.fixture
def shard_dir(tmp_path):
    (directory := tmp_path / "data").mkdir()
    (directory / "train.de-en.de.idx").write_bytes(bytes(100))
    (directory / "train.de-en.de.bin").write_bytes(bytes(3_000_000))
    return directory


@pytest.mark.parametrize(
    ("suffix", "offset", "byte_count"),
    [("idx", 99, 1), ("bin", 0, 1), ("bin", 2_900_000, 100_000)],
)
def test_digest_detects_a_change_of_equal_size(shard_dir, suffix, offset, byte_count):
    before = compute_data_digest(str(shard_dir), "train")
    with (shard_dir / f"train.de-en.de.{suffix}").open("r+b") as file:
        file.seek(offset)
        file.write(b"x" * byte_count)
    assert compute_data_digest(str(shard_dir), "train") not in (before, None)


def test_digest_is_independent_of_the_path_and_of_other_splits(shard_dir, tmp_path):
    expected = compute_data_digest(str(shard_dir), "train")
    moved = shutil.move(shard_dir, tmp_path / "moved")
    (moved / "valid.de-en.de.bin").write_bytes(b"x")
    (moved / "train_sample.de-en.de.bin").write_bytes(b"x")
    assert expected and compute_data_digest(str(moved), "train") == expected
    assert compute_data_digest(str(shard_dir), "train") is None
