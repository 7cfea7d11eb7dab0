"""latentkv.flash_mla against float64 PyTorch."""

import inspect
import random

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
    logits_of,
)

import latentkv
from latentkv.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

FP8 = torch.float8_e4m3fn


def decode(q, k_cache, block_table=None, cache_seqlens=None, head_dim_v=512, **options):
    metadata, splits = get_mla_metadata(cache_seqlens, 128, 1)
    arguments = (q, k_cache, block_table, cache_seqlens, head_dim_v, metadata, splits)
    return flash_mla_with_kvcache(*arguments, **options)


def positive_infinity_if_empty(lse):
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def assert_decoded(results, expected, expected_lse):
    """The expected arrays have one row for each token."""
    out, lse = results
    batch, queries, heads, _ = out.shape
    assert_near(out.flatten(0, 1), expected)
    expected_lse = positive_infinity_if_empty(expected_lse).view(batch, queries, heads)
    assert_same_lse(lse, expected_lse.transpose(1, 2))
    assert out.is_contiguous() and lse.is_contiguous()


def random_fp8_cache(pages, page_size, width):
    """FlashMLA's bytes [pages, page_size, 1, row] with gaps between pages, and their values."""
    codes, block = (512, 128) if width == 576 else (448, 64)
    latent = (torch.randn(pages, page_size, codes) * 64).clamp(-448, 448).to(FP8)
    exponents = torch.randint(-8, -5, (pages, page_size, codes // block))
    rope = torch.randn(pages, page_size, 64).bfloat16()
    values = latent.double() * (2.0**exponents).repeat_interleave(block, dim=-1)
    latent_bytes, rope_bytes = latent.view(torch.uint8), rope.view(torch.uint8)
    if width == 576:
        page = torch.cat([latent_bytes, (2.0**exponents).view(torch.uint8), rope_bytes], dim=-1)
    else:
        scales = torch.nn.functional.pad(exponents + 127, (0, 1)).byte()
        rows = torch.cat([latent_bytes, rope_bytes], dim=-1)
        page = torch.cat([rows.flatten(1), scales.flatten(1)], dim=1)
    padded = torch.nn.functional.pad(page.flatten(1), (0, 576), value=0xFF)
    stored = padded[:, :-576].view(pages, page_size, 1, -1)
    return stored, torch.cat([values, rope.double()], dim=-1)[:, :, None]


def random_lists(tokens, width, slots):
    """Different slots for each token, of which some are -1. The first token has none."""
    lists = torch.rand(tokens, slots).argsort(dim=1)[:, :width].int()
    lists[torch.rand(lists.shape) < 0.2] = -1
    lists[0] = -1
    return lists


def visible_slots(lists, lengths, slots):
    visible = (lists[:, :, None] == torch.arange(slots)).clone()
    if lengths is not None:
        visible[torch.arange(lists.shape[1]) >= lengths[:, None]] = False
    return visible.any(dim=1)


def test_signatures_are_flash_mlas():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(
            p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters
        )

    assert described(flash_mla_with_kvcache) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None "
        "softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None "
        "extra_k_cache=None extra_indices_in_kvcache=None topk_length=None extra_topk_length=None"
    )
    assert described(flash_mla_sparse_fwd) == (
        "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None"
    )


@pytest.mark.parametrize("seed", range(24))
def test_dense_decode(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    dtype = choose([torch.bfloat16, torch.float16, torch.float32])
    width, value_width = choose([(576, 512), (512, 512), (288, 256)])
    kv_heads, queries = choose([1, 1, 2]), choose([1, 2, 5])
    heads, is_causal = kv_heads * choose([1, 5, 16, 64]), choose([False, True])
    lengths = [choose([0, 1, 3, 64, 65, 300]) for _ in range(choose([1, 4]))]
    paged = Paged.random(lengths, choose([1, 16, 64, 100]), width, dtype, kv_heads)
    q = torch.randn(len(lengths), queries, heads, width).to(dtype)
    scale, sinks = choose([None, 0.1]), choose([None, torch.randn(heads)])

    options = {"softmax_scale": scale, "causal": is_causal, "attn_sink": sinks}
    results = decode(q, paged.rows, paged.block_table, paged.lengths, value_width, **options)
    assert results[0].shape == (*q.shape[:3], value_width) and results[0].dtype == dtype
    mask, counts = causal if is_causal else everything, [queries] * len(lengths)
    scale = scale or width**-0.5
    assert_decoded(
        results, *paged.attention(q.flatten(0, 1), counts, value_width, scale, mask, sinks)
    )


@pytest.mark.parametrize("width", [576, 512])
def test_dense_decode_of_fp8_rows(width):
    stored, values = random_fp8_cache(4, 16, width)
    paged = Paged(values, int32([[2, 0], [1, 3]]), int32([20, 32]))
    q = torch.randn(2, 1, 8, width).bfloat16()
    results = decode(q, stored, paged.block_table, paged.lengths, is_fp8_kvcache=True)
    assert_decoded(results, *paged.attention(q[:, 0], [1, 1], 512, width**-0.5))


@pytest.mark.parametrize("seed", range(16))
def test_sparse_decode(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    width, batch, queries = choose([576, 512]), choose([2, 3]), choose([1, 3])
    heads, dtype = choose([3, 64]), choose([FP8, torch.uint8, torch.int8])
    q = torch.randn(batch, queries, heads, width).bfloat16()
    sinks = torch.randn(heads)
    sinks[:2] = torch.tensor([torch.inf, -torch.inf])
    options = {"is_fp8_kvcache": True, "attn_sink": choose([None, sinks])}
    names = [
        ("k_cache", "indices", "topk_length"),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
    ]
    keys, visible = [], []
    for cache_name, lists_name, lengths_name in names[: choose([1, 2])]:
        page_size, topk = choose([2, 61, 64]), choose([7, 64])
        stored, values = random_fp8_cache(128 // page_size + 1, page_size, width)
        keys.append(values.flatten(0, 1))
        lists = random_lists(batch * queries, topk, len(keys[-1]))
        lengths = choose([None, torch.randint(0, topk + 1, (batch,), dtype=torch.int32)])
        options[cache_name], options[lengths_name] = stored.view(dtype), lengths
        options[lists_name] = lists.view(batch, queries, topk)
        of_tokens = None if lengths is None else lengths.repeat_interleave(queries)
        visible.append(visible_slots(lists, of_tokens, len(keys[-1])))

    keys, visible = torch.cat(keys), torch.cat(visible, dim=1)
    query, sinks = q.flatten(0, 1), options["attn_sink"]
    assert_decoded(
        decode(q, **options), *attention(query, keys, keys[..., :512], width**-0.5, visible, sinks)
    )


@pytest.mark.parametrize("seed", range(12))
def test_sparse_prefill(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    tokens, heads, width = choose([2, 70]), choose([1, 6, 64]), choose([576, 512])
    dtype, topk = choose([torch.bfloat16, torch.float32]), choose([5, 128])
    q = torch.randn(tokens, heads, width).to(dtype)
    kv = torch.randn(151, 1, width + 8).to(dtype)[..., :width]
    indices = random_lists(tokens, topk, 150) + 1
    indices[indices == 0] = choose([-1, -7, 151, 2**31 - 1])
    kv[0] = torch.nan  # No valid index names it.
    sinks = choose([None, torch.randn(heads)])
    lengths = choose([None, torch.randint(0, topk + 1, (tokens,), dtype=torch.int32)])

    with torch.autocast("cpu"):
        results = flash_mla_sparse_fwd(q, kv, indices[:, None], 0.07, 512, sinks, lengths)
    out, max_logits, lse = results
    keys, visible = kv.nan_to_num(), visible_slots(indices, lengths, len(kv))
    expected, expected_lse = attention(q, keys, keys[..., :512], 0.07, visible, sinks)
    assert_near(out, expected)
    assert_same_lse(lse, positive_infinity_if_empty(expected_lse))
    expected_max = logits_of(q, keys, 0.07, visible).amax(dim=-1)
    torch.testing.assert_close(max_logits, expected_max.float(), atol=1e-5, rtol=1e-5)


def test_metadata_serves_any_lengths():
    metadata, _ = get_mla_metadata()
    for lengths in ([3], [200, 7]):
        paged = Paged.random(lengths, 64, 576)
        q = torch.randn(len(lengths), 1, 2, 576)
        results = flash_mla_with_kvcache(q, paged.rows, *paged.indices().values(), 512, metadata)
        assert_decoded(results, *paged.attention(q[:, 0], [1] * len(lengths), 512, 576**-0.5))


def test_a_scale_in_a_tensor_is_read_at_every_call():
    paged, q, scale = Paged.random([9], 64, 576), torch.randn(1, 1, 2, 576), torch.empty(())
    keys, indices = paged.rows.flatten(0, 1), paged.slots(0).int()[None, None]
    for value in (0.125, 0.03125):
        scale.fill_(value)
        expected = paged.attention(q[0], [1], 512, value)
        results = decode(q, paged.rows, *paged.indices().values(), softmax_scale=scale)
        assert_decoded(results, *expected)
        assert_near(flash_mla_sparse_fwd(q[0], keys.nan_to_num(), indices, scale)[0], expected[0])


LISTS = int32([[[0, 1]]])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"block_table": torch.tensor([[0]])}, "block_table has type int64"),
        ({"cache_seqlens": torch.tensor([3])}, "cache_seqlens has type int64"),
        ({"cache_seqlens": None}, "cache_seqlens is missing"),
        ({"cache_seqlens": int32([5])}, "1 pages, expected 2"),
        ({"block_table": int32([[2]])}, r"block_table\[0\] is 2"),
        ({"q": torch.ones(1, 2, 576)}, "q has shape"),
        ({"q": torch.ones(1, 1, 2, 576).double()}, "q has type float64"),
        ({"k_cache": torch.ones(2, 4, 3, 576)}, "k_cache has 3 heads"),
        ({"k_cache": torch.ones(2, 4, 1, 512)}, "k_cache has shape"),
        ({"k_cache": torch.ones(2, 4, 1, 576).to(FP8)}, "not declared to be FP8"),
        ({"is_fp8_kvcache": True}, "k_cache has type float32"),
        ({"head_dim_v": 640}, "width is 640"),
        ({"softmax_scale": 0.0}, "softmax_scale"),
        ({"attn_sink": torch.ones(2).bfloat16()}, "attn_sink has type bfloat16"),
        ({"topk_length": int32([1])}, "topk_length is given"),
        ({"extra_topk_length": int32([1])}, "extra_topk_length is given"),
        ({"extra_k_cache": torch.ones(2, 4, 1, 576), "extra_indices_in_kvcache": LISTS}, "sparse"),
        ({"indices": LISTS, "causal": True}, "causal"),
        ({"indices": LISTS.long()}, "indices has type int64"),
        ({"indices": LISTS + 7}, r"indices\[1\] is 8"),
        ({"indices": LISTS[0]}, "indices has shape"),
        (
            {"indices": LISTS, "extra_indices_in_kvcache": LISTS},
            "extra_indices_in_kvcache is given",
        ),
        ({"indices": LISTS, "extra_k_cache": torch.ones(2, 4, 1, 576)}, "kvcache is missing"),
    ],
)
def test_mistakes(change, message):
    arguments = {"q": torch.ones(1, 1, 2, 576), "k_cache": torch.ones(2, 4, 1, 576)}
    arguments |= {"block_table": int32([[0]]), "cache_seqlens": int32([3])}
    with pytest.raises(latentkv.Error, match=message):
        decode(**arguments | change)


def test_operators():
    def both(q, rows, table, lengths, indices):
        dense = decode(q, rows, table, lengths, causal=True)
        return *dense, *flash_mla_sparse_fwd(q[0], rows[0], indices, 0.1)

    rows, indices = torch.randn(4, 8, 1, 576), int32([[[0, 5]], [[-1, 7]], [[1, 2]]])
    inputs = (torch.randn(2, 3, 4, 576), rows, int32([[3, 0], [1, 2]]), int32([9, 16]), indices)
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    trained = (inputs[0].clone().requires_grad_(), *inputs[1:])
    torch.testing.assert_close(compiled(*trained), both(*inputs), atol=0, rtol=0)

    operators = torch.ops.latentkv
    for queries in (1, 3):
        dense = (inputs[0][:, :queries], *inputs[1:4], 512, None, True, False, *[None] * 6)
        torch.library.opcheck(operators.flash_mla_with_kvcache, dense)
    prefill = (inputs[0][0], rows[0], indices, 0.1, 512, None, None)
    torch.library.opcheck(operators.flash_mla_sparse_fwd, prefill)
