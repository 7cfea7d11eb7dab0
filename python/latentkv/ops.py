"""The calls as PyTorch operators, in torch.ops.latentkv.

The public calls go through these while they are traced. Import this module only to load a program
that was exported with them. An operator holds no state: its settings are JSON text.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from . import _cache_view, _merge, _plan
from ._arrays import shape_of

__all__: list[str] = []


@functools.lru_cache(maxsize=1024)
def _fields(text: str | None) -> Any:
    """The native module takes lists wherever it takes tuples."""
    return json.loads(text) if text else None


def _cache_arrays(name: str, *arrays: Tensor | None) -> dict[str, Tensor | None]:
    parts = ("data", "rope", "value")
    return {f"{name}.{part}": array for part, array in zip(parts, arrays, strict=True)}


def _empty_state(plan: str, query: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    _, heads, _, _, _, value_dim, _ = _fields(plan)[0]
    tokens = shape_of("query", query, 3, 2)[0]
    out = query.new_empty((tokens, heads, value_dim), dtype=dtype)
    return out, query.new_empty((tokens, heads), dtype=torch.float32)


@torch.library.custom_op("latentkv::attend", mutates_args=())
def attend(
    plan: str,
    cache_data: Tensor,
    cache_rope: Tensor | None,
    cache_value: Tensor | None,
    cache_shape: str,
    cache_format: str | None,
    fp8_scale: float,
    fp8_value_scale: float,
    extra_data: Tensor | None,
    extra_rope: Tensor | None,
    extra_value: Tensor | None,
    extra_shape: str,
    extra_format: str | None,
    extra_fp8_scale: float,
    extra_fp8_value_scale: float,
    query: Tensor,
    query_rope: Tensor | None,
    query_offsets: Tensor | None,
    kv_lengths: Tensor | None,
    block_table: Tensor | None,
    page_offsets: Tensor | None,
    ranges: Tensor | None,
    tree: Tensor | None,
    drafts: Tensor | None,
    sparse_slots: Tensor | None,
    sparse_lengths: Tensor | None,
    extra_slots: Tensor | None,
    extra_lengths: Tensor | None,
    sinks: Tensor | None,
    kv_b_proj: Tensor | None,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    arrays = {
        **_cache_arrays("cache", cache_data, cache_rope, cache_value),
        **_cache_arrays("extra_cache", extra_data, extra_rope, extra_value),
        "query": query,
        "query_rope": query_rope,
        "query_offsets": query_offsets,
        "kv_lengths": kv_lengths,
        "block_table": block_table,
        "page_offsets": page_offsets,
        "ranges": ranges,
        "tree": tree,
        "drafts": drafts,
        "sparse_slots": sparse_slots,
        "sparse_lengths": sparse_lengths,
        "extra_slots": extra_slots,
        "extra_lengths": extra_lengths,
        "sinks": sinks,
        "kv_b_proj": kv_b_proj,
    }
    cache = (_fields(cache_shape), cache_format, fp8_scale, fp8_value_scale)
    extra = (_fields(extra_shape), extra_format, extra_fp8_scale, extra_fp8_value_scale)
    out, lse = _empty_state(plan, query, out_dtype)
    arrays.update(out=out, lse=lse)
    _plan.attend(_fields(plan), cache, extra if extra_shape else None, arrays)
    return out, lse


@attend.register_fake
def _(plan: str, *operands: Any) -> tuple[Tensor, Tensor]:
    operands_of_a_cache = 7
    return _empty_state(plan, query=operands[2 * operands_of_a_cache], dtype=operands[-1])


@torch.library.custom_op(
    "latentkv::write_cache", mutates_args=("cache_data", "cache_rope", "cache_value")
)
def write_cache(
    cache_data: Tensor,
    cache_rope: Tensor | None,
    cache_value: Tensor | None,
    cache_shape: str,
    cache_format: str | None,
    fp8_scale: float,
    fp8_value_scale: float,
    slots: Tensor,
    key: Tensor,
    rope: Tensor | None,
    value: Tensor | None,
    backend: str | None,
) -> None:
    arrays = _cache_arrays("cache", cache_data, cache_rope, cache_value)
    arrays.update(slots=slots, key=key, rope=rope, value=value)
    cache = (_fields(cache_shape), cache_format, fp8_scale, fp8_value_scale)
    _cache_view.write_cache(cache, _fields(backend), arrays)


@torch.library.custom_op("latentkv::read_cache", mutates_args=())
def read_cache(
    cache_data: Tensor,
    cache_rope: Tensor | None,
    cache_value: Tensor | None,
    cache_shape: str,
    cache_format: str | None,
    fp8_scale: float,
    fp8_value_scale: float,
    slots: Tensor,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    arrays = _cache_arrays("cache", cache_data, cache_rope, cache_value) | {"slots": slots}
    cache = (_fields(cache_shape), cache_format, fp8_scale, fp8_value_scale)
    return _cache_view.read_cache(cache, _fields(backend), arrays)


@read_cache.register_fake
def _(*operands: Any) -> tuple[Tensor, ...]:
    _, _, _, cache_shape, _, _, _, slots, _ = operands
    shapes = _cache_view.read_shapes(_fields(cache_shape), shape_of("slots", slots, 1)[0])
    return tuple(slots.new_empty(shape, dtype=torch.float32) for shape in shapes)


@torch.library.custom_op("latentkv::merge_states", mutates_args=())
def merge_states(
    outputs: list[Tensor], lses: list[Tensor], sinks: Tensor | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    return _merge.merge(outputs, lses, sinks, _fields(backend))


@merge_states.register_fake
def _(outputs: list[Tensor], *operands: Any) -> tuple[Tensor, Tensor]:
    first = outputs[0]
    return first.new_empty(first.shape), first.new_empty(first.shape[:2], dtype=torch.float32)
