#!/usr/bin/env python3
"""Compares `latentkv inspect` with the cache of every causal model type in transformers.

    pip install torch transformers
    scripts/sweep_transformers.py build/bin/latentkv [MODEL_TYPE ...]

Each type's default config is saved, and its model runs a few tokens on the meta device. Query
heads, softmax scales, each layer's KV heads, widths and window, and the bytes per token are
compared. The exit status is 1 if some model is wrong without a warning.

    right       everything agrees, and there is no warning
    warned      inspect gives a warning, or names a feature that it does not describe
    refused     inspect exits with an error
    unmeasured  transformers cannot run its own default config, or keeps no cache to compare with
    WRONG       something differs, and inspect says nothing
"""

import argparse
import collections
import inspect
import json
import math
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

Facts = dict[str, Any]

TOKENS = 7  # No default config has a head count or a state of this size beside its token axis.
BF16_BYTES = 2
# MLA models that transformers lists only with their vision towers.
MULTIMODAL_MLA = ["glm5_next", "hy_v4_vl", "mistral4", "mistral_large4"]
# Keys without which a type's default config does not run.
COMPLETIONS: dict[str, Facts] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "blenderbot": {"encoder_layers": 24},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


class MetaRun(TorchDispatchMode):
    """Answers the questions that code asks of tensors without data, and records query heads."""

    def __init__(self) -> None:
        super().__init__()
        self.query_heads: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if first is not None and first.is_meta:
            if func is aten._local_scalar_dense.default:
                return first.new_zeros((), device="cpu").item()
            if func is aten.nonzero.default:  # No expert gets a token.
                return first.new_empty((0, first.ndim), dtype=torch.long)
            if func is aten._to_copy.default and str((kwargs or {}).get("device")) == "cpu":
                return torch.zeros(first.shape, dtype=first.dtype, device="cpu")
            # A sink adds a column to the logits.
            is_square = (
                first.ndim > 2 and first.shape[-2] == TOKENS <= first.shape[-1] <= TOKENS + 1
            )
            if func is aten._softmax.default and is_square:
                self.query_heads.add(math.prod(first.shape[:-2]))
        return func(*args, **(kwargs or {}))


def token_tensors(value: Any) -> list[torch.Tensor]:
    """The floating-point tensors in `value` that have an entry for each token."""
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() and TOKENS in value.shape[1:-1] else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in token_tensors(item)]
    return []


def describe_cache(cache: Any) -> Facts:
    """Gives [KV heads, key width, value width, window] for each layer with keys."""
    layers = []
    values = 0
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        values += sum(tensor.numel() for tensor in token_tensors(vars(layer))) // TOKENS
        if token_tensors(getattr(layer, "keys", None)):
            window = getattr(layer, "sliding_window", None) or 0
            layers.append([layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3], window])
    return {"layers": layers, "bytes_per_token": BF16_BYTES * values}


def all_model_types() -> list[str]:
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL_MLA})


