"""Checks that latentkv.flash_mla and latentkv.flashinfer share."""

import re
from collections.abc import Mapping

import torch

from ._errors import Error, InvalidArgumentError


def check_tensor(
    name: str, tensor: object, shape: tuple[int | None, ...], dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Returns the tensor. None in `shape` stands for any length."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if dtype is not None and tensor.dtype != dtype:
        raise InvalidArgumentError(f"{name} has type {tensor.dtype}, expected {dtype}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for axis, size in enumerate(shape):
        fits = fits and (size is None or sizes[axis] == size)
    if not fits:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidArgumentError(f"{name} has shape {list(sizes)}, expected [{expected}]")
    return tensor


def renamed(error: Error, names: Mapping[str, str]) -> Error:
    """The same error, with the upstream library's names for the arguments in place of ours."""
    return type(error)(re.sub(r"\w+(\.\w+)?", lambda word: names.get(word[0], word[0]), str(error)))
