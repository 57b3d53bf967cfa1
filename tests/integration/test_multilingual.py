"""Many directions in one model, from raw text to scores."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import sacrebleu
import torch
from omegaconf import OmegaConf
from torch.testing import assert_close

from checkpoint_helpers import load_weights, parse_hypotheses
from commands import ADAM_FLAGS, PLUGIN_MODEL_FLAGS, USER_DIR_FLAG
from selfkd_plugin import Translator
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.tasks.multilingual import MultilingualConfig, MultilingualTask
from selfkd_plugin.text import corpus_stats, raw
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.export import export
from selfkd_plugin.workflows.translate import translate_splits

TASK_FLAGS = "--task selfkd_multilingual_translation"
LANGUAGE_AWARE_FLAGS = f"{TASK_FLAGS} --language-aware-norm --language-aware-transform"


@pytest.fixture(scope="module")
def multilingual_dir(tmp_path_factory):
    """English with the synthetic language, and a tenth as much with English in capitals."""
    root = tmp_path_factory.mktemp("languages")
    for pair, size in ("src-en", 200), ("en-up", 20):
        write_corpus(root / pair, train=size, valid=4, test=4)
        for file in list((root / pair).glob("*.tgt")):
            file.with_suffix(".up").write_text(file.read_text().upper())
            file.rename(file.with_suffix(".en"))
    splits = (f"--{split}={root}/{{pair}}/{split}" for split in ("train", "valid", "test"))
    flags = "--pairs", "src-en", "en-up", "--vocab-size", "480", "--out", str(root / "data")
    assert main(["prepare", *splits, *flags]) == 0
    return root / "data"


@pytest.fixture(scope="module")
def checkpoint(cli_runner, multilingual_dir):
    flags = f"{LANGUAGE_AWARE_FLAGS} --directions 'en-*' --sampling-temperature 9"
    flags += " --selfkd-warmup-updates 50"
    flags += " --encoder-layers 1 --decoder-layers 2 --batch-size 16 --max-update 150"
    flags += " --encoder-embed-dim 32"
    cli_runner.train(
        multilingual_dir.parent / "run",
        f"{flags} --no-epoch-checkpoints --save-interval 99",
        data=multilingual_dir,
    )
    return multilingual_dir.parent / "run" / "checkpoint_last.pt"


def load_train_split(multilingual_dir, **flags):
    cfg = OmegaConf.merge(MultilingualConfig(), {"data": str(multilingual_dir), **flags})
    cfg.required_seq_len_multiple = 1
    task = MultilingualTask.setup_task(cfg)
    task.training_split = "train"
    task.load_dataset("train")
    return task, task.dataset("train")


@pytest.mark.parametrize("left_pad", [False, True])
def test_batch_mixes_directions_and_prepends_the_target_tag(multilingual_dir, left_pad):
    task, pairs = load_train_split(
        multilingual_dir, left_pad_source=left_pad, left_pad_target=left_pad
    )
    assert len(pairs) == 440
    ids = list(range(0, 440, 7))
    batch, expected = pairs.__getitems__(ids), pairs.collater([pairs[i] for i in ids])
    assert_close(batch, expected)
    texts = (multilingual_dir.parent / "en-up" / "train.en").read_text().splitlines()
    source, target = (
        task.src_dict.string(pairs[200][k], "sentencepiece") for k in ("source", "target")
    )
    assert (source, target) == (f"<2up> {texts[0]}", texts[0].upper())
    tags = Counter(task.src_dict[pairs[i]["source"][0]] for i in range(440))
    assert tags == {"<2en>": 220, "<2src>": 200, "<2up>": 20}


def test_temperature_sampling_sets_direction_sizes_and_resamples_each_epoch(multilingual_dir):
    _, pairs = load_train_split(multilingual_dir, directions="en-*", sampling_temperature=2.0)
    epoch_ids = []
    for epoch in 1, 2:
        pairs.set_epoch(epoch)
        np.random.seed(1)
        epoch_ids.append(pairs.ordered_indices())
    majority_ids = epoch_ids[0][epoch_ids[0] < 200]
    assert (len(majority_ids), len(set(majority_ids)), len(epoch_ids[0])) == (
        167,
        167,
        220,
    )  # sqrt(200) : sqrt(20)
    assert set(epoch_ids[0]) != set(epoch_ids[1])


def test_numbered_split_is_sampled_with_its_direction(multilingual_dir, tmp_path):
    data = shutil.copytree(multilingual_dir, tmp_path / "data")
    for file in multilingual_dir.glob("train.en-up.*"):
        shutil.copy(file, data / file.name.replace("train", "train1"))
    task, _ = load_train_split(data, directions="en-*", sampling_temperature=1e9)
    task.load_dataset("train", combine=True)
    pairs = task.dataset("train")
    tags = Counter(task.src_dict[pairs[i]["source"][0]] for i in pairs.ordered_indices())
    assert tags == {"<2src>": 120, "<2up>": 120}


def test_sampled_run_resumes_exactly_and_validates_by_bleu(cli_runner, multilingual_dir, tmp_path):
    flags = f"{LANGUAGE_AWARE_FLAGS} --sampling-temperature 3 --batch-size 110"
    flags += " --dropout 0.1 --max-update 10"
    flags += """ --eval-bleu --eval-bleu-args '{"max_len_b": 4}' --best-checkpoint-metric bleu"""
    uninterrupted = cli_runner.train(
        tmp_path / "uninterrupted", f"{flags} --save-interval-updates 6", data=multilingual_dir
    )
    assert "valid_bleu" in uninterrupted.get_log_records("valid")[-1]
    for start in "checkpoint1.pt", "checkpoint_2_6.pt":
        (tmp_path / start).mkdir()
        shutil.copy(tmp_path / "uninterrupted" / start, tmp_path / start / "checkpoint_last.pt")
        cli_runner.train(tmp_path / start, flags, data=multilingual_dir)
        assert_close(
            load_weights(tmp_path / start),
            load_weights(tmp_path / "uninterrupted"),
            atol=0,
            rtol=0,
        )


def test_two_ranks_train_with_languages_that_a_batch_lacks(cli_runner, multilingual_dir, tmp_path):
    flags = f"{LANGUAGE_AWARE_FLAGS} --selfkd-warmup-updates 0 --batch-size 1"
    cli_runner.train_distributed(tmp_path / "two", flags, 3, data=multilingual_dir)
    cli_runner.train(
        tmp_path / "one", f"{flags} --update-freq 2 --max-update 3", data=multilingual_dir
    )
    assert_close(
        *(load_weights(tmp_path / name) for name in ("one", "two")),
        atol=1e-4,
        rtol=0,
    )


def test_tag_selects_the_target_language_in_every_command(
    cli_runner, multilingual_dir, checkpoint, tmp_path
):
    lines = (multilingual_dir / "reference.test.en-up.en").read_text().splitlines()
    translator = Translator(multilingual_dir, checkpoint, beam=2, precision="fp32")
    capitals = translator.translate(lines, to="up")
    assert len(capitals) == 4 and all(line.isupper() for line in capitals)
    assert not any(line.isupper() for line in translator.translate(lines, to="src"))
    flags = "-s en -t up --post-process sentencepiece --max-len-a 3 --max-len-b 20 --precision fp32"
    assert (
        parse_hypotheses(
            cli_runner.generate(
                checkpoint, flags, f"{USER_DIR_FLAG} {TASK_FLAGS}", data=multilingual_dir
            )
        )
        == capitals
    )
    (tmp_path / "in").write_text(" ".join(translator.engine.load_subwords().encode(lines)[0]))
    flags = f"{USER_DIR_FLAG} {TASK_FLAGS} {flags} --beam 2 --input {tmp_path / 'in'}"
    result = cli_runner.start("interactive", flags, "--path", checkpoint, data=multilingual_dir)()
    assert result.output.split("D-0\t")[1].split("\t")[1].startswith(capitals[0])


def test_untrained_target_language_is_rejected(cli_runner, multilingual_dir, checkpoint, capsys):
    for flags, fragment in (
        (["--to", "en"], "into en"),
        (["--to", "xx"], "into xx"),
        ([], "missing"),
    ):
        command = [
            "translate",
            str(multilingual_dir),
            "--path",
            str(checkpoint),
            "--input",
            __file__,
        ]
        assert main([*command, *flags]) == 1
        assert f"{fragment}; its target languages are src, up" in capsys.readouterr().err
    result = cli_runner.generate(
        checkpoint, "-t en", f"{USER_DIR_FLAG} {TASK_FLAGS}", data=multilingual_dir, check=False
    )
    result.assert_user_error("only into src, up")
    with pytest.raises(UserError, match="--language-aware-norm"):
        export(multilingual_dir, checkpoint, multilingual_dir.parent / "export")


def test_bilingual_model_on_multilingual_data_requires_its_language_pair(
    cli_runner, multilingual_dir, tmp_path
):
    cli_runner.train(
        tmp_path, "--max-update 1", data=multilingual_dir, check=False
    ).assert_user_error("-s and -t")
    cli_runner.train(tmp_path, "-s up -t en --max-update 1 --selfkd-alpha 0", data=multilingual_dir)
    assert (
        Translator(
            multilingual_dir, tmp_path / "checkpoint_last.pt", target="en"
        ).engine.data_dir.source
        == "up"
    )
    with pytest.raises(UserError, match="only up to en"):
        Translator(multilingual_dir, tmp_path / "checkpoint_last.pt", target="src")
    flags = f"-s src -t en --kd-method word --teacher-path {tmp_path / 'checkpoint_last.pt'}"
    cli_runner.train(
        tmp_path / "student", flags, data=multilingual_dir, check=False
    ).assert_user_error("not src to en")


@pytest.mark.parametrize("format", ["fairseq", "ctranslate2"])
def test_export_preserves_language_tags(cli_runner, multilingual_dir, tmp_path, format):
    cli_runner.train(
        tmp_path,
        f"{TASK_FLAGS} --selfkd-alpha 0 --max-update 2",
        f"{PLUGIN_MODEL_FLAGS} {ADAM_FLAGS}",
        data=multilingual_dir,
    )
    export(multilingual_dir, tmp_path / "checkpoint_last.pt", tmp_path / "export", format)
    translator = Translator(
        multilingual_dir, tmp_path / "checkpoint_last.pt", beam=1, precision="fp32"
    )
    for to in "up", "src", "en":
        exported = Translator(tmp_path / "export", beam=1, precision="fp32", target=to)
        assert exported.translate(["The dog."]) == translator.translate(["The dog."], to=to)


def test_split_is_translated_in_each_direction(multilingual_dir, checkpoint, tmp_path):
    output_paths = translate_splits(multilingual_dir, checkpoint, ["test"], tmp_path)
    assert [file.name for file in output_paths] == ["test.en-src.hyp", "test.en-up.hyp"]
    assert output_paths[1].read_text().isupper()


def test_word_counts_preserve_the_total_of_an_unsegmented_language(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_stats, "MAX_WORD_TYPES", 40)
    monkeypatch.setattr(corpus_stats, "MIN_WORD_TYPES_PER_SIDE", 10)
    for language in "en", "de":
        lines = (" ".join(f"{language}{k}" for k in range(50)) for _ in range(100))
        (tmp_path / f"train.{language}").write_text("\n".join(lines))
        (tmp_path / f"valid.{language}").write_text("a")
    (tmp_path / "train.zh").write_text("\n".join(f"中文{k:03}" for k in range(100)))
    text = raw.RawText.from_pairs(["de-en", "en-zh"], tmp_path / "train", tmp_path / "valid")
    stats, word_counts = corpus_stats.compute_corpus_stats(text.find_splits())
    assert sum(count for word, count in word_counts.items() if "中" in word) == 100
    assert list(stats) == ["valid.de-en", "train.de-en", "train.en-zh"]


def test_opus100_layout_is_prepared_and_scored(corpora_dir, tmp_path, capsys):
    data = tmp_path / "data"
    assert (
        main(["prepare", "--opus100", str(corpora_dir / "opus100_layout"), "--out", str(data)]) == 0
    )
    assert "no valid text for an-en" in capsys.readouterr().err
    assert json.loads((data / "selfkd.json").read_text())["format_version"] == 2
    assert len(load_train_split(data)[1]) == 5 * 2 * 2
    expected = {}
    for system in "first", "second":
        (tmp_path / system).mkdir()
        for file in data.glob("reference.test.*"):
            *_, pair, target = file.name.split(".")
            (source,) = set(pair.split("-")) - {target}
            references = file.read_text().splitlines()
            # The second system scores higher only into Chinese and German.
            is_truncated = (system == "first") == (target in ("zh", "de"))
            lines = [line[: len(line) * 3 // 4] if is_truncated else line for line in references]
            (tmp_path / system / f"test.{source}-{target}.hyp").write_text("\n".join(lines))
            expected[system, source, target] = [
                sacrebleu.corpus_bleu(lines, [references], tokenize=tokenize).score
                for tokenize in ("13a", "zh" if target == "zh" else "13a")
            ]
    systems = [str(tmp_path / system) for system in ("first", "second")]
    assert main(["score", "--ref", str(data), "--json", *systems]) == 0
    scores = json.loads(capsys.readouterr().out)
    rows = {row.pop("label"): row for row in scores["directions"] + scores["summary"]}
    assert [row[0] for row in rows["en-zh"].values()] == expected["first", "en", "zh"]
    assert len(set(expected["first", "en", "zh"])) == 2
    mean_scores = torch.tensor([expected["first", "en", x] for x in ("de", "zh", "br", "te")]).mean(
        0
    )
    assert [x[0] for x in rows["en-xx, mean of de zh br te"].values()] == pytest.approx(
        mean_scores.tolist()
    )
    assert rows["en-xx, win ratio (%)"]["with_own_tokenizer"] == [None, 50]
    assert rows["xx-en, win ratio (%)"]["with_13a"] == [None, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pairs src-en en-src", "names a pair twice"),
        ("--pairs pt-BR-en", "not a pair of two languages"),
        ("--pairs src-en en-fr", "found neither"),
        ("--pairs src-en -s src", "cannot be combined"),
    ],
)
def test_invalid_pairs_are_rejected(multilingual_dir, tmp_path, capsys, flags, message):
    splits = (
        f"--{split}={multilingual_dir.parent}/{{pair}}/{split}" for split in ("train", "valid")
    )
    assert main(["prepare", *flags.split(), *splits, "--out", str(tmp_path / "data")]) == 1
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["language_aware_norm", "language_aware_transform"])
def test_hydra_config_with_language_aware_layers_is_rejected(multilingual_dir, key):
    task, _ = load_train_split(multilingual_dir)
    with pytest.raises(UserError, match=f"model.{key} has no effect"):
        task.build_model(OmegaConf.create({"_name": "selfkd_transformer", key: True}))
