"""PagedCache under layers of the caller's own."""

import gc

import pytest
import torch
from reference import assert_near, attention, everything

import latentkv
from latentkv import AttentionShape, PagedCache, Plan

SHAPE = AttentionShape.absorbed(2, 32, 8, 0.2)


def make_cache(page_size=4, **options):
    options = {"max_tokens": 32, "format": "f32"} | options
    return PagedCache(SHAPE, 2, page_size=page_size, **options)


def extend(cache, sequence, count):
    rows = torch.randn(count, 40)
    cache.view(1).write(cache.append([sequence], [count]), rows)
    return rows


def assert_holds(cache, rows_by_sequence):
    lengths, table = cache.batch(rows_by_sequence)
    query = torch.randn(len(lengths), 2, 40)
    out = Plan(SHAPE).attend(query, cache.view(1), kv_lengths=lengths, block_table=table)
    for index, (sequence, rows) in enumerate(rows_by_sequence.items()):
        assert cache.length(sequence) == len(rows)
        keys = rows[:, None]
        expected, _ = attention(query[None, index], keys, keys[..., :32], 0.2, everything(1, 1))
        assert_near(out[None, index], expected)


def test_forks_copy_on_write():
    cache = make_cache()
    parent = cache.add_sequence()
    shared = extend(cache, parent, 6)
    child = cache.fork(parent)
    assert cache.stats().shared_pages == 2
    cache.truncate(child, 5)
    of_child = torch.cat([shared[:5], extend(cache, child, 7)])
    of_parent = torch.cat([shared, extend(cache, parent, 1)])
    assert_holds(cache, {parent: of_parent, child: of_child})
    cache.release(parent)
    with pytest.raises(latentkv.Error, match="sequence"):
        cache.length(parent)
    assert_holds(cache, {child: of_child})


def test_running_out_of_pages_changes_nothing():
    cache = make_cache()
    sequence = cache.add_sequence()
    rows = extend(cache, sequence, 30)
    assert cache.pages_needed([sequence], [3]) == 1 > cache.stats().available_pages
    with pytest.raises(latentkv.OutOfMemoryError):
        cache.append([sequence], [3])
    assert_holds(cache, {sequence: rows})


def test_prefix_cache():
    cache = make_cache()
    first = cache.add_sequence()
    rows = extend(cache, first, 10)
    cache.cache_prefix(first, torch.arange(10), salt=7)
    cache.release(first)
    assert_holds(cache, {cache.add_from_prefix(range(12), salt=7): rows[:8]})
    assert cache.length(cache.add_from_prefix(range(12))) == 0
    cache.clear_prefixes()
    assert cache.length(cache.add_from_prefix(range(12), salt=7)) == 0


def test_export_and_import():
    source, target = make_cache(), make_cache(page_size=3)
    sequence = source.add_sequence()
    rows = extend(source, sequence, 10)
    saved = source.export_sequence(sequence)
    assert_holds(target, {target.import_sequence(saved): rows})
    with pytest.raises(latentkv.Error, match="format"):
        make_cache(format="bf16").import_sequence(saved)
    with pytest.raises(latentkv.Error):
        target.import_sequence(saved[:-1])


def test_a_view_outlives_its_cache():
    cache = make_cache(max_tokens=1 << 16)
    rows = extend(cache, cache.add_sequence(), 3)
    view = cache.view(1)
    del cache
    gc.collect()
    assert torch.equal(view.read(torch.arange(3))[0][:, 0], rows[:, :32])


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda cache: cache.view(2), ValueError),
        (lambda cache: cache.view(-1), ValueError),
        (lambda cache: cache.append([cache.add_sequence()], [1, 2]), ValueError),
        (lambda cache: cache.append([cache.add_sequence()], [-1]), ValueError),
        (lambda cache: cache.append([cache.add_sequence()], [2**32 + 1]), TypeError),
        (lambda cache: cache.append([cache.add_sequence()], torch.tensor([1.5])), TypeError),
        (lambda cache: cache.truncate(cache.add_sequence(), 1), ValueError),
        (lambda cache: make_cache(fp8_scale=2.0), ValueError),
        (lambda cache: make_cache(max_tokens=0), ValueError),
        (lambda cache: PagedCache(SHAPE, max_tokens=8), TypeError),
    ],
)
def test_mistakes(call, error):
    cache = make_cache()
    with pytest.raises(error):
        call(cache)
    assert cache.stats().used_pages == 0
