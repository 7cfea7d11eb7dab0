"""One layer's paged cache, in the caller's arrays."""

from collections.abc import Mapping
from typing import Any

from . import _native
from ._arrays import Array, as_operands, export, framework_of, is_traced, shape_of
from ._backend import Backend, BackendFields, fields_of, text_of
from ._shape import AttentionShape, ShapeFields

CacheFields = tuple[ShapeFields, str | None, float, float]


class CacheView:
    """Describes arrays as a cache, which calls then read and write in place.

    A token's *slot* is its page times the page size, plus its index in the page. The last axis of
    each array must be contiguous, and an axis of one head may be left out.

    Args:
        shape: Gives the widths and the KV heads.
        data: Alone, whole rows [pages, page_size, row], as in FlashMLA and vLLM. With `rope` or
            `value`, the keys or latents [pages, page_size, kv_heads, key_dim].
        rope: [pages, page_size, rope_dim], FlashInfer's `kpe_cache`.
        value: [pages, page_size, kv_heads, value_dim].
        format: By default that of the arrays' type. Arrays of uint8 hold any format, and their last
            axis then counts bytes; see `AttentionShape.row_bytes`.
        fp8_scale: In the formats "fp8" and "fp8_fnuz", a number is its code times this.
        fp8_value_scale: The same, for values that are stored apart from the keys.
    """

    __slots__ = ("_data", "_fields", "_rope", "_shape", "_value")

    def __init__(
        self,
        shape: AttentionShape,
        data: Array,
        rope: Array | None = None,
        value: Array | None = None,
        *,
        format: str | None = None,
        fp8_scale: float = 1.0,
        fp8_value_scale: float = 1.0,
    ) -> None:
        if not isinstance(shape, AttentionShape):
            raise TypeError(f"shape is a {type(shape).__name__}, expected an AttentionShape")
        self._shape = shape
        self._data = data
        self._rope = rope
        self._value = value
        self._fields: CacheFields = (shape._fields, format, fp8_scale, fp8_value_scale)

    @property
    def shape(self) -> AttentionShape:
        return self._shape

    def write(
        self,
        slots: Array,
        key: Array,
        rope: Array | None = None,
        value: Array | None = None,
        *,
        backend: Backend | None = None,
    ) -> None:
        """Quantises tokens into the cache. They are float32, float16 or bfloat16.

        No argument may be a view of the cache's memory.

        Args:
            slots: int64 [tokens], all different. -1 is skipped.
            key: [tokens, kv_heads, key_dim]; for MLA, the normalised latents. With one KV head and
                no `rope`, it has the rope columns too.
            rope: [tokens, rope_dim], rotated.
            value: [tokens, kv_heads, value_dim], unless the shape is absorbed.
        """
        if is_traced(key):
            from . import ops

            inputs = as_operands(slots, key, rope, value)
            ops.write_cache(*self._operands(), *inputs, text_of(backend))
        else:
            arrays = self._arrays("cache")
            arrays.update(slots=slots, key=key, rope=rope, value=value)
            write_cache(self._fields, fields_of(backend), arrays)

    def read(self, slots: Array, *, backend: Backend | None = None) -> tuple[Array, Array, Array]:
        """Dequantises the tokens in `slots`, int64 [tokens]. -1 gives zeros.

        Returns:
            Keys [tokens, kv_heads, key_dim], rope keys [tokens, rope_dim] and values
            [tokens, kv_heads, value_dim], in float32. An absorbed shape's values are its keys.
        """
        if is_traced(slots):
            from . import ops

            operands = as_operands(*self._operands(), slots)
            key, rope, value = ops.read_cache(*operands, text_of(backend))
        else:
            arrays = self._arrays("cache") | {"slots": slots}
            key, rope, value = read_cache(self._fields, fields_of(backend), arrays)
        return key, rope, key if self._shape.kind == "absorbed" else value

    def _arrays(self, name: str) -> dict[str, Array | None]:
        if self._rope is None and self._value is None:
            return {name + ".data": self._data}
        return {
            name + ".data": self._data,
            name + ".rope": self._rope,
            name + ".value": self._value,
        }

    def _operands(self) -> tuple[Any, Any, Any, str, str | None, float, float]:
        """The view as the operators take it."""
        _, format, scale, value_scale = self._fields
        return self._data, self._rope, self._value, self._shape._text, format, scale, value_scale


def write_cache(
    cache: CacheFields, backend: BackendFields | None, arrays: Mapping[str, Array]
) -> None:
    key = arrays["key"]
    _native.write_cache(cache, backend, export(arrays), framework_of("key", key).queue(key))


def read_shapes(shape: ShapeFields, tokens: int) -> list[tuple[int, ...]]:
    """The shapes of `read_cache`'s results. Values that are not stored are 0 wide."""
    kind, _, kv_heads, key_dim, rope_dim, value_dim, _ = shape
    stored_value_dim = 0 if kind == "absorbed" else value_dim
    return [(tokens, kv_heads, key_dim), (tokens, rope_dim), (tokens, kv_heads, stored_value_dim)]


def read_cache(
    cache: CacheFields, backend: BackendFields | None, arrays: Mapping[str, Array]
) -> tuple[Array, Array, Array]:
    slots = arrays["slots"]
    framework = framework_of("slots", slots)
    shapes = read_shapes(cache[0], shape_of("slots", slots, 1)[0])
    key, rope, value = (framework.empty(slots, shape, "float32") for shape in shapes)
    results = {"key": key, "rope": rope, "value": value if shapes[-1][-1] > 0 else None}
    _native.read_cache(cache, backend, export({**arrays, **results}), framework.queue(slots))
    return framework.adopt(key, slots), framework.adopt(rope, slots), framework.adopt(value, slots)
