"""The decode and sparse prefill calls of FlashMLA for Hopper, on any back end.

    from latentkv.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

They also take any head count, width and page size, float32, and tensors on the CPU. As in FlashMLA,
the log-sum-exp is a natural log without the sinks, and +inf for a query that sees no key.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._arrays import as_operands, is_traced
from ._cache_view import CacheFields
from ._compat import check_tensor, renamed
from ._errors import Error, InvalidArgumentError
from ._plan import Plan, attend
from ._shape import AttentionShape

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_COMMON_NAMES = {
    "query": "q",
    "sinks": "attn_sink",
    "sparse_slots": "indices",
    "mask.sparse_slots": "indices",
    "sparse_lengths": "topk_length",
    "mask.sparse_lengths": "topk_length",
}
_PREFILL_NAMES = _COMMON_NAMES | {"cache.data": "kv"}
_DECODE_NAMES = _COMMON_NAMES | {
    "cache.data": "k_cache",
    "kv_lengths": "cache_seqlens",
    "page_table.pages": "block_table",
    "extra_cache.data": "extra_k_cache",
    "extra_slots": "extra_indices_in_kvcache",
    "extra.slots": "extra_indices_in_kvcache",
    "extra_lengths": "extra_topk_length",
    "extra.lengths": "extra_topk_length",
}

# A GPU needs these to be contiguous.
_INDEX_ARRAYS = (
    "block_table",
    "kv_lengths",
    "sparse_slots",
    "sparse_lengths",
    "extra_slots",
    "extra_lengths",
    "sinks",
)

# How many elements of keys are gathered at once for max_logits: enough to fill a GPU, and few
# enough to stay in a CPU's cache.
_GATHERED_ON_GPU = 1 << 26
_GATHERED_ON_CPU = 1 << 21


@dataclass
class FlashMLASchedMeta:
    """Holds nothing, as each call makes its own schedule. So it may be reused with any lengths."""

    have_initialized: bool = False
    config: None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments are accepted for older callers and have no meaning."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of b sequences of s queries with h heads, whose values are the keys' first columns.

    Args:
        q: [b, s, h, d].
        k_cache: [pages, page_size, kv_heads, d], or with `is_fp8_kvcache` bytes in the last axis:
            the format fp8_block (656 bytes), or fp8_v4 (584) where d is `head_dim_v`.
        block_table: int32 [b, max_pages]. As in FlashMLA, it is not read if there are `indices`.
        cache_seqlens: int32 [b]. Likewise.
        softmax_scale: By default d ** -0.5, which is not DeepSeek's scale.
        indices: int32 [b, s, topk]: the slots that each query sees. -1 is skipped.
        attn_sink: float32 [h].
        extra_k_cache: A second cache, whose slots `extra_indices_in_kvcache` join the same softmax.
        topk_length, extra_topk_length: int32 [b]: how many of those slots are read.

    Returns:
        The output [b, s, h, head_dim_v], and the log-sum-exp, float32 [b, h, s].
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise TypeError("tile_scheduler_metadata must come from get_mla_metadata")
    if num_splits is not None:
        raise InvalidArgumentError("num_splits is given, expected None")
    if causal and indices is not None:
        raise InvalidArgumentError("causal is set, but indices make their own mask")
    arguments = (
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        softmax_scale,
        causal,
        is_fp8_kvcache,
        indices,
        attn_sink,
        extra_k_cache,
        extra_indices_in_kvcache,
        topk_length,
        extra_topk_length,
    )
    if is_traced(q):
        out, lse = _decode_operator(*as_operands(*arguments))
        return out, lse
    return _decode(*arguments)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse attention of s queries with h heads, whose values are the keys' first `d_v` columns.

    Args:
        q: [s, h, d].
        kv: [keys, 1, d].
        indices: int32 [s, 1, topk]. An index outside `kv` is skipped.
        attn_sink: float32 [h].
        topk_length: int32 [s]: how many of each query's indices are read.

    Returns:
        The output [s, h, d_v], the greatest scaled logit and the log-sum-exp, both float32 [s, h].
        The greatest logit of a query that sees no key is -inf.
    """
    arguments = (q, kv, indices, sm_scale, d_v, attn_sink, topk_length)
    if is_traced(q):
        out, max_logits, lse = _prefill_operator(*as_operands(*arguments))
        return out, max_logits, lse
    return _prefill(*arguments)


