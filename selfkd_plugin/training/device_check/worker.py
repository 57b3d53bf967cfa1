"""The child process of the device check. It reads `case.json` and writes `result.json`."""

import json
import traceback
from dataclasses import asdict
from pathlib import Path

import torch

from ..memory_check import is_out_of_memory
from .cases import CaseResult, CheckCase, MismatchError
from .decoding import check_decoding
from .training import check_training


def main() -> None:
    case = CheckCase(**json.loads(Path("case.json").read_bytes()))
    Path("result.json").write_text(json.dumps(asdict(check_case(case, Path.cwd()))), "utf-8")


def check_case(case: CheckCase, directory: Path) -> CaseResult:
    """Run `case` in this process, with its files in `directory`."""
    try:
        if case.device != "cpu":
            torch.cuda.set_device(case.device)
        return (check_training if case.job == "training" else check_decoding)(case, directory)
    except MismatchError as error:
        return CaseResult("mismatch", str(error))
    except Exception as error:
        detail = f"{type(error).__name__}: {error}".splitlines()[0]
        if is_out_of_memory(error):
            return CaseResult("out of memory", detail)
        return CaseResult("crash", detail, log_tail=traceback.format_exc(limit=-12))
