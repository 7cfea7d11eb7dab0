"""Plan.attend and merge_states against float64 PyTorch."""

import pickle

import pytest
import torch
from reference import (
    Paged,
    assert_near,
    assert_same_lse,
    attention,
    causal,
    everything,
    int32,
    offsets_of,
)

import latentkv
from latentkv import AttentionShape, Backend, CacheView, Plan

SHAPE = AttentionShape.absorbed(3, 32, 8, 0.2)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("page_size", [1, 7, 64])
@pytest.mark.parametrize("name, mask", [("causal", causal), ("none", everything)])
def test_ragged_batch(dtype, page_size, name, mask):
    counts = [1, 5, 0, 4, 2]
    paged = Paged.random([130, 5, 9, 2, 0], page_size, 40, dtype)
    query = torch.randn(sum(counts), 3, 40).to(dtype)
    sinks = torch.randn(3)
    out, lse = Plan(SHAPE, mask=name).attend(
        query,
        CacheView(SHAPE, paged.rows),
        query_offsets=offsets_of(counts),
        sinks=sinks,
        return_lse=True,
        **paged.indices(),
    )
    expected, expected_lse = paged.attention(query, counts, 32, 0.2, mask, sinks)
    assert out.dtype == dtype
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse)


@pytest.mark.parametrize(
    "options, tolerance",
    [
        ({"backend": Backend("reference")}, 1e-6),
        ({"backend": Backend(threads=3)}, 1e-5),
        ({"batch_invariant": True}, 1e-5),
        ({"precision": "fast"}, 2e-3),
    ],
)
def test_options(options, tolerance):
    shape = AttentionShape.absorbed(16, 512, 64, 192**-0.5)
    paged = Paged.random([300, 70], 64, 576)
    query = torch.randn(2, 16, 576)
    plan = pickle.loads(pickle.dumps(Plan(shape, **options)))
    out = plan.attend(query, CacheView(shape, paged.rows), **paged.indices())
    assert_near(out, paged.attention(query, [1, 1], 512, 192**-0.5)[0], tolerance)


def test_strided_arrays_planes_and_a_compressed_table():
    paged = Paged.random([20, 9], 4, 40)
    query = torch.randn(3, 2, 50).transpose(0, 1)[..., 5:45]
    cache = CacheView(SHAPE, paged.rows[:, :, 0, :32], paged.rows[:, :, 0, 32:].clone())
    pages, page_offsets = paged.compressed_table()
    out = Plan(SHAPE).attend(
        query[..., :32],
        cache,
        query_rope=query[..., 32:].clone(),
        kv_lengths=paged.lengths.repeat_interleave(2)[::2],
        block_table=pages,
        page_offsets=page_offsets,
    )
    assert_near(out, paged.attention(query, [1, 1], 32, 0.2)[0])


@pytest.mark.parametrize("layout", [lambda t: t.T.contiguous().T, lambda t: t.repeat(1, 3)[:, :6]])
def test_strided_block_table(layout):
    paged = Paged.random([20, 9], 4, 40)
    query = torch.randn(2, 3, 40)
    cache = CacheView(SHAPE, paged.rows)
    table = layout(paged.block_table)
    out = Plan(SHAPE).attend(query, cache, block_table=table, kv_lengths=paged.lengths)
    assert_near(out, paged.attention(query, [1, 1], 32, 0.2)[0])


def test_grouped_heads_in_hnd_order():
    shape = AttentionShape.grouped(6, 2, 16, 8, 0.3)
    paged = Paged.random([11], 4, 16, kv_heads=2)
    keys = paged.rows.transpose(1, 2).contiguous().transpose(1, 2)
    query = torch.randn(1, 6, 16)
    out = Plan(shape).attend(query, CacheView(shape, keys, value=keys[..., :8]), **paged.indices())
    assert_near(out, paged.attention(query, [1], 8, 0.3)[0])


