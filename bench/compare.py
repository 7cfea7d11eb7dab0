"""Times latentkv beside ggml and PyTorch and beside the machine's limits. Started by bench/run."""

import argparse
import ctypes
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from jobs import ERROR_BOUNDS, Job, Workload, load_library, median_seconds, time_once
from peers import Form, ggml_forms, read_problem, torch_forms
from report import Comparison, Entry, Ratio, describe_machine, write_chart, write_tables

GRID = [
    *(Workload(heads, context) for heads in (16, 128) for context in (512, 4096, 32768)),
    Workload(queries=4),
]
PREFILL = Workload(prefill=2048)
# A peer's result is wrong beyond this. ggml's flash attention sums in f16.
PEER_ERROR_BOUND = 5e-2
# A form that takes this many times as long as its library's best in a trial is not timed further.
HOPELESS = 1.3
# A form this slow gets fewer trials.
SLOW_SECONDS = 0.2


def checked_error(name: str, output: torch.Tensor, expected: torch.Tensor, bound: float) -> float:
    error = float((output.double() - expected).norm() / expected.norm())
    if not error <= bound:
        raise RuntimeError(f"{name}: the error is {error:.1e}, expected at most {bound}")
    return error


def our_form(job: Job, workload: Workload) -> Form:
    return Form(job.kernel(), job, lambda: read_problem(job, workload).our_output)


def promising(forms: Iterable[Form], expected: torch.Tensor) -> list[tuple[Form, float]]:
    """The forms that may be their library's fastest, with their errors. All are checked."""
    trials = []
    for form in forms:
        seconds = time_once(form.run)
        error = checked_error(form.name, form.output(), expected, PEER_ERROR_BOUND)
        repeats = 4 if seconds < SLOW_SECONDS else 1
        trials.append((min(seconds, *(time_once(form.run) for _ in range(repeats))), form, error))
    best = min(seconds for seconds, _, _ in trials)
    return [(form, error) for seconds, form, error in trials if seconds < HOPELESS * best]


def compare(library: ctypes.CDLL, workload: Workload, rounds: int) -> Comparison:
    print(f"timing {workload}", file=sys.stderr)
    torch.set_num_threads(workload.threads)
    fast = Job.attention(library, workload)
    exact = Job.attention(library, replace(workload, fast=False))
    problem = read_problem(fast, workload)
    expected = problem.expected()

    contenders = []
    for name, job, bound in (
        ("fast", fast, ERROR_BOUNDS[True]),
        ("exact", exact, ERROR_BOUNDS[False]),
    ):
        form = our_form(job, workload)
        contenders.append((name, form, checked_error(name, form.output(), expected, bound)))
    peers = {
        "ggml flash": ggml_forms(library, problem, flash=True),
        "ggml matmul": ggml_forms(library, problem, flash=False),
        "PyTorch": torch_forms(problem),
    }
    for name, forms in peers.items():
        contenders += [(name, form, error) for form, error in promising(forms, expected)]

    fma = Job(library, library.fma_job())
    fma_seconds, *times = median_seconds([fma, *(form.run for _, form, _ in contenders)], rounds)
    entries: dict[str, Entry] = {}
    for (name, form, error), seconds in zip(contenders, times, strict=True):
        entry = Entry(fast.amount() / seconds / 1e9, form.name, error)
        if name not in entries or entry.gflops > entries[name].gflops:
            entries[name] = entry
    return Comparison(workload, entries, fma.amount() / fma_seconds / 1e9)


def relative_speeds(
    library: ctypes.CDLL, base: Workload, others: dict[str, Workload], rounds: int
) -> list[Ratio]:
    """Operations a second of each workload, over those of `base`."""
    print(f"timing {', '.join(others)}", file=sys.stderr)
    jobs = [Job.attention(library, workload) for workload in (base, *others.values())]
    times = median_seconds(jobs, rounds)
    rates = [job.amount() / seconds for job, seconds in zip(jobs, times, strict=True)]
    return [Ratio(name, rate / rates[0]) for name, rate in zip(others, rates[1:], strict=True)]


def growth(library: ctypes.CDLL, name: str, short: Workload, rounds: int) -> Ratio:
    jobs = [
        Job.attention(library, replace(short, context=short.context * factor)) for factor in (1, 10)
    ]
    before, after = median_seconds(jobs, rounds)
    return Ratio(f"Time at 160k tokens over time at 16k, {name}", after / before)


def layer_bandwidth(library: ctypes.CDLL, threads: int, rounds: int) -> Ratio:
    layer = Job(library, library.layer_job(512, threads))
    layer.check(ERROR_BOUNDS[True])
    jobs = [layer, Job(library, library.memory_job(threads))]
    times = median_seconds(jobs, rounds)
    ours, limit = (job.amount() / seconds / 1e9 for job, seconds in zip(jobs, times, strict=True))
    name = f"DeepSeek-V3 layer's decode step over memory bandwidth, {threads} thread(s)"
    return Ratio(f"{name}: {ours:.1f} of {limit:.1f} GB/s", ours / limit)


def own_ratios(library: ctypes.CDLL, rounds: int) -> list[Ratio]:
    variants = {
        **{
            f"{cache} cache": Workload(cache=cache.encode())
            for cache in ("bf16", "fp8", "fp8_block", "q8_0", "q16")
        },
        **{f"{heads} head(s), per head": Workload(heads=heads) for heads in (1, 8, 12, 20)},
        **{
            f"Width {latent} + {rope}": Workload(latent=latent, rope=rope)
            for latent, rope in ((512, 0), (256, 64), (256, 32))
        },
        "Width 496 + 64 (run-time widths)": Workload(latent=496),
        "Batch-invariant mode": Workload(invariant=True),
    }
    ratios = relative_speeds(library, Workload(), variants, 3 * rounds)
    for threads in (1, 2):
        ragged = Workload(context=8000, min_context=100, batch=32, threads=threads)
        name = f"32 sequences of 100 to 8000 tokens over one of their total, {threads} thread(s)"
        ratios += relative_speeds(
            library, Workload(context=32 * 4050, threads=threads), {name: ragged}, rounds
        )
    ratios.append(growth(library, "dense", Workload(context=16384), rounds))
    ratios.append(
        growth(library, "2048 sparse slots", Workload(context=16384, sparse=2048), rounds)
    )
    return ratios + [layer_bandwidth(library, threads, rounds) for threads in (1, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libcontenders.so")
    parser.add_argument("--out", type=Path, required=True, help="folder for the table and chart")
    parser.add_argument("--rounds", type=int, default=11, help="turns that each contender gets")
    options = parser.parse_args()

    library = load_library(options.library)
    if not library.ggml_job_is_native():
        sys.exit("ggml was built without vector instructions, and would be no fair peer")
    with torch.inference_mode():
        comparisons = [
            compare(library, replace(workload, threads=threads), options.rounds)
            for threads in (1, 2)
            for workload in (*GRID, PREFILL)
        ]
    ratios = own_ratios(library, options.rounds)

    versions = f"ggml {library.ggml_job_version().decode()}, PyTorch {torch.__version__}"
    tables = write_tables(f"{describe_machine()}; {versions}.", comparisons, ratios)
    (options.out / "results.md").write_text(tables, encoding="utf-8")
    write_chart(comparisons, options.out / "results.svg")
    print(tables)


if __name__ == "__main__":
    main()
