"""What the native module is handed for CUDA tensors, which meta tensors stand in for.

Reading a meta tensor's data raises, so these calls do not wait for the GPU. The tests in emulated/
take over from the native module's entry.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from reference import int32

from latentkv import _arrays, _native, flash_mla
from latentkv.flashinfer import BatchMLAPagedAttentionWrapper

GPU = torch.device("meta")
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
    streams = {GPU: SimpleNamespace(cuda_stream=STREAM)}
    monkeypatch.setitem(_arrays.FRAMEWORKS, torch.Tensor, framework)
    monkeypatch.setattr(torch.Tensor, "is_cuda", torch.Tensor.is_meta)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(_native, "attend", attend)
    return recorded


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=GPU)


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


@pytest.mark.parametrize("queries", [1, 3])
def test_flash_mla(calls, queries):
    metadata, _ = flash_mla.get_mla_metadata()
    q, rows = empty(2, queries, 16, 576), empty(9, 64, 1, 576)
    flash_mla.flash_mla_with_kvcache(q, rows, indices(2, 8)[:, :4], indices(2), 512, metadata)
    sparse = {"indices": indices(2, queries, 64), "topk_length": indices(2)}
    flash_mla.flash_mla_with_kvcache(q, rows, None, None, 512, metadata, **sparse)
    flash_mla.flash_mla_sparse_fwd(empty(2, 16, 576), empty(9, 1, 576), indices(2, 1, 8), 0.1)
    assert [call["query_offsets"].shape for call in calls] == [(3,)] * 3
    assert calls[0]["cache.data"] is rows


def test_flashinfer_moves_its_metadata_to_the_gpu(calls):
    wrapper, rows = BatchMLAPagedAttentionWrapper(empty(0)), empty(9, 64, 576)
    csr = (int32([0, 2]), int32([0, 1]), int32([0]), int32([5]))
    wrapper.plan(*csr, 16, 512, 64, 64, True, 0.1, torch.bfloat16, torch.bfloat16)
    wrapper.run(query=empty(2, 16, 576), kv_cache=rows, return_lse=True)
    assert calls[0]["cache.data"] is rows


def test_tensors_are_exported_without_a_wait_on_the_default_stream(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    assert "dltensor" in repr(_arrays.export({"query": torch.ones(2)})["query"])
