"""Plain attention in float64 PyTorch, and seeded problems for it."""

from dataclasses import dataclass
from pathlib import Path

import torch

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"

# The relative L2 error of `exact`, or of one rounding to the result's type.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32)


def offsets_of(counts):
    return int32([0, *counts]).cumsum(0, dtype=torch.int32)


def assert_near(found, expected, tolerance=None):
    found = torch.as_tensor(found)
    assert found.shape == expected.shape
    error = (found.double() - expected).norm()
    assert error <= (tolerance or TOLERANCES[found.dtype]) * expected.norm()


def assert_same_lse(found, expected):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0)


def logits_of(query, keys, scale, visible):
    """query [q, heads, d], keys [n, kv_heads, d] and visible [q, n] give [q, heads, n]."""
    keys = keys.double().repeat_interleave(query.shape[1] // keys.shape[1], dim=1)
    logits = torch.einsum("qhd,nhd->qhn", query.double(), keys) * scale
    return logits.masked_fill(~visible[:, None, :], -torch.inf)


def attention(query, keys, values, scale, visible, sinks=None):
    """The output and the natural log-sum-exp. A row that sees nothing has zeros and -inf."""
    logits = logits_of(query, keys, scale, visible)
    lse = logits.logsumexp(-1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double())
    probabilities = (logits - total[..., None]).exp().nan_to_num(0)
    values = values.double().repeat_interleave(query.shape[1] // values.shape[1], dim=1)
    return torch.einsum("qhn,nhd->qhd", probabilities, values), lse


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def everything(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool)


@dataclass
class Paged:
    """Sequences on shuffled pages. Every slot that no sequence holds is NaN."""

    rows: torch.Tensor  # [pages, page_size, kv_heads, width]
    block_table: torch.Tensor
    lengths: torch.Tensor

    @classmethod
    def random(cls, lengths, page_size, width, dtype=torch.float32, kv_heads=1):
        columns = -(-max(lengths) // page_size) + 1
        table = torch.randperm(len(lengths) * columns, dtype=torch.int32).view(-1, columns)
        rows = torch.full((table.numel(), page_size, kv_heads, width), torch.nan)
        paged = cls(rows, table, int32(lengths))
        for sequence, length in enumerate(lengths):
            rows.flatten(0, 1)[paged.slots(sequence)] = torch.randn(length, kv_heads, width)
        paged.rows = rows.to(dtype)
        return paged

    def slots(self, sequence):
        positions = torch.arange(self.lengths[sequence])
        page_size = self.rows.shape[1]
        return (
            self.block_table[sequence, positions // page_size] * page_size + positions % page_size
        )

    def keys(self, sequence):
        return self.rows.double().flatten(0, 1)[self.slots(sequence)]

    def indices(self):
        return {"block_table": self.block_table, "kv_lengths": self.lengths}

    def compressed_table(self):
        """The pages in use, one sequence after another, and their offsets."""
        counts = (-(-self.lengths // self.rows.shape[1])).tolist()
        pages = [row[:count] for row, count in zip(self.block_table, counts, strict=True)]
        return torch.cat(pages), offsets_of(counts)

    def attention(self, query, counts, value_dim, scale, mask=causal, sinks=None):
        """For `counts` queries of each sequence, whose values are the keys' first columns."""
        states = []
        for sequence, own in enumerate(query.split(list(counts))):
            keys = self.keys(sequence)
            visible = mask(len(own), len(keys))
            states.append(attention(own, keys, keys[..., :value_dim], scale, visible, sinks))
        return tuple(torch.cat(parts) for parts in zip(*states, strict=True))
