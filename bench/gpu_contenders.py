"""latentkv and its baselines on an NVIDIA GPU.

Each function prepares one library for a problem, and returns a callable that queues the call on
the current stream and returns its output, with dimensions in the order tokens, heads, width. It
returns None for a workload that the library has no kernel for.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

import c_interface as c
import torch
from gpu_problem import (
    DEVICE,
    LATENT_DIM,
    NOPE_DIM,
    PAGE_SIZE,
    ROPE_DIM,
    SOFTMAX_SCALE,
    VALUE_DIM,
    Problem,
    offsets,
)

Run = Callable[[], torch.Tensor]
FLASHINFER_WORKSPACE_BYTES = 256 << 20


def view_of(tensor: torch.Tensor) -> c.View:
    return c.View(tensor.data_ptr(), tensor.stride(0), tensor.stride(1), c.DTYPE_BF16)


def memory_of(tensor: torch.Tensor) -> tuple[c_void_p, c_size_t]:
    return c_void_p(tensor.data_ptr()), c_size_t(tensor.numel() * tensor.element_size())


def cache_of(library: c.Library, problem: Problem, shape: c.Shape) -> c.CacheView:
    cache = c.CacheView()
    layout = (shape, c.CACHE_FORMATS[problem.workload.cache], PAGE_SIZE)
    if problem.workload.prefill:
        planes = (*memory_of(problem.key), *memory_of(problem.rope), *memory_of(problem.value))
        library.call("cache_view_planar", *layout, *planes, cache)
    else:
        library.call("cache_view_packed", *layout, *memory_of(problem.rows), cache)
    return cache


def args_of(problem: Problem, output: torch.Tensor) -> c.AttentionArgs:
    batch = c.Batch(
        num_sequences=problem.workload.batch,
        num_tokens=problem.tokens,
        query_offsets=problem.query_offsets.data_ptr(),
        kv_lengths=problem.lengths.data_ptr(),
        row_stride=problem.page_table.shape[1],
        pages=problem.page_table.data_ptr(),
        num_page_entries=problem.page_table.numel(),
    )
    return c.AttentionArgs(
        batch=ctypes.pointer(batch),
        query=view_of(problem.query),
        query_rope=view_of(problem.query[..., problem.key_dim :]),
        output=view_of(output),
        sparse_slots=None if problem.sparse_slots is None else problem.sparse_slots.data_ptr(),
        sparse_width=problem.workload.sparse,
    )


def latentkv(library: c.Library, instruction_set: str, problem: Problem) -> tuple[str, Run]:
    """Also returns the kernel's name."""
    workload = problem.workload
    options = c.CudaOptions(instruction_set=instruction_set.encode())
    backend = library.create("backend_create_cuda_with_options", options)
    shape = c.Shape(
        kind=c.SHAPE_EXPANDED if workload.prefill else c.SHAPE_ABSORBED,
        num_heads=workload.heads,
        key_dim=problem.key_dim,
        rope_dim=ROPE_DIM,
        value_dim=problem.value_dim,
        softmax_scale=SOFTMAX_SCALE,
    )
    plan_options = c.PlanOptions(
        cache_format=c.CACHE_FORMATS[workload.cache],
        mask=c.MASK_SPARSE if workload.sparse else c.MASK_CAUSAL,
        max_sequences=workload.batch,
        max_query_tokens=problem.tokens,
        max_kv_length=workload.sparse or problem.length,
    )
    plan = library.create("plan_create", backend, shape, plan_options)
    info = c.PlanInfo()
    library.call("plan_get_info", plan, info)
    workspace = torch.zeros(info.workspace_bytes, dtype=torch.uint8, device=DEVICE)
    output = problem.query.new_zeros(problem.tokens, workload.heads, problem.value_dim)
    cache = cache_of(library, problem, shape)
    args = args_of(problem, output)

    def run() -> torch.Tensor:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        library.call("plan_attend", plan, cache, args, *memory_of(workspace), stream)
        args.reuse_schedule = 1  # The baselines also schedule once for all layers of a step.
        return output

    return info.kernel_name.decode(), run


def flashmla(problem: Problem) -> Run | None:
    """Its dense kernel reads 16-bit rows, and its sparse one FP8 rows."""
    workload = problem.workload
    is_fp8 = workload.cache == "fp8_block"
    if workload.prefill or is_fp8 != bool(workload.sparse):
        return None
    import flash_mla

    schedule, _ = flash_mla.get_mla_metadata()
    query = problem.query.view(workload.batch, problem.queries, workload.heads, -1)
    rows = problem.rows.unsqueeze(2)
    return lambda: flash_mla.flash_mla_with_kvcache(
        query,
        rows,
        problem.page_table,
        problem.lengths,
        LATENT_DIM,
        schedule,
        softmax_scale=SOFTMAX_SCALE,
        causal=not workload.sparse,
        is_fp8_kvcache=is_fp8,
        indices=problem.sparse_slots,
    )[0]


def flashinfer(problem: Problem) -> Run | None:
    workload = problem.workload
    if workload.sparse or workload.cache != "bf16":
        return None
    import flashinfer as library

    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=DEVICE)
    common = {
        "causal": True,
        "sm_scale": SOFTMAX_SCALE,
        "q_data_type": torch.bfloat16,
        "kv_data_type": torch.bfloat16,
    }
    if workload.prefill:
        prefill = library.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        prefill.plan(
            problem.query_offsets,
            problem.query_offsets,
            num_qo_heads=workload.heads,
            num_kv_heads=workload.heads,
            head_dim_qk=NOPE_DIM + ROPE_DIM,
            head_dim_vo=VALUE_DIM,
            **common,
        )
        keys = problem.joined_keys()
        return lambda: prefill.run(problem.query, keys, problem.value)

    decode = library.BatchMLAPagedAttentionWrapper(workspace)
    decode.plan(
        problem.query_offsets,
        offsets(workload.batch, problem.page_table.shape[1]),
        problem.page_table.flatten(),
        problem.lengths,
        num_heads=workload.heads,
        head_dim_ckv=LATENT_DIM,
        head_dim_kpe=ROPE_DIM,
        page_size=PAGE_SIZE,
        **common,
    )
    widths = [LATENT_DIM, ROPE_DIM]
    parts = (*problem.query.split(widths, dim=-1), *problem.rows.split(widths, dim=-1))
    return lambda: decode.run(*parts)


def cudnn(problem: Problem) -> Run | None:
    if not problem.workload.prefill:
        return None
    from torch.nn.attention import SDPBackend, sdpa_kernel

    query, key, value = (
        tensor.unflatten(0, (problem.workload.batch, -1)).transpose(1, 2)
        for tensor in (problem.query, problem.joined_keys(), problem.value)
    )

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=SOFTMAX_SCALE
            )
        return output.transpose(1, 2)

    return run


# Each baseline's name, its Python module and its function.
BASELINES = (
    ("FlashMLA", "flash_mla", flashmla),
    ("FlashInfer", "flashinfer", flashinfer),
    ("PyTorch cuDNN", "torch", cudnn),
)
