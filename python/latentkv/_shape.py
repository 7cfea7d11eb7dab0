"""The sizes and the scale of one attention problem."""

import json
import operator
from dataclasses import dataclass, field

from . import _native

ShapeFields = tuple[str, int, int, int, int, int, float]


@dataclass(frozen=True)
class AttentionShape:
    """Made by `absorbed`, `expanded` or `grouped`, or taken from a config.

    A key has `key_dim` columns of its KV head, and `rope_dim` that all heads share.
    """

    kind: str
    num_heads: int
    num_kv_heads: int
    key_dim: int
    rope_dim: int
    value_dim: int
    softmax_scale: float
    _fields: ShapeFields = field(init=False, repr=False, compare=False)
    _text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        sizes = (self.num_heads, self.num_kv_heads, self.key_dim, self.rope_dim, self.value_dim)
        heads, kv_heads, key, rope, value = map(operator.index, sizes)
        fields = (self.kind, heads, kv_heads, key, rope, value, float(self.softmax_scale))
        _native.check_shape(fields)
        object.__setattr__(self, "_fields", fields)
        object.__setattr__(self, "_text", json.dumps(fields))

    @classmethod
    def absorbed(
        cls, num_heads: int, kv_lora_rank: int, rope_dim: int, softmax_scale: float
    ) -> "AttentionShape":
        """MLA over cached latents, which are both keys and values.

        The scale is the expanded form's: for DeepSeek, 192 ** -0.5 times YaRN's factor.
        """
        return cls("absorbed", num_heads, 1, kv_lora_rank, rope_dim, kv_lora_rank, softmax_scale)

    @classmethod
    def expanded(
        cls, num_heads: int, nope_dim: int, rope_dim: int, v_head_dim: int, softmax_scale: float
    ) -> "AttentionShape":
        """MLA with a key and a value for every head."""
        return cls("expanded", num_heads, num_heads, nope_dim, rope_dim, v_head_dim, softmax_scale)

    @classmethod
    def grouped(
        cls, num_heads: int, num_kv_heads: int, head_dim: int, v_head_dim: int, softmax_scale: float
    ) -> "AttentionShape":
        """MHA, GQA or MQA."""
        return cls("grouped", num_heads, num_kv_heads, head_dim, 0, v_head_dim, softmax_scale)

    def row_bytes(self, format: str) -> int:
        """The bytes that one token takes in one layer's cache."""
        return _native.row_bytes(self._fields, format)
