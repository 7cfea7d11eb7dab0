"""Times latentkv against ggml, PyTorch and the machine's peak rates. Started by bench/run."""

import argparse
import ctypes
import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from baselines import Variant, ggml_variants, read_problem, torch_variants
from jobs import ERROR_BOUNDS, Job, Workload, load_library, median_seconds, time_once
from report import Comparison, Entry, Ratio, describe_machine, write_chart, write_tables

GRID = [
    *(Workload(heads, context) for heads in (16, 128) for context in (512, 4096, 32768)),
    Workload(queries=4),
]
PREFILL = Workload(prefill=2048)
# A baseline's max relative error. It is loose because ggml's flash attention accumulates in f16.
BASELINE_ERROR_BOUND = 5e-2
# A variant is dropped if its trial takes this many times as long as its library's fastest.
PRUNE_RATIO = 1.3
# A variant this slow gets fewer trials, and with --quick no warm-up calls.
SLOW_SECONDS = 0.2


def checked_error(name: str, output: torch.Tensor, expected: torch.Tensor, bound: float) -> float:
    error = float((output.double() - expected).norm() / expected.norm())
    if not error <= bound:
        raise RuntimeError(f"{name}: the error is {error:.1e}, expected at most {bound}")
    return error


def our_variant(job: Job, workload: Workload) -> Variant:
    return Variant(job.kernel(), job, lambda: read_problem(job, workload).our_output)


def prune_variants(
    variants: Iterable[Variant], expected: torch.Tensor
) -> list[tuple[Variant, float]]:
    """Checks every variant. Returns those that may be the library's fastest, with their errors."""
    trials = []
    for variant in variants:
        seconds = time_once(variant.run)
        error = checked_error(variant.name, variant.output(), expected, BASELINE_ERROR_BOUND)
        repeats = 4 if seconds < SLOW_SECONDS else 1
        trials.append(
            (min(seconds, *(time_once(variant.run) for _ in range(repeats))), variant, error)
        )
    best = min(seconds for seconds, _, _ in trials)
    return [(variant, error) for seconds, variant, error in trials if seconds < PRUNE_RATIO * best]


def compare(library: ctypes.CDLL, workload: Workload, rounds: int, quick: bool) -> Comparison:
    print(f"timing {workload}", file=sys.stderr)
    torch.set_num_threads(workload.threads)
    fast = Job.attention(library, workload)
    exact = Job.attention(library, replace(workload, fast=False))
    problem = read_problem(fast, workload)
    expected = problem.expected()

    candidates = []
    for name, job, bound in (
        ("fast", fast, ERROR_BOUNDS[True]),
        ("exact", exact, ERROR_BOUNDS[False]),
    ):
        variant = our_variant(job, workload)
        candidates.append((name, variant, checked_error(name, variant.output(), expected, bound)))
    # The types that PyTorch's bf16 forms get. The values differ from the others' by their rounding.
    bf16 = Job.attention(library, replace(workload, cache=b"bf16", bf16_queries=True))
    candidates.append(("fast bf16", our_variant(bf16, workload), bf16.check(ERROR_BOUNDS[True])))
    baselines = {
        "ggml flash": ggml_variants(library, problem, flash=True),
        "ggml matmul": ggml_variants(library, problem, flash=False),
        "PyTorch": torch_variants(problem),
    }
    for name, variants in baselines.items():
        candidates += [
            (name, variant, error) for variant, error in prune_variants(variants, expected)
        ]

    fma = Job(library, library.fma_job())
    fma_seconds, *times = median_seconds(
        [fma, *(variant.run for _, variant, _ in candidates)],
        rounds,
        max_warm_up_seconds=SLOW_SECONDS if quick else math.inf,
    )
    entries: dict[str, Entry] = {}
    for (name, variant, error), seconds in zip(candidates, times, strict=True):
        entry = Entry(fast.work() / seconds / 1e9, variant.name, error)
        if name not in entries or entry.gflops > entries[name].gflops:
            entries[name] = entry
    return Comparison(workload, entries, fma.work() / fma_seconds / 1e9)


def relative_speeds(
    library: ctypes.CDLL, base: Workload, others: dict[str, Workload], rounds: int
) -> list[Ratio]:
    """Each workload's FLOP/s, relative to that of `base`."""
    print(f"timing {', '.join(others)}", file=sys.stderr)
    jobs = [Job.attention(library, workload) for workload in (base, *others.values())]
    times = median_seconds(jobs, rounds)
    rates = [job.work() / seconds for job, seconds in zip(jobs, times, strict=True)]
    return [Ratio(name, rate / rates[0]) for name, rate in zip(others, rates[1:], strict=True)]


