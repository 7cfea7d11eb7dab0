"""Cache writes and reads, against PyTorch's own conversions."""

import pytest
import torch
from reference import assert_near

from latentkv import AttentionShape, CacheView

MLA = AttentionShape.absorbed(2, 128, 64, 0.1)
SLOTS = torch.tensor([5, -1, 0, 11])
WRITTEN = SLOTS >= 0


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz],
)
def test_rows_are_stored_as_pytorch_rounds_them(dtype):
    scale = 0.25 if dtype.itemsize == 1 else 1.0
    memory = torch.zeros(3, 2, 4, 200).to(dtype)
    cache = CacheView(MLA, memory[:, 1, :, :192], fp8_scale=scale)
    rows = torch.randn(4, 192)
    cache.write(SLOTS, rows)

    stored = (rows / scale).to(dtype).float() * WRITTEN[:, None]
    expected = torch.zeros(memory.shape)
    expected[SLOTS[WRITTEN] // 4, 1, SLOTS[WRITTEN] % 4, :192] = stored[WRITTEN]
    assert torch.equal(memory.float(), expected)
    key, rope, value = cache.read(SLOTS)
    assert torch.equal(torch.cat([key[:, 0], rope], dim=1), stored * scale)
    assert value is key


@pytest.mark.parametrize(
    "format, row_bytes, tolerance",
    [
        ("bf16", 384, 2**-8),
        ("q16", 392, 1e-3),
        ("q8_0", 204, 1e-2),
        ("fp8_block", 260, 2**-4),
        ("fp8_v4", 322, 2**-4),
        ("fp8_row", 260, 2**-4),
        ("mxfp8", 260, 2**-4),
        ("nvfp4", 200, 2**-3),
    ],
)
def test_formats_held_as_bytes(format, row_bytes, tolerance):
    assert MLA.row_bytes(format) == row_bytes
    memory = torch.zeros(3, 5, row_bytes, dtype=torch.uint8)
    cache = CacheView(MLA, memory[:, :4], format=format)
    key, rope = torch.randn(4, 128), torch.randn(4, 64)
    cache.write(SLOTS, key, rope)
    found_key, found_rope, _ = cache.read(SLOTS[WRITTEN])
    assert_near(found_key[:, 0], key[WRITTEN].double(), tolerance)
    assert_near(found_rope, rope[WRITTEN].double(), tolerance)
    assert not memory[:, 4].any()


def test_keys_and_values_in_planes():
    keys, values = torch.zeros(3, 4, 2, 16), torch.zeros(3, 4, 2, 8)
    cache = CacheView(AttentionShape.grouped(4, 2, 16, 8, 0.1), keys, value=values)
    key, value = torch.randn(4, 2, 16), torch.randn(4, 2, 8)
    cache.write(SLOTS, key, value=value)
    assert torch.equal(keys.flatten(0, 1)[SLOTS[WRITTEN]], key[WRITTEN])
    assert torch.equal(values.flatten(0, 1)[SLOTS[WRITTEN]], value[WRITTEN])
    assert torch.equal(cache.read(SLOTS[WRITTEN])[2], value[WRITTEN])
