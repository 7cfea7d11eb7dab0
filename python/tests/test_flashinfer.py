"""latentkv.flashinfer against float64 PyTorch."""

import math
import random

import pytest
import torch
from reference import Paged, assert_near, assert_same_lse, causal, everything, int32, offsets_of

import latentkv
from latentkv.flashinfer import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

FP8 = torch.float8_e4m3fn
WORKSPACE = torch.empty(0, dtype=torch.uint8)
SETTINGS = {
    "num_heads": 3,
    "head_dim_ckv": 32,
    "head_dim_kpe": 8,
    "page_size": 4,
    "causal": True,
    "sm_scale": 0.2,
    "q_data_type": torch.float32,
    "kv_data_type": torch.float32,
}


def csr(paged, counts):
    pages, page_offsets = paged.compressed_table()
    return offsets_of(counts), page_offsets, pages, paged.lengths


def dense(paged, counts):
    names = ("cum_seq_lens_q", "block_tables", "seq_lens")
    return dict(zip(names, (offsets_of(counts), paged.block_table, paged.lengths), strict=True))


FORMS = {
    "csr": lambda *batch: {"metadata": MLAPlanMetadata.csr(*csr(*batch))},
    "dense": lambda *batch: {"metadata": MLAPlanMetadata.dense(**dense(*batch))},
    "dual": lambda *batch: {"metadata": MLAPlanMetadata.dual(*csr(*batch), **dense(*batch))},
    "flat": dense,
}


def planned(paged, counts, **options):
    wrapper = BatchMLAPagedAttentionWrapper(WORKSPACE)
    wrapper.plan(**FORMS["csr"](paged, counts) | SETTINGS | options)
    return wrapper


@pytest.mark.parametrize("seed", range(24))
def test_seeded_batches(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    dtype, heads = choose([torch.bfloat16, torch.float16, torch.float32]), choose([1, 5, 16, 128])
    ckv, kpe = choose([(512, 64), (512, 0), (256, 32)])
    page_size, is_causal = choose([1, 16, 64]), choose([False, True])
    lengths = [choose([0, 2, 64, 65, 200]) for _ in range(4)]
    counts = [1] + [choose([0, 1, 3, 17]) for _ in range(3)]
    paged = Paged.random(lengths, page_size, ckv + kpe, dtype)
    query = torch.randn(sum(counts), heads, ckv + kpe).to(dtype)
    lse_mode = choose(["base2", "basee"])

    def in_some_form(packed):
        pair = tuple(part.clone() for part in packed.split([ckv, kpe], dim=-1))
        return choose([packed, pair, (packed, pair), (pair, packed)])

    wrapper = BatchMLAPagedAttentionWrapper(WORKSPACE)
    values = (heads, ckv, kpe, page_size, is_causal, 0.06, dtype, dtype)
    settings = dict(zip(SETTINGS, values, strict=True))
    wrapper.plan(**choose(list(FORMS.values()))(paged, counts), **settings, lse_mode=lse_mode)
    out, lse = wrapper.run(
        query=in_some_form(query),
        kv_cache=in_some_form(paged.rows[:, :, 0]),
        return_lse=True,
        return_lse_base_on_e=lse_mode == "basee",
    )
    mask = causal if is_causal else everything
    expected, expected_lse = paged.attention(query, counts, ckv, 0.06, mask)
    assert out.dtype == dtype
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse / (math.log(2) if lse_mode == "base2" else 1))


def test_the_positional_form_with_the_callers_results():
    paged, query = Paged.random([9, 5], 4, 40), torch.randn(3, 3, 40)
    expected, expected_lse = paged.attention(query, [2, 1], 32, 0.2)
    wrapper = BatchMLAPagedAttentionWrapper(WORKSPACE, backend="fa2")
    wrapper.plan(*csr(paged, [2, 1]), *SETTINGS.values())
    paged.lengths.zero_()  # The plan has its own copy.
    tensors = (*query.split([32, 8], dim=-1), *paged.rows[:, :, 0].split([32, 8], dim=-1))
    assert_near(wrapper.run(*tensors), expected)
    out, lse = torch.empty(3, 3, 64)[..., :32], torch.empty(3, 3)
    results = wrapper.run(*tensors, out, lse, True)
    assert results[0] is out and results[1] is lse
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse / math.log(2))


@pytest.mark.parametrize("q_data_type, q_scale", [(torch.float32, None), (FP8, 0.5)])
def test_fp8_scales_and_sinks(q_data_type, q_scale):
    paged, sinks = Paged.random([9, 5], 4, 40, FP8), torch.randn(3)
    query = torch.randn(2, 3, 40).to(q_data_type)
    wrapper = planned(paged, [1, 1], q_data_type=q_data_type, kv_data_type=FP8, use_sinks=True)
    scales = {"ckv_scale": 0.3, "kpe_scale": 1.7, "q_scale": q_scale}
    out = wrapper.run(query=query, kv_cache=paged.rows[:, :, 0], sinks=sinks, **scales)
    assert out.dtype == (torch.bfloat16 if q_scale else torch.float32)
    with pytest.raises(ValueError, match="kpe_scale is None"):
        wrapper.run(query=query, kv_cache=paged.rows[:, :, 0], sinks=sinks, ckv_scale=1.0)
    paged.rows = paged.rows.double() * torch.tensor([0.3] * 32 + [1.7] * 8)
    query = query.double() * (q_scale or 1)
    assert_near(out, paged.attention(query, [1, 1], 32, 0.2, sinks=sinks)[0])


