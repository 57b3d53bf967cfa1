"""Raw text through a trained model."""

import logging
import shutil

import pytest
import sentencepiece
import torch
from fairseq import options
from fairseq_cli import preprocess

import checkpoint_helpers
from commands import ADAM_FLAGS, UPSTREAM_MODEL_FLAGS, run_selfkd
from selfkd_plugin import Translator
from selfkd_plugin.checkpoint.files import read_checkpoint
from selfkd_plugin.errors import UserError


@pytest.fixture(scope="module")
def demo_dir(demo_run):
    return demo_run[0]


@pytest.fixture(scope="module")
def load_translator(demo_dir, device):
    def build_translator(path=demo_dir / "model.pt", data=demo_dir / "data", **settings):
        return Translator(data, path, precision="fp32", cpu=device.type == "cpu", **settings)

    return build_translator


@pytest.fixture(scope="module")
def sources(demo_dir):
    return (demo_dir / "synthetic" / "test.src").read_text().splitlines()


def test_blank_lines_and_control_characters_keep_the_line_alignment(
    demo_dir, load_translator, sources
):
    first, second = load_translator().translate(sources[:2])
    noisy_line = sources[1].replace(" ", "\u2028", 1).replace(" ", "\0\t\x85\r", 1)
    text = f"\ufeff{sources[0]} \r\n\n \n{noisy_line}\n</s> <unk> user@@host 5 € ½"
    process = run_selfkd(
        "translate",
        demo_dir / "data",
        "--path",
        demo_dir / "model.pt",
        "--precision",
        "fp32",
        stdin=text,
    )
    assert process.stdout.split("\n")[:4] == [first, "", "", second]
    assert process.stdout.count("\n") == 5


def test_order_and_text_do_not_depend_on_the_batch_size(load_translator, sources):
    assert len({len(line.split()) for line in sources[:40]}) > 3
    expected = load_translator(batch_size=64).translate(sources[:40])
    assert load_translator(batch_size=1).translate(sources[:40]) == expected
    assert load_translator().translate(reversed(sources[:40])) == expected[::-1]


def test_parallel_batches_give_the_text_and_scores_of_one_thread(load_translator, sources):
    translator, thread_count, results = load_translator(batch_size=4), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            outputs = translator.translate(sources[:24])
            scores = [scored.score for scored in translator.rescore(sources[:24], outputs)]
            results.append((outputs, scores))
    finally:
        torch.set_num_threads(thread_count)
    assert results[1] == (results[0][0], pytest.approx(results[0][1], abs=1e-4))


@pytest.mark.parametrize("task", ["selfkd_translation", "translation"])
def test_fairseq_generate_gives_the_same_text(cli_runner, demo_dir, load_translator, sources, task):
    flags = f"--task {task} --beam 4 --lenpen 0.6 --max-len-b 50 --post-process sentencepiece"
    flags += " --precision fp32" * (task != "translation")
    generated = cli_runner.generate(demo_dir / "model.pt", flags, data=demo_dir / "data")
    assert checkpoint_helpers.parse_hypotheses(generated) == load_translator(lenpen=0.6).translate(
        sources
    )


def test_higher_lenpen_gives_longer_output(load_translator, sources):
    shuffled_lines = [" ".join(sorted(line.split())) for line in sources[:30]]
    short, long = (load_translator(lenpen=penalty).translate(shuffled_lines) for penalty in (-2, 4))
    assert len("".join(short)) < len("".join(long))


@pytest.mark.parametrize("separator", [" ", ""])
def test_line_over_max_positions_is_segmented_losslessly_with_a_warning(
    load_translator, sources, separator, caplog, monkeypatch
):
    line = " ".join(sources * 3).replace(".", "").replace(" ", separator)
    translator, engine_inputs = load_translator(beam=1), []

    def generate_one_token(rows):
        engine_inputs.extend(rows)
        return [[([10], None)]] * len(rows)

    monkeypatch.setattr(translator.engine, "_generate_nbest", generate_one_token)
    with caplog.at_level(logging.WARNING):
        before, output = translator.translate(["", line], first_line=7)
    assert "line 8 has" in caplog.text
    assert before == ""
    assert len(output.split()) == len(engine_inputs) > 2
    assert max(map(len, engine_inputs)) <= 1024
    segments = [
        [translator.engine.task.src_dict[i] for i in row[:-1].tolist()] for row in engine_inputs
    ]
    assert [
        piece for segment in segments for piece in segment
    ] == translator.engine.load_subwords().encode([line])[0]
    assert all(segment[0].startswith("▁") for segment in segments) == (separator == " ")


