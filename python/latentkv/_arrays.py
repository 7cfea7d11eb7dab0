"""How each framework's arrays reach the native module, and how its results are allocated."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._errors import InvalidArgumentError

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, or anything else with `__dlpack__`."""

Queue: TypeAlias = tuple[int, Callable[[int], object]] | None
"""For a GPU: the stream, and a function that allocates and exports bytes that are ordered on it."""


class Framework:
    """Any producer of DLPack. It orders its arrays on a GPU's default stream, where calls wait."""

    def export(self, array: Array) -> object:
        """What the native module's Array takes."""
        return array

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        """A writable array on the device of `like`, and by default of its type."""
        return _native.allocate_like(self.export(like), shape, dtype)

    def adopt(self, result: Array, like: Array) -> Array:
        """Turns an array from `empty`, once it has been written, into one of the framework's."""
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result)
        return result

    def queue(self, like: Array) -> Queue:
        return None

    def count_up(self, like: Array, size: int) -> Array:
        """0 to size - 1 in int32, made without waiting for the GPU. Needed only with a queue."""
        raise NotImplementedError


class NumPy(Framework):
    _USER_DEFINED = 2  # A value of dtype.isbuiltin.

    def export(self, array: Array) -> object:
        if array.dtype.isbuiltin != self._USER_DEFINED:
            return array
        # NumPy cannot export the bfloat16 and float8 that ml_dtypes adds to it.
        return array.view(f"uint{8 * array.itemsize}"), array.dtype.name, True

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        return np.empty(shape, dtype or like.dtype)

    def adopt(self, result: Array, like: Array) -> Array:
        return result


class Jax(Framework):
    def export(self, array: Array) -> object:
        return array, None, False  # JAX's own export does not say that the array is immutable.


class Torch(Framework):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        # Tensor.__dlpack__ would make the default stream wait, which ends a graph's capture.
        self._to_dlpack = self._torch.utils.dlpack.to_dlpack

    def export(self, array: Array) -> object:
        if array.is_neg():
            raise BufferError("its negation is pending, and DLPack drops that; call resolve_neg()")
        return self._to_dlpack(array)

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        if dtype is None:
            return like.new_empty(*shape)
        return like.new_empty(*shape, dtype=getattr(self._torch, dtype))

    def adopt(self, result: Array, like: Array) -> Array:
        return result

    def queue(self, like: Array) -> Queue:
        if not like.is_cuda:  # Also true of ROCm's tensors.
            return None
        stream = self._torch.cuda.current_stream(like.device).cuda_stream
        return stream, lambda size: self.export(self.empty(like, (size,), "uint8"))

    def count_up(self, like: Array, size: int) -> Array:
        return self._torch.arange(size, dtype=self._torch.int32, device=like.device)


FRAMEWORKS: dict[type, Framework] = {}
"""The framework of each type of array that has been seen."""


def _recognise(name: str, kind: type[Any]) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {kind.__name__}, which has no memory of its own")
        return Torch()
    if issubclass(kind, np.ndarray):
        return NumPy()
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(f"{name} is a {kind.__name__}, expected an array")
    return Jax() if kind.__module__.partition(".")[0] in ("jax", "jaxlib") else Framework()


def framework_of(name: str, array: Array) -> Framework:
    kind = type(array)
    return FRAMEWORKS.get(kind) or FRAMEWORKS.setdefault(kind, _recognise(name, kind))


def export(arrays: Mapping[str, Array | None]) -> dict[str, object]:
    """Exports the arrays that are given, without copying them."""
    exported = {}
    for name, array in arrays.items():
        if array is not None:
            framework = FRAMEWORKS.get(type(array)) or framework_of(name, array)
            try:
                exported[name] = framework.export(array)
            except (BufferError, RuntimeError) as error:
                raise InvalidArgumentError(f"{name} cannot be exported: {error}") from error
    return exported


def shape_of(name: str, array: Array, *axes: int) -> tuple[int, ...]:
    """The shape of an array that must have one of these numbers of axes."""
    shape: tuple[int, ...] | None = getattr(array, "shape", None)
    if shape is None:
        raise TypeError(f"{name} is a {type(array).__name__}, expected an array")
    if len(shape) not in axes:
        raise InvalidArgumentError(f"{name} has shape {list(shape)}, expected {axes[0]} axes")
    return tuple(shape)


def is_traced(array: Array) -> bool:
    """Whether PyTorch must see the call as an operator. Other calls save its dispatcher's time."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return False
    return bool(
        torch.compiler.is_compiling()
        or type(array) is not torch.Tensor
        or torch.overrides.has_torch_function_unary(array)
        or torch.jit.is_tracing()
    )


def as_operands(*arguments: Any) -> list[Any]:
    """Lets an operator read what an eager call does: NumPy's arrays, and tensors with gradients."""
    torch = sys.modules["torch"]
    operands = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            argument = torch.from_numpy(argument)
        elif isinstance(argument, torch.Tensor) and argument.requires_grad:
            argument = argument.detach()
        operands.append(argument)
    return operands
