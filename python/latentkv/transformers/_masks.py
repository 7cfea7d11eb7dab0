"""Turns the masks of transformers into those of a plan."""

import torch

from .._errors import InvalidArgumentError, UnsupportedError
from ._rows import Rows

Mask = tuple[str, dict[str, torch.Tensor]]
"""A plan's kind of mask, and the arguments of `Plan.attend` that go with it."""


def translate_mask(mask: torch.Tensor | None, rows: Rows, queries: int, is_causal: bool) -> Mask:
    """Chooses the cheapest kind that lets each query see exactly the same keys.

    Args:
        queries: Of each sequence.
        is_causal: What a missing mask means.
    """
    if mask is None:
        if is_causal and 1 < queries < rows.length:
            raise UnsupportedError(
                f"{queries} queries follow cached tokens without an attention mask, "
                "which PyTorch would align to the first key; pass a mask"
            )
        return "causal" if is_causal else "none", _whole_sequences(rows, queries)

    visible = _visible_keys(mask, (len(rows.block_table), queries, rows.length))
    counts = visible.sum(-1, dtype=torch.int32)
    # Left padding and sliding windows leave one run of keys. A selection or a gap leaves several.
    run_starts = visible.clone()
    run_starts[..., 1:] &= ~visible[..., :-1]
    if run_starts.sum(-1, dtype=torch.int32).max() > 1:
        return "sparse", _slot_lists(visible, counts, rows)

    begins = run_starts.view(torch.uint8).argmax(-1).int()
    causal_counts = torch.arange(rows.length - queries, rows.length, device=counts.device) + 1
    if not begins.any() and (counts == causal_counts).all():
        return "causal", _whole_sequences(rows, queries)
    ranges = torch.stack([begins, begins + counts], -1).flatten(0, 1)
    return "ranges", _whole_sequences(rows, queries) | {"ranges": ranges}


def _visible_keys(mask: torch.Tensor, shape: tuple[int, int, int]) -> torch.Tensor:
    """bool [batch, queries, keys], from a boolean or an additive mask."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        raise UnsupportedError("the attention mask is not a tensor [batch, 1, queries, keys]")
    batch, queries, keys = shape
    if (
        mask.shape[0] not in (1, batch)
        or mask.shape[2] not in (1, queries)
        or mask.shape[3] != keys
    ):
        raise InvalidArgumentError(
            f"the attention mask has shape {list(mask.shape)}, expected {[batch, 1, queries, keys]}"
        )
    if mask.shape[1] != 1 and not (mask == mask[:, :1]).all():
        raise UnsupportedError("the attention mask differs between heads")
    mask = mask[:, 0]
    if mask.dtype == torch.bool:
        return mask.expand(shape)
    if not mask.is_floating_point():
        raise UnsupportedError(f"the attention mask is {mask.dtype}, expected bool or a float type")
    visible = mask == 0
    if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
        raise UnsupportedError(
            "the attention mask adds a bias; it may hold only 0, -inf and its type's minimum"
        )
    return visible.expand(shape)


def _query_offsets(rows: Rows, queries: int) -> torch.Tensor:
    table = rows.block_table
    return torch.arange(
        0, len(table) * queries + 1, queries, dtype=table.dtype, device=table.device
    )


def _whole_sequences(rows: Rows, queries: int) -> dict[str, torch.Tensor]:
    table = rows.block_table
    return {
        "query_offsets": _query_offsets(rows, queries),
        "kv_lengths": table.new_full((len(table),), rows.length),
        "block_table": table,
    }


def _slot_lists(visible: torch.Tensor, counts: torch.Tensor, rows: Rows) -> dict[str, torch.Tensor]:
    lengths = counts.flatten()
    width = int(lengths.max())
    is_filled = torch.arange(width, device=lengths.device) < lengths[:, None]
    lists = lengths.new_full((len(lengths), width), -1)
    lists.masked_scatter_(is_filled, rows.slots()[:, None].masked_select(visible))
    return {
        "query_offsets": _query_offsets(rows, visible.shape[1]),
        "sparse_slots": lists,
        "sparse_lengths": lengths,
    }
