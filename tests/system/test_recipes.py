"""Run every recipe for a few updates on miniature files in the upstream archives' layout."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import checkpoint_helpers
from commands import MODEL_SHAPE_FLAGS, REPO_ROOT
from selfkd_plugin.text.synthetic import write_corpus

EXAMPLES_DIR = REPO_ROOT / "examples"
COMMON_FLAGS = (
    f"{MODEL_SHAPE_FLAGS} --encoder-layers 2 --decoder-layers 2 "
    f"--max-update 2 --save-interval-updates 1 "
    "--batch-size 4 --update-freq 1 --num-workers 0"
)
FLAGS = f"{COMMON_FLAGS} --selfkd-warmup-updates 0"
CORPORA = [
    *(f"training/europarl-v7.{language}-en" for language in ("de", "fr", "cs")),
    *(f"commoncrawl.{language}-en" for language in ("de", "fr", "cs")),
    *(f"training/news-commentary-v9.{language}-en" for language in ("de", "fr")),
    *("un/undoc.2000.fr-en", "news-commentary-v10.cs-en", "czeng"),
]
TEST_SETS = "dev/newstest2013", "test/newstest2015-csen"
TEST_SETS += "test-full/newstest2014-deen", "test-full/newstest2014-fren"
TED = "TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"


@pytest.fixture(scope="module")
def work_dir(tmp_path_factory):
    """A working directory whose runs/downloads has the unpacked archives."""
    root = tmp_path_factory.mktemp("my recipes")
    write_corpus(root, train=50, valid=2, test=2)

    def write_download(name, text):
        path = root / "runs/downloads" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())

    for language in "en", "de", "fr", "cs":
        side = "tgt" if language == "en" else "src"
        train, test = ((root / f"{split}.{side}").read_text() for split in ("train", "test"))
        segments = "".join(f'<seg id="1"> {line} </seg>\n' for line in test.splitlines())
        for corpus in CORPORA:  # with a lone CR, as News Commentary has, and no final newline
            write_download(
                f"{corpus}.{language}", train.replace(" ", "\r", language == "en").rstrip()
            )
        for name in TEST_SETS:
            write_download(
                f"{name}-src.{language}.sgm", f'<srcset>\n<doc docid="1">\n{segments}</doc>\n'
            )
        for name in TED:
            write_download(
                f"de-en/IWSLT14.{name}.de-en.{language}.xml", f"<url>a</url>\n{segments}"
            )
        write_download(
            f"de-en/train.tags.de-en.{language}", f"<url>a</url>\n<title>A b</title>\n{train}"
        )
        write_download(f"giga-fren.release2.fixed.{language}.gz", train)
        for name, text in ("train", train), ("val", test), ("test_2016_flickr", test):
            write_download(f"{name}.{language}.gz", text)
    return root


@pytest.fixture
def run_recipe(programs_dir):
    def run(work_dir, name, *arguments, check=True, path=programs_dir, **variables):
        search_path = path, Path(sys.executable).parent, os.environ["PATH"]
        environment = {**os.environ, "PATH": os.pathsep.join(map(str, search_path))}
        environment |= {"PYTHONPATH": str(REPO_ROOT), "FLAGS": FLAGS, "AVERAGE": "2", "GPUS": "0"}
        command = [EXAMPLES_DIR / name / "run.sh", *arguments]
        result = subprocess.run(
            command, cwd=work_dir, env=environment | variables, capture_output=True, text=True
        )
        assert not check or result.returncode == 0, result.stdout[-1500:] + result.stderr[-1500:]
        return result

    return run


def count_lines(path):
    return path.read_bytes().count(b"\n")


@pytest.mark.parametrize(("name", "num_pairs"), [("wmt14_en_fr", 250), ("wmt15_cs_en", 200)])
def test_wmt_recipe_runs_end_to_end(run_recipe, work_dir, name, num_pairs):
    assert "BLEU (tokenised, compound-split)" in run_recipe(work_dir, name).stdout
    recipe_dir = work_dir / "runs" / name
    assert count_lines(recipe_dir / "text/train.en") == num_pairs
    assert (recipe_dir / "data/reference.test.en").read_text() == (
        work_dir / "test.tgt"
    ).read_text()
    assert "self-distillation is on" in (recipe_dir / "selfkd/train.log").read_text()


def test_multi30k_recipe_runs_end_to_end_and_reruns_only_changed_stages(run_recipe, work_dir):
    def run_multi30k(flags=FLAGS, **options):
        return run_recipe(work_dir, "multi30k", FLAGS=flags, **options)

    assert "BLEU (tokenised, compound-split)" in run_multi30k().stdout
    recipe_dir = work_dir / "runs/multi30k_de_en"
    assert count_lines(recipe_dir / "text/train.en") == 50
    assert (recipe_dir / "data/reference.test.en").read_text() == (
        work_dir / "test.tgt"
    ).read_text()
    assert "self-distillation is on" in (recipe_dir / "selfkd/train.log").read_text()
    assert re.findall("== .*: (.*)", run_multi30k().stderr) == ["score"]
    changed = run_multi30k(f"{FLAGS} --dropout 0.5", check=False)
    assert (changed.returncode, "other FLAGS" in changed.stderr) == (1, True)
    stages = re.findall("== .*: (.*)", run_multi30k(AVERAGE="1").stderr)
    assert stages == ["average", "generate", "score"]


def test_fairseq_iwslt_recipe_runs_end_to_end(run_recipe, work_dir):
    assert "BLEU" in run_recipe(work_dir, "iwslt14_de_en_fairseq").stdout
    run_directory = work_dir / "runs/iwslt14_de_en_fairseq/selfkd"
    log = (run_directory / "train.log").read_text()
    assert "--arch selfkd_transformer_iwslt_de_en" in log
    assert "self-distillation is on" in log
    hypotheses = re.findall(r"^D-\d+\t", (run_directory / "generate.log").read_text(), re.MULTILINE)
    assert len(hypotheses) == 2 * len(TED)


def test_multi30k_accepts_split_names_and_upstream_filenames(run_recipe, tmp_path):
    names = {
        **{f"{split}.de": f"{split}.de" for split in ("train", "valid", "test")},
        "train.en": "train.en",
        "valid.en": "val.en",
        "test.en": "test_2016_flickr.en",
    }
    for name in names.values():
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / "curl").symlink_to(shutil.which("false"))
    run_recipe(tmp_path, "multi30k", path=tmp_path, RAW=str(tmp_path), STAGES="download")
    text = tmp_path / "runs/multi30k_de_en/text"
    assert {name: (text / name).read_text().strip() for name in names} == names


@pytest.mark.parametrize(
    ("command", "teacher", "student"),
    [
        ("iwslt14_de_en_nat", "iwslt14_de_en_small", ""),
        ("iwslt14_de_en_nat", "iwslt14_de_en_small", "dag"),
        ("wmt14_nat en de", "wmt14_en_de", ""),
        ("wmt14_nat de en", "wmt14_de_en", "ctc"),
    ],
)
def test_nat_recipe_runs_teacher_recipe_first(run_recipe, work_dir, command, teacher, student):
    variables = {"FLAGS": COMMON_FLAGS, "TEACHER_FLAGS": FLAGS, "STUDENT": student}
    result = run_recipe(work_dir, *command.split(), **variables)
    assert f"--criterion {student or 'hint'}_nat_loss" in result.stdout
    assert re.search(r"one-pass\.log +\d.*\n.*rescored\.log +\d", result.stdout)
    assert "BLEU" in (work_dir / "runs" / teacher / "selfkd/scores.txt").read_text()


@pytest.mark.parametrize("variables", [{"STAGES": "download"}, {"TEACHER": "absent.pt"}])
def test_nat_recipe_validates_variables_before_training(run_recipe, tmp_path, variables):
    result = run_recipe(tmp_path, "wmt14_nat", check=False, **variables)
    assert result.stderr.startswith("error: there is no")
    assert not os.listdir(tmp_path)


def test_opus100_recipe_unpacks_its_archive_and_scores_each_direction(
    run_recipe, corpora_dir, tmp_path
):
    with tarfile.open(tmp_path / "opus-100-corpus-v1.0.tar.gz", "w:gz") as archive:
        archive.add(corpora_dir / "opus100_layout/opus-100-corpus", "opus-100-corpus")
    assert "en-xx, mean of de zh br te" in run_recipe(tmp_path, "opus100", RAW=str(tmp_path)).stdout


def test_iwslt_recipe_rebuilds_the_standard_test_set(run_recipe, corpora_dir, tmp_path):
    for directory in "iwslt14/original", "iwslt17_format":
        shutil.copytree(corpora_dir / directory, tmp_path / "de-en", dirs_exist_ok=True)
    run_recipe(tmp_path, "iwslt14_de_en", RAW=str(tmp_path), STAGES="download")
    for language in "de", "en":
        expected = gzip.decompress((corpora_dir / f"iwslt14/test.{language}.gz").read_bytes())
        text = tmp_path / "runs/iwslt14_de_en/text"
        assert (text / f"test.{language}").read_bytes() == expected
        assert expected.count(b"\n") == 6750
        assert "&lt;" not in (text / f"train.{language}").read_text()


def write_fake_programs(directory, **bodies):
    for name, body in bodies.items():
        (directory / name).write_text(f"#!/bin/bash\n{body}\n")
        (directory / name).chmod(0o755)
    return str(directory)


@pytest.mark.parametrize("name", ["multi30k", "iwslt14_de_en", "wmt14_en_de", "opus100"])
def test_benchmark_recipe_keeps_training_pairs_that_overlap(run_recipe, tmp_path, name):
    path = write_fake_programs(tmp_path, selfkd='echo "$@"')
    assert (
        "--keep-overlap" in run_recipe(tmp_path, name, path=path, STAGES="prepare").stdout.split()
    )


@pytest.mark.parametrize(("gpus", "nodes"), [(1, 1), (3, 1), (8, 1), (8, 4)])
def test_tokens_per_update_is_independent_of_gpu_count(run_recipe, tmp_path, gpus, nodes):
    programs = {"fairseq-train": "", "srun": "", "scontrol": "echo first; echo second"}
    variables = {"GPUS": str(gpus), "FLAGS": "", "STAGES": "train"}
    variables |= {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_JOB_NODELIST": "both"}
    arguments = shlex.split(
        run_recipe(
            tmp_path, "wmt14_en_de", path=write_fake_programs(tmp_path, **programs), **variables
        ).stdout
    )
    tokens, update_freq = (
        int(arguments[arguments.index(flag) + 1]) for flag in ("--max-tokens", "--update-freq")
    )
    assert tokens <= 8192
    assert tokens * update_freq * gpus * nodes == pytest.approx(25000, abs=32)
    assert ("torchrun" in arguments) == ("first:29400" in arguments) == (nodes > 1)


def test_identifiers_are_in_mtdatas_and_sacrebleus_indexes(
    run_recipe, work_dir, tmp_path, monkeypatch
):
    monkeypatch.setenv("MTDATA", str(tmp_path / "cache"))
    from mtdata.cache import Cache
    from mtdata.index import INDEX
    from sacrebleu.dataset import DATASETS

    entries = {
        str(entry.did): entry for entry in INDEX.entries.values() if entry.did.group == "Statmt"
    }
    for name, pair in ("wmt14_en_de", "en-de"), ("wmt14_en_fr", "en-fr"), ("wmt15_cs_en", "cs-en"):
        script = (EXAMPLES_DIR / name / "run.sh").read_text()
        corpora, test_sets = (
            re.findall(r"corpus (\S+) (Statmt\S+)", script),
            re.findall(r"write_test_set \w+ \S+/(\S+) (\S+)", script),
        )
        assert len(corpora) == len(test_sets) == 2
        for prefix, identifier in corpora:
            assert f"{prefix}.en" in entries[identifier].in_paths
        for prefix, identifier in test_sets:
            assert prefix in DATASETS[identifier].langpairs[pair][0]

    # With a miniature archive in its cache, mtdata unpacks a corpus that RAW lacks.
    raw, cache = (
        shutil.copytree(work_dir / "runs/downloads", tmp_path / "raw"),
        Cache(tmp_path / "cache"),
    )
    entry = entries["Statmt-commoncrawl_wmt13-1-deu-eng"]
    (cached := cache.get_local_path(entry.url, entry.filename, fix_missing=False)).parent.mkdir(
        parents=True
    )
    with tarfile.open(cached, "w:gz") as archive:
        for name in entry.in_paths:
            archive.add(work_dir / f"train.{'tgt' if name.endswith('en') else 'src'}", name)
            (raw / name).unlink()
    cache.get_flag_file(cached).touch()
    run_recipe(tmp_path, "wmt14_en_de", RAW=str(raw), STAGES="download")
    assert (raw / "commoncrawl.de-en.en").read_text() == (work_dir / "train.tgt").read_text()


def test_hydra_config_trains_with_self_distillation(cli_runner, tmp_path):
    program = Path(sys.executable).with_name("fairseq-hydra-train")
    overrides = [f"common.user_dir={REPO_ROOT / 'selfkd_plugin'}", "hydra.run.dir=run"]
    overrides += [f"task.data='{cli_runner.data_dir}'", "optimization.max_update=2"]
    overrides += ["+task.selfkd_warmup_updates=1"]
    command = [
        program,
        "--config-dir",
        EXAMPLES_DIR / "hydra",
        "--config-name",
        "multi30k",
        *overrides,
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "self-distillation is on" in result.stdout, result.stderr[-2000:]
    generated = cli_runner.generate(tmp_path / "run/checkpoints/checkpoint_last.pt")
    assert len(checkpoint_helpers.parse_hypotheses(generated)) == 6
