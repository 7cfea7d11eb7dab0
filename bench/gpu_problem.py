"""The random inputs of one attention call at DeepSeek's widths, which all contenders share."""

from dataclasses import dataclass

import torch

DEVICE = "cuda"
LATENT_DIM = 512
ROPE_DIM = 64
NOPE_DIM = 128
VALUE_DIM = 128
PAGE_SIZE = 64  # The only size that FlashMLA's dense kernel takes.
SOFTMAX_SCALE = (NOPE_DIM + ROPE_DIM) ** -0.5


@dataclass(frozen=True)
class Workload:
    """The options of `latentkv bench` that have these names."""

    heads: int = 16
    context: int = 4096
    queries: int = 1
    batch: int = 1
    prefill: int = 0
    sparse: int = 0
    cache: str = "bf16"

    def operations(self) -> float:
        """FLOPs, counted as `latentkv bench` counts them."""
        if self.prefill:
            pairs = self.prefill * (self.prefill + 1) / 2
            width = NOPE_DIM + ROPE_DIM + VALUE_DIM
        else:
            pairs = self.queries * (self.sparse or self.context)
            width = 2 * LATENT_DIM + ROPE_DIM
        return 2 * self.batch * pairs * self.heads * width


def normal(*sizes: int) -> torch.Tensor:
    return torch.randn(*sizes, dtype=torch.bfloat16, device=DEVICE)


def offsets(count: int, step: int) -> torch.Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device=DEVICE) * step


def fp8_block_rows(pages: int) -> torch.Tensor:
    """Bytes [pages, PAGE_SIZE, 656]: 512 codes, a scale for each 128 of them, and the rope key."""
    codes = normal(pages, PAGE_SIZE, LATENT_DIM).to(torch.float8_e4m3fn)
    exponents = torch.randint(-1, 2, (pages, PAGE_SIZE, LATENT_DIM // 128), device=DEVICE)
    parts = (codes, torch.exp2(exponents.float()), normal(pages, PAGE_SIZE, ROPE_DIM))
    return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)


class Problem:
    """Sequences of equal length, under a causal or a sparse mask.

    Decode has `rows`, [pages, PAGE_SIZE, row], on shuffled pages. Prefill has `key`, `rope` and
    `value`, each [tokens, heads or 1, width], in the order of the tokens.
    """

    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.length = workload.prefill or workload.context
        if self.length % PAGE_SIZE != 0:
            raise ValueError(f"the length is {self.length}, expected a multiple of {PAGE_SIZE}")
        batch, heads = workload.batch, workload.heads
        self.queries = workload.prefill or workload.queries
        self.tokens = batch * self.queries
        self.key_dim = NOPE_DIM if workload.prefill else LATENT_DIM
        self.value_dim = VALUE_DIM if workload.prefill else LATENT_DIM
        self.query = normal(self.tokens, heads, self.key_dim + ROPE_DIM)
        self.query_offsets = offsets(batch, self.queries)
        self.lengths = torch.full((batch,), self.length, dtype=torch.int32, device=DEVICE)

        pages = batch * self.length // PAGE_SIZE
        order = torch.arange if workload.prefill else torch.randperm
        self.page_table = order(pages, dtype=torch.int32, device=DEVICE).view(batch, -1)
        if workload.prefill:
            self.key = normal(self.tokens, heads, NOPE_DIM)
            self.rope = normal(self.tokens, 1, ROPE_DIM)
            self.value = normal(self.tokens, heads, VALUE_DIM)
        elif workload.cache == "fp8_block":
            self.rows = fp8_block_rows(pages)
        else:
            self.rows = normal(pages, PAGE_SIZE, LATENT_DIM + ROPE_DIM)
        self.sparse_slots = self.draw_slots() if workload.sparse else None

    def draw_slots(self) -> torch.Tensor:
        """[batch, queries, sparse]: distinct slots of each query's own sequence."""
        batch = self.workload.batch
        draws = torch.rand(batch, self.queries, self.length, device=DEVICE)
        positions = draws.topk(self.workload.sparse).indices.view(batch, -1)
        pages = self.page_table.gather(1, positions // PAGE_SIZE)
        return (pages * PAGE_SIZE + positions % PAGE_SIZE).int().view(batch, self.queries, -1)

    def joined_keys(self) -> torch.Tensor:
        """[tokens, heads, 192], as the baselines' prefill takes them."""
        return torch.cat([self.key, self.rope.expand(-1, self.workload.heads, -1)], dim=-1)
