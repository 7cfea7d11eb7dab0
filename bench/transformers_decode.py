"""Times a decode step of one attention module: stock transformers against latentkv.transformers.

The module has DeepSeek-V2-Lite's sizes and random weights. A step is its whole forward pass: the
projections, RoPE, the cache update and attention. The contenders take turns, and each step starts
from the same number of cached tokens.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek

import latentkv
import latentkv.transformers

V2_LITE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_hidden_layers": 1,
}
WARM_UP_ROUNDS = 3
# Of the output's norm. Stock bfloat16 rounds every key, value and probability to 8 bits.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


class Contender:
    """An attention module with a cache that it has filled from `prompt`."""

    def __init__(self, module: Any, cache: Any, prompt: torch.Tensor, token: torch.Tensor) -> None:
        self.module, self.cache, self.token = module, cache, token
        rotary = deepseek.DeepseekV2RotaryEmbedding(module.config)
        positions = torch.arange(prompt.shape[1] + 1)[None]
        module(prompt, cache=cache, position_embeddings=rotary(prompt, positions[:, :-1]))
        self.rotation = rotary(token, positions[:, -1:])
        self.seconds: list[float] = []

    def step(self) -> None:
        start = time.perf_counter()
        output, _ = self.module(self.token, cache=self.cache, position_embeddings=self.rotation)
        self.seconds.append(time.perf_counter() - start)
        self.output = output.float()
        self.cache.crop(-1)

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.seconds[WARM_UP_ROUNDS:])


def make_contenders(dtype: torch.dtype, batch: int, tokens: int) -> dict[str, Contender]:
    torch.manual_seed(0)
    config = transformers.DeepseekV2Config(**V2_LITE, attn_implementation="sdpa")
    stock = deepseek.DeepseekV2Attention(config, layer_idx=0).to(dtype).eval()
    prompt, token = torch.randn(batch, tokens + 1, config.hidden_size).to(dtype).split(tokens, 1)

    ours = copy.deepcopy(stock)
    latentkv.transformers.enable(ours)
    contenders = {
        "sdpa": Contender(stock, transformers.DynamicCache(config=config), prompt, token),
        "latentkv": Contender(ours, latentkv.transformers.LatentCache(config), prompt, token),
    }
    # A copy saves eager attention's prefill, whose logits take gigabytes.
    contenders["eager"] = copy.deepcopy(contenders["sdpa"])
    contenders["eager"].module.config._attn_implementation = "eager"
    return contenders


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="cached in each sequence")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if min(options.tokens, options.batch, options.rounds, options.threads) < 1:
        parser.error("every option must be at least 1")
    torch.set_num_threads(options.threads)
    print(
        f"transformers {transformers.__version__}, PyTorch {torch.__version__}, "
        f"{latentkv.Backend().full_name}, {options.threads} threads, "
        f"{options.batch} x {options.tokens} cached tokens, medians of {options.rounds}"
    )
    print("type      sdpa ms  eager ms  latentkv ms  speed-up over the faster  relative error")
    for name, tolerance in TOLERANCES.items():
        contenders = make_contenders(getattr(torch, name), options.batch, options.tokens)
        for _ in range(WARM_UP_ROUNDS + options.rounds):
            for contender in contenders.values():
                contender.step()
        sdpa, eager, ours = (contenders[key] for key in ("sdpa", "eager", "latentkv"))
        error = ((ours.output - sdpa.output).norm() / sdpa.output.norm()).item()
        if not error < tolerance:
            raise SystemExit(f"in {name} the outputs differ by {error:.1e}")
        speed_up = min(sdpa.milliseconds, eager.milliseconds) / ours.milliseconds
        print(
            f"{name:<8} {sdpa.milliseconds:>8.2f} {eager.milliseconds:>9.2f} "
            f"{ours.milliseconds:>12.2f} {speed_up:>25.1f} {error:>15.1e}"
        )


if __name__ == "__main__":
    main()
