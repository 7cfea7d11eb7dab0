"""An enabled model against the same model on transformers' own attention."""

import copy
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from reference import REPOSITORY
from tiny_models import (
    FAMILIES,
    assert_same_generation,
    assert_same_logits,
    generate,
    prompts,
    stock_and_enabled,
    stock_model,
)

import latentkv
from latentkv.transformers import LatentCache, disable, enable

TEST_DATA = Path(os.environ.get("LATENTKV_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
CHECKPOINTS = sorted(
    path.parent
    for folder in ("checkpoints", "newer-families")
    for path in (TEST_DATA / folder).glob("*/config.json")
    if "kv_lora_rank" in path.read_text()
)
# Dense; a sliding window; linear attention and pooled indexer keys; shared latents.
KINDS_OF_CACHE = ["deepseek_v3", "dots3_note_text", "glm5_next", "mistral_large4"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel_masks(monkeypatch):
    """The kind of mask of each call that reaches the library."""
    masks = []
    attend = latentkv._native.attend

    def recording_attend(shape, options, *arguments):
        masks.append(options[0])
        return attend(shape, options, *arguments)

    monkeypatch.setattr(latentkv._native, "attend", recording_attend)
    return masks


def check_greedy_decoding(model, kernel_masks, length, steps):
    batches = [prompts(length), prompts(length, 3, length - 7)]
    expected = [generate(model, inputs, steps) for inputs in batches]
    assert not kernel_masks
    enable(model)
    for inputs, stock in zip(batches, expected, strict=True):
        found = generate(model, inputs, steps)
        assert isinstance(found.cache, LatentCache)
        assert_same_generation(found, stock)
    modules = sum(name.endswith("kv_b_proj") for name, _ in model.named_modules())
    assert len(kernel_masks) == len(batches) * steps * modules > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decodes_as_stock(family, kernel_masks):
    check_greedy_decoding(stock_model(family), kernel_masks, length=20, steps=4)


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda path: "/".join(path.parts[-2:]))
def test_reference_checkpoints_decode_as_stock(folder, kernel_masks):
    keys = json.loads((folder / "config.json").read_text())
    if "quantization_config" in keys:
        pytest.importorskip("accelerate")
    model_class = getattr(transformers, keys["architectures"][0])
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    check_greedy_decoding(model, kernel_masks, length=40, steps=4)


def test_eager_masks_are_read_and_latents_are_never_expanded(kernel_masks, monkeypatch):
    stock, model = stock_and_enabled("deepseek_v3")
    for each in (stock, model):
        each.set_attn_implementation("eager")
    batches = {"causal": prompts(9), "ranges": prompts(9, 4)}
    expected = {kind: generate(stock, inputs) for kind, inputs in batches.items()}
    monkeypatch.delattr(type(model.model.layers[0].self_attn), "expand_kv")
    for kind, inputs in batches.items():
        kernel_masks.clear()
        assert_same_generation(generate(model, inputs), expected[kind])
        assert set(kernel_masks) == {kind}


@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_beam_search_over_small_pages(family):
    stock, model = stock_and_enabled(family)
    inputs = prompts(5, 3)
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 8}
    cache = LatentCache(model.config, page_size=2)  # It has to grow on the way.
    found = generate(model, inputs, cache=cache, **options)
    assert_same_generation(found, generate(stock, inputs, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"prefill_chunk_size": 4},
        {"use_cache": False},
        {"cache_implementation": "dynamic"},
    ],
    ids=str,
)
def test_options_of_generate(options, kernel_masks):
    stock, model = stock_and_enabled("deepseek_v3")
    inputs = prompts(10, 6)
    assert_same_generation(generate(model, inputs, **options), generate(stock, inputs, **options))
    assert kernel_masks


@pytest.mark.parametrize("family", KINDS_OF_CACHE)
@pytest.mark.parametrize("drafter", ["prompt_lookup_num_tokens", "assistant_model"])
def test_rejected_drafts_are_cropped(family, drafter, monkeypatch):
    stock, model = stock_and_enabled(family)
    drafts = 3
    if drafter == "assistant_model":
        drafts = copy.deepcopy(model)
        drafts.lm_head.weight.add_(0.2 * torch.randn_like(drafts.lm_head.weight))
        drafts.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    counts = []
    crop = LatentCache.crop
    monkeypatch.setattr(LatentCache, "crop", lambda self, n: (counts.append(n), crop(self, n)))
    inputs = {"input_ids": torch.randperm(48)[None]}  # Every token has a continuation to look up.
    assert_same_generation(generate(model, inputs, **{drafter: drafts}), generate(stock, inputs))
    assert min(counts) < 0