def test_segments_of_a_long_line_are_joined_in_order(load_translator, sources):
    translator = load_translator()
    translator.engine.max_source_length = len(
        translator.engine.load_subwords().encode([sources[0]])[0]
    )
    line = f"{sources[0]} Lo kano"
    assert translator.translate([line]) == [" ".join(translator.translate([sources[0], "Lo kano"]))]


def test_ema_option_decodes_with_the_ema_weights(demo_dir, load_translator, sources, tmp_path):
    state = read_checkpoint(demo_dir / "checkpoints" / "checkpoint_last.pt")
    state["model"] = {name: w * 0.1 if w.dim() > 1 else w for name, w in state["model"].items()}
    torch.save(state, tmp_path / "corrupted.pt")
    expected = load_translator().translate(sources[:5])
    assert load_translator(tmp_path / "corrupted.pt", ema=True).translate(sources[:5]) == expected
    assert load_translator(tmp_path / "corrupted.pt").translate(sources[:5]) != expected
    with pytest.raises(UserError, match="--store-ema"):
        load_translator(ema=True)


def test_ensemble_of_a_model_with_itself_is_the_model(demo_dir, load_translator, sources, tmp_path):
    copy = shutil.copy(demo_dir / "model.pt", tmp_path)
    ensemble = load_translator(f"{demo_dir / 'model.pt'}:{copy}")
    assert len(ensemble.engine.models) == 2
    assert ensemble.translate(sources[:9]) == load_translator().translate(sources[:9])


def test_missing_or_mismatched_checkpoint_is_rejected(cli_runner, load_translator, tmp_path):
    with pytest.raises(UserError, match="name a checkpoint with --path"):
        load_translator(None)
    with pytest.raises(UserError, match=r"cannot read .*absent\.pt"):
        load_translator(tmp_path / "absent.pt")
    with pytest.raises(UserError, match=r"model\.pt: .* another source dictionary"):
        load_translator(data=cli_runner.data_dir)
    with pytest.raises(UserError, match="translates src to tgt, not tgt to src"):
        load_translator(source="tgt", target="src")


@pytest.mark.parametrize(
    "base", [None, f"{UPSTREAM_MODEL_FLAGS} {ADAM_FLAGS}"], ids=["plugin", "upstream"]
)
def test_fairseq_preprocess_directory_with_separate_dictionaries(
    cli_runner, demo_dir, load_translator, sources, tmp_path, base
):
    subword_path = demo_dir / "data" / "sentencepiece.model"
    processor = sentencepiece.SentencePieceProcessor(str(subword_path))
    for language in "src", "tgt":
        lines = (demo_dir / "synthetic" / f"test.{language}").read_text().splitlines()
        text = "".join(" ".join(line) + "\n" for line in processor.encode(lines, out_type=str))
        (tmp_path / f"text.{language}").write_text(text)
    data, prefix = tmp_path / "data", str(tmp_path / "text")
    flags = ["-s", "src", "-t", "tgt", "--destdir", str(data), "--trainpref", prefix]
    flags += ["--validpref", prefix, "--testpref", prefix, "--padding-factor", "1"]
    preprocess.main(options.get_preprocessing_parser().parse_args(flags))
    assert (data / "dict.src.txt").read_text() != (data / "dict.tgt.txt").read_text()
    cli_runner.train(
        tmp_path, "--max-update 50 --batch-size 10", data=data, **({"base": base} if base else {})
    )

    checkpoint = tmp_path / "checkpoint_last.pt"
    flags = "--task translation --max-len-b 20 --post-process sentencepiece"
    expected = checkpoint_helpers.parse_hypotheses(
        cli_runner.generate(checkpoint, flags, data=data)
    )
    assert (
        load_translator(checkpoint, data, beam=2, subword_model=subword_path).translate(sources)
        == expected
    )
