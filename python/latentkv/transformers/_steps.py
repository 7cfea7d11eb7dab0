"""Takes back what a failed forward pass has done to its cache."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ._pages import Pages

_IN_STEP = "_latentkv_in_step"


def is_in_step(cache: Any) -> bool:
    return _IN_STEP in vars(cache)


def has_pages(layer: Any) -> bool:
    return isinstance(getattr(layer, "pages", None), Pages)


@contextlib.contextmanager
def step(cache: Any) -> Iterator[None]:
    """Restores the cache's layers if the body raises, or is interrupted."""
    saved = [(layer, _save(layer)) for layer in cache.layers]
    lengths = [(layer.pages, layer.pages.length) for layer in cache.layers if has_pages(layer)]
    try:
        setattr(cache, _IN_STEP, True)
        yield
    except BaseException:
        del cache.layers[len(saved) :]  # A DynamicCache without a config adds them as it goes.
        for layer, fields in saved:
            layer.__dict__ = fields
        for pages, length in lengths:
            pages.truncate(length)
        raise
    finally:
        vars(cache).pop(_IN_STEP, None)


def _save(layer: Any) -> dict[str, Any]:
    # Linear attention overwrites its states. Other layers replace a tensor, or write past the
    # entries that count.
    clones = isinstance(layer, LinearAttentionCacheLayerMixin)
    return {name: _copy(value, clones) for name, value in vars(layer).items()}


def _copy(value: Any, clones_tensors: bool) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update((key, _copy(item, clones_tensors)) for key, item in value.items())
        return result
    if isinstance(value, list):  # A history, which is only appended to.
        return list(value)
    return value.clone() if clones_tensors and isinstance(value, torch.Tensor) else value
