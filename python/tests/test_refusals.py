"""Each mistake raises an error that names the argument, and writes nothing."""

import numpy as np
import pytest
import torch
from reference import int32

import latentkv
from latentkv import AttentionShape, Backend, CacheView, InvalidArgumentError, Plan

SHAPE = AttentionShape.absorbed(3, 32, 8, 0.2)
ROWS = torch.ones(4, 4, 40)
QUERY = torch.ones(2, 3, 40)


def view(*arrays, **options):
    return {"cache": CacheView(SHAPE, *arrays, **options)}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"block_table": torch.tensor([[0, 1], [2, 3]])}, "block_table has type int64"),
        ({"block_table": int32([[0, 1]])}, r"block_table has shape \[1, 2\], expected \[2, any"),
        ({"block_table": int32([0, 1, 2, 3])}, "block_table has shape"),
        ({"block_table": int32([[0, 4], [2, 3]])}, "is 4, expected 0 to 3"),
        ({"block_table": int32([[0, -1], [2, 3]])}, "is -1, expected 0 to 3"),
        ({"block_table": None}, "block_table is missing"),
        ({"kv_lengths": torch.tensor([5, 8])}, "kv_lengths has type int64"),
        ({"kv_lengths": int32([5, 9])}, "2 pages, expected 3"),
        ({"kv_lengths": int32([5, -1])}, r"kv_lengths\[1\] is -1"),
        ({"kv_lengths": int32([5, 2**31 - 1])}, r"kv_lengths\[1\]"),
        ({"kv_lengths": int32([5])}, "kv_lengths has shape"),
        ({"kv_lengths": int32([5, 8]).to("meta")}, "kv_lengths"),
        ({"query_offsets": int32([0, 1, 3])}, "the last of query_offsets"),
        ({"query_offsets": int32([0, 9, 2])}, r"query_offsets\[2\]"),
        ({"query_offsets": int32([1, 1, 2])}, r"query_offsets\[0\]"),
        ({"query_offsets": int32([])}, "the size of query_offsets"),
        ({"page_offsets": int32([0, 2, 9]), "block_table": int32([0, 1, 2, 3])}, "offsets"),
        ({"query": QUERY.double()}, "query has type float64"),
        ({"query": QUERY[..., :32]}, r"query has shape \[2, 3, 32\], expected \[any, 3, 40\]"),
        ({"query": QUERY[None]}, "query has shape"),
        ({"query": torch.ones(2, 3, 80)[..., ::2]}, "query has a stride of 2"),
        ({"query": QUERY.numpy()[::-1]}, "query has a negative stride"),
        ({"query": QUERY.numpy().astype(">f4")}, "query cannot be exported"),
        ({"query": QUERY.to_sparse()}, "query cannot be exported"),
        ({"query": np.zeros(961, np.uint8)[1:].view("f4").reshape(2, 3, 40)}, "not aligned"),
        ({"query_rope": torch.ones(2, 3, 8)}, "query has shape"),
        ({"sinks": torch.ones(3).half()}, "sinks has type float16"),
        ({"sinks": torch.ones(2)}, "sinks has shape"),
        ({"ranges": int32([[0, 1], [0, 1]])}, "ranges is given, but"),
        ({"sparse_slots": int32([[0], [1]])}, "sparse_slots is given, but"),
        ({"extra_slots": int32([[0], [1]])}, "extra_slots is given, but"),
        ({"kv_b_proj": torch.ones(192, 32)}, "kv_b_proj is given, expected"),
        ({"out": torch.zeros(1, 3, 32)}, "out has shape"),
        ({"out": torch.zeros(1, 3, 32).expand(2, 3, 32)}, "out has strides"),
        ({"out": QUERY.view(-1)[:192].view(2, 3, 32)}, "out overlaps the memory of query"),
        ({"out": np.frombuffer(bytes(768), "f4").reshape(2, 3, 32)}, "out is read-only"),
        ({"lse": torch.zeros(2, 3).half()}, "lse has type"),
        ({"lse": torch.zeros(3, 2)}, "lse has shape"),
        (view(ROWS[..., :39]), "cache.data has shape"),
        (view(ROWS[:0]), "the page count of cache is 0"),
        (view(ROWS[0]), "cache.data has shape"),
        (view(ROWS[:1].expand(4, 4, 40)), "page_stride is 0"),
        (view(ROWS.byte()), "uint8 and a format"),
        (view(ROWS.half(), format="bf16"), "cache.data has type float16"),
        (view(ROWS, format="int4"), "int4"),
        (view(ROWS, fp8_scale=2.0), "fp8_scale is given"),
        (view(ROWS[..., :32], ROWS[:3, :, 32:]), "cache.rope has shape"),
        (view(ROWS[..., :32], ROWS[..., 32:].half()), "cache.rope has type"),
        (view(ROWS[..., :32], ROWS[..., 32:], ROWS[..., :32]), "cache.value has shape"),
        ({"cache": CacheView(AttentionShape.absorbed(3, 24, 16, 0.2), ROWS)}, "cache.layout"),
    ],
)
def test_attend(change, message):
    out = torch.zeros(2, 3, 32)
    arguments = {"query": QUERY, "block_table": int32([[0, 1], [2, 3]]), "out": out}
    arguments |= {"kv_lengths": int32([5, 8]), **view(ROWS)}
    with pytest.raises(InvalidArgumentError, match=message):
        Plan(SHAPE).attend(**arguments | change)
    assert not out.any()
    assert Plan(SHAPE).attend(**arguments).all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"slots": int32([0, 1])}, "slots has type int32, expected int64"),
        ({"slots": torch.tensor([0, 16])}, r"slots\[1\] is 16"),
        ({"slots": torch.tensor([0, -2])}, r"slots\[1\] is -2"),
        ({"slots": torch.tensor([0, 1, 2])}, "key has shape"),
        ({"rope": torch.ones(2, 8)}, "key has shape"),
        ({"value": torch.ones(2, 32)}, "value is given, but"),
    ],
)
def test_write(change, message):
    rows = torch.zeros(4, 4, 40)
    arguments = {"slots": torch.tensor([0, 1]), "key": torch.ones(2, 40)}
    with pytest.raises(InvalidArgumentError, match=message):
        CacheView(SHAPE, rows).write(**arguments | change)
    assert not rows.any()


