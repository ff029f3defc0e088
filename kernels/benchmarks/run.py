"""Measures the time and peak memory of the fused ops and their alternatives, on a GPU if there is one.

The alternatives are eager PyTorch, `torch.compile`, Liger, Cut Cross-Entropy and the bare matrix products or
copies. A GPU runs them in bf16, and times both the whole call and the queued work alone. A CPU uses fp32.

Each result is checked before it is timed. The exit status is 1 if a fused op is wrong; a missed performance
target is only reported. Triton's interpreter is never timed, so only the PyTorch backend runs on a CPU.
"""

import argparse
import os
import platform
import re
import sys
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

STARTED = time.monotonic()
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # monet_kernels need not be installed.
os.environ.pop("TRITON_INTERPRET", None)
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # This silences the profiler's logging.

import report  # noqa: E402
import torch  # noqa: E402
from cases import OURS  # noqa: E402
from plan import planned_cases  # noqa: E402
from plots import plots  # noqa: E402
from targets import Verdict, verdicts  # noqa: E402
from trial import Results, run_case  # noqa: E402

DEFAULT_SECONDS = {"cuda": 240, "cpu": 1800}
PACKAGES = ("torch", "triton", "liger-kernel", "cut-cross-entropy")


def parse_arguments() -> argparse.Namespace:
    parser, switch = argparse.ArgumentParser(description=__doc__), argparse.BooleanOptionalAction
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results.json, results.md and SVG plots"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the JSON here")
    parser.add_argument("--seconds", type=float, help="the time budget: 240 on a GPU and 1800 on a CPU")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls, of which the median is reported")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose titles hold this")
    parser.add_argument("--peers", action=switch, help="torch.compile, Liger and others: on, unless --small")
    parser.add_argument("--sweep", action=switch, default=True, help="other row counts and mask rates: on")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to see that the benchmark runs")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.seconds is not None and not arguments.seconds > 0:
        parser.error("--seconds must be positive")

    arguments.device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments.seconds = arguments.seconds or DEFAULT_SECONDS[arguments.device]
    arguments.peers = not arguments.small if arguments.peers is None else arguments.peers
    planned = planned_cases("small" if arguments.small else arguments.device, arguments.sweep)
    arguments.cases = [case for case in planned if arguments.only in report.title(case)]
    if not arguments.cases:
        parser.error("--only matches none of:\n" + "\n".join(map(report.title, planned)))
    try:
        for folder in filter(None, (arguments.out, arguments.json and arguments.json.parent)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as failure:
        parser.error(f"cannot write the results: {failure}")
    return arguments


def find_setting(like: torch.Tensor) -> dict[str, str]:
    device = (
        torch.cuda.get_device_name() if like.is_cuda else f"{cpu_name()}, {torch.get_num_threads()} threads"
    )
    setting = {"device": device, "dtype": str(like.dtype), "python": platform.python_version()}
    if like.is_cuda:
        setting["cuda"] = str(torch.version.cuda)
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            setting[package] = version(package)
    return setting


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"


def write(
    arguments: argparse.Namespace, setting: dict[str, str], results: Results, judged: list[Verdict]
) -> None:
    as_json = report.as_json(setting, results, judged)
    if arguments.json:
        arguments.json.write_text(as_json)
    if arguments.out:
        files = {"results.json": as_json, "results.md": report.as_markdown(setting, results, judged)}
        for name, text in (*files.items(), *plots(results, report.describe_setting(setting))):
            (arguments.out / name).write_text(text)


def main() -> int:
    arguments = parse_arguments()
    like = (
        torch.empty(0, device="cuda", dtype=torch.bfloat16) if arguments.device == "cuda" else torch.empty(0)
    )
    setting = find_setting(like)
    print(report.describe_setting(setting), flush=True)

    results: Results = {}
    for case in arguments.cases:
        torch.manual_seed(0)
        results[case] = run_case(case, like, arguments.peers, arguments.repeats, STARTED + arguments.seconds)
        print(f"\n{report.case_section(case, results[case])}", flush=True)
        judged = list(verdicts(results, like.is_cuda, like.itemsize))
        write(arguments, setting, results, judged)  # This is done per case, in case the run is killed.
    print(f"\n{report.summary(results, judged)}")
    if any("wrong" in record for records in results.values() for record in records.values()):
        return 1
    if not any(
        "ms" in record
        for records in results.values()
        for name, record in records.items()
        if name.startswith(OURS)
    ):
        print("None of our ops was timed.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
