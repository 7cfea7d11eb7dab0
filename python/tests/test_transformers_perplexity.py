"""The example python/examples/cache_perplexity.py."""

import runpy

import pytest
import torch
import transformers
from reference import REPOSITORY
from tiny_models import prompts, stock_model

EXAMPLE = runpy.run_path(str(REPOSITORY / "python" / "examples" / "cache_perplexity.py"))


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = [x.to(torch.float8_e4m3fn).float() for x in (keys, values)]
        return super().update(*rounded, *args, **kwargs)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3", "glm5_next", "deepseek_v4"])
@torch.no_grad()
def test_perplexities_are_those_of_transformers_own_loss(family, capsys):
    model = stock_model(family)
    ids = prompts(33)["input_ids"][0]
    scores = EXAMPLE["measure"](model, ids, ["f32", "fp8", "fp8_v4"], window_size=16)

    windows = ids[:32].view(2, 16)
    exact = model(windows, labels=windows).loss.exp().item()
    rounded = model(windows, labels=windows, cache=Fp8Cache(config=model.config)).loss.exp().item()
    assert scores["none"].perplexity == pytest.approx(exact, rel=1e-5)
    assert scores["f32"].perplexity == pytest.approx(exact, rel=1e-5)
    assert scores["fp8"].perplexity == pytest.approx(rounded, rel=1e-5)
    assert scores["fp8"].divergence > 1e-5 > scores["f32"].divergence
    assert scores["f32"].bytes_per_token == 4 * scores["fp8"].bytes_per_token

    EXAMPLE["report"](scores)
    assert "fp8_v4     does not suit this model: " in capsys.readouterr().out
