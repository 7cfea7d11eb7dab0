"""The ggml and PyTorch implementations of a workload, all run on the same values as latentkv."""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from jobs import NOPE_DIM, VALUE_DIM, Job, Workload, address
from torch.nn import functional

PREFILL_CHUNK = 256


@dataclass
class Problem:
    """Dense f32 tensors. In decode there is one KV head, and all heads are rows of it."""

    query: torch.Tensor  # [kv_heads, rows, key_width]
    key: torch.Tensor  # [kv_heads, keys, key_width]
    value: torch.Tensor  # [kv_heads, keys, value_width]
    mask: torch.Tensor | None  # Additive, [rows, keys]
    scale: float
    workload: Workload
    our_output: torch.Tensor  # [kv_heads, rows, value_width]

    def expected(self) -> torch.Tensor:
        heads = []
        for query, key, value in zip(self.query, self.key, self.value, strict=True):
            logits = query.double() @ key.double().T * self.scale
            logits = logits if self.mask is None else logits + self.mask
            heads.append(logits.softmax(-1) @ value.double())
        return torch.stack(heads)


@dataclass
class Variant:
    name: str
    run: Callable[[], object]
    output: Callable[[], torch.Tensor]  # Valid after a run.


def read_problem(job: Job, workload: Workload) -> Problem:
    """The inputs and the last output of one of our attention jobs."""
    heads, prefill = workload.heads, workload.prefill
    tokens, keys = (prefill, prefill) if prefill else (workload.queries, workload.context)
    kv_heads, width = (heads, NOPE_DIM) if prefill else (1, workload.latent)
    query = torch.empty(tokens, heads, width + workload.rope)
    key = torch.empty(keys, kv_heads, width)
    rope = torch.empty(keys, 1, workload.rope)
    value = torch.empty(keys, kv_heads, VALUE_DIM) if prefill else key
    output = torch.empty(tokens, heads, value.shape[-1])
    if not job.library.attention_arrays(
        job.handle, *map(address, (query, key, rope, value, output))
    ):
        raise RuntimeError("the job's arrays could not be read")

    mask = None
    if tokens > 1:
        mask = (
            torch.full((tokens, keys), -math.inf)
            .triu(keys - tokens + 1)
            .repeat(heads // kv_heads, 1)
        )
    return Problem(
        query=query.transpose(0, 1).reshape(kv_heads, -1, query.shape[-1]).contiguous(),
        key=torch.cat([key, rope.expand(-1, kv_heads, -1)], dim=-1).transpose(0, 1).contiguous(),
        value=value.transpose(0, 1).contiguous(),
        mask=mask,
        scale=(NOPE_DIM + workload.rope) ** -0.5,
        workload=workload,
        our_output=output.transpose(0, 1).reshape(kv_heads, -1, output.shape[-1]),
    )


class GgmlProblem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "mask")),
        *((name, ctypes.c_int) for name in ("heads", "kv_heads", "rows", "keys")),
        *((name, ctypes.c_int) for name in ("key_width", "value_width", "chunk", "threads")),
        ("scale", ctypes.c_float),
        ("flash", ctypes.c_bool),
        ("f16_cache", ctypes.c_bool),
    )


def ggml_variant(
    library: ctypes.CDLL, problem: Problem, flash: bool, f16: bool, heads: int, chunk: int | None
) -> Variant:
    kv_heads, keys, key_width = problem.key.shape
    rows = problem.query.shape[1] * kv_heads // heads
    value: torch.Tensor | None = problem.value
    if not flash:
        value = problem.value.transpose(1, 2).contiguous()
    elif not problem.workload.prefill:
        value = None
    arguments = GgmlProblem(
        *map(address, (problem.query, problem.key, value, problem.mask)),
        *(heads, kv_heads, rows, keys, key_width, problem.value.shape[-1], chunk or rows),
        *(problem.workload.threads, problem.scale, flash, f16),
    )
    job = Job(library, library.ggml_job(ctypes.byref(arguments)))

    def output() -> torch.Tensor:
        result = torch.empty(problem.our_output.shape)
        library.ggml_job_output(job.handle, address(result))
        return result

    name = ("flash" if flash else "matmul") + (", f16" if f16 else ", f32")
    name += ", chunked" if chunk else ", by head" if heads > kv_heads else ""
    return Variant(name, job, output)


def ggml_variants(library: ctypes.CDLL, problem: Problem, flash: bool) -> Iterator[Variant]:
    kv_heads = problem.key.shape[0]
    for f16 in (True, False):
        yield ggml_variant(library, problem, flash, f16, kv_heads, None)
        if problem.workload.prefill:
            yield ggml_variant(library, problem, flash, f16, kv_heads, PREFILL_CHUNK)
        elif flash:
            yield ggml_variant(library, problem, flash, f16, problem.workload.heads, None)


def torch_variants(problem: Problem) -> Iterator[Variant]:
    value_width = problem.value.shape[-1]
    causal = problem.workload.prefill > 0

    def matmul(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, chunk: int
    ) -> torch.Tensor:
        """Each chunk of rows attends only to the keys up to its last row."""
        rows, outputs = query.shape[1], []
        for first in range(0, rows, chunk):
            end = min(first + chunk, rows)
            keys = key.shape[1] - (rows - end)
            logits = query[:, first:end] @ key[:, :keys].mT
            if problem.mask is not None:
                logits += problem.mask[first:end, :keys]
            outputs.append(logits.softmax(-1) @ value[:, :keys])
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def fused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        mask = None if causal or problem.mask is None else problem.mask.to(query.dtype)
        output = functional.scaled_dot_product_attention(
            query[None], key[None], value[None], attn_mask=mask, is_causal=causal, scale=1.0
        )
        return output[0, ..., :value_width]

    def onednn(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        logits = functional.linear(query.to_mkldnn(), key).to_dense()
        logits = logits if problem.mask is None else logits + problem.mask
        return functional.linear(logits.softmax(-1).to_mkldnn(), value).to_dense()[None]

    runs: dict[str, Callable[[], torch.Tensor]] = {}
    # Without bf16 instructions PyTorch's 16-bit matmuls take minutes at these sizes.
    features = torch.cpu.get_capabilities()
    has_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    for name, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)][: 1 + has_bf16]:
        query, key = (problem.query * problem.scale).to(dtype), problem.key.to(dtype)
        value = problem.value.to(dtype) if causal else key[..., :value_width]
        runs[f"matmul, {name}"] = partial(matmul, query, key, value, query.shape[1])
        # The fused kernel needs values as wide as the keys.
        padded = functional.pad(value, (0, key.shape[-1] - value_width)) if causal else key
        runs[f"fused, {name}"] = partial(fused, query, key, padded)
        if causal:
            runs[f"matmul, {name}, chunked"] = partial(
                matmul, query, key, value, PREFILL_CHUNK // 2
            )
    if not causal and torch.backends.mkldnn.is_available():
        transposed = problem.value[0].T.contiguous().to_mkldnn()
        scaled = problem.query[0] * problem.scale
        runs["oneDNN, f32"] = partial(onednn, scaled, problem.key[0].to_mkldnn(), transposed)
    for name, run in runs.items():
        yield Variant(name, run, run)
