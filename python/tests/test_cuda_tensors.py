"""What the native module is handed for CUDA tensors, which are fake here.

Reading a fake tensor's data raises, so these calls do not wait for the GPU. The tests in emulated/
take over from the native module's entry.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from reference import int32
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from latentkv import _arrays, _native, _plan, flash_mla, flashinfer
from latentkv.flashinfer import BatchMLAPagedAttentionWrapper

GPU = torch.device("cuda", 1)
STREAM = 0x5EA


@pytest.fixture
def calls(monkeypatch):
    """The arrays of each call of the native module, which must be on the GPU's current stream."""
    recorded = []

    def attend(*arguments):
        arrays, (stream, allocate) = arguments[-2:]
        assert stream == STREAM
        for array in (*arrays.values(), allocate(64)):
            assert array.device == GPU
            assert array.is_contiguous() or array.dtype != torch.int32
        recorded.append(arrays)
        return True

    framework = _arrays.Torch()
    framework.export = lambda tensor: tensor
    monkeypatch.setitem(_arrays.FRAMEWORKS, FakeTensor, framework)
    streams = {GPU: SimpleNamespace(cuda_stream=STREAM)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    monkeypatch.setattr(_native, "attend", attend)
    for module in (_plan, flash_mla, flashinfer.mla):
        monkeypatch.setattr(module, "is_traced", lambda tensor: False)
    return recorded


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=GPU)


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


@pytest.mark.parametrize("queries", [1, 3])
def test_flash_mla(calls, queries):
    metadata, _ = flash_mla.get_mla_metadata()
    with FakeTensorMode():
        q, rows = empty(2, queries, 16, 576), empty(9, 64, 1, 576)
        table = indices(2, 8).narrow(1, 0, 4)
        flash_mla.flash_mla_with_kvcache(q, rows, table, indices(2), 512, metadata)
        sparse = {"indices": indices(2, queries, 64), "topk_length": indices(2)}
        flash_mla.flash_mla_with_kvcache(q, rows, None, None, 512, metadata, **sparse)
        flash_mla.flash_mla_sparse_fwd(empty(2, 16, 576), empty(9, 1, 576), indices(2, 1, 8), 0.1)
    assert [call["query_offsets"].shape for call in calls] == [(3,)] * 3
    assert calls[0]["cache.data"] is rows


def test_flashinfer(calls):
    wrapper = BatchMLAPagedAttentionWrapper(torch.empty(0))
    csr = (int32([0, 2]), int32([0, 1]), int32([0]), int32([5]))
    wrapper.plan(*csr, 16, 512, 64, 64, True, 0.1, torch.bfloat16, torch.bfloat16)
    with FakeTensorMode():
        batch = type(wrapper._planned.batch)(*(indices(len(tensor)) for tensor in csr))
        wrapper._planned = dataclasses.replace(wrapper._planned, batch=batch)
        wrapper.run(query=empty(2, 16, 576), kv_cache=empty(9, 64, 576), return_lse=True)
    assert calls[0]["block_table"] is batch.block_table


def test_tensors_are_exported_without_a_wait_on_the_default_stream(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    assert "dltensor" in repr(_arrays.export({"query": torch.ones(2)})["query"])
