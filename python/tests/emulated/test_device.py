"""The calls on an emulated GPU, whose memory the host cannot touch.

These need the module that this folder's CMakeLists.txt builds. The arrays are on the second GPU.
"""

import ctypes

import numpy as np
import pytest
import torch
from reference import FIXTURES, Paged, assert_near, assert_same_lse, int32
from safetensors.torch import load_file

import latentkv
from latentkv import AttentionShape, Backend, CacheView, PagedCache, Plan, _arrays, _native

EMULATOR = ctypes.PyDLL(_native.__file__)
EMULATOR.copy_array.argtypes = [ctypes.py_object] * 2
EMULATOR.replay.restype = EMULATOR.has_context.restype = ctypes.c_bool

SHAPE = AttentionShape.absorbed(3, 32, 8, 0.2)
GPU = Backend("cuda", device=1)
SOME_MEMORY = PagedCache(SHAPE, 1, max_tokens=64, backend=GPU)._handle.rows(0)[0]


class DeviceArray:
    """An array of a framework that offers nothing but DLPack."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = tuple(shape), dtype
        self.memory = _native.allocate_like(SOME_MEMORY, self.shape, dtype)

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)

    @classmethod
    def of(cls, tensor):
        return cls(tensor.shape, str(tensor.dtype).removeprefix("torch.")).fill(tensor)

    def fill(self, tensor):
        EMULATOR.copy_array(self.memory, tensor.contiguous())
        return self


class StreamArray(DeviceArray):
    """An array of a framework with streams."""


class Streams(_arrays.Framework):
    """Like PyTorch, it has a current stream, and reuses memory in the order of a warm-up."""

    def __init__(self):
        self.stream, self.pool, self.used = 0, [], 0

    def empty(self, like, shape, dtype=None):
        if self.used == len(self.pool):
            self.pool.append(StreamArray(shape, dtype or like.dtype))
        self.used += 1
        return self.pool[self.used - 1]

    def queue(self, like):
        return self.stream, lambda size: self.empty(like, (size,), "uint8")

    def count_up(self, like, size):
        return self.empty(like, (size,), "int32").fill(torch.arange(size, dtype=torch.int32))

    def capture(self, work):
        """Returns the results of `work`, which only a replay fills in."""
        results = []

        def record(stream):
            self.stream, self.used = stream, 0
            results.append(work())

        work()
        EMULATOR.capture(ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(record))
        [result] = results
        return result


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setitem(_arrays.FRAMEWORKS, StreamArray, Streams())
    return _arrays.FRAMEWORKS[StreamArray]


def download(array, *shape, dtype=torch.float32):
    tensor = torch.empty(shape, dtype=dtype)
    EMULATOR.copy_array(tensor, array)
    return tensor


def upload(kind, **tensors):
    return {name: kind.of(tensor) for name, tensor in tensors.items()}


def test_a_captured_step_is_replayed_with_other_lengths(streams):
    paged = Paged.random([9, 30], 4, 40)
    query, new_rows, sinks = torch.randn(2, 3, 40), torch.randn(2, 40), torch.randn(3)
    cache = CacheView(SHAPE, StreamArray.of(paged.rows))
    write = upload(StreamArray, slots=torch.tensor([-1, -1]), key=new_rows)
    attend = upload(StreamArray, query=query, **paged.indices())
    device_sinks = StreamArray.of(sinks)

    def step():
        cache.write(**write)
        out, lse = Plan(SHAPE).attend(cache=cache, return_lse=True, **attend)
        return latentkv.merge_states([out], [lse], sinks=device_sinks)

    out, lse = streams.capture(step)
    for lengths in ([10, 31], [11, 4]):
        paged.lengths = int32(lengths)
        slots = torch.stack([paged.slots(0)[-1], paged.slots(1)[-1]])
        paged.rows.view(-1, 40)[slots] = new_rows
        write["slots"].fill(slots)
        attend["kv_lengths"].fill(paged.lengths)
        assert EMULATOR.replay()
        expected, expected_lse = paged.attention(query, [1, 1], 32, 0.2, sinks=sinks)
        assert_near(download(out, 2, 3, 32), expected)
        assert_same_lse(download(lse, 2, 3), expected_lse)
    assert EMULATOR.has_context(1) and not EMULATOR.has_context(0)


def test_without_streams_a_call_waits():
    paged = Paged.random([9, 30], 4, 40)
    query = torch.randn(2, 3, 40)
    cache = CacheView(SHAPE, DeviceArray.of(paged.rows))
    arrays = upload(DeviceArray, query=query, query_offsets=int32([0, 1, 2]), **paged.indices())
    arrays["out"] = DeviceArray((2, 3, 32), "float32")
    Plan(SHAPE).attend(cache=cache, **arrays)
    waits = EMULATOR.waits()
    Plan(SHAPE).attend(cache=cache, **arrays)
    assert EMULATOR.waits() > waits
    out = Plan(SHAPE).attend(cache=cache, **arrays | {"out": None, "query_offsets": None})
    assert_near(download(out, 2, 3, 32), paged.attention(query, [1, 1], 32, 0.2)[0])


@pytest.mark.parametrize("end", [2, 4, 1000])
def test_offsets_that_the_host_cannot_check_stay_within_the_arrays(streams, end):
    """The plan has room for four tokens, and the arrays for three."""
    paged = Paged.random([9], 4, 40)
    query = torch.randn(3, 3, 40)
    arrays = upload(StreamArray, query=query, query_offsets=int32([0, end]), **paged.indices())
    arrays |= upload(StreamArray, out=torch.ones(3, 3, 32), lse=torch.ones(3, 3))
    Plan(SHAPE).attend(cache=CacheView(SHAPE, StreamArray.of(paged.rows)), **arrays)
    out, lse, rows = download(arrays["out"], 3, 3, 32), download(arrays["lse"], 3, 3), min(end, 3)
    assert_near(out[:rows], paged.attention(query[:rows], [rows], 32, 0.2)[0])
    assert not out[rows:].any() and not lse[rows:].any()


def test_sparse_slots_and_kv_b_proj_agree_with_the_cpu(streams):
    rows = torch.randn(3, 4, 40)
    tensors = {"query": torch.randn(2, 3, 24), "kv_b_proj": torch.randn(3 * 28, 32) / 6}
    tensors |= {"sparse_slots": int32([[11, -1, 2], [0, 5, 7]]), "sparse_lengths": int32([3, 2])}
    plan = Plan(AttentionShape.expanded(3, 16, 8, 12, 0.2), mask="sparse")
    cache = CacheView(SHAPE, StreamArray.of(rows))
    out = plan.attend(cache=cache, **upload(StreamArray, **tensors))
    expected = plan.attend(cache=CacheView(SHAPE, rows), **tensors)
    assert_near(download(out, 2, 3, 12), expected.double())


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_both_forms_with_16_bit_activations_agree_with_the_cpu(streams, form):
    paged = Paged.random([9, 30], 4, 40, torch.float16)
    tensors = {"query": torch.randn(7, 3, 24).half(), "kv_b_proj": torch.randn(3 * 28, 32) / 6}
    tensors |= {"query_offsets": int32([0, 5, 7]), **paged.indices()}
    plan = Plan(AttentionShape.expanded(3, 16, 8, 12, 0.2), form=form)
    cache, arrays = CacheView(SHAPE, StreamArray.of(paged.rows)), upload(StreamArray, **tensors)
    out = streams.capture(lambda: plan.attend(cache=cache, **arrays))
    assert EMULATOR.replay()
    expected = plan.attend(cache=CacheView(SHAPE, paged.rows), **tensors)
    assert_near(download(out, 7, 3, 12, dtype=torch.float16), expected.double(), 2e-3)


def test_arrays_on_different_devices_are_refused():
    paged = Paged.random([9], 4, 40)
    cache = CacheView(SHAPE, DeviceArray.of(paged.rows))
    arrays = upload(DeviceArray, query=torch.randn(1, 3, 40), **paged.indices())
    with pytest.raises(ValueError, match="kv_lengths is on cpu, expected cuda:1"):
        Plan(SHAPE).attend(cache=cache, **arrays | {"kv_lengths": np.int32([9])})
    with pytest.raises(ValueError, match="query is on cuda:1, expected cpu"):
        Plan(SHAPE, backend=Backend()).attend(cache=cache, **arrays)
    with pytest.raises(ValueError, match="block_table has type int64"):
        wide = DeviceArray.of(paged.block_table.long())
        Plan(SHAPE).attend(cache=cache, **arrays | {"block_table": wide})


@pytest.mark.parametrize("name", ["v32_no_shared_experts", "minicpm3_longrope"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-5), (torch.float16, 2e-3)])
def test_a_layer(streams, name, dtype, tolerance):
    folder = FIXTURES / "checkpoints" / name
    config, recorded = latentkv.load_config(folder), load_file(folder / "expected.safetensors")
    hidden, expected = recorded["attn_input"], recorded["attn_output"]
    cache = PagedCache(config, max_tokens=64, format="f32", backend=GPU)
    layer = latentkv.Layer(config, 0, latentkv.Checkpoint(folder))
    step = cache.begin_step([cache.add_sequence()], [len(hidden)], prompt_lengths=[len(hidden)])
    with pytest.raises(ValueError, match="hidden is on cpu, expected cuda:1"):
        layer.forward(hidden, step)
    out = layer.forward(StreamArray.of(hidden.to(dtype)), step)
    assert_near(download(out, *expected.shape, dtype=dtype), expected.double(), tolerance)