@functools.lru_cache(maxsize=256)
def _plan_for(heads: int, width: int, value_width: int, scale: float, mask: str) -> Plan:
    if not 0 < value_width <= width:
        raise InvalidArgumentError(f"the values' width is {value_width}, expected 1 to {width}")
    return Plan(AttentionShape.absorbed(heads, value_width, width - value_width, scale), mask=mask)


def _describe(name: str, rows: Tensor, plan: Plan, is_fp8: bool) -> CacheFields:
    format = None
    if is_fp8:
        format = "fp8_block" if plan.shape.rope_dim > 0 else "fp8_v4"
    elif rows.itemsize == 1:
        raise InvalidArgumentError(f"{name} has type {rows.dtype}, but is not declared to be FP8")
    return plan.shape._fields, format, 1.0, 1.0


def _sizes(name: str, tensor: Tensor, axes: int) -> torch.Size:
    if isinstance(tensor, Tensor) and len(sizes := tensor.shape) == axes:
        return sizes
    return check_tensor(name, tensor, (None,) * axes).shape


def _slot_lists(name: str, indices: Tensor, batch: int, queries: int) -> Tensor:
    return check_tensor(name, indices, (batch, queries, None)).flatten(0, 1)


def _for_each_query(name: str, lengths: Tensor, batch: int, queries: int) -> Tensor:
    check_tensor(name, lengths, (batch,))
    return lengths if queries == 1 else lengths[:, None].expand(-1, queries).flatten()