def default_config(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
    if hasattr(config, "is_decoder"):  # BERT's relatives keep a cache only as decoders.
        config.is_decoder = True
    return config


def model_factory(config: Any) -> Any:
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


@torch.no_grad()
def run_model(config: Any) -> Facts:
    factory = model_factory(config)
    with torch.device("meta"):
        model = factory.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        with MetaRun() as run:
            output = model(input_ids=torch.ones(1, TOKENS, dtype=torch.long), use_cache=True)
    caches = [value for value in output.values() if isinstance(value, transformers.Cache)]
    if not caches:
        raise ValueError("the model returns no cache")
    scales = {
        module.scaling
        for name, module in model.get_decoder().named_modules()
        if name.endswith(("self_attn", "attention", ".attn"))
        and hasattr(module, "layer_idx")
        and isinstance(getattr(module, "scaling", None), float)
    }
    facts: Facts = {"query_heads": sorted(run.query_heads), "softmax_scales": sorted(scales)}
    facts["may_rotate"] = "rotary" in inspect.getsource(
        sys.modules[type(model).__module__]
    ).lower() or any("Rotary" in type(module).__name__ for module in model.modules())
    return facts | describe_cache(caches[0])


def measure(model_type: str, folder: Path) -> Facts:
    """Saves the default config in `folder`, with the measurement, which later runs reuse."""
    record = folder / "measured.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            config = default_config(model_type)
            config.save_pretrained(folder)
            facts = run_model(config)
        except Exception as error:
            facts = {"error": f"{type(error).__name__}: {error}".strip().splitlines()[0][:160]}
        record.write_text(json.dumps(facts))
    return dict(json.loads(record.read_text()))


def inspected_layers(report: Facts) -> list[list[int]]:
    """The layers of `inspect --json`, as `describe_cache` gives them."""
    layers = []
    for kind in report["layer_kinds"]:
        if kind["kind"] == "no_kv_cache" or kind["shares_cache"]:
            continue
        widths = [kind["head_size"], kind["v_head_dim"]]
        if kind["kind"] == "mla":  # transformers keeps the latent as key and the rope key as value.
            widths = [kind["kv_lora_rank"], kind["rope_dim"]]
        row = [kind["num_kv_heads"], *widths, kind["sliding_window"] or 0]
        layers += [(number, row) for number in kind["layers"]]
    modules_per_layer = max(report["num_attention_layers"] // report["num_layers"], 1)
    return [row for _, row in sorted(layers) for _ in range(modules_per_layer)]


def differences(report: Facts, measured: Facts) -> list[str]:
    if report["cache_bytes_per_token"] is None:
        return ["the cache size is not derived"]
    kinds = [kind for kind in report["layer_kinds"] if kind["kind"] != "no_kv_cache"]
    found = []
    size = report["cache_bytes_per_token"]
    if all(kind["kind"] == "shared_row" for kind in kinds):
        # Only the windows have a row for each token, which transformers holds as key and as value.
        size = 2 * (size - report["cache_bytes_per_token_beyond_windows"])
    elif any(kind["indexer"] and kind["indexer"]["pool_size"] for kind in kinds):
        # transformers caches indexer keys once they are pooled, and latentkv before.
        size -= report["indexer_cache_bytes_per_token"]
    if size != measured["bytes_per_token"]:
        found.append(f"{size} bytes, not {measured['bytes_per_token']}")
    if (layers := inspected_layers(report)) != measured["layers"]:
        ours, theirs = (
            dict(collections.Counter(map(str, x))) for x in (layers, measured["layers"])
        )
        found.append(f"layers {ours}, not {theirs}")
    heads = sorted({kind["num_heads"] for kind in kinds})
    if measured["query_heads"] and heads != measured["query_heads"]:
        found.append(f"query heads {heads}, not {measured['query_heads']}")
    scales = sorted({round(kind["softmax_scale"] or 0, 6) for kind in kinds})
    expected = sorted({round(scale, 6) for scale in measured["softmax_scales"]})
    if expected and scales != expected:
        found.append(f"softmax scales {scales}, not {expected}")
    if not measured["may_rotate"] and any(kind["rope_theta"] for kind in kinds):
        found.append("RoPE, which the model's code lacks")
    return found


def judge(command: Path, folder: Path, measured: Facts) -> tuple[str, list[str]]:
    """Returns the verdict and its reasons."""
    config = folder / "config.json"
    if not config.exists():
        return "unmeasured", [measured["error"]]
    run = subprocess.run(
        [command, "inspect", config, "--json"], capture_output=True, text=True, check=False
    )
    if run.returncode != 0:
        return "refused", [run.stderr.strip().split("config.json: ")[-1]]
    report = json.loads(run.stdout)
    features = {text for kind in report["layer_kinds"] for text in kind.get("undescribed", [])}
    notices = report["warnings"] + sorted(features)
    if "error" in measured:
        return "unmeasured", [measured["error"], *notices]
    found = differences(report, measured)
    if notices:
        return "warned, differs" if found else "warned, agrees", found + notices
    return "WRONG" if found else "right", found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", type=Path, help="the latentkv command")
    parser.add_argument("model_types", nargs="*", help="by default all")
    parser.add_argument("--keep", type=Path, help="keeps configs and measurements for later runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    model_types = arguments.model_types or all_model_types()
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in model_types:
            folder = (arguments.keep or Path(scratch)) / transformers.__version__ / model_type
            verdict, reasons = judge(
                arguments.command.resolve(), folder, measure(model_type, folder)
            )
            counts[verdict] += 1
            print(f"{model_type:28} {verdict:16} {'; '.join(reasons)}", flush=True)
    summary = "; ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    print(f"transformers {transformers.__version__}, {len(model_types)} types: {summary}")
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
