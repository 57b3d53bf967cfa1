"""The package's effects on the process that imports it. Each test starts a new interpreter."""

import shlex
import subprocess
import sys

from commands import REPO_ROOT

LIBRARY_SCRIPT = """
import logging, signal, sys, warnings

def get_process_state():
    signal_handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return sys.excepthook, logging.root.level, [*logging.root.handlers], signal_handlers

expected = get_process_state()
import selfkd_plugin
from selfkd_plugin import Translator
assert get_process_state() == expected

plugin_filters, filterwarnings = [], warnings.filterwarnings
def record_filter(*args, **kwargs):
    filterwarnings(*args, **kwargs)
    if sys._getframe(1).f_globals["__name__"].startswith("selfkd_plugin"):
        plugin_filters.append(warnings.filters[0])
warnings.filterwarnings = record_filter

if sys.argv[1] == "mixin":
    from selfkd_plugin import SelfDistillationMixin
else:
    assert len(Translator(*sys.argv[1:], cpu=True, beam=1).translate(["a b"])) == 1
assert "fairseq" in sys.modules
assert get_process_state() == expected, get_process_state()
assert not set(plugin_filters) & set(warnings.filters)
"""
USER_DIR_SCRIPT = """
from argparse import Namespace
import selfkd_plugin
from selfkd_plugin.workflows.prepare import prepare
from selfkd_plugin.checkpoint import repair  # imports fairseq while it is itself half imported
from fairseq import options, tasks, utils

utils.import_user_module(Namespace(user_dir=None))
assert "selfkd_translation" not in tasks.TASK_REGISTRY
utils.import_user_module(Namespace(user_dir=selfkd_plugin.__path__[0]))
flags = "data --task selfkd_translation --arch selfkd_transformer --selfkd-alpha 2"
assert options.parse_args_and_arch(options.get_training_parser(), flags.split()).selfkd_alpha == 2
"""


def run_python(*arguments, cwd=REPO_ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def test_user_dir_registers_the_plugin_after_the_package_is_imported():
    result = run_python("-c", USER_DIR_SCRIPT)
    assert result.returncode == 0, result.stderr


def test_importing_the_mixin_does_not_change_process_state():
    result = run_python("-c", LIBRARY_SCRIPT, "mixin")
    assert result.returncode == 0, result.stderr


def test_translator_does_not_change_process_state(cli_runner, tmp_path):
    cli_runner.train(tmp_path, "--selfkd-alpha 0 --max-update 1 --disable-validation")
    result = run_python("-c", LIBRARY_SCRIPT, cli_runner.data_dir, tmp_path / "checkpoint_last.pt")
    assert result.returncode == 0, result.stderr
    assert "hydra" not in result.stderr.lower()


def test_hydra_train_prints_a_user_error_without_a_traceback(data_dir, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"""
common: {{user_dir: "{REPO_ROOT / "selfkd_plugin"}", cpu: true, fp16: true}}
distributed_training: {{distributed_world_size: 1}}
dataset: {{batch_size: 4}}
task: {{_name: selfkd_translation, data: "{data_dir}", precision: fp32}}
model: {{_name: selfkd_transformer}}
criterion: {{_name: selfkd_cross_entropy}}
"""
    )
    arguments = shlex.split("-m fairseq_cli.hydra_train --config-dir . --config-name run")
    result = run_python(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr, result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: --precision fp32 contradicts --fp16")
