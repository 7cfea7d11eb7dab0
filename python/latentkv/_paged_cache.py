"""A cache that owns its memory, and the sequences in it."""

import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from . import _native
from ._backend import Backend, fields_of
from ._cache_view import CacheView
from ._config import ModelConfig
from ._errors import InvalidArgumentError
from ._shape import AttentionShape

_PLAIN_FP8 = ("fp8", "fp8_fnuz")


def _ints(values: Iterable[int]) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(map(operator.index, values))


@dataclass(frozen=True)
class CacheStats:
    """`available_pages` are those that no sequence holds, the prefix cache's included."""

    num_pages: int
    available_pages: int
    used_pages: int
    shared_pages: int
    cached_pages: int
    peak_pages: int
    tokens_per_page: int
    num_sequences: int
    num_tokens: int
    bytes_per_token: int
    capacity_bytes: int
    used_bytes: int
    window_bytes: int


class CacheStep:
    """From `PagedCache.begin_step`, for `Layer.forward`, which refuses it once it has ended."""

    def __init__(self, handle: _native.Step) -> None:
        self._handle = handle

    @property
    def tokens(self) -> int:
        """The new tokens of all sequences together."""
        return self._handle.tokens()


class PagedCache:
    """The rows of every attention module of a model, with copy-on-write and a prefix cache.

    Sequences are named by integers, which are never reused. A failed call changes no sequence, and
    running out of pages raises OutOfMemoryError. Threads take turns. On a GPU, a call that moves
    data uses PyTorch's current stream or else the default one, and waits for it.

    Args:
        model: A config, or the shape of each of `num_layers` layers.
        max_tokens: The capacity. Give this, `budget_bytes` or both; the smaller wins.
        format: The format of the rows.
        fp8_scale: In the formats "fp8" and "fp8_fnuz", a number is its code times this.
        backend: By default the CPU.
        trim_windows: Releases the pages that have left a sliding window, as is always done for
            DeepSeek-V4. Such a cache grows only by `begin_step`, within `max_sequences` and
            `max_step_tokens`, and cuts a sequence back by at most `max_rollback` tokens.
        entry_format: The format of DeepSeek-V4's compressed entries.
        index_format: The format of its indexer's keys.
        rope_layout: The order of the rope columns that you write, which exports record.
    """

    def __init__(
        self,
        model: ModelConfig | AttentionShape,
        num_layers: int | None = None,
        *,
        max_tokens: int = 0,
        budget_bytes: int = 0,
        format: str = "bf16",
        page_size: int = 64,
        fp8_scale: float = 1.0,
        backend: Backend | None = None,
        trim_windows: bool = False,
        max_sequences: int = 16,
        max_step_tokens: int = 2048,
        max_rollback: int = 8,
        entry_format: str | None = None,
        index_format: str | None = None,
        rope_layout: str | None = None,
    ) -> None:
        if fp8_scale != 1 and not {format, entry_format, index_format}.intersection(_PLAIN_FP8):
            raise InvalidArgumentError(f"fp8_scale is given, but the format is {format}")
        where = self._where = fields_of(backend) or Backend()._fields
        options = (
            (format, page_size, budget_bytes, max_tokens, fp8_scale, entry_format, index_format)
            + (trim_windows, max_sequences, max_step_tokens, max_rollback, rope_layout)
        )  # fmt: skip
        if isinstance(model, ModelConfig) and num_layers is None:
            self._handle = _native.cache_for_config(where, options, model._handle)
            self._shapes = [attention.shape for attention in model.attentions]
        elif isinstance(model, AttentionShape) and num_layers is not None:
            self._handle = _native.cache_for_shape(where, options, model._fields, num_layers)
            self._shapes = [model] * num_layers
        else:
            raise TypeError("expected a ModelConfig alone, or an AttentionShape and num_layers")

    def add_sequence(self) -> int:
        """Starts an empty sequence."""
        return self._handle.add_sequence()

    def fork(self, sequence: int) -> int:
        """Starts a sequence that shares all the pages of this one."""
        return self._handle.fork(sequence)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._handle.truncate(sequence, length)

    def release(self, sequence: int) -> None:
        """Ends the sequence, and gives up its pages."""
        self._handle.release(sequence)

    def length(self, sequence: int) -> int:
        return self._handle.length(sequence)

    def stats(self) -> CacheStats:
        return CacheStats(**self._handle.stats())

    def pages_needed(self, sequences: Iterable[int], tokens: Iterable[int]) -> int:
        """The pages that `begin_step` or `append` would take."""
        return self._handle.pages_needed(_ints(sequences), _ints(tokens))

    def begin_step(
        self,
        sequences: Iterable[int],
        tokens: Iterable[int],
        *,
        drafts: Iterable[int] = (),
        prompt_lengths: Iterable[int] | None = None,
    ) -> CacheStep:
        """Ends the last step, and gives each sequence that many new tokens, for the layers to run.

        Args:
            drafts: Optional, one for each new token. Bit j says whether it sees its sequence's new
                token j, and 0 marks an ordinary token.
            prompt_lengths: For LongRoPE, each sequence's whole prompt length.
        """
        lengths = None if prompt_lengths is None else _ints(prompt_lengths)
        arguments = _ints(sequences), _ints(tokens), _ints(drafts), lengths
        return CacheStep(self._handle.begin_step(*arguments, self._stream()))

    def abandon_step(self) -> None:
        """Takes back the open step's tokens, whichever layers have run."""
        self._handle.abandon_step()

    def commit_path(self, sequence: int, draft_tokens: int, accepted: Iterable[int]) -> None:
        """Of the sequence's last `draft_tokens` tokens, keeps those numbered in `accepted`."""
        self._handle.commit_path(sequence, draft_tokens, _ints(accepted), self._stream())

    def append(self, sequences: Iterable[int], tokens: Iterable[int]) -> npt.NDArray[np.int64]:
        """For your own layers: gives each sequence that many more tokens. Returns their slots."""
        return self._handle.append(_ints(sequences), _ints(tokens), self._stream())

    def batch(
        self, sequences: Iterable[int]
    ) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """For your own layers: the `kv_lengths` and `block_table` of `Plan.attend`."""
        return self._handle.batch(_ints(sequences))

    def view(self, module: int) -> CacheView:
        """For your own layers: one module's rows. The view keeps the memory alive."""
        rows, format, scale = self._handle.rows(module)
        if (torch := sys.modules.get("torch")) is not None:
            rows = torch.from_dlpack(rows)  # An operator takes nothing but tensors.
        shape = self._shapes[module]
        scale = scale if format in _PLAIN_FP8 else 1.0
        value_scale = 1.0 if shape.kind == "absorbed" else scale
        return CacheView(shape, rows, format=format, fp8_scale=scale, fp8_value_scale=value_scale)

    def cache_prefix(self, sequence: int, token_ids: Iterable[int], *, salt: int = 0) -> None:
        """Offers the whole pages of the sequence's first tokens, which have these ids, for reuse.

        Args:
            salt: Stands for whatever else the rows depend on, such as an adapter.
        """
        self._handle.cache_prefix(sequence, _ints(token_ids), salt)

    def add_from_prefix(self, token_ids: Iterable[int], *, salt: int = 0) -> int:
        """Starts a sequence with a prompt's longest cached prefix, but never with all of it."""
        return self._handle.add_from_prefix(_ints(token_ids), salt)

    def clear_prefixes(self) -> None:
        """Forgets every prefix, as is needed when the weights change."""
        self._handle.clear_prefixes()

    def export_sequence(self, sequence: int) -> bytes:
        """All that the sequence needs to go on, as the contents of a safetensors file."""
        return self._handle.export_sequence(sequence, self._stream())

    def import_sequence(self, saved: bytes, token_ids: Iterable[int] = (), *, salt: int = 0) -> int:
        """Adds a sequence that a cache of the same model and formats exported.

        Args:
            token_ids: If they begin with a cached prefix, the sequence shares its pages.
        """
        return self._handle.import_sequence(saved, _ints(token_ids), salt, self._stream())

    def _stream(self) -> int:
        torch = sys.modules.get("torch")
        name, device, _, _ = self._where
        if name in ("cuda", "hip") and torch and torch.cuda.is_initialized():
            return int(torch.cuda.current_stream(device).cuda_stream)
        return 0
