"""The C functions of libbench_kernels, and interleaved timing."""

import ctypes
import math
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import torch

NOPE_DIM = 128
VALUE_DIM = 128
# latentkv's error bounds on ordinary inputs, keyed by Workload.fast.
ERROR_BOUNDS = {True: 2e-3, False: 1e-5}


@dataclass(frozen=True)
class Workload:
    """The arguments of attention_job, in its order."""

    heads: int = 16
    context: int = 4096
    queries: int = 1
    batch: int = 1
    min_context: int = 0
    prefill: int = 0
    sparse: int = 0
    latent: int = 512
    rope: int = 64
    cache: bytes = b"f16"
    fast: bool = True
    invariant: bool = False
    threads: int = 1
    kv_heads: int = 0
    sink_lead: int = 0
    bf16_queries: bool = False


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name in ("attention_job", "layer_job", "fma_job", "memory_job", "ggml_job"):
        getattr(library, name).restype = ctypes.c_void_p
    for name in ("job_run", "attention_arrays", "ggml_job_is_native"):
        getattr(library, name).restype = ctypes.c_bool
    for name in ("job_work", "job_error", "attention_cache_bytes"):
        getattr(library, name).restype = ctypes.c_double
    library.ggml_job_version.restype = ctypes.c_char_p
    return library


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


class Job:
    """Owns a job of libbench_kernels. Calling it runs the job once."""

    def __init__(self, library: ctypes.CDLL, handle: int | None) -> None:
        if handle is None:
            raise RuntimeError("a job could not be set up")
        self.library = library
        self.handle = ctypes.c_void_p(handle)
        weakref.finalize(self, library.job_free, self.handle)

    @classmethod
    def attention(cls, library: ctypes.CDLL, workload: Workload) -> "Job":
        job = cls(library, library.attention_job(*astuple(workload)))
        job.check(ERROR_BOUNDS[workload.fast])
        return job

    def __call__(self) -> None:
        if not self.library.job_run(self.handle):
            raise RuntimeError("a job failed")

    def work(self) -> float:
        return float(self.library.job_work(self.handle))

    def check(self, bound: float) -> float:
        """Runs the job, and returns its relative error."""
        self()
        error = float(self.library.job_error(self.handle))
        if not error <= bound:
            raise RuntimeError(f"latentkv's error is {error:.1e}, expected at most {bound}")
        return error

    def kernel(self) -> str:
        name = ctypes.create_string_buffer(64)
        self.library.attention_kernel_name(self.handle, name, len(name))
        return name.value.decode()


def time_once(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(
    runs: Sequence[Callable[[], object]], rounds: int, max_warm_up_seconds: float = math.inf
) -> list[float]:
    """Returns each callable's median time. They are interleaved, so noise affects all equally.

    Each turn starts with an untimed warm-up call, which brings its data back into the CPU's caches.
    After the first round, a callable that takes over `max_warm_up_seconds` does without.
    """
    turn_seconds = 0.02
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, samples, strict=True):
            if not times or times[-1] <= max_warm_up_seconds:
                run()
            end = time.perf_counter() + turn_seconds
            times.append(time_once(run))
            while time.perf_counter() < end:
                times.append(time_once(run))
    return [statistics.median(times) for times in samples]
