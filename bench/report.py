"""The benchmark's results as Markdown tables and as a chart."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from jobs import Workload
from matplotlib.figure import Figure

FAST = ("fast", "fast bf16")
OURS = (*FAST, "exact")
BASELINES = ("ggml flash", "ggml matmul", "PyTorch")
COLOURS = ("#0b5cad", "#2a9d8f", "#6fb1e8", "#d9d9d9", "#8c8c8c", "#e8a33d")


@dataclass
class Entry:
    gflops: float
    variant: str
    error: float


@dataclass
class Comparison:
    workload: Workload
    entries: dict[str, Entry]
    core_peak_gflops: float

    def label(self) -> str:
        work = self.workload
        if work.prefill:
            return f"Prefill {work.heads} × {work.prefill}"
        queries = f", {work.queries} queries" if work.queries > 1 else ""
        return f"{work.heads} × {work.context}{queries}"

    def best_baseline(self) -> str:
        return max(BASELINES, key=lambda name: self.entries[name].gflops)

    def speedup(self, name: str) -> float:
        return self.entries[name].gflops / self.entries[self.best_baseline()].gflops


@dataclass
class Ratio:
    name: str
    value: float


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    fields = re.findall(
        r"^(model name|cpu family|model)\s*: (.*)$", info.read_text() if info.exists() else "", re.M
    )
    names = ", ".join(f"{key} {value}" for key, value in dict(fields).items())
    return f"{platform.machine()}, {os.cpu_count()} cores ({names})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def baselines_table(threads: int, comparisons: Sequence[Comparison]) -> str:
    rows = [
        (
            each.label(),
            *(f"{each.entries[name].gflops:.0f}" for name in OURS + BASELINES),
            each.entries[each.best_baseline()].variant,
            " / ".join(f"{each.speedup(name):.2f}×" for name in FAST),
            " / ".join(
                f"{each.entries[name].gflops / each.core_peak_gflops / threads:.0%}"
                for name in OURS
            ),
        )
        for each in comparisons
    ]
    header = (
        "Heads × tokens",
        *OURS,
        *BASELINES,
        "Best baseline's form",
        "fast over it",
        "Of FMA peak",
    )
    text = f"### GFLOP/s on {threads} thread{'s' * (threads > 1)}\n\n{table(header, rows)}\n"
    for name in FAST:
        speedups = [each.speedup(name) for each in comparisons if not each.workload.prefill]
        mean = statistics.geometric_mean(speedups)
        text += f"Decode, {name} over the best baseline: geometric mean {mean:.2f}×, "
        text += f"min {min(speedups):.2f}×.\n"
    return text


def write_tables(setting: str, comparisons: Sequence[Comparison], ratios: Sequence[Ratio]) -> str:
    peak = statistics.median(each.core_peak_gflops for each in comparisons)
    kernels = " and ".join(f"`{comparisons[0].entries[name].variant}`" for name in FAST)
    errors = ", ".join(
        f"{name} {max(each.entries[name].error for each in comparisons):.0e}"
        for name in OURS + BASELINES
    )
    sections = [
        f"{setting}\nKernels {kernels}. One core's f32 FMA peak: {peak:.0f} GFLOP/s.\n"
        f"Largest relative errors: {errors}.\n"
    ]
    for threads in sorted({each.workload.threads for each in comparisons}):
        sections.append(
            baselines_table(
                threads, [each for each in comparisons if each.workload.threads == threads]
            )
        )
    if ratios:
        rows = ((ratio.name, f"{ratio.value:.2f}") for ratio in ratios)
        sections.append(
            "### Other workloads\n\n"
            "Unless a row says otherwise, its ratio is its GFLOP/s divided by the GFLOP/s "
            "of\n16 heads × 4096 tokens, f16 cache, `fast`, 1 thread.\n\n"
            + table(("Workload", "Ratio"), rows)
        )
    return "\n".join(sections)


def write_chart(comparisons: Sequence[Comparison], path: Path) -> None:
    shown = [each for each in comparisons if each.workload.threads == 1]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.14
    for index, (name, colour) in enumerate(zip(OURS + BASELINES, COLOURS, strict=True)):
        positions = [position + (index - 2.5) * width for position in range(len(shown))]
        label = f"latentkv {name}" if name in OURS else name
        axes.bar(
            positions,
            [each.entries[name].gflops for each in shown],
            width,
            label=label,
            color=colour,
        )
    peak = statistics.median(each.core_peak_gflops for each in shown)
    axes.axhline(peak, color="black", linestyle=":", linewidth=1, label="f32 FMA peak")
    axes.set_xticks(
        range(len(shown)),
        [each.label().replace(", ", "\n").replace("Prefill ", "Prefill\n") for each in shown],
    )
    axes.set(xlabel="heads × tokens", ylabel="GFLOP/s on one thread")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=7, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
