"""The wrapper, with the arguments of flashinfer-python 0.7.8, its deprecated ones included."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._arrays import is_traced
from .._cache_view import CacheView
from .._compat import check_tensor
from .._errors import Error, InvalidArgumentError, UnsupportedError
from .._plan import Plan, attend
from .._shape import AttentionShape
from ._metadata import Batch, MLAPlanMetadata, check_metadata, forms_of

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_RESERVED_NAMES = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        expected = " or ".join(map(repr, choices))
        raise UnsupportedError(f"{name} is {value!r}, expected {expected}")


def _check_rows(name: str, tensor: object, middle: int, width: int, dtype: torch.dtype) -> Tensor:
    """`check_tensor` for [any, middle, width], but quicker where it passes."""
    if isinstance(tensor, Tensor) and tensor.dtype is dtype:
        sizes = tensor.shape
        if len(sizes) == 3 and sizes[1] == middle and sizes[2] == width:
            return tensor
    return check_tensor(name, tensor, (None, middle, width), dtype)


def _refuse_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} is given, but latentkv does not support it")


def _check_scale(name: str, scale: float | Tensor | None) -> float:
    if scale is None or not 0 < float(scale) < math.inf:
        raise InvalidArgumentError(f"{name} is {scale}, expected a positive finite number")
    return float(scale)


@dataclass(frozen=True)
class _Planned:
    """What `plan` leaves for `run`."""

    plan: Plan
    batch: Batch
    tokens: int
    page_size: int
    q_data_type: torch.dtype
    kv_data_type: torch.dtype
    output_dtype: torch.dtype
    lse_mode: str | None  # None lets each run choose.
    use_sinks: bool

    def split(
        self, names: tuple[str, str, str], whole: object, first: object, second: object
    ) -> tuple[Tensor, Tensor | None]:
        """A query or cache in any of `run`'s forms, as its two parts or as one packed tensor."""
        name, first_name, second_name = names
        if whole is not None and (first is not None or second is not None):
            raise TypeError(f"give {name}, or {first_name} and {second_name}, but not both")
        if isinstance(whole, tuple) and len(whole) == 2:
            # A packed tensor beside a pair says the same twice.
            pairs = [part for part in whole if isinstance(part, tuple)]
            first, second = pairs[0] if pairs else whole
            whole = None
        shape = self.plan.shape
        is_query = name == "query"
        middle = shape.num_heads if is_query else self.page_size
        dtype = self.q_data_type if is_query else self.kv_data_type
        if whole is not None:
            return _check_rows(name, whole, middle, shape.key_dim + shape.rope_dim, dtype), None
        latent = _check_rows(first_name, first, middle, shape.key_dim, dtype)
        return latent, _check_rows(second_name, second, middle, shape.rope_dim, dtype)

    def check_options(self, lse_mode: str, sinks: Tensor | None) -> None:
        if self.lse_mode not in (None, lse_mode):
            raise InvalidArgumentError(f"the run's lse_mode is {lse_mode}, not {self.lse_mode}")
        if self.use_sinks != (sinks is not None):
            raise InvalidArgumentError(
                "sinks must be given if, and only if, the plan has use_sinks"
            )
        if self.use_sinks and lse_mode != "none":
            raise UnsupportedError(
                "sinks are given with a log-sum-exp, but FlashInfer's wrapper does not say whether "
                "that includes them"
            )

    def kv_scales(self, ckv_scale: float | None, kpe_scale: float | None) -> tuple[float, float]:
        if self.kv_data_type in _FP8:
            return _check_scale("ckv_scale", ckv_scale), _check_scale("kpe_scale", kpe_scale)
        if ckv_scale is not None or kpe_scale is not None:
            raise InvalidArgumentError("ckv_scale or kpe_scale is given, but the cache is not FP8")
        return 1.0, 1.0

    def scale_query(
        self, query: Tensor, rope: Tensor | None, q_scale: float | Tensor | None, rope_scale: float
    ) -> tuple[Tensor, Tensor | None]:
        """Dequantises it. The cache has one scale, so `rope_scale` makes up the rope keys' own."""
        if self.q_data_type in _FP8:
            scale = 1.0 if q_scale is None else _check_scale("q_scale", q_scale)
            query, rope = query.float() * scale, None if rope is None else rope.float() * scale
        elif q_scale is not None:
            raise InvalidArgumentError("q_scale is given, but the query is not FP8")
        if rope_scale == 1:
            return query, rope
        if rope is None:
            query, rope = query.split([self.plan.shape.key_dim, self.plan.shape.rope_dim], dim=-1)
        return query, rope.float() * rope_scale

    def attend(
        self, ckv: Tensor, kpe: Tensor | None, fp8_scale: float, arrays: dict[str, Any]
    ) -> None:
        """`arrays` has Plan.attend's names, and includes the results."""
        shape = self.plan.shape
        arrays.update(vars(self.batch))
        if is_traced(arrays["query"]):
            self.plan.attend(cache=CacheView(shape, ckv, kpe, fp8_scale=fp8_scale), **arrays)
        else:
            arrays["cache.data"], arrays["cache.rope"] = ckv, kpe
            attend(self.plan._fields, (shape._fields, None, fp8_scale, 1.0), None, arrays)


