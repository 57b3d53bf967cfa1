"""The start-up settings of the `selfkd` command."""

import subprocess
import sys

SCRIPT = """
import sys
from selfkd_plugin.cli.startup import configure_process
configure_process()
import selfkd_plugin.inference.fairseq_engine
print(*sys.modules)
"""


def test_engine_is_imported_without_scikit_learn_or_the_compiler():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    modules = set(process.stdout.split())
    assert "fairseq.tasks.translation" in modules, process.stderr
    assert not modules & {"sklearn", "torch._dynamo"}
