"""The part of latentkv.h that gpu_compare.py calls. The binary layout of its structs is frozen."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

SHAPE_ABSORBED = 1
SHAPE_EXPANDED = 2
DTYPE_BF16 = 2
CACHE_FORMATS = {"bf16": 3, "fp8_block": 6}
MASK_CAUSAL = 0
MASK_SPARSE = 4


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    _fields_ = fields(c_size_t, "struct_size")

    def __init__(self, **values: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **values)


class View(ctypes.Structure):
    """latentkv_input_view and latentkv_output_view."""

    _fields_ = [
        *fields(c_void_p, "data"),
        *fields(c_int64, "token_stride head_stride"),
        *fields(c_int32, "dtype reserved"),
    ]


class CachePlane(ctypes.Structure):
    _fields_ = [
        *fields(c_void_p, "data"),
        *fields(c_int64, "page_stride token_stride head_stride"),
    ]


class CudaOptions(Sized):
    _fields_ = [*fields(c_int32, "device reserved"), *fields(c_char_p, "instruction_set")]


class Shape(Sized):
    _fields_ = [
        *fields(c_int32, "kind num_heads num_kv_heads key_dim rope_dim value_dim"),
        *fields(c_double, "softmax_scale"),
    ]


class CacheView(Sized):
    _fields_ = [
        *fields(c_int32, "format num_kv_heads key_dim rope_dim stored_value_dim page_size"),
        *fields(c_int64, "num_pages"),
        *fields(CachePlane, "key rope value"),
        *fields(c_float, "fp8_scale fp8_value_scale"),
    ]


class PlanOptions(Sized):
    _fields_ = [
        *fields(c_int32, "cache_format mask precision batch_invariant"),
        *fields(c_int32, "max_sequences max_query_tokens max_kv_length max_workers"),
    ]


class PlanInfo(Sized):
    _fields_ = [
        *fields(c_char_p, "kernel_name"),
        *fields(c_size_t, "workspace_bytes"),
        *fields(c_int32, "num_phases max_workers"),
    ]


class Batch(Sized):
    _fields_ = [
        *fields(c_int32, "num_sequences num_tokens"),
        *fields(c_void_p, "query_offsets kv_lengths"),
        *fields(c_int32, "paging row_stride"),
        *fields(c_void_p, "pages"),
        *fields(c_size_t, "num_page_entries"),
        *fields(c_void_p, "page_offsets first_slots"),
    ]


class AttentionArgs(Sized):
    _fields_ = [
        *fields(ctypes.POINTER(Batch), "batch"),
        *fields(View, "query query_rope output lse"),
        *fields(c_void_p, "sinks ranges tree sparse_slots"),
        *fields(c_int32, "sparse_width reuse_schedule"),
    ]


class Library:
    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.functions.latentkv_last_error.restype = c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        """Calls latentkv_<name>, with structs passed by address. Raises if it fails."""
        passed = [ctypes.byref(a) if isinstance(a, ctypes.Structure) else a for a in arguments]
        if getattr(self.functions, f"latentkv_{name}")(*passed) != 0:
            raise RuntimeError(self.functions.latentkv_last_error().decode())

    def create(self, name: str, *arguments: Any) -> c_void_p:
        """Calls a function whose last parameter receives a handle, which is never destroyed."""
        handle = c_void_p()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle
