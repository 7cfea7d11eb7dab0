"""One layer's latents for a batch, in a PagedCache that grows with them."""

from dataclasses import dataclass
from typing import Any

import torch

from .._backend import Backend
from .._cache_view import CacheView
from .._errors import InvalidArgumentError, UnsupportedError
from .._paged_cache import PagedCache
from ._rows import Rows, row_shape

FORMAT_OF_DTYPE = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_GROWTH = 1.5


@dataclass(frozen=True)
class PageOptions:
    """See LatentCache."""

    max_tokens: int | None
    format: str | None
    page_size: int
    fp8_scale: float


class Pages:
    """Sequences of one length. Padding is stored too, so a position is a column of the mask."""

    _cache: PagedCache
    _view: CacheView
    _sequences: list[int]

    def __init__(self, options: PageOptions, latents: torch.Tensor, rope: torch.Tensor) -> None:
        """Starts an empty sequence for each of the batch of these [batch, 1, tokens, width]."""
        if latents.dtype not in FORMAT_OF_DTYPE:
            raise UnsupportedError(
                f"the latents are {latents.dtype}, expected float32, float16 or bfloat16"
            )
        self._options = options
        self._format = options.format or FORMAT_OF_DTYPE[latents.dtype]
        self._shape = row_shape(latents, rope)
        self.device = latents.device
        self.length = 0
        self._load([None] * len(latents), self._capacity_for(len(latents), latents.shape[2]))

    @property
    def batch_size(self) -> int:
        return len(self._sequences)

    def append(self, latents: torch.Tensor, rope: torch.Tensor) -> Rows:
        """Takes [batch, 1, tokens, width] twice. After a failure, truncate to the old length."""
        batch, heads, tokens, rank = latents.shape
        given = (batch, heads, rank, rope.shape[-1], self.device == latents.device)
        if given != (self.batch_size, 1, self._shape.key_dim, self._shape.rope_dim, True):
            raise InvalidArgumentError(
                f"the cache holds {self.batch_size} sequences of width {self._shape.key_dim} + "
                f"{self._shape.rope_dim} on {self.device}, but the step has {batch} of width "
                f"{heads * rank} + {heads * rope.shape[-1]} on {latents.device}"
            )
        counts = [tokens] * batch
        if self._options.max_tokens is None and not self._has_room(counts):
            self._load(self._export(), self._capacity_for(batch, self.length + tokens))
        slots = self._cache.append(self._sequences, counts)
        self.length += tokens
        self._view.write(
            torch.from_numpy(slots).to(self.device),
            latents.detach().reshape(batch * tokens, 1, rank),
            rope.detach().reshape(batch * tokens, -1) if self._shape.rope_dim else None,
        )
        table = torch.from_numpy(self._cache.batch(self._sequences)[1]).to(self.device)
        return Rows(self._view, table, self._options.page_size, self.length, (latents, rope))

    def truncate(self, length: int) -> None:
        for sequence in self._sequences:
            self._cache.truncate(sequence, length)
        self.length = length

    def select(self, indices: list[int]) -> None:
        """Makes these sequences the batch. Those named twice share their pages."""
        old = self._sequences
        self._sequences = [self._cache.fork(old[index]) for index in indices]
        for sequence in old:
            self._cache.release(sequence)

    def _has_room(self, counts: list[int]) -> bool:
        needed = self._cache.pages_needed(self._sequences, counts)
        return needed <= self._cache.stats().available_pages

    def _capacity_for(self, batch: int, length: int) -> int:
        """In tokens, and enough for sequences that share nothing, as imported ones do."""
        page_size = self._options.page_size
        pages = int(length * _GROWTH) // page_size + 1
        return self._options.max_tokens or batch * pages * page_size

    def _export(self) -> list[bytes | None]:
        return [self._cache.export_sequence(sequence) for sequence in self._sequences]

    def _load(self, exports: list[bytes | None], capacity: int) -> None:
        """Moves to a new PagedCache, with an empty sequence for each None."""
        backend = Backend()
        if self.device.type == "cuda":
            backend = Backend("hip" if torch.version.hip else "cuda", device=self.device.index)
        cache = PagedCache(
            self._shape,
            1,
            max_tokens=capacity,
            format=self._format,
            page_size=self._options.page_size,
            fp8_scale=self._options.fp8_scale,
            backend=backend,
        )
        sequences = [cache.import_sequence(x) if x else cache.add_sequence() for x in exports]
        self._cache, self._view, self._sequences = cache, cache.view(0), sequences

    def __getstate__(self) -> tuple[dict[str, Any], list[bytes | None]]:
        """For copy.deepcopy and pickle."""
        native = ("_cache", "_view", "_sequences")
        return {
            key: value for key, value in vars(self).items() if key not in native
        }, self._export()

    def __setstate__(self, state: tuple[dict[str, Any], list[bytes | None]]) -> None:
        fields, exports = state
        vars(self).update(fields)
        self._load(exports, self._capacity_for(len(exports), self.length))