class BatchMLAPagedAttentionWrapper:
    """Absorbed MLA over a paged cache: call `plan` for each batch, and `run` for each layer.

    Args:
        float_workspace_buffer: Gives the device. Calls take their workspace from PyTorch instead.
        use_cuda_graph: `plan` then copies its metadata into the four buffers that follow, so that a
            captured `run` serves later plans of as many sequences. Without the buffers, `run` reads
            the metadata's own tensors.
        backend: "auto", "fa2" or "fa3", which take the same arguments and run latentkv's kernels.
        fp8q_backend: "auto" or "dequant". FP8 queries are always dequantised.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        _check_choice("backend", backend, "auto", "fa2", "fa3")
        _check_choice("fp8q_backend", fp8q_backend, "auto", "dequant")
        self.device = float_workspace_buffer.device
        self._use_cuda_graph = use_cuda_graph
        self._planned: _Planned | None = None
        self._reserved: Batch | None = None
        buffers = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        if any(buffer is not None for buffer in buffers):
            if not use_cuda_graph:
                raise InvalidArgumentError("buffers are reserved, but use_cuda_graph is not set")
            named = zip(_RESERVED_NAMES, buffers, strict=True)
            self._reserved = Batch(*(check_tensor(*pair, (None,), torch.int32) for pair in named))
            self._check_capturable(self._reserved)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Checks and keeps a batch. It waits for the GPU if the metadata is there.

        Args:
            metadata: The batch. The older way is to give the fields of one of its forms.
            num_heads: Required, as are all the arguments up to `kv_data_type`.
            query_layout, kv_cache_layout: "packed" or "split". `run` reads both in place.
            lse_mode: "none", "base2" or "basee": what `run` will ask for. After a plan with
                `qo_indptr` and "none", each run may choose.
            output_dtype: By default `q_data_type`, or bfloat16 for FP8 queries.
            scale_mode: "default", or "kv-per-tensor", which an FP8 cache implies.
            use_sinks: Whether `run` will be given sinks.
            use_profiler, output_scale, skip_softmax, enable_pdl: Only the defaults are supported.
        """
        if num_heads is None or head_dim_ckv is None or head_dim_kpe is None or page_size is None:
            raise TypeError("plan() needs num_heads, head_dim_ckv, head_dim_kpe and page_size")
        if causal is None or sm_scale is None or q_data_type is None or kv_data_type is None:
            raise TypeError("plan() needs causal, sm_scale, q_data_type and kv_data_type")
        output_dtype = output_dtype or (torch.bfloat16 if q_data_type in _FP8 else q_data_type)
        _check_choice("q_data_type", q_data_type, *_FLOATS, *_FP8)
        _check_choice("kv_data_type", kv_data_type, *_FLOATS, *_FP8)
        _check_choice("output_dtype", output_dtype, *_FLOATS)
        _check_choice("query_layout", query_layout, None, "packed", "split")
        _check_choice("kv_cache_layout", kv_cache_layout, None, "packed", "split")
        _check_choice("lse_mode", lse_mode, "none", "base2", "basee")
        if kv_data_type not in _FP8 or scale_mode != "kv-per-tensor":
            _check_choice("scale_mode", scale_mode, "default")
        _check_choice("output_scale", output_scale, "none")
        _check_choice("use_profiler", use_profiler, False)
        _check_choice("skip_softmax", skip_softmax, False)
        _check_choice("enable_pdl", enable_pdl, None, False)
        if page_size < 1:
            raise InvalidArgumentError(f"page_size is {page_size}, expected at least 1")

        csr = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        flat = MLAPlanMetadata(*csr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)
        has_csr, has_dense = forms_of(flat)
        if has_csr + has_dense + (metadata is not None) != 1:
            raise TypeError("plan() needs metadata, or else the fields of one of its two forms")
        if not isinstance(metadata, (MLAPlanMetadata, type(None))):
            raise TypeError(
                f"metadata is a {type(metadata).__name__}, expected latentkv's MLAPlanMetadata"
            )
        batch = check_metadata(metadata or flat, page_size)
        shape = AttentionShape.absorbed(num_heads, head_dim_ckv, head_dim_kpe, sm_scale)
        self._planned = _Planned(
            plan=Plan(shape, mask="causal" if causal else "none"),
            tokens=int(batch.query_offsets[-1]),
            batch=self._keep(batch, page_size),
            page_size=page_size,
            q_data_type=q_data_type,
            kv_data_type=kv_data_type,
            output_dtype=output_dtype,
            lse_mode=None if has_csr and lse_mode == "none" else lse_mode,
            use_sinks=bool(use_sinks),
        )

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: object = None,
        kv_cache: object = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: float | Tensor | None = None,
        bmm2_scale: float | Tensor | None = None,
    ) -> Any:
        """Runs the planned batch. It waits for the GPU only to read a scale that is there.

        The arguments that are not described here are not supported, and must be None.

        Args:
            query: [tokens, heads, ckv + kpe], or the pair of `q_nope` and `q_pe`, which may also be
                given apart.
            kv_cache: [pages, page_size, ckv + kpe], or likewise `ckv_cache` and `kpe_cache`.
            out, lse: Tensors to hold the results.
            ckv_scale, kpe_scale: Required for an FP8 cache: a number is its code times these.
            q_scale: The same for FP8 queries; by default 1.
            sinks: float32 [heads]. Not together with a log-sum-exp.

        Returns:
            The output [tokens, heads, ckv], and with `return_lse` the log-sum-exp, float32
            [tokens, heads]. That is in base 2 unless `return_lse_base_on_e`, and -inf for a query
            that sees no key.
        """
        planned = self._planned
        if planned is None:
            raise Error("run() is called before plan()")
        _refuse_given(
            profiler_buffer=profiler_buffer,
            kv_len=kv_len,
            page_table=page_table,
            o_scale=o_scale,
            ckv_scale_arr=ckv_scale_arr,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            bmm1_scale=bmm1_scale,
            bmm2_scale=bmm2_scale,
        )
        needs_lse = return_lse or lse is not None
        lse_mode = "basee" if return_lse_base_on_e else "base2" if needs_lse else "none"
        planned.check_options(lse_mode, sinks)
        q_nope, q_pe = planned.split(("query", "q_nope", "q_pe"), query, q_nope, q_pe)
        ckv, kpe = planned.split(
            ("kv_cache", "ckv_cache", "kpe_cache"), kv_cache, ckv_cache, kpe_cache
        )
        tokens = q_nope.shape[0]
        # A captured run may have rows to spare, which become zeros.
        if tokens < planned.tokens or (tokens > planned.tokens and not self._use_cuda_graph):
            raise InvalidArgumentError(f"the query has {tokens} tokens, expected {planned.tokens}")

        ckv_scale, kpe_scale = planned.kv_scales(ckv_scale, kpe_scale)
        q_nope, q_pe = planned.scale_query(q_nope, q_pe, q_scale, kpe_scale / ckv_scale)

        shape = planned.plan.shape
        sizes = (tokens, shape.num_heads, shape.value_dim)
        if out is None or not check_tensor("out", out, sizes, planned.output_dtype).is_contiguous():
            target = q_nope.new_empty(*sizes, dtype=planned.output_dtype)
        else:
            target = out
        if needs_lse and lse is None:
            lse = q_nope.new_empty(tokens, shape.num_heads, dtype=torch.float32)
        arrays = {"query": q_nope, "query_rope": q_pe, "sinks": sinks, "out": target, "lse": lse}
        planned.attend(ckv, kpe, ckv_scale, arrays)
        out = target if out is None or out is target else out.copy_(target)
        if lse is not None and not return_lse_base_on_e:
            lse.mul_(math.log2(math.e))
        return (out, lse) if return_lse else out

    def _check_capturable(self, batch: Batch) -> None:
        for tensor in batch.tensors():
            if tensor is not None and (tensor.device != self.device or not tensor.is_contiguous()):
                raise InvalidArgumentError(
                    f"with use_cuda_graph, the reserved buffers or else the metadata must be "
                    f"contiguous and on {self.device}"
                )

    def _keep(self, batch: Batch, page_size: int) -> Batch:
        """The tensors that `run` will read. Nothing is written if it fails."""
        if not self._use_cuda_graph:
            return batch.copy_to(self.device)
        if self._reserved is None:
            self._check_capturable(batch)
            return batch
        if batch.page_offsets is None:
            batch = batch.compressed(page_size)
        pairs: list[Any] = list(zip(self._reserved.tensors(), batch.tensors(), strict=True))
        for name, (buffer, tensor) in zip(_RESERVED_NAMES, pairs, strict=True):
            if len(buffer) < len(tensor) or (len(buffer) > len(tensor) and name != "kv_indices"):
                raise InvalidArgumentError(
                    f"{name} has {len(tensor)} entries, but its buffer has {len(buffer)}"
                )
        for buffer, tensor in pairs:
            buffer[: len(tensor)].copy_(tensor)
        return self._reserved
