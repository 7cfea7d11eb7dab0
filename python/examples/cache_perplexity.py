"""What each cache format costs in perplexity, on any causal language model of transformers.

    python cache_perplexity.py HuggingFaceTB/SmolLM2-135M book.txt

Every key and value is written to a cache of the format and read back before the model attends to
it, so the format's rounding is the only difference between the rows of the table.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import latentkv

FORMATS = ["f32", "f16", "bf16", "q16", "q8_0", "fp8", "fp8_fnuz", "fp8_block"]
FORMATS += ["fp8_v4", "fp8_row", "mxfp8", "nvfp4"]
SCALED_FORMATS = ("fp8", "fp8_fnuz")
UNROUNDED = "none"


class RoundingCache(transformers.DynamicCache):
    """Holds what a cache of this format gives back. Recurrent and indexer states stay exact."""

    def __init__(self, model: Any, format: str, fp8_scale: float) -> None:
        super().__init__(config=model.config)
        self.format = format
        self.fp8_scale = fp8_scale if format in SCALED_FORMATS else 1.0
        self.bytes_per_token = 0
        # These pass their latents as keys, and their rope keys as values.
        self.mla_layers = {m.layer_idx for m in model.modules() if hasattr(m, "expand_kv")}

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Takes [1, kv_heads, tokens, width] twice."""
        _, heads, _, key_dim = keys.shape
        value_dim = values.shape[-1]
        key_rows, value_rows = (x[0].transpose(0, 1).float().contiguous() for x in (keys, values))
        if layer_idx in self.mla_layers:
            shape = latentkv.AttentionShape.absorbed(1, key_dim, value_dim, 1.0)
            rope = value_rows[:, 0] if value_dim else None
            key_rows, rope, _ = self.round_trip(shape, key_rows, rope, None)
            value_rows = rope[:, None]
        elif keys is values and heads == 1:  # DeepSeek-V4's one row is both.
            shape = latentkv.AttentionShape.absorbed(1, key_dim, 0, 1.0)
            key_rows, _, value_rows = self.round_trip(shape, key_rows, None, None)
        else:
            shape = latentkv.AttentionShape.grouped(heads, heads, key_dim, value_dim, 1.0)
            key_rows, _, value_rows = self.round_trip(shape, key_rows, None, value_rows)
        keys = key_rows.transpose(0, 1)[None].to(keys.dtype)
        values = value_rows.transpose(0, 1)[None].to(values.dtype)
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def round_trip(
        self, shape: latentkv.AttentionShape, key: Any, rope: Any, value: Any
    ) -> tuple[Any, Any, Any]:
        tokens, row_bytes = len(key), shape.row_bytes(self.format)
        self.bytes_per_token += row_bytes
        view = latentkv.CacheView(
            shape,
            key.new_empty((1, tokens, row_bytes), dtype=torch.uint8),
            format=self.format,
            fp8_scale=self.fp8_scale,
            fp8_value_scale=1.0 if value is None else self.fp8_scale,
        )
        slots = torch.arange(tokens, device=key.device)
        view.write(slots, key, rope, value)
        return view.read(slots)


@dataclass
class Score:
    """Sums over the predicted tokens, in nats. The divergence is from the unrounded model."""

    tokens: int = 0
    loss: float = 0.0
    divergence: float = 0.0
    same_choices: int = 0
    bytes_per_token: int = 0
    refusal: str = ""

    def add(self, log_probs: torch.Tensor, exact: torch.Tensor, targets: torch.Tensor) -> None:
        self.tokens += len(targets)
        self.loss -= log_probs.gather(1, targets[:, None]).double().sum().item()
        # A token that the model rules out has -inf on both sides.
        self.divergence += (exact.exp() * (exact - log_probs))[exact > -math.inf].sum().item()
        self.same_choices += (log_probs.argmax(1) == exact.argmax(1)).sum().item()

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss / self.tokens)


def predict(model: Any, window: torch.Tensor, cache: Any) -> torch.Tensor:
    """Log-probabilities [tokens - 1, vocabulary] of each token after the first."""
    logits = model(window[None], cache=cache, use_cache=True).logits
    return logits[0, :-1].float().log_softmax(-1)


@torch.no_grad()
def measure(
    model: Any, ids: torch.Tensor, formats: list[str], window_size: int, fp8_scale: float = 1.0
) -> dict[str, Score]:
    """Cuts the text into windows that each start from an empty cache."""
    scores = {name: Score() for name in [UNROUNDED, *formats]}
    for window in ids.to(model.device).split(window_size):
        if len(window) < 2:
            continue
        exact = predict(model, window, None)
        scores[UNROUNDED].add(exact, exact, window[1:])
        for format in formats:
            score = scores[format]
            if score.refusal:
                continue
            cache = RoundingCache(model, format, fp8_scale)
            try:
                score.add(predict(model, window, cache), exact, window[1:])
            except (latentkv.InvalidArgumentError, latentkv.UnsupportedError) as error:
                score.refusal = str(error)
                continue
            score.bytes_per_token = cache.bytes_per_token
            if cache.bytes_per_token == 0:
                score.refusal = "the model puts no keys or values in its cache"
    return scores


def report(scores: dict[str, Score]) -> None:
    exact = scores[UNROUNDED]
    print(f"{exact.tokens} predicted tokens")
    print("format     bytes/token  perplexity    change  KL divergence  same top token")
    for format, score in scores.items():
        if score.refusal:
            print(f"{format:<10} does not suit this model: {score.refusal}")
            continue
        change = score.perplexity / exact.perplexity - 1
        print(
            f"{format:<10} {score.bytes_per_token or '':>11} {score.perplexity:>11.4f} "
            f"{change:>+9.3%} {score.divergence / score.tokens:>14.1e} "
            f"{score.same_choices / score.tokens:>15.2%}"
        )


def load_model(name: str, dtype: str) -> Any:
    """AutoModelForCausalLM lacks some families, so the class that the config names comes first."""
    config = transformers.AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        raise SystemExit(f"{name} is an encoder-decoder model, expected a causal language model")
    model_class = getattr(transformers, (config.architectures or [""])[0], None)
    if model_class is None or not model_class.can_generate():
        model_class = transformers.AutoModelForCausalLM
    return model_class.from_pretrained(name, dtype=dtype)


def tokenise(tokenizer: Any, text: str, tokens: int, window_size: int) -> torch.Tensor:
    """If the tokenizer starts a text with a special token, so does every window."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:tokens]
    if ids and tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
        for start in range(0, tokens, window_size):
            if start < len(ids):
                ids.insert(start, tokenizer.bos_token_id)
    return torch.tensor(ids[:tokens])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of the text to score")
    parser.add_argument("--window", type=int, default=1024, help="tokens in each context")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--fp8-scale", type=float, default=1.0, help="for fp8 and fp8_fnuz")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if min(options.tokens, options.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenise(tokenizer, text, options.tokens, options.window)
    if len(ids) < 2:
        parser.error(f"{options.text} has fewer than 2 tokens")
    model = load_model(options.model, options.dtype)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and min(options.window, len(ids)) > positions > 0:
        parser.error(f"--window is {options.window}, but the model has {positions} positions")
    formats = list(dict.fromkeys(options.formats))
    report(measure(model.to(options.device), ids, formats, options.window, options.fp8_scale))


if __name__ == "__main__":
    main()
