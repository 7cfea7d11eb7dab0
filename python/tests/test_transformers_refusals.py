"""What latentkv.transformers does not serve is refused by name, and changes nothing."""

import copy

import pytest
import torch
import transformers
from tiny_models import assert_same_logits, generate, prompts, stock_and_enabled, stock_model

from latentkv import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from latentkv.transformers import LatentCache, enable


class Adapted(torch.nn.Linear):
    pass


def last_attention(model):
    return model.model.layers[-1].self_attn


def wrap(module):
    module.kv_b_proj.__class__ = Adapted


def quantise(module):
    codes = module.kv_b_proj.weight.to(torch.float8_e4m3fn)
    module.kv_b_proj.weight = torch.nn.Parameter(codes, requires_grad=False)


def add_bias(module):
    module.kv_b_proj.bias = torch.nn.Parameter(torch.ones(module.kv_b_proj.out_features))


def add_hook(module):
    module.kv_b_proj.register_forward_hook(lambda _, inputs, output: 2 * output)


def offload(module):
    module.kv_b_proj.to("meta")


def use_flash_attention(module):
    getattr(module.config, "model_config", module.config)._attn_implementation = "flash_attention_2"


def scale_keys(module):
    expand_kv = module.expand_kv
    module.expand_kv = lambda latents, rope: expand_kv(latents, 2 * rope)


def drop_attribute(module):
    del module.v_head_dim


CHANGES = [
    (wrap, "kv_b_proj .* is a .*Adapted"),
    (quantise, "kv_b_proj .* is torch.float8_e4m3fn"),
    (add_bias, "has a bias"),
    (add_hook, "has a hook"),
    (offload, "device meta"),
    (use_flash_attention, "flash_attention_2"),
]


@pytest.mark.parametrize(
    ("change", "message"), [*CHANGES, (scale_keys, "expand_kv"), (drop_attribute, "no v_head_dim")]
)
def test_a_refused_model_is_left_alone(change, message):
    model = stock_model("deepseek_v3")
    change(last_attention(model))
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(UnsupportedError, match=message):
        enable(model)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_a_change_after_enable_is_refused(change, message):
    _, model = stock_and_enabled("deepseek_v32")
    change(last_attention(model))
    cache = LatentCache(model.config)
    with pytest.raises(UnsupportedError, match=message):
        model(**prompts(5), cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [0, 0]


@pytest.mark.parametrize("family", ["mistral", "deepseek_v4"])
def test_other_kinds_of_attention(family):
    model = stock_model(family)
    with pytest.raises(UnsupportedError, match=rf"\({family}\) has no MLA module"):
        enable(model)
    with pytest.raises(UnsupportedError, match=f"{family} has no kv_lora_rank"):
        LatentCache(model.config)


def test_bad_options():
    model = stock_model("deepseek_v3")
    with pytest.raises(InvalidArgumentError, match="rough"):
        enable(model, precision="rough")
    for options, message in [
        ({"format": "int3"}, "int3"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"page_size": -1}, "page_size"),
        ({"fp8_scale": 2.0}, "fp8_scale"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            LatentCache(model.config, **options)


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_linear"])
def test_a_latent_cache_needs_enable(family):
    model = stock_model(family)
    cache = LatentCache(model.config)
    with pytest.raises(UnsupportedError, match="enable"):
        model(**prompts(5), cache=cache)
    assert cache.get_seq_length() == 0


def test_settings_of_a_call():
    _, model = stock_and_enabled("deepseek_v3")
    ids = prompts(4)["input_ids"]
    causal = torch.ones(1, 1, 4, 4).tril()
    per_head = torch.cat([causal] * 3 + [torch.ones_like(causal)], 1).bool()
    for arguments, message in [
        ({"output_attentions": True}, "output_attentions"),
        ({"softcap": 30.0}, "softcap"),
        ({"attention_mask": causal}, "adds a bias"),
        ({"attention_mask": causal.long()}, "torch.int64"),
        ({"attention_mask": per_head}, "between heads"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            model(ids, **arguments)
    with pytest.raises(InvalidArgumentError, match=r"expected \[1, 1, 4, 4\]"):
        model(ids, attention_mask=causal[..., :3].bool())
    with pytest.raises(UnsupportedError, match="the cache is a tuple"):
        model(ids, cache=())
    with pytest.raises(UnsupportedError, match="StaticCache"):
        generate(model, {"input_ids": ids}, cache_implementation="static")
    with pytest.raises(UnsupportedError, match="float64"):
        model.double()(ids)


def test_gradients():
    stock, model = stock_and_enabled("deepseek_v3")
    inputs = prompts(5)
    model.requires_grad_(False)
    last_attention(model).kv_a_proj_with_mqa.requires_grad_(True)  # It acts only through the cache.
    logits = model(**inputs, cache=LatentCache(model.config)).logits
    assert_same_logits(logits, stock(**inputs).logits)
    with pytest.raises(UnsupportedError, match="no gradient"):
        logits.sum().backward()
    with pytest.raises(UnsupportedError, match="training mode"):
        model.train()(**inputs)
    last_attention(model).attention_dropout = 0.1
    with pytest.raises(UnsupportedError, match="dropout"), torch.no_grad():
        model(**inputs)


@pytest.mark.parametrize("family", ["deepseek_v3", "dots3_note_text", "glm5_next"])
@pytest.mark.parametrize("cache_type", [LatentCache, transformers.DynamicCache])
@torch.no_grad()
def test_an_interrupted_step_is_taken_back(family, cache_type):
    def interrupt(*_):
        raise KeyboardInterrupt

    stock, model = stock_and_enabled(family)
    ids = prompts(20, 20)["input_ids"]
    cache = cache_type(config=model.config)
    logits = []
    for part in ids.split([14, 1, 5], 1):
        with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(part.flip(0), cache=cache)
        logits.append(model(part, cache=cache).logits)
    assert_same_logits(torch.cat(logits, 1), stock(ids).logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "dots3_note_text"])
@torch.no_grad()
def test_a_cache_goes_on_after_refusals(family):
    stock, model = stock_and_enabled(family)
    ids = prompts(20)["input_ids"]
    cache = LatentCache(model.config, max_tokens=16, page_size=4)
    model(ids[:, :14], cache=cache)
    with pytest.raises(OutOfMemoryError):
        model(ids[:, 14:], cache=cache)
    with pytest.raises(InvalidArgumentError, match="holds 1 sequences .* has 2"):
        model(ids[:, 14:15].expand(2, 1), cache=cache)
    with pytest.raises(InvalidArgumentError, match="crop"):
        cache.crop(3)
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([1]))
    if any(cache.is_sliding):
        with pytest.raises(RuntimeError, match="activate_past_recording"):
            cache.crop(-1)
    for each in (copy.deepcopy(cache), cache):
        assert_same_logits(model(ids[:, 14:16], cache=each).logits, stock(ids).logits[:, 14:16])
