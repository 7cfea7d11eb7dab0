"""Attention over a paged cache."""

import json
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from . import _native
from ._arrays import Array, as_operands, export, framework_of, is_traced, shape_of
from ._backend import Backend, BackendFields, fields_of
from ._cache_view import CacheFields, CacheView
from ._errors import InvalidArgumentError
from ._shape import AttentionShape, ShapeFields

OptionFields = tuple[str, str, bool, str]
PlanFields = tuple[ShapeFields, OptionFields, BackendFields | None]


@dataclass(frozen=True)
class Plan:
    """Attention of one shape and kind of mask, for any batch, cache format and device.

    A plan holds no state, so layers and threads may share one.

    Args:
        mask: "causal", which is aligned to the end of the keys, "none", "ranges", "tree" or
            "sparse".
        precision: "exact" computes in float32, and "fast" in int16 on CPUs where that is faster.
            On CPUs, "fast" also leaves out keys of negligible probability.
        batch_invariant: Makes a row's bits independent of the rest of the batch and of the paging.
        form: For calls with `kv_b_proj`: "absorbed", "expanded", or "automatic" for the cheaper.
        backend: By default that of the query's device.
    """

    shape: AttentionShape
    _: KW_ONLY
    mask: str = "causal"
    precision: str = "exact"
    batch_invariant: bool = False
    form: str = "automatic"
    backend: Backend | None = None
    _fields: PlanFields = field(init=False, repr=False, compare=False)
    _text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.shape, AttentionShape):
            raise TypeError(f"shape is a {type(self.shape).__name__}, expected an AttentionShape")
        options = (self.mask, self.precision, self.batch_invariant, self.form)
        _native.check_options(options)
        fields = (self.shape._fields, options, fields_of(self.backend))
        object.__setattr__(self, "_fields", fields)
        object.__setattr__(self, "_text", json.dumps(fields, default=int))

    def attend(
        self,
        query: Array,
        cache: CacheView,
        *,
        query_rope: Array | None = None,
        query_offsets: Array | None = None,
        kv_lengths: Array | None = None,
        block_table: Array | None = None,
        page_offsets: Array | None = None,
        ranges: Array | None = None,
        tree: Array | None = None,
        drafts: Array | None = None,
        sparse_slots: Array | None = None,
        sparse_lengths: Array | None = None,
        extra_cache: CacheView | None = None,
        extra_slots: Array | None = None,
        extra_lengths: Array | None = None,
        sinks: Array | None = None,
        kv_b_proj: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Attends to a cache that already holds the queries' own tokens.

        All arrays are on one device. Index arrays are int32 and, on a GPU, contiguous. An array
        that the plan's mask does not read is refused.

        Args:
            query: [tokens, heads, key_dim + rope_dim] in float32, float16 or bfloat16, rotated.
                With `query_rope` [tokens, heads, rope_dim], it has only the first `key_dim`.
            query_offsets: [sequences + 1], from 0: where each sequence's queries start. By default
                each has one. Tokens beyond the last offset are padding, and give zeros.
            kv_lengths: [sequences], with the queries' own keys. Not for a sparse mask.
            block_table: [sequences, max_pages]. With `page_offsets` [sequences + 1], it is the
                sequences' pages one after another. Not for a sparse mask.
            ranges: [tokens, 2]: the positions [begin, end) that each query sees.
            tree: int64 or uint64 [tokens]. Bit j says whether a query sees its sequence's query j.
            drafts: Optional bits as in `tree`, under a causal or ranges mask.
            sparse_slots: [tokens, width]: the slots that each query sees. -1 is skipped.
            sparse_lengths: Optional, [tokens]: how many of those slots are read.
            extra_cache: A second cache under a sparse mask, with its own `extra_slots` and optional
                `extra_lengths`. Its keys join the same softmax.
            sinks: Optional, float32 [heads]: a logit that joins the softmax's denominator only.
            kv_b_proj: [heads * (key_dim + value_dim), kv_lora_rank]. With it, a plan of an expanded
                shape reads a cache of latents, whose shape is the absorbed one. On a GPU the
                products have the query's type, and the expanded form covers all of `block_table`.
            out: A contiguous array to hold the output.
            lse: A contiguous array to hold the log-sum-exp.

        Returns:
            The output [tokens, heads, value_dim], by default of the query's framework and type.
            With `return_lse` also the natural log-sum-exp, float32 [tokens, heads], without sinks.
            A query that sees no key has zeros and -inf.
        """
        if not isinstance(cache, CacheView) or not isinstance(extra_cache, (CacheView, type(None))):
            raise TypeError("cache and extra_cache must be of type CacheView")
        arrays = {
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
        if is_traced(query):
            out, lse = self._trace(cache, extra_cache, arrays, out, lse)
        else:
            out, lse = self._run(cache, extra_cache, arrays, out, lse, return_lse)
        return (out, lse) if return_lse else out

    def _run(
        self,
        cache: CacheView,
        extra_cache: CacheView | None,
        arrays: dict[str, Array],
        out: Array | None,
        lse: Array | None,
        return_lse: bool,
    ) -> tuple[Array, Array]:
        query, heads = arrays["query"], self.shape.num_heads
        framework = framework_of("query", query)
        tokens = shape_of("query", query, 3, 2)[0]
        arrays["out"], arrays["lse"] = out, lse
        if out is None:
            arrays["out"] = framework.empty(query, (tokens, heads, self.shape.value_dim))
        if lse is None and return_lse:
            arrays["lse"] = framework.empty(query, (tokens, heads), "float32")
        arrays.update(cache._arrays("cache"))
        if extra_cache is not None:
            arrays.update(extra_cache._arrays("extra_cache"))
        attend(self._fields, cache._fields, extra_cache._fields if extra_cache else None, arrays)
        if out is None:
            out = framework.adopt(arrays["out"], query)
        if lse is None and return_lse:
            lse = framework.adopt(arrays["lse"], query)
        return out, lse

    def _trace(
        self,
        cache: CacheView,
        extra_cache: CacheView | None,
        arrays: dict[str, Array],
        out: Array | None,
        lse: Array | None,
    ) -> tuple[Array, Array]:
        from . import ops

        extra = extra_cache._operands() if extra_cache else (None, None, None, "", None, 1.0, 1.0)
        out_dtype = arrays["query"].dtype if out is None else out.dtype
        operands = as_operands(*cache._operands(), *extra, *arrays.values())
        results = ops.attend(self._text, *operands, out_dtype)
        return store("out", results[0], out), store("lse", results[1], lse)


def store(name: str, result: Array, target: Array | None) -> Array:
    """Copies an operator's result into the caller's tensor, if there is one."""
    if target is None:
        return result
    if target.shape != result.shape or target.dtype != result.dtype:
        raise InvalidArgumentError(
            f"{name} is {target.dtype} {list(target.shape)}, "
            f"expected {result.dtype} {list(result.shape)}"
        )
    return target.copy_(result)


def attend(
    plan: PlanFields, cache: CacheFields, extra_cache: CacheFields | None, arrays: dict[str, Array]
) -> bool:
    """Fills in arrays["out"] and arrays["lse"]. Returns False if the latter holds no -inf."""
    query = arrays["query"]
    framework = framework_of("query", query)
    queue = framework.queue(query)
    if queue is not None and arrays.get("query_offsets") is None:
        arrays["query_offsets"] = framework.count_up(query, query.shape[0] + 1)
    shape, options, backend = plan
    return _native.attend(shape, options, backend, cache, extra_cache, export(arrays), queue)
