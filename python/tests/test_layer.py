"""Whole modules against the outputs that the fixtures recorded from each model's own code."""

import gc

import pytest
import torch
from reference import FIXTURES, assert_near
from safetensors import safe_open
from safetensors.torch import load_file

import latentkv
from latentkv import Checkpoint, Layer, PagedCache

CHECKPOINTS = FIXTURES / "checkpoints"
TOLERANCE = 2e-5  # Both sides computed in float32.
# The module that a fixture recorded, where it is not the first with a cache.
RECORDED_MODULE = {"longcat_scaled_latents": 1}


def recorded(name):
    """Each recorded module's input and output."""
    with safe_open(CHECKPOINTS / name / "expected.safetensors", "pt") as file:
        suffixes = sorted(key.removeprefix("attn_module") for key in file.metadata())
        return [
            (file.get_tensor("attn_input" + suffix), file.get_tensor("attn_output" + suffix))
            for suffix in suffixes
        ]


def load(name, **options):
    config = latentkv.load_config(CHECKPOINTS / name)
    cache = PagedCache(config, max_tokens=1024, format="f32", page_size=4, **options)
    return config, Checkpoint(CHECKPOINTS / name), cache


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))
def test_prefill_and_decode(name):
    config, checkpoint, cache = load(name)
    modules = recorded(name)
    first = RECORDED_MODULE.get(name, 0)
    layers = [Layer(config, first + index, checkpoint) for index in range(len(modules))]
    sequence, length = cache.add_sequence(), len(modules[0][0])
    for chunk in torch.arange(length).split([length - 8, 5, 1, 1, 1]):
        step = cache.begin_step([sequence], [len(chunk)], prompt_lengths=[length])
        for layer, (hidden, expected) in zip(layers, modules, strict=True):
            assert_near(layer.forward(hidden[chunk], step), expected[chunk].double(), TOLERANCE)


def test_a_state_dict_stays_alive():
    config, _, cache = load("axk1_normed_experts")
    weights = load_file(CHECKPOINTS / "axk1_normed_experts" / "model.safetensors")
    layer = Layer(config, 0, {name: tensor.clone() for name, tensor in weights.items()} | {"x": 1})
    gc.collect()
    overwriting = [torch.full_like(tensor, torch.nan) for tensor in weights.values()]
    [(hidden, expected)] = recorded("axk1_normed_experts")
    step = cache.begin_step([cache.add_sequence()], [len(hidden)])
    del cache, overwriting
    assert_near(layer.forward(hidden, step), expected.double(), TOLERANCE)

    del weights["model.layers.0.self_attn.o_proj.weight"]
    with pytest.raises(latentkv.NotFoundError, match="o_proj"):
        Layer(config, 0, weights)


def test_tensor_parallel_ranks_add_up():
    config = latentkv.load_config(FIXTURES / "configs" / "minicpm3.json", {"num_hidden_layers": 1})
    hidden = torch.randn(3, config.hidden_size)

    def run(rank, ranks):
        cache = PagedCache(config.shard(ranks), max_tokens=64, format="f32")
        layer = Layer(config, 0, Checkpoint.dummy(), rank=rank, ranks=ranks)
        return layer.forward(hidden, cache.begin_step([cache.add_sequence()], [3]))

    assert_near(run(0, 2) + run(1, 2), run(0, 1).double())


def test_a_draft_tree_equals_its_accepted_path():
    config, checkpoint, cache = load("axk1_normed_experts")
    [(hidden, expected)] = recorded("axk1_normed_experts")
    layer, sequence = Layer(config, 0, checkpoint), cache.add_sequence()
    step = cache.begin_step([sequence], [3], drafts=[0b001, 0b011, 0b101])
    assert_near(layer.forward(hidden[[0, 9, 1]], step)[2], expected[1].double(), TOLERANCE)
    cache.commit_path(sequence, 3, [0, 2])
    step = cache.begin_step([sequence], [1])
    assert_near(layer.forward(hidden[2:3], step), expected[2:3].double(), TOLERANCE)


def test_a_shared_selection_needs_its_source():
    config, checkpoint, cache = load("glm_shared_selection")
    [(hidden, _)] = recorded("glm_shared_selection")
    source, sharing = Layer(config, 0, checkpoint), Layer(config, 1, checkpoint)
    step = cache.begin_step([cache.add_sequence()], [len(hidden)])
    with pytest.raises(ValueError, match="shares an earlier module's selection"):
        sharing.forward(hidden, step)
    source.forward(hidden, step)
    # The last token alone, on the same cache, selects the same keys in another step.
    whole = sharing.forward(hidden, step)
    sequence = cache.add_sequence()
    for chunk in (hidden[:-1], hidden[-1:]):
        step = cache.begin_step([sequence], [len(chunk)])
        source.forward(chunk, step)
        last = sharing.forward(chunk, step)
    assert_near(last, whole[-1:].double())


def test_mistakes():
    config, checkpoint, cache = load("axk1_normed_experts")
    layer, sequence = Layer(config, 0, checkpoint), cache.add_sequence()
    old = cache.begin_step([sequence], [2])
    with pytest.raises(ValueError, match=r"hidden has shape \[1, 24\], expected \[2, 1, 24\]"):
        layer.forward(torch.ones(1, 24), old)
    cache.abandon_step()
    cache.begin_step([sequence], [500])
    with pytest.raises(ValueError, match="step"):
        layer.forward(torch.ones(2, 24), old)
    with pytest.raises(ValueError, match="module is 99"):
        Layer(config, 99, checkpoint)
    other = PagedCache(latentkv.AttentionShape.absorbed(1, 64, 0, 1.0), 1, max_tokens=64)
    with pytest.raises(ValueError, match="layout"):
        layer.forward(torch.ones(1, 24), other.begin_step([other.add_sequence()], [1]))
