"""Multi-head Latent Attention kernels and a paged latent KV cache.

Arrays come from NumPy, PyTorch, JAX or any other producer of DLPack, and are read in place.
latentkv.flash_mla and latentkv.flashinfer have the calls of those libraries.
latentkv.transformers runs the MLA models of transformers on these kernels.
"""

from . import _native
from ._backend import Backend, backends
from ._cache_view import CacheView
from ._config import AttentionConfig, ModelConfig, inspect, load_config
from ._errors import (
    DeviceError,
    Error,
    FileError,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._layer import Checkpoint, Layer
from ._merge import merge_states
from ._paged_cache import CacheStats, CacheStep, PagedCache
from ._plan import Plan
from ._shape import AttentionShape

__version__: str = _native.version

__all__ = [
    "AttentionConfig",
    "AttentionShape",
    "Backend",
    "CacheStats",
    "CacheStep",
    "CacheView",
    "Checkpoint",
    "DeviceError",
    "Error",
    "FileError",
    "InvalidArgumentError",
    "Layer",
    "ModelConfig",
    "NotFoundError",
    "OutOfMemoryError",
    "PagedCache",
    "Plan",
    "UnsupportedError",
    "backends",
    "inspect",
    "load_config",
    "merge_states",
]
