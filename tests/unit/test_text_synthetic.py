from selfkd_plugin.text.synthetic import write_corpus


def generate_corpus(directory, seed=1):
    write_corpus(directory, seed, train=500, valid=40, test=30)
    return {path.name: path.read_text().splitlines() for path in directory.iterdir()}


def test_splits_have_their_sizes_and_share_no_sentence(tmp_path):
    files = generate_corpus(tmp_path)
    for language in ("src", "tgt"):
        splits = [files[f"{split}.{language}"] for split in ("train", "valid", "test")]
        assert list(map(len, splits)) == [500, 40, 30]
        assert len(set().union(*splits)) == 570


def test_corpus_is_determined_by_the_seed(tmp_path):
    assert (
        generate_corpus(tmp_path / "a")
        == generate_corpus(tmp_path / "b")
        != generate_corpus(tmp_path / "c", seed=2)
    )


def test_final_verb_agrees_with_the_subject_and_moves_in_english(tmp_path):
    files = generate_corpus(tmp_path)
    assert len(files["train.src"]) == 500
    for source, target in zip(files["train.src"], files["train.tgt"], strict=True):
        assert source.endswith("en.") == source.startswith(("Los ", "Las "))
        assert source.endswith("videt.") == (" sees the " in target)
