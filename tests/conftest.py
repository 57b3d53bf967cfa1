import compileall
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from commands import REPO_ROOT, FairseqRunner, run_selfkd
from forked_programs import serve_forked_programs
from selfkd_plugin.cli.main import main
from selfkd_plugin.text.synthetic import write_corpus
from selfkd_plugin.workflows.prepare import prepare

# `make test` hands whole files to its workers in this order. The slowest start first, so that the
# workers finish together. Unit tests come last.
SLOW_TEST_PREFIXES = (
    "tests/system/test_experiment",
    "tests/system/test_fault_injection",
    "tests/system/test_recipe",
    "tests/system/",
    "tests/integration/",
)


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=["cpu", "cuda"], help="device of the models"
    )
    parser.addoption("--kills", type=int, help="number of times each command is killed")
    parser.addoption("--fuzz", type=int, default=150, help="number of mutated inputs per parser")


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch.cuda.is_available() is False")
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes too, since tests run in parallel
    if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit the controller's environment
        redirect_user_cache(config)
        # Under PYTHONDONTWRITEBYTECODE, every command would compile the package again.
        compileall.compile_dir(REPO_ROOT / "selfkd_plugin", quiet=2)


def redirect_user_cache(config):
    """Set XDG_CACHE_HOME to a temporary directory. Hugging Face's cache stays where it is."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    cache_dir = TemporaryDirectory(prefix="selfkd-test-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache_dir.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache_dir.name


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(p) for p in SLOW_TEST_PREFIXES])


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpora_dir():
    if "SELFKD_DATA" not in os.environ:
        pytest.skip("SELFKD_DATA, the directory of real corpora, is not set")
    return Path(os.environ["SELFKD_DATA"]).resolve()


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """A data directory of 24 synthetic pairs, in a path with a space."""
    root = tmp_path_factory.mktemp("small corpus")
    write_corpus(root, train=24, valid=6, test=6)
    prefixes = root / "train", root / "valid"
    return prepare("src", "tgt", *prefixes, root / "data", root / "test", vocab_size=400).path


@pytest.fixture(scope="session")
def cli_runner(data_dir, device, tmp_path_factory):
    return FairseqRunner(data_dir, device, tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="session")
def programs_dir(tmp_path_factory):
    with serve_forked_programs(tmp_path_factory.mktemp("programs")) as directory:
        yield directory


@pytest.fixture(scope="session")
def run_experiment(programs_dir):
    """Run a `selfkd` command in this process, and its jobs in forks."""

    def run(command):
        with pytest.MonkeyPatch.context() as patch:
            fake_sys = SimpleNamespace(executable=programs_dir / "python-m", platform=sys.platform)
            patch.setattr("selfkd_plugin.workflows.fairseq_train.sys", fake_sys)
            return main(command)

    return run


@pytest.fixture(scope="session")
def demo_run(cli_runner, tmp_path_factory):
    """The output directory and stdout of `selfkd demo --nat`, which provides trained models."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root  # shared by all workers
    demo_dir, stdout_path = root / "my demo", root / "demo.out"
    with FileLock(root / "demo.lock"):
        if not stdout_path.exists():
            stdout_path.write_text(
                run_selfkd("demo", "--nat", "--out", demo_dir, *cli_runner.device_flags).stdout
            )
    return demo_dir, stdout_path.read_text()


@pytest.fixture(scope="session")
def model_paths(demo_run):
    """The data directory and the trained autoregressive checkpoint of `demo_run`."""
    return demo_run[0] / "data", demo_run[0] / "model.pt"
