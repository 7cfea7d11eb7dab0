"""Times one small decode call from C++ and from Python, on one thread.

Usage: call_overhead.py, in an environment with the latentkv package and PyTorch.

The C++ time is that of `latentkv bench`, which is built from the same objects as the package. Every
Python call allocates its output, which the C++ call does not. The cache holds one token, so that
the noise in the kernel's time does not hide the difference.
"""

import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

os.environ["OMP_NUM_THREADS"] = "1"  # Before anything loads OpenMP.

import torch  # noqa: E402

import latentkv  # noqa: E402
from latentkv import flash_mla, flashinfer  # noqa: E402

HEADS, LATENT, ROPE, TOKENS = 16, 512, 64, 1
SCALE = 192**-0.5
ROUNDS = 51
SECONDS_PER_ROUND = 0.03
CALLS_PER_SAMPLE = 20


def time_cpp() -> float:
    """In microseconds, as are all times here."""
    command = [sys.executable, "-m", "latentkv", "bench", "--json", "--threads=1", "--cache=f16"]
    command += ["--precision=exact", f"--heads={HEADS}", f"--context={TOKENS}"]
    command += [f"--seconds={SECONDS_PER_ROUND}"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(report["median_ms"]) * 1e3


def time_python(call: Callable[[], object]) -> float:
    samples: list[float] = []
    while sum(samples) < SECONDS_PER_ROUND:
        samples.append(timeit.timeit(call, number=CALLS_PER_SAMPLE))
    return statistics.median(samples) / CALLS_PER_SAMPLE * 1e6


def python_calls() -> dict[str, Callable[[], object]]:
    width = LATENT + ROPE
    query, rows = torch.randn(1, HEADS, width), torch.randn(1, TOKENS, width).half()
    table = torch.zeros(1, 1, dtype=torch.int32)
    lengths = torch.tensor([TOKENS], dtype=torch.int32)

    plan = latentkv.Plan(latentkv.AttentionShape.absorbed(HEADS, LATENT, ROPE, SCALE))
    cache = latentkv.CacheView(plan.shape, rows)
    np_query, np_table, np_lengths = query.numpy(), table.numpy(), lengths.numpy()
    np_cache = latentkv.CacheView(plan.shape, rows.numpy())

    q, k_cache, (metadata, _) = query[None], rows[:, :, None], flash_mla.get_mla_metadata()
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(torch.empty(0))
    offsets = torch.tensor([0, 1], dtype=torch.int32)
    sizes = (HEADS, LATENT, ROPE, TOKENS)
    wrapper.plan(offsets, offsets, table[0], lengths, *sizes, True, SCALE, query.dtype, rows.dtype)
    return {
        "Plan.attend, NumPy": lambda: plan.attend(
            np_query, np_cache, block_table=np_table, kv_lengths=np_lengths
        ),
        "Plan.attend, PyTorch": lambda: plan.attend(
            query, cache, block_table=table, kv_lengths=lengths
        ),
        "flash_mla_with_kvcache": lambda: flash_mla.flash_mla_with_kvcache(
            q, k_cache, table, lengths, LATENT, metadata, None, SCALE, True
        ),
        "BatchMLAPagedAttentionWrapper.run": lambda: wrapper.run(query=query, kv_cache=rows),
    }


def main() -> None:
    calls = python_calls()
    times: dict[str, list[float]] = {name: [] for name in ("C++", *calls)}
    for _ in range(ROUNDS):
        times["C++"].append(time_cpp())
        for name, call in calls.items():
            times[name].append(time_python(call))
    print(f"| {latentkv.Backend().full_name} | Median, µs | Over C++, µs |\n|---|---|---|")
    for name, own in times.items():
        # Differences within a round cancel slow changes in the machine's speed.
        extra = statistics.median(time - cpp for time, cpp in zip(own, times["C++"], strict=True))
        print(f"| {name} | {statistics.median(own):.1f} | {extra:.1f} |")


if __name__ == "__main__":
    main()
