"""NumPy and JAX arrays, and calls from several threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from reference import FIXTURES, Paged, assert_near

import latentkv
from latentkv import AttentionShape, Backend, CacheView, Plan

SHAPE = AttentionShape.absorbed(3, 32, 8, 0.2)


@pytest.mark.parametrize("convert, kind", [(np.asarray, np.ndarray), (jnp.asarray, jax.Array)])
@pytest.mark.parametrize(
    "dtype, cache_dtype, tolerance",
    [
        ("float32", "float16", 1e-5),
        ("bfloat16", "bfloat16", 2**-8),
        ("float32", "float8_e4m3fn", 1e-5),
    ],
)
def test_results_are_of_the_querys_framework(convert, kind, dtype, cache_dtype, tolerance):
    paged = Paged.random([20, 9], 4, 40, getattr(torch, cache_dtype))
    query = torch.randn(2, 3, 40).to(getattr(torch, dtype))
    cache = CacheView(SHAPE, convert(paged.rows.float().numpy().astype(cache_dtype)))
    indices = {name: convert(array.numpy()) for name, array in paged.indices().items()}
    own_query = convert(query.float().numpy().astype(dtype))
    out, lse = Plan(SHAPE).attend(own_query, cache, return_lse=True, **indices)
    merged, _ = latentkv.merge_states([out], [lse])
    for result in (out, merged):
        assert isinstance(result, kind) and result.dtype == dtype
        expected, _ = paged.attention(query, [1, 1], 32, 0.2)
        assert_near(np.array(result, np.float32), expected, tolerance)


def test_numpy_is_written_in_place():
    rows = np.zeros((2, 4, 40), ml_dtypes.bfloat16)
    CacheView(SHAPE, rows).write(np.int64([5]), jnp.full((1, 40), 1.5))
    assert (rows[1, 1] == 1.5).all() and np.count_nonzero(rows) == 40


@pytest.mark.parametrize(
    "rows",
    [
        jnp.zeros((2, 4, 40)),
        np.frombuffer(bytes(1280), np.float32).reshape(2, 4, 40),
        np.frombuffer(bytes(640), ml_dtypes.bfloat16).reshape(2, 4, 40),
    ],
)
def test_immutable_arrays_are_read_but_not_written(rows):
    cache = CacheView(SHAPE, rows)
    with pytest.raises(ValueError, match="cache.data is (immutable|read-only)"):
        cache.write(np.int64([0]), np.ones((1, 40), np.float32))
    assert not cache.read(np.int64([0]))[0].any()


def test_importing_the_package_imports_no_framework_but_numpy():
    check = "import sys, latentkv; assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_threads_share_a_plan():
    plan = Plan(SHAPE, backend=Backend(threads=2))
    problems = [(Paged.random([500 * n], 16, 40), torch.randn(1, 3, 40)) for n in range(1, 5)]

    def run(paged, query):
        expected, _ = paged.attention(query, [1], 32, 0.2)
        for _ in range(50):
            assert_near(
                plan.attend(query, CacheView(SHAPE, paged.rows), **paged.indices()), expected
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, *zip(*problems, strict=True)))


def test_indices_that_another_thread_changes_are_never_followed():
    """The other thread can run only while a call has released the GIL."""
    paged = Paged.random([100_000], 64, 40)
    query, table = torch.randn(1, 3, 40), paged.block_table.numpy()
    cache, pages = CacheView(SHAPE, paged.rows.numpy()), table.copy()
    expected, _ = paged.attention(query, [1], 32, 0.2)
    arguments = {"query": query.numpy(), "block_table": table, "kv_lengths": paged.lengths.numpy()}
    calling = threading.Event()

    def spoil():
        calling.wait()
        table[0, -2] = 2**31 - 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        for _ in range(200):
            table[:] = pages
            calling.clear()
            thread = threading.Thread(target=spoil)
            thread.start()
            calling.set()
            out = Plan(SHAPE).attend(cache=cache, **arguments)
            spoiled_during_the_call = table[0, -2] != pages[0, -2]
            thread.join()
            assert_near(out, expected)
            if spoiled_during_the_call:
                return
    finally:
        sys.setswitchinterval(interval)
    pytest.fail("no call released the GIL")


def test_threads_that_share_a_cache_end_each_others_steps():
    folder = FIXTURES / "checkpoints" / "axk1_normed_experts"
    config = latentkv.load_config(folder)
    cache = latentkv.PagedCache(config, max_tokens=4096, format="f32")
    layer = latentkv.Layer(config, 0, latentkv.Checkpoint(folder))
    hidden = torch.randn(200, 24)
    expected = layer.forward(hidden, cache.begin_step([cache.add_sequence()], [200])).double()

    def run(tokens):
        sequence = cache.add_sequence()
        try:
            out = layer.forward(hidden[:tokens], cache.begin_step([sequence], [tokens]))
            assert_near(out, expected[:tokens])
        except latentkv.InvalidArgumentError as error:
            assert "step" in str(error)
        cache.release(sequence)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(1, 200)))
    assert cache.stats().num_sequences == 1


def test_a_tensor_whose_negation_is_pending_is_refused():
    output = torch.ones(1, 1, 4)
    lse = torch.ones(1, 1, dtype=torch.complex64).conj().imag
    assert lse.is_neg()
    with pytest.raises(latentkv.InvalidArgumentError, match="resolve_neg"):
        latentkv.merge_states([output], [lse])
