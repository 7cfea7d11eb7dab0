#!/usr/bin/env python3
"""Compares `attention_layer` with the attention of every causal model type in transformers.

    pip install torch transformers
    scripts/sweep_outputs.py build/bin/attention_layer [MODEL_TYPE ...]

Each type's default config is narrowed, and its model gets random weights. The modules of its first
layers then run on the inputs that they had in transformers. This finds what a family's code does
and its config does not say. The exit status is 1 if some model is wrong without a warning.

    right       every module that runs is within 1e-4, and there is no warning
    warned      attention_layer gives a warning
    refused     it runs no module, and names the cause
    unmeasured  the narrowed model does not run in transformers
    WRONG       an output differs, and attention_layer says nothing
"""

import argparse
import collections
import functools
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from sweep_transformers import all_model_types, default_config, model_factory

TOKENS = 12
TOLERANCE = 1e-4
# The layers' own names for modules. Others would be refused anyway.
MODULE = re.compile(
    r"(model\.(language_model\.|decoder\.)?)layers\.[0-5]\.(self_attn|attention)(\.\d)?"
)
NARROW = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "sliding_window": 5,
    "index_topk": 16,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "o_groups": 2,
}
FEED_FORWARD = re.compile(r"intermediate_size|ffn_hidden_size|ffn_dim")


def narrowed(model_type: str) -> Any:
    config = default_config(model_type)
    keys = config.to_dict()
    text = keys.get("text_config") or keys
    for key, value in text.items():
        if type(value) is int and value > 0:
            text[key] = 8 if FEED_FORWARD.search(key) else NARROW.get(key, value)
    return type(config).from_dict(keys)


@torch.no_grad()
def record(model_type: str, folder: Path) -> None:
    """Saves the config, the modules' weights, and a file of input and output for each module."""
    config = narrowed(model_type)
    with torch.device("meta"):
        size = model_factory(config).from_config(config).num_parameters()
    if size > 200_000_000:
        raise ValueError(f"{size} parameters are left after narrowing")
    model = model_factory(config).from_config(config, attn_implementation="eager").float().eval()
    tensors = {}
    recorded = {}

    def keep(name: str, _module: Any, args: Any, kwargs: Any, output: Any) -> None:
        states = args[0] if args else kwargs["hidden_states"]
        output = output[0] if isinstance(output, tuple) else output
        recorded[name] = {"attn_input": states[0].clone(), "attn_output": output[0].clone()}

    for name, module in model.named_modules():
        if not MODULE.fullmatch(name) or isinstance(module, torch.nn.ModuleList):
            continue
        module.register_forward_hook(functools.partial(keep, name), with_kwargs=True)
        for part, tensor in module.named_parameters():
            tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1)
            tensors[f"{name}.{part}"] = tensor.clone()
    if tensors:
        model(input_ids=torch.randint(3, 30, (1, TOKENS)), use_cache=False)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "modules").mkdir()
    for name, pair in recorded.items():
        save_file(pair, folder / "modules" / name)


def judge(program: Path, folder: Path) -> tuple[str, str]:
    """Returns the verdict and its reason."""
    errors = []
    notes = []
    refusal = ""
    for recording in sorted((folder / "modules").iterdir()):
        output = folder / "output"
        options = ["--module", recording.name, "--cache", "f32", "--no-reference"]
        files = ["--model", str(folder), "--input", str(recording), "--output", str(output)]
        run = subprocess.run([program, *options, *files], capture_output=True, text=True)
        if run.returncode != 0:
            refusal = run.stderr.strip().splitlines()[-1]
            continue
        notes += run.stderr.splitlines()
        expected = load_file(recording)["attn_output"]
        errors.append(float((load_file(output)["attn_output"] - expected).norm() / expected.norm()))
    if not errors:
        return ("refused", refusal) if refusal else ("unmeasured", "its modules have other names")
    agrees = all(error < TOLERANCE for error in errors)
    reason = "errors " + " ".join(f"{error:.0e}" for error in errors)
    if notes:
        return "warned, agrees" if agrees else "warned, differs", f"{reason}; {notes[0]}"
    return "right" if agrees else "WRONG", reason


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", type=Path, help="the attention_layer example")
    parser.add_argument("model_types", nargs="*", help="by default all")
    parser.add_argument("--keep", type=Path, help="keeps the recordings for later runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    counts: collections.Counter[str] = collections.Counter()
    for model_type in arguments.model_types or all_model_types():
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)) / transformers.__version__ / model_type
            torch.manual_seed(0)
            try:
                if not (folder / "modules").exists():
                    record(model_type, folder)
            except Exception as error:
                verdict, reason = "unmeasured", repr(error)[:160]
            else:
                verdict, reason = judge(arguments.program.resolve(), folder)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:16} {reason}", flush=True)
    summary = "; ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    print(f"transformers {transformers.__version__}, {counts.total()} types: {summary}")
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
