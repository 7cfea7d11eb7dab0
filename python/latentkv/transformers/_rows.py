"""The cached latents that one attention call reads."""

from dataclasses import dataclass

import torch

from .._cache_view import CacheView
from .._shape import AttentionShape


def row_shape(latents: torch.Tensor, rope: torch.Tensor) -> AttentionShape:
    """The shape of a cache for these tensors. Rows do not depend on the heads or the scale."""
    return AttentionShape.absorbed(1, latents.shape[-1], rope.shape[-1], 1.0)


@dataclass(frozen=True)
class Rows:
    """Takes the place of the keys and of the values inside a module, which reads only `shape`.

    Attributes:
        block_table: int32 [batch, pages].
        length: The tokens of every sequence, with its padding and the step's own.
        sources: The tensors that a gradient would have to reach.
    """

    view: CacheView
    block_table: torch.Tensor
    page_size: int
    length: int
    sources: tuple[torch.Tensor, torch.Tensor]

    @classmethod
    def from_tensors(cls, latents: torch.Tensor, rope: torch.Tensor) -> "Rows":
        """Describes [batch, 1, tokens, width] twice as a cache with one page for each sequence."""
        batch, _, length, _ = latents.shape
        planes = [x.detach()[:, 0].to(latents.dtype).contiguous() for x in (latents, rope)]
        view = CacheView(row_shape(latents, rope), planes[0], planes[1] if rope.numel() else None)
        pages = torch.arange(batch, dtype=torch.int32, device=latents.device)
        return cls(view, pages[:, None], length, length, (latents, rope))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.block_table), 1, self.length, self.view.shape.key_dim

    def slots(self) -> torch.Tensor:
        """int32 [batch, length]: the slot of each position."""
        offsets = torch.arange(self.page_size, dtype=torch.int32, device=self.block_table.device)
        slots = self.block_table[:, :, None] * self.page_size + offsets
        return slots.flatten(1)[:, : self.length]
