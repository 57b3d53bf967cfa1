import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

import selfkd_plugin
from selfkd_plugin.cli.main import main
from selfkd_plugin.errors import UserError
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.score import score


@pytest.fixture
def files(tmp_path):
    """Return a reference, and two hypothesis files that each drop a fifth of its words."""
    write_corpus(tmp_path, train=0, valid=0, test=60)
    reference, rng = tmp_path / "test.tgt", random.Random(3)
    for name in ("first", "second"):
        kept = [
            " ".join(word for word in line.split() if rng.random() > 0.2)
            for line in reference.read_text().splitlines()
        ]
        (tmp_path / name).write_text("\n".join(kept) + "\n")
    return reference, tmp_path / "first", tmp_path / "second"


@pytest.mark.parametrize("test_type", ["ar", "bs"])
def test_scores_p_values_and_signatures_match_sacrebleu(files, test_type):
    references, *outputs = (path.read_text().splitlines() for path in files)
    metrics = {"BLEU": BLEU(), "chrF2": CHRF()}
    paired_test = PairedTest(list(enumerate(outputs)), metrics, [references], test_type, 1000)
    signatures, results = paired_test()
    actual = score(files[0], files[1:], paired_bootstrap=test_type == "bs")
    for system, bleu, chrf in zip(actual, results["BLEU"], results["chrF2"], strict=True):
        assert (system.bleu, system.chrf) == pytest.approx((bleu.score, chrf.score))
        # sacreBLEU does not count a trial that ties with the observed difference.
        expected = pytest.approx((bleu.p_value, chrf.p_value), abs=0.0015 * (test_type == "ar"))
        assert (system.bleu_p_value, system.chrf_p_value) == expected
        assert system.bleu_signature == str(signatures["BLEU"])
        assert system.chrf_signature == str(signatures["chrF2"])
    assert 0.01 < actual[1].bleu_p_value < 1


def test_unnormalized_copy_has_equal_scores_and_p_value_one(files, tmp_path):
    reference, first, _ = files
    unnormalized = (
        "\ufeff" + first.read_text().replace(" ", "\u2028", 3).replace("\n", " \r\n").rstrip()
    )
    (tmp_path / "copy").write_bytes(unnormalized.encode())
    clean, copy = score(reference, [first, tmp_path / "copy"])
    assert (copy.bleu, copy.chrf) == (clean.bleu, clean.chrf)
    assert (copy.bleu_p_value, copy.chrf_p_value) == (1, 1)


def test_line_count_error_includes_both_paths(files):
    reference, first, _ = files
    first.write_text("one\n")
    with pytest.raises(UserError, match=r"first has 1 lines but .*test\.tgt has 60"):
        score(reference, [first])


def test_table_has_scores_p_values_and_signatures(files, capsys):
    reference, first, _ = map(str, files)
    assert main(["score", "--ref", reference, "--tokenize", "char", first, reference]) == 0
    table = capsys.readouterr().out.splitlines()
    assert table[2].split()[-4:] == ["100.00", "100.00", "0.001", "0.001"]
    assert "tok:char" in table[4]


def test_standard_input_gives_json_without_torch(files):
    reference, first, _ = files
    command = [sys.executable, "-X", "importtime", "-m", "selfkd_plugin", "score", "--json"]
    result = subprocess.run(
        [*command, "--ref", reference, "-"],
        cwd=Path(selfkd_plugin.__file__).parents[1],
        input=first.read_bytes(),
        capture_output=True,
        check=True,
    )
    assert json.loads(result.stdout)[0]["bleu"] == score(reference, [first])[0].bleu
    imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {b"sacrebleu", b"numpy", b"torch", b"fairseq"} == {b"sacrebleu"}


@pytest.mark.skipif("SELFKD_DATA" not in os.environ, reason="SELFKD_DATA is not set")
def test_wmt17_system_scores_match_the_sacrebleu_command():
    directory = Path(os.environ["SELFKD_DATA"]) / "wmt17_systems"
    reference, system = directory / "reference.de", directory / "newstest2017.uedin-nmt.4722.en-de"
    command = [sys.executable, "-m", "sacrebleu", reference, "-i", system, "-m", "bleu", "chrf"]
    stdout = subprocess.check_output([*command, "-b", "-w", "8"])
    (actual,) = score(reference, [system])
    assert [actual.bleu, actual.chrf] == pytest.approx(json.loads(stdout), abs=1e-7)


def test_published_wmt17_scores_are_reproduced(corpora_dir):
    directory = corpora_dir / "wmt17_systems"
    rows = [line.split("\t") for line in (directory / "scores.tsv").read_text().splitlines()[1:]]
    assert len(rows) == 3
    for name, published, *_ in rows:
        (actual,) = score(directory / "reference.de", [directory / name])
        assert f"{actual.bleu:.{len(published.partition('.')[2])}f}" == published


def test_generate_output_scores_as_its_translations_do(cli_runner, demo_run, tmp_path):
    data, log = demo_run[0] / "data", tmp_path / "generate.log"
    flags = "--beam 4 --max-len-b 50 --nbest 2"
    log.write_text(
        cli_runner.generate(
            demo_run[0] / "model.pt", f"{flags} --post-process sentencepiece", data=data
        ).output
    )
    generated, plain = score(data / "reference.test.tgt", [log, demo_run[0] / "test.hyp"])
    assert (generated.bleu, generated.chrf) == (plain.bleu, plain.chrf)
    log.write_text("".join(line for line in log.read_text().splitlines(True) if "-7\t" not in line))
    with pytest.raises(UserError, match="99 sentences and lacks sentence 7"):
        score(data / "reference.test.tgt", [log])


def test_generate_output_decodes_byte_pieces_and_rejects_subword_markers(tmp_path):
    (tmp_path / "ref").write_text("it costs 5 € a day\n\n")
    lines = "H-1\t-inf\t\nP-1\t-1\nH-0\t-1e-05\tit costs 5 <0xE2><0x82><0xAC> a day\n"
    (tmp_path / "log").write_text(lines)
    assert score(tmp_path / "ref", [tmp_path / "log"])[0].chrf == 100
    (tmp_path / "log").write_text(lines.replace("costs", "cos@@ ts"))
    with pytest.raises(UserError, match="--post-process subword_nmt"):
        score(tmp_path / "ref", [tmp_path / "log"])


def test_tokenized_bleu_variants_match_hand_computed_values(tmp_path, capsys):
    (tmp_path / "ref").write_text("The dog's well-known bone, here.")
    (tmp_path / "hyp").write_text("the dog's well-known bone, here.")
    flags = ["score", "--ref", str(tmp_path / "ref"), str(tmp_path / "hyp"), "--moses", "en"]
    assert main([*flags, "--json"]) == 0
    # Of n tokens the first is wrong, so the precisions' product is (n - 4) / n.
    assert json.loads(capsys.readouterr().out)[0]["others"] == pytest.approx(
        {
            "BLEU (tokenised)": 100 * (4 / 8) ** 0.25,
            "BLEU (tokenised, lower-cased)": 100,
            "BLEU (tokenised, compound-split)": 100 * (6 / 10) ** 0.25,
        }
    )
    assert main(flags) == 0
    assert "BLEU (tokenised, compound-split)" in capsys.readouterr().out
