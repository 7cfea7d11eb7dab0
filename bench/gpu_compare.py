"""Times one workload on latentkv and the installed baselines, and prints rows of a Markdown table.

scripts/gpu runs this. A baseline that cannot run gets a row that says why. The exit code is 1 if
any output differs from latentkv's by more than rounding explains.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import statistics
import sys
from pathlib import Path

import gpu_contenders
import torch
from c_interface import Library
from gpu_contenders import BASELINES, Run
from gpu_problem import Problem, Workload

ROUNDS = 15
CALLS_PER_GRAPH = 20
# Twice the conformance suite's bound for bf16, as both sides round.
MAX_DIFFERENCE = 2e-2


class Contender:
    """Holds several calls in a graph, so that Python's own time is not measured."""

    def __init__(self, name: str, run: Run) -> None:
        self.name = name
        self.run = run  # Keeps the arrays of the graph alive.
        self.milliseconds: list[float] = []
        run()  # The first call may compile kernels and make a schedule.
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for _ in range(CALLS_PER_GRAPH):
                self.output = run()
        self.output.zero_()  # So that the output compared is that of the timed calls.

    def time_round(self) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # Untimed, and keeps the GPU busy while the timed replay is queued.
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        self.milliseconds.append(start.elapsed_time(end) / CALLS_PER_GRAPH)

    def difference_from(self, other: "Contender") -> float:
        found, expected = self.output.float().flatten(), other.output.float().flatten()
        return float((found - expected).norm() / expected.norm())


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def print_versions() -> int:
    if not torch.cuda.is_available():
        return 1
    distributions = importlib.metadata.packages_distributions()
    for name, module, _ in BASELINES:
        packages = sorted(set(distributions.get(module, [])))
        versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
        found = ", ".join(versions) or "version unknown"
        print(f"- {name}: {found if is_installed(module) else 'not installed'}")
    print(f"- cuDNN: {torch.backends.cudnn.version()}")
    return 0


def prepare_baselines(title: str, problem: Problem) -> tuple[list[Contender], list[str]]:
    """The baselines that run, and a table row for each that fails to."""
    contenders, rows = [], []
    for name, module, prepare in BASELINES:
        try:
            run = prepare(problem) if is_installed(module) else None
            if run is not None:
                contenders.append(Contender(name, run))
        except Exception as error:  # Baselines refuse a chip or a shape with any type of exception.
            reason = " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())
            rows.append(f"| {title} | {name} | | | did not run: {reason[:200]} |")
    return contenders, rows


def compare(library: Library, instruction_sets: list[str], title: str, workload: Workload) -> int:
    problem = Problem(workload)
    contenders = []
    for instruction_set in instruction_sets:
        kernel, run = gpu_contenders.latentkv(library, instruction_set, problem)
        contenders.append(Contender(f"latentkv {instruction_set}: {kernel}", run))
    baselines, refusals = prepare_baselines(title, problem)
    contenders += baselines
    for _ in range(ROUNDS):
        for contender in contenders:
            contender.time_round()

    all_agree = True
    for contender in contenders:
        milliseconds = statistics.median(contender.milliseconds)
        teraflops = workload.operations() / milliseconds / 1e9
        difference = contender.difference_from(contenders[0])
        agrees = difference <= MAX_DIFFERENCE
        all_agree = all_agree and agrees
        figures = f"{milliseconds:.4g} | {teraflops:.4g} | {difference:.1e}"
        print(f"| {title} | {contender.name} | {figures}{'' if agrees else ' **differs**'} |")
    for row in refusals:
        print(row)
    return 0 if all_agree else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "--versions", action="store_true", help="list the baselines; fails without CUDA"
    )
    choice.add_argument("--library", type=Path, help="liblatentkv_c.so")
    parser.add_argument("--title", default="", help="the first cell of each row")
    parser.add_argument("--instruction-sets", nargs="+", default=["mma"])
    defaults = dataclasses.asdict(Workload())
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    if options.versions:
        return print_versions()
    workload = Workload(**{name: getattr(options, name) for name in defaults})
    return compare(Library(options.library), options.instruction_sets, options.title, workload)


if __name__ == "__main__":
    sys.exit(main())