@pytest.mark.parametrize("family", KINDS_OF_CACHE)
def test_a_second_turn_continues_a_cache_and_its_copies(family):
    stock, model = stock_and_enabled(family)
    first, second = prompts(12, 7), prompts(2, 5)  # The second leaves padding in the middle.
    expected, found = generate(stock, first, 2), generate(model, first, 2)
    masks = [first["attention_mask"], torch.ones(2, 2).long(), second["attention_mask"]]
    inputs = {
        "input_ids": torch.cat([expected.sequences, second["input_ids"]], 1),
        "attention_mask": torch.cat(masks, 1),
    }
    expected = generate(stock, inputs, 2, cache=expected.cache)
    for cache in [copy.deepcopy(found.cache), pickle.loads(pickle.dumps(found.cache)), found.cache]:
        assert_same_generation(generate(model, inputs, 2, cache=cache), expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "kimi_linear"])
def test_a_batch_is_repeated_selected_and_reset(family):
    stock, model = stock_and_enabled(family)
    ids = prompts(12, 12)["input_ids"]
    expected = stock(ids).logits
    cache = LatentCache(model.config, page_size=4)
    model(ids[:, :10], cache=cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    order = [1, 0, 0]
    assert_same_logits(model(ids[order, 10:], cache=cache).logits, expected[order, 10:])
    cache.reset()
    assert cache.get_seq_length() == 0
    if family != "kimi_linear":  # transformers keeps the batch size of linear attention's states.
        assert_same_logits(model(ids, cache=cache).logits, expected)


def test_beams_share_the_pages_of_a_fixed_capacity():
    stock, model = stock_and_enabled("deepseek_v3")
    ids = prompts(17)["input_ids"]
    cache = LatentCache(model.config, max_tokens=32, page_size=4)
    model(ids[:, :16], cache=cache)
    cache.batch_repeat_interleave(4)
    found = model(ids[:, 16:].expand(4, 1), cache=cache).logits
    assert_same_logits(found, stock(ids).logits[:, 16:].expand(4, 1, -1))


def test_masks_of_the_caller(kernel_masks):
    stock, model = stock_and_enabled("deepseek_v3")
    ids = prompts(8, 8)["input_ids"]
    scattered = (torch.rand(2, 1, 8, 8) < 0.5) | torch.eye(8, dtype=torch.bool)
    cases = [
        ("sparse", {"attention_mask": scattered}),
        ("sparse", {"attention_mask": torch.where(scattered[:1], 0, -torch.inf)}),
        ("ranges", {"attention_mask": torch.arange(8) < torch.tensor([[8], [5]])}),
        ("ranges", {"position_ids": torch.arange(8)[None] % 5, "use_cache": False}),
        ("none", {"is_causal": False}),
    ]
    for kind, arguments in cases:
        kernel_masks.clear()
        assert_same_logits(model(ids, **arguments).logits, stock(ids, **arguments).logits)
        assert set(kernel_masks) == {kind}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_narrow_types_are_as_accurate_as_stock(dtype):
    stock, model = stock_and_enabled("youtu")
    ids = prompts(24, 24)["input_ids"]
    exact = stock(ids).logits
    if dtype != "autocast":
        stock, model = stock.to(dtype), model.to(dtype)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        stock_error = (stock(ids).logits - exact).norm()
        for cache in (None, LatentCache(model.config)):
            assert (model(ids, cache=cache).logits - exact).norm() < 1.5 * stock_error


def test_a_format_rounds_the_rows_as_pytorch_does():
    class Fp8Cache(transformers.DynamicCache):
        def update(self, latents, rope, *args, **kwargs):
            rounded = [(x / 0.25).to(torch.float8_e4m3fn).float() * 0.25 for x in (latents, rope)]
            return super().update(*rounded, *args, **kwargs)

    stock, model = stock_and_enabled("deepseek_v3")
    inputs = prompts(9, 5)
    found = generate(model, inputs, cache=LatentCache(model.config, format="fp8", fp8_scale=0.25))
    assert_same_generation(found, generate(stock, inputs, cache=Fp8Cache()))


def test_enable_leaves_the_config_and_the_weights_and_is_undone(kernel_masks):
    stock, model = stock_and_enabled("deepseek_v3")
    enable(model)
    assert model.config.to_dict() == stock.config.to_dict()
    assert list(model.state_dict()) == list(stock.state_dict())
    inputs = prompts(6)
    twin = copy.deepcopy(model)
    disable(model)
    for module, original in zip(model.modules(), stock.modules(), strict=True):
        assert vars(module).keys() == vars(original).keys()
    expected = generate(model, inputs)
    assert not kernel_masks and type(expected.cache) is transformers.DynamicCache
    model.lm_head.weight.zero_()  # The copy must not call the model that it was made from.
    assert_same_generation(generate(twin, inputs), expected)
    assert kernel_masks