def test_a_write_does_not_read_the_cache_that_it_changes():
    rows = torch.randn(4, 4, 40)
    before, slots = rows.clone().view(16, 40), torch.arange(1, 9)
    cache = CacheView(SHAPE, *rows.split([32, 8], dim=-1))
    with pytest.raises(InvalidArgumentError, match="key overlaps the memory of cache.data"):
        cache.write(slots, rows.view(16, 40)[:8])
    assert torch.equal(rows.view(16, 40), before)
    cache.write(slots, *before[:8].split([32, 8], dim=-1))
    assert torch.equal(rows.view(16, 40)[slots], before[:8])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: AttentionShape.absorbed(0, 32, 8, 0.2), "num_heads"),
        (lambda: AttentionShape.absorbed(3, 32, 8, float("nan")), "softmax_scale"),
        (lambda: AttentionShape("absorbed", 3, 2, 32, 8, 32, 0.2), "num_kv_heads"),
        (lambda: Plan(SHAPE, mask="sliding"), "mask is 'sliding', expected one of causal"),
        (lambda: Backend("tpu"), "tpu"),
        (lambda: Backend(device=1), "device"),
        (lambda: Backend("reference", instruction_set="avx2"), "instruction_set"),
        (lambda: latentkv.merge_states([], []), "at least 1"),
        (lambda: latentkv.merge_states([QUERY], [torch.ones(3, 2)]), r"lses\[0\] has shape"),
        (lambda: latentkv.merge_states([QUERY, QUERY[:1]], [QUERY[..., 0]] * 2), r"outputs\[1\]"),
    ],
)
def test_settings_and_merges(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def test_a_back_end_is_not_a_name():
    with pytest.raises(TypeError, match="backend is a str, expected a Backend"):
        Plan(SHAPE, backend="cpu")


def test_a_scale_has_no_default():
    with pytest.raises(TypeError, match="softmax_scale"):
        AttentionShape.absorbed(3, 32, 8)


@pytest.mark.parametrize("lengths", [[5, 8], (5, 8), "58", b"12345678"])
def test_what_is_no_array(lengths):
    with pytest.raises(TypeError, match="kv_lengths is a .*, expected an array"):
        Plan(SHAPE).attend(QUERY, CacheView(SHAPE, ROWS), kv_lengths=lengths)
