"""Input, output and error handling of the command line, with a stub `Translator`."""

import subprocess
import sys
from pathlib import Path

import pytest

import selfkd_plugin
from selfkd_plugin.cli.main import main

ROOT = Path(selfkd_plugin.__file__).parents[1]
SELFKD_WITH_STUB_TRANSLATOR = """
import sys, types
class Translator:
    def __init__(self, *args, **kwargs): pass
    def translate(self, lines, first_line=1):
        if "interrupt" in lines:
            raise KeyboardInterrupt
        return [f"{number} {line.upper()}" for number, line in enumerate(lines, first_line)]
sys.modules["selfkd_plugin.inference.translator"] = types.SimpleNamespace(Translator=Translator)
from selfkd_plugin.cli.main import main
sys.exit(main())
"""


def start_translate(*flags):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [
        sys.executable,
        "-c",
        SELFKD_WITH_STUB_TRANSLATOR,
        "translate",
        "data",
        *map(str, flags),
    ]
    return subprocess.Popen(command, cwd=ROOT, **pipes)


def test_each_line_is_flushed_as_utf8_while_the_pipe_stays_open(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    with start_translate() as process:
        for line, expected in (("für\r\n", "1 FÜR\n"), ("zwei\n", "2 ZWEI\n")):
            process.stdin.write(line.encode())
            process.stdin.flush()
            assert process.stdout.readline() == expected.encode()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [(b"a\n", 141, b""), (b"interrupt\n", 130, b"selfkd: interrupted\n")],
)
def test_closed_pipe_and_interrupt_end_without_a_traceback(line, status, message):
    with start_translate() as process:
        process.stdout.close()
        process.stdin.write(line)
        process.stdin.flush()
        assert (process.wait(20), process.stderr.read()) == (status, message)


def test_output_file_is_replaced_atomically(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_bytes(b"a\n" * 5000)
    start_translate("--input", source, "--output", output).communicate()
    expected = "".join(f"{number} A\n" for number in range(1, 5001))
    assert output.read_text() == expected

    source.write_bytes(b"b\n" * 5000 + b"\xff\n")
    assert (
        b"line 5001: not UTF-8"
        in start_translate("--input", source, "--output", output).communicate()[1]
    )
    assert (
        b"replace the input"
        in start_translate("--input", output, "--output", output).communicate()[1]
    )
    assert output.read_text() == expected
    assert sorted(tmp_path.iterdir()) == [source, output]


@pytest.mark.parametrize(
    "command",
    ["translate d --beam 0", "translate d --lenpen nan", "average d --out o --last -1"],
)
def test_invalid_number_gives_one_line_that_names_the_flag(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"argument {command.split()[-2]}: expected" in line


def test_demo_on_a_custom_corpus_names_the_missing_flags(capsys):
    assert main(["demo", "-s", "de", "--train", "train"]) == 1
    assert "also needs -t, --valid" in capsys.readouterr().err
