"""`selfkd check-device`."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..errors import UserError
from .arguments import add_cpu_argument

HELP = "check training and decoding on this machine's GPU, and time them against upstream fairseq"


def add_arguments(parser: ArgumentParser) -> None:
    add_cpu_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def run(args: Namespace) -> None:
    from ..workflows.check_device import check_device, describe_environment, select_device

    device = select_device(args.cpu)
    environment = describe_environment(device)
    if not args.json:
        print(*(f"{name}: {value}" for name, value in environment.items()), sep="\n")
        print(f"\n{'case':<46}{'verdict':<15}{'speed-up':<10}detail", flush=True)
    results = {}
    for case, result in check_device(device):
        results[case.name] = result
        if not args.json:
            speedup = f"{result.speedup:.2f}x" if result.speedup else ""
            print(f"{case.name:<46}{result.status:<15}{speedup:<10}{result.detail}", flush=True)
    if args.json:
        cases = [
            {"case": name, **asdict(result), "speedup": result.speedup}
            for name, result in results.items()
        ]
        print(json.dumps({"environment": environment, "cases": cases}, indent=2))
    else:
        for name, result in results.items():
            if result.log_tail:
                print(f"\n{name}:\n{result.log_tail}")
    if failure_count := sum(result.status != "pass" for result in results.values()):
        raise UserError(f"{failure_count} of {len(results)} cases failed")