def _attend(
    plan: Plan, cache: CacheFields, extra: CacheFields | None, arrays: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The query is [tokens, h, d] or [b, 1, h, d], and the results have the matching shapes."""
    query = arrays["query"]
    tokens, *ones, heads, _ = query.shape
    out = arrays["out"] = query.new_empty(tokens, *ones, heads, plan.shape.value_dim)
    lse = arrays["lse"] = query.new_empty(tokens, heads, *ones, dtype=torch.float32)
    if not query.is_cpu:
        for name in _INDEX_ARRAYS:
            if isinstance(arrays.get(name), Tensor):
                arrays[name] = arrays[name].contiguous()
    if attend(plan._fields, cache, extra, arrays):
        lse.nan_to_num_(math.nan, math.inf, math.inf)
    return out, lse


def _attend_by_kv_head(
    plan: Plan, cache: CacheFields, arrays: dict[str, Any], kv_heads: int
) -> tuple[Tensor, Tensor]:
    """Each KV head is a latent cache of its own, for one group of the query's heads."""
    group, sinks = plan.shape.num_heads, arrays["sinks"]
    if sinks is not None:
        check_tensor("attn_sink", sinks, (kv_heads * group,))
    states = []
    for kv_head in range(kv_heads):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        own = {
            "query": arrays["query"][..., heads, :],
            "cache.data": arrays["cache.data"][:, :, kv_head],
            "sinks": None if sinks is None else sinks[heads],
        }
        states.append(_attend(plan, cache, None, arrays | own))
    outs, lses = zip(*states, strict=True)
    return torch.cat(outs, dim=-2), torch.cat(lses, dim=1)


def _decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    softmax_scale: float | None,
    causal: bool,
    is_fp8_kvcache: bool,
    indices: Tensor | None,
    attn_sink: Tensor | None,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor | None,
    topk_length: Tensor | None,
    extra_topk_length: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, width = _sizes("q", q, 4)
    kv_heads = _sizes("k_cache", k_cache, 4)[2]
    is_sparse = indices is not None or extra_k_cache is not None
    if kv_heads != 1 and (kv_heads == 0 or heads % kv_heads != 0 or is_sparse):
        raise InvalidArgumentError(
            f"k_cache has {kv_heads} heads, expected 1 or, without indices, a divisor of {heads}"
        )
    scale = max(width, 1) ** -0.5 if softmax_scale is None else float(softmax_scale)
    mask = "sparse" if indices is not None else "causal" if causal else "none"
    plan = _plan_for(heads // kv_heads, width, head_dim_v, scale, mask)
    cache, extra = _describe("k_cache", k_cache, plan, is_fp8_kvcache), None

    arrays = {"query": q, "cache.data": k_cache, "sinks": attn_sink}
    if indices is None:
        arrays["block_table"], arrays["kv_lengths"] = block_table, cache_seqlens
    else:
        arrays["sparse_slots"] = _slot_lists("indices", indices, batch, queries)
    if topk_length is not None:
        arrays["sparse_lengths"] = _for_each_query("topk_length", topk_length, batch, queries)
    if extra_k_cache is not None:
        arrays["extra_cache.data"] = check_tensor("extra_k_cache", extra_k_cache, (None,) * 4)
        extra = _describe("extra_k_cache", extra_k_cache, plan, is_fp8_kvcache)
    if (slots := extra_indices_in_kvcache) is not None:
        arrays["extra_slots"] = _slot_lists("extra_indices_in_kvcache", slots, batch, queries)
    if (lengths := extra_topk_length) is not None:
        arrays["extra_lengths"] = _for_each_query("extra_topk_length", lengths, batch, queries)
    if queries != 1:
        arrays["query"] = q.flatten(0, 1)
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        arrays["query_offsets"] = offsets.mul_(queries)

    try:
        if kv_heads == 1:
            out, lse = _attend(plan, cache, extra, arrays)
        else:
            out, lse = _attend_by_kv_head(plan, cache, arrays, kv_heads)
    except Error as error:
        raise renamed(error, _DECODE_NAMES) from None
    if queries == 1:
        return out, lse
    lse = lse.view(batch, queries, heads).transpose(1, 2).contiguous()
    return out.view(batch, queries, heads, head_dim_v), lse


def _max_logits(q: Tensor, keys: Tensor, slots: Tensor, scale: float) -> Tensor:
    """The kernels keep no maximum, so the logits are computed again, a few queries at a time."""
    maxima = q.new_empty(q.shape[:2], dtype=torch.float32)
    gathered = _GATHERED_ON_CPU if q.is_cpu else _GATHERED_ON_GPU
    step = max(gathered // (slots.shape[1] * keys.shape[1]), 1)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        for first in range(0, len(q), step):
            part = slice(first, first + step)
            chosen = torch.nn.functional.embedding(slots[part].clamp(min=0), keys)
            logits = torch.bmm(q[part].float(), chosen.float().transpose(1, 2))
            maxima[part] = logits.masked_fill_(slots[part, None] < 0, -math.inf).amax(dim=2)
    return maxima.mul_(scale)


def _prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, width = check_tensor("q", q, (None,) * 3).shape
    check_tensor("kv", kv, (None, 1, width))
    slots = check_tensor("indices", indices, (tokens, 1, None), torch.int32)[:, 0]
    is_valid = (slots >= 0) & (slots < len(kv))
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (tokens,), torch.int32)
        is_valid &= torch.arange(slots.shape[1], device=slots.device) < topk_length[:, None]
    slots = slots.where(is_valid, -1)

    plan = _plan_for(heads, width, d_v, float(sm_scale), "sparse")
    arrays = {"query": q, "cache.data": kv, "sinks": attn_sink}  # Each key is a page.
    arrays.update(sparse_slots=slots, sparse_lengths=topk_length)
    try:
        out, lse = _attend(plan, _describe("kv", kv, plan, is_fp8=False), None, arrays)
    except Error as error:
        raise renamed(error, _PREFILL_NAMES) from None
    return out, _max_logits(q, kv[:, 0], slots, sm_scale), lse


_decode_operator = torch.library.custom_op(
    "latentkv::flash_mla_with_kvcache", _decode, mutates_args=()
)
_prefill_operator = torch.library.custom_op(
    "latentkv::flash_mla_sparse_fwd", _prefill, mutates_args=()
)


@_decode_operator.register_fake
def _(q: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    _, _, _, head_dim_v, *_ = operands
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, head_dim_v)
    return out, q.new_empty(batch, heads, queries, dtype=torch.float32)


@_prefill_operator.register_fake
def _(q: Tensor, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, _, _, d_v, *_ = operands
    tokens, heads, _ = q.shape
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    return q.new_empty(tokens, heads, d_v), torch.empty_like(lse), lse
