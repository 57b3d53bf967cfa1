import pytest

from selfkd_plugin.errors import UserError
from selfkd_plugin.text.data_directory import DataDirectory


@pytest.fixture
def fairseq_dir(tmp_path):
    for name in ("dict.de.txt", "dict.en.txt", "train.de-en.de.idx", "preprocess.log"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("languages", "expected"),
    [({}, ("de", "en")), ({"target": "en"}, ("de", "en")), ({"source": "en"}, ("en", "de"))],
)
def test_languages_are_inferred_from_file_names(fairseq_dir, languages, expected):
    directory = DataDirectory.open(fairseq_dir, **languages)
    assert (directory.source, directory.target) == expected


def test_ambiguous_languages_require_flags(fairseq_dir):
    (fairseq_dir / "train.fr-en.fr.idx").touch()
    with pytest.raises(UserError, match="de-en, fr-en; pass -s and -t"):
        DataDirectory.open(fairseq_dir)
    with pytest.raises(UserError, match=r"no dictionary dict\.fr\.txt"):
        DataDirectory.open(fairseq_dir, "fr")


def test_directory_without_manifest_requires_a_subword_model(fairseq_dir):
    with pytest.raises(UserError, match="--subword-model"):
        DataDirectory.open(fairseq_dir).subwords()
    (fairseq_dir / "codes").write_text("#version: 0.2\na b\n")
    subwords = DataDirectory.open(fairseq_dir, subword_model=fairseq_dir / "codes").subwords()
    assert subwords.encode(["abc"]) == [["ab@@", "c"]]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [('{"format_version": 3}', "version 3.*upgrade"), ('{"format', "damaged"), ("[]", "damaged")],
)
def test_invalid_manifest_is_rejected(fairseq_dir, manifest, message):
    (fairseq_dir / "selfkd.json").write_text(manifest)
    with pytest.raises(UserError, match=message):
        DataDirectory.open(fairseq_dir)