def test_ranges_and_trees():
    paged = Paged.random([10], 4, 40)
    query = torch.randn(3, 3, 40)
    common = {"cache": CacheView(SHAPE, paged.rows), "query_offsets": int32([0, 3])}
    common |= paged.indices()

    ranges = int32([[0, 4], [3, 9], [5, 5]])
    window = (torch.arange(10) >= ranges[:, :1]) & (torch.arange(10) < ranges[:, 1:])
    out = Plan(SHAPE, mask="ranges").attend(query, ranges=ranges, **common)
    assert_near(out, paged.attention(query, [3], 32, 0.2, lambda *_: window)[0])

    bits = torch.tensor([0b001, 0b011, 0b101])
    ancestors = causal(3, 10)
    ancestors[2, 8] = False
    expected = paged.attention(query, [3], 32, 0.2, lambda *_: ancestors)[0]
    assert_near(Plan(SHAPE, mask="tree").attend(query, tree=bits, **common), expected)
    assert_near(Plan(SHAPE).attend(query, drafts=bits, **common), expected)


def test_sparse_slots_in_two_caches():
    first, second = torch.randn(3, 4, 40), torch.randn(5, 2, 40).half()
    query = torch.randn(2, 3, 40)
    out = Plan(SHAPE, mask="sparse").attend(
        query,
        CacheView(SHAPE, first),
        sparse_slots=int32([[11, -1, 2], [0, 5, 99]]),
        sparse_lengths=int32([3, 2]),
        extra_cache=CacheView(SHAPE, second),
        extra_slots=int32([[9, 1], [3, 4]]),
        extra_lengths=int32([1, 2]),
    )
    keys = torch.cat([first.view(12, 1, 40), second.view(10, 1, 40).float()])
    visible = torch.zeros(2, 22, dtype=torch.bool)
    visible[0, [11, 2, 12 + 9]] = visible[1, [0, 5, 12 + 3, 12 + 4]] = True
    assert_near(out, attention(query, keys, keys[..., :32], 0.2, visible)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["automatic", "absorbed", "expanded"])
def test_kv_b_proj(dtype, form):
    paged = Paged.random([90], 16, 40, dtype)
    weight = (torch.randn(3 * (16 + 12), 32) / 6).to(dtype)
    query = torch.randn(80, 3, 24).to(dtype)
    out, lse = Plan(AttentionShape.expanded(3, 16, 8, 12, 0.2), form=form).attend(
        query,
        CacheView(SHAPE, paged.rows),
        kv_b_proj=weight,
        query_offsets=int32([0, 80]),
        return_lse=True,
        **paged.indices(),
    )
    latents, rope = paged.keys(0).split([32, 8], dim=-1)
    nope, values = (latents @ weight.double().T).view(90, 3, 28).split([16, 12], dim=-1)
    keys = torch.cat([nope, rope.expand(-1, 3, -1)], dim=-1)
    expected, expected_lse = attention(query, keys, values, 0.2, causal(80, 90))
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse)


def test_results_go_into_the_callers_arrays_and_padding_is_zero():
    paged = Paged.random([6], 4, 40)
    query = torch.randn(4, 3, 40)
    out, lse = torch.full((4, 3, 32), torch.nan).half(), torch.full((4, 3), torch.nan)
    arguments = {"query_offsets": int32([0, 2]), "out": out, "lse": lse, **paged.indices()}
    results = Plan(SHAPE).attend(query, CacheView(SHAPE, paged.rows), return_lse=True, **arguments)
    assert results[0] is out and results[1] is lse
    assert_near(out[:2], paged.attention(query[:2], [2], 32, 0.2)[0])
    assert not out[2:].any() and not lse[2:].any()


def test_empty_batch():
    cache = CacheView(SHAPE, torch.zeros(1, 4, 40))
    table = torch.zeros(0, 3, dtype=torch.int32)
    out = Plan(SHAPE).attend(torch.zeros(0, 3, 40), cache, block_table=table, kv_lengths=int32([]))
    assert out.shape == (0, 3, 32)


def test_merging_equals_attending_to_the_union():
    paged = Paged.random([30], 4, 40)
    query, sinks = torch.randn(1, 3, 40), torch.randn(3)
    common = {"cache": CacheView(SHAPE, paged.rows), "return_lse": True, **paged.indices()}
    states = [
        Plan(SHAPE, mask="ranges").attend(query, ranges=int32([part]), **common)
        for part in ([0, 11], [11, 11], [11, 30])
    ]
    out, lse = latentkv.merge_states(*zip(*states, strict=True), sinks=sinks)
    expected, expected_lse = paged.attention(query, [1], 32, 0.2, sinks=sinks)
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse)