@pytest.mark.parametrize("form", ["csr", "dense"])
def test_a_graph_of_run_serves_later_plans(form):
    buffers = [torch.zeros(size, dtype=torch.int32) for size in (3, 3, 20, 2)]
    wrapper = BatchMLAPagedAttentionWrapper(WORKSPACE, True, *buffers)
    paged, query = Paged.random([20, 30], 4, 40), torch.randn(3, 3, 40)
    rows = paged.rows[:, :, 0]
    wrapper.plan(**FORMS[form](paged, [2, 1]), **SETTINGS)
    trace = torch.fx.experimental.proxy_tensor.make_fx
    graph = trace(lambda query, rows: wrapper.run(query=query, kv_cache=rows))(query, rows)

    paged.lengths = int32([3, 17])
    wrapper.plan(**FORMS[form](paged, [1, 1]), **SETTINGS)
    with pytest.raises(ValueError, match="kv_indices has 21 entries"):
        wrapper.plan(**FORMS[form](Paged.random([80, 1], 4, 40), [1, 2]), **SETTINGS)
    out = graph(query, rows)
    assert_near(out[:2], paged.attention(query[:2], [1, 1], 32, 0.2)[0])
    assert not out[2].any()


def test_compile():
    paged, query = Paged.random([9, 5], 4, 40), torch.randn(3, 3, 40)
    wrapper = planned(paged, [2, 1], lse_mode="base2")
    run = torch.compile(wrapper.run, fullgraph=True, backend="aot_eager")
    out, lse = run(query=query, kv_cache=paged.rows[:, :, 0], return_lse=True)
    expected, expected_lse = paged.attention(query, [2, 1], 32, 0.2)
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse / math.log(2))


def metadata(**change):
    fields = {"qo_indptr": [0, 1], "kv_indptr": [0, 2], "kv_indices": [0, 1], "kv_len_arr": [5]}
    fields = {k: int32(v) if isinstance(v, list) else v for k, v in (fields | change).items()}
    return {"metadata": MLAPlanMetadata(**fields)}


@pytest.mark.parametrize(
    "change, message",
    [
        (metadata(kv_indices=torch.tensor([0, 1])), "kv_indices has type torch.int64"),
        (metadata(qo_indptr=[1, 1]), "qo_indptr must start at 0"),
        (metadata(kv_indptr=[0, 3]), "kv_indptr ends at 3"),
        (metadata(kv_len_arr=[9]), r"kv_len_arr\[0\] is 9"),
        (metadata(kv_len_arr=[5, 5]), "kv_len_arr has shape"),
        (metadata(cum_seq_lens_q=[0, 1], block_tables=[[1, 0]], seq_lens=[5]), "two forms"),
        (
            metadata(cum_seq_lens_q=[0, 1], block_tables=[[0, 1]], seq_lens=[5], max_q_len=0),
            "max_q",
        ),
        ({"kv_len_arr": int32([5])}, "needs metadata, or else"),
        ({"metadata": ()}, "metadata is a tuple"),
        ({"sm_scale": None}, "sm_scale"),
        ({"kv_data_type": torch.float8_e5m2}, "kv_data_type"),
        ({"use_profiler": True}, "use_profiler"),
        ({"output_scale": "per-tensor"}, "output_scale"),
        ({"scale_mode": "bmm-scalar"}, "scale_mode"),
        ({"scale_mode": "kv-per-tensor"}, "scale_mode"),
        ({"skip_softmax": True}, "skip_softmax"),
        ({"enable_pdl": True}, "enable_pdl"),
        ({"lse_mode": "base10"}, "lse_mode"),
    ],
)
def test_mistakes_in_plan(change, message):
    with pytest.raises((latentkv.Error, TypeError), match=message):
        BatchMLAPagedAttentionWrapper(WORKSPACE).plan(**metadata() | SETTINGS | change)


UNSUPPORTED = ["profiler_buffer", "kv_len", "page_table", "o_scale", "ckv_scale_arr", "bmm1_scale"]
UNSUPPORTED += ["bmm2_scale", "skip_softmax_threshold_scale_factor"]


@pytest.mark.parametrize(
    "change, message",
    [({name: torch.ones(1)}, f"{name} is given") for name in UNSUPPORTED]
    + [
        ({"query": torch.ones(2, 3, 40)}, "2 tokens, expected 1"),
        ({"query": torch.ones(1, 3, 40).half()}, "query has type"),
        ({"query": (torch.ones(1, 3, 32), torch.ones(2, 3, 8))}, "query_rope has shape"),
        ({"kv_cache": (torch.ones(2, 4, 32), torch.ones(1, 4, 8))}, "cache.rope has shape"),
        ({"q_nope": torch.ones(1, 3, 32)}, "not both"),
        ({"kv_cache": torch.ones(2, 8, 40)}, "kv_cache has shape"),
        ({"kv_cache": torch.ones(1, 4, 40)}, "is 1, expected 0"),
        ({"out": torch.ones(1, 3, 32).half()}, "out has type"),
        ({"return_lse": True}, "lse_mode"),
        ({"sinks": torch.ones(3)}, "use_sinks"),
        ({"ckv_scale": 2.0}, "not FP8"),
        ({"q_scale": 2.0}, "not FP8"),
    ],
)
def test_mistakes_in_run(change, message):
    wrapper = BatchMLAPagedAttentionWrapper(WORKSPACE)
    arguments = {"query": torch.ones(1, 3, 40), "kv_cache": torch.ones(2, 4, 40)}
    with pytest.raises(latentkv.Error, match="before plan"):
        wrapper.run(**arguments)
    wrapper.plan(**metadata() | SETTINGS)
    with pytest.raises((latentkv.Error, TypeError), match=message):
        wrapper.run(**arguments | change)


def test_another_back_end_is_refused():
    with pytest.raises(NotImplementedError, match="cutlass"):
        BatchMLAPagedAttentionWrapper(WORKSPACE, backend="cutlass")