def context_scaling(library: ctypes.CDLL, name: str, short: Workload, rounds: int) -> Ratio:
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
    ours, limit = (job.work() / seconds / 1e9 for job, seconds in zip(jobs, times, strict=True))
    name = f"DeepSeek-V3 layer's decode step over memory bandwidth, {threads} thread(s)"
    return Ratio(f"{name}: {ours:.1f} of {limit:.1f} GB/s", ours / limit)


def cache_bandwidth(library: ctypes.CDLL, name: str, workload: Workload, rounds: int) -> Ratio:
    attention = Job.attention(library, workload)
    memory = Job(library, library.memory_job(workload.threads))
    seconds, memory_seconds = median_seconds([attention, memory], rounds)
    ours = library.attention_cache_bytes(attention.handle) / seconds / 1e9
    limit = memory.work() / memory_seconds / 1e9
    return Ratio(f"{name} over memory bandwidth: {ours:.1f} of {limit:.1f} GB/s", ours / limit)


def peaked_ratios(library: ctypes.CDLL, rounds: int) -> list[Ratio]:
    """The tail of 4096 keys holds about 1e-5 of the weight at a sink margin of 20, and 2% at 12."""
    ratios = []
    sizes = ((16, 4096, (20, 12)), (16, 32768, (20,)), (128, 4096, (20,)))
    for cache, (heads, context, margins) in product(("f16", "bf16"), sizes):
        base = Workload(heads, context, cache=cache.encode())
        name = f"over random ones: {heads} × {context}, {cache}"
        peaked = {
            f"Peaked logits, sink margin {margin}, {name}": replace(base, sink_lead=margin)
            for margin in margins
        }
        ratios += relative_speeds(library, base, peaked, 3 * rounds)
    return ratios


def bandwidth_ratios(library: ctypes.CDLL, rounds: int) -> list[Ratio]:
    """Each cache has about 512 MiB, as the bandwidth probe's array does."""
    workloads = {
        "GQA decode, 32 heads on 32 KV heads": Workload(32, 32768, kv_heads=32),
        "GQA decode, 32 heads on 8 KV heads": Workload(32, 131072, kv_heads=8),
        "MLA decode, 1 head": Workload(1, 458752),
    }
    ratios = [cache_bandwidth(library, *named, 3 * rounds) for named in workloads.items()]
    return ratios + [layer_bandwidth(library, threads, 3 * rounds) for threads in (1, 2)]


def latentkv_ratios(library: ctypes.CDLL, rounds: int) -> list[Ratio]:
    variants = {
        **{
            f"{cache} cache": Workload(cache=cache.encode())
            for cache in ("bf16", "fp8", "fp8_block", "q8_0", "q16")
        },
        **{f"{heads} head(s), per head": Workload(heads=heads) for heads in (1, 4, 8, 12, 20)},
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
    ratios.append(context_scaling(library, "dense", Workload(context=16384), rounds))
    ratios.append(
        context_scaling(library, "2048 sparse slots", Workload(context=16384, sparse=2048), rounds)
    )
    return ratios + peaked_ratios(library, rounds) + bandwidth_ratios(library, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="libbench_kernels.so")
    parser.add_argument("--out", type=Path, required=True, help="folder for the table and chart")
    parser.add_argument("--rounds", type=int, help="timing rounds: 11, or 5 with --quick")
    parser.add_argument("--quick", action="store_true", help="only the one-thread table")
    options = parser.parse_args()
    rounds = options.rounds or (5 if options.quick else 11)

    library = load_library(options.library)
    if not library.ggml_job_is_native():
        sys.exit("ggml was built without vector instructions, and would be no fair baseline")
    with torch.inference_mode():
        comparisons = [
            compare(library, replace(workload, threads=threads), rounds, options.quick)
            for threads in ((1,) if options.quick else (1, 2))
            for workload in (*GRID, PREFILL)
        ]
    ratios = [] if options.quick else latentkv_ratios(library, rounds)

    versions = f"ggml {library.ggml_job_version().decode()}, PyTorch {torch.__version__}"
    tables = write_tables(f"{describe_machine()}; {versions}.", comparisons, ratios)
    (options.out / "results.md").write_text(tables, encoding="utf-8")
    write_chart(comparisons, options.out / "results.svg")
    print(tables)


if __name__ == "__main__":
    main()
