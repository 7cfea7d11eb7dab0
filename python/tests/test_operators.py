"""The calls under torch.compile and torch.export, and on fake tensors."""

import pytest
import torch
from reference import FIXTURES, Paged, assert_near, int32
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import latentkv
from latentkv import AttentionShape, CacheView, Plan

SHAPE = AttentionShape.absorbed(3, 32, 8, 0.2)
PLAN = Plan(SHAPE)


class Decode(torch.nn.Module):
    def forward(self, query, new_rows, slots, rows, block_table, kv_lengths):
        cache = CacheView(SHAPE, rows)
        cache.write(slots, new_rows)
        indices = {"block_table": block_table, "kv_lengths": kv_lengths}
        out, lse = PLAN.attend(query, cache, return_lse=True, **indices)
        return latentkv.merge_states([out, out], [lse, lse])[0], cache.read(slots)[1]


def decode_inputs(lengths):
    paged = Paged.random(lengths, 4, 40)
    slots = torch.stack([paged.slots(sequence)[-1] for sequence in range(len(lengths))])
    query, new_rows = torch.randn(len(lengths), 3, 40), torch.randn(len(lengths), 40)
    return paged, (query, new_rows, slots, paged.rows, paged.block_table, paged.lengths)


def check_decode(decode, lengths):
    paged, inputs = decode_inputs(lengths)
    query, new_rows, slots = inputs[:3]
    out, rope = decode(*inputs)
    assert torch.equal(paged.rows.view(-1, 40)[slots], new_rows)
    assert torch.equal(rope, new_rows[:, 32:])
    assert_near(out, paged.attention(query, [1] * len(lengths), 32, 0.2)[0])


def test_one_compiled_graph_serves_every_batch():
    decode = torch.compile(Decode(), fullgraph=True, dynamic=True, backend="aot_eager")
    check_decode(decode, [9, 30, 5, 6, 7])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_decode(decode, [50, 2])


def test_a_compiled_call_takes_inputs_with_gradients():
    paged, (query, new_rows, *rest) = decode_inputs([9, 30])
    decode = torch.compile(Decode(), fullgraph=True, backend="aot_eager")
    out, _ = decode(query.requires_grad_(), new_rows.requires_grad_(), *rest)
    assert not out.requires_grad and not paged.rows.requires_grad
    assert_near(out, paged.attention(query.detach(), [1, 1], 32, 0.2)[0])


def test_a_paged_caches_indices_serve_under_a_default_device():
    cache, row = latentkv.PagedCache(SHAPE, 1, max_tokens=64, format="f32"), torch.randn(1, 40)
    view, sequences = cache.view(0), [cache.add_sequence()]
    with torch.device("cpu"):  # As any function mode does, it sends calls through the operators.
        view.write(cache.append(sequences, [1]), row)
        lengths, table = cache.batch(sequences)
        out = PLAN.attend(torch.ones(1, 3, 40), view, kv_lengths=lengths, block_table=table)
    assert_near(out, row[:, None, :32].expand(1, 3, 32).double())


def test_export():
    program = torch.export.export(Decode(), decode_inputs([9, 30])[1])
    check_decode(program.module(), [30, 4])


def test_each_operator_passes_opcheck():
    checked = set()

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("latentkv."):
                torch.library.opcheck(target, args, kwargs)
                checked.add(target.name())
            return super().call_function(target, args, kwargs)

    paged, inputs = decode_inputs([9, 30])
    paged.rows.nan_to_num_()
    Checker(make_fx(Decode())(*inputs)).run(*inputs)
    names = ("attend", "write_cache", "read_cache", "merge_states")
    assert checked == {f"latentkv::{name}" for name in names}


def test_fake_cuda_tensors():
    inputs = decode_inputs([9, 30])[1]
    with FakeTensorMode():
        fakes = [torch.empty(real.shape, dtype=real.dtype, device="cuda") for real in inputs]
        out, _ = Decode()(*fakes)
    assert (out.shape, out.device.type) == ((2, 3, 32), "cuda")
    with pytest.raises(TypeError, match="cache.data is a FakeTensor"):
        PLAN.attend(inputs[0], CacheView(SHAPE, fakes[3]))


def test_a_paged_cache_and_a_given_output_under_compile():
    cache = latentkv.PagedCache(SHAPE, 1, max_tokens=64, format="f32")
    view, row, out = cache.view(0), torch.randn(1, 40), torch.empty(1, 3, 32)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def decode(row, out):
        view.write(torch.tensor([0]), row)
        indices = {"block_table": int32([[0]]), "kv_lengths": int32([1])}
        PLAN.attend(torch.ones(1, 3, 40), view, out=out, **indices)

    decode(row, out)
    assert_near(out, row[:, None, :32].expand(1, 3, 32).double())
    assert torch.equal(cache.view(0).read(torch.tensor([0]))[1], row[:, 32:])


def test_a_layer_runs_between_compiled_graphs():
    folder = FIXTURES / "checkpoints" / "axk1_normed_experts"
    config = latentkv.load_config(folder)
    cache = latentkv.PagedCache(config, max_tokens=256)
    layer, hidden = latentkv.Layer(config, 0, latentkv.Checkpoint(folder)), torch.randn(5, 24)

    def block(hidden, step):
        return hidden + layer.forward(2 * hidden, step)

    results = [
        run(hidden, cache.begin_step([cache.add_sequence()], [5]))
        for run in (block, torch.compile(block, backend="aot_eager"))
    ]
    assert torch.equal(*results)
