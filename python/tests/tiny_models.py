"""Tiny random models of each MLA family of transformers, and comparisons with their stock runs."""

import copy
import functools
import json

import torch
import transformers
from reference import FIXTURES

import latentkv.transformers

# The fixture whose config each family takes.
FAMILIES = {
    "axk1": "axk1_normed_experts",
    "axk2": "axk2_query_gate",
    "bailing_hybrid": "ling3_head_gate",
    "deepseek_v2": "v2_biases_f16_shards",
    "deepseek_v3": "axk1_normed_experts",
    "deepseek_v32": "v32_long_selection",
    "dots3_note_text": "dots3_two_geometries",
    "glm4_moe_lite": "axk1_normed_experts",
    "glm5_next": "glm5_pools",
    "glm_moe_dsa": "glm_shared_selection",
    "hy_v4": "hy_gate_and_sinks",
    "kimi_linear": "kimi_no_rope",
    "longcat_flash": "longcat_scaled_latents",
    "minicpm3": "minicpm3_longrope",
    "mistral4": "mistral4_stacked_experts",
    "mistral_large4": "mistral_shared_latents",
    "youtu": "axk1_normed_experts",
}
BORROWED_CONFIGS = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "youtu": "YoutuForCausalLM",
}
OTHER_FAMILIES = {"mistral": "gqa_window_head_dim_zero", "deepseek_v4": "v4_three_kinds"}
VOCABULARY = 48
# In float32, of logits whose deviation is about 1.
LOGIT_TOLERANCE = 1e-4


@functools.cache
def _build(family):
    fixture = (FAMILIES | OTHER_FAMILIES)[family]
    keys = json.loads((FIXTURES / "checkpoints" / fixture / "config.json").read_text())
    del keys["model_type"]
    architecture = BORROWED_CONFIGS.get(family, keys.pop("architectures")[0])
    config = transformers.AutoConfig.for_model(family, **keys)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = getattr(transformers, architecture)._from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
        # The default weights are so small that attention would be uniform.
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif "sinks" in name:
                parameter.normal_()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.eval()


def stock_model(family):
    return copy.deepcopy(_build(family))


def stock_and_enabled(family):
    model = stock_model(family)
    latentkv.transformers.enable(model)
    return stock_model(family), model


def prompts(*lengths):
    """A batch that is padded on the left."""
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(11, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def generate(model, inputs, max_new_tokens=6, **options):
    with torch.random.fork_rng(devices=[]):
        return model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=LOGIT_TOLERANCE)


def assert_same_generation(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_same_logits(torch.stack(found.logits), torch.stack(expected.logits))
