"""Model configs: every size and scale of a model's attention."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._shape import AttentionShape

COMMAND = Path(_native.__file__).parent / "bin" / "latentkv"

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class AttentionConfig:
    """One attention module.

    Attributes:
        kind: "mla", "grouped", or "shared_row" for DeepSeek-V4.
        shape: The shape of its cache: absorbed or grouped.
        expanded_shape: Only for "mla".
        input_size: The width of the hidden states that it takes.
        rope_layout: "interleaved", "half_split" or "none".
        sliding_window: 0 if it has none.
        shares_cache: Whether it reads an earlier module's rows.
        undescribed: What the module does that the library has no description of.
    """

    kind: str
    shape: AttentionShape
    expanded_shape: AttentionShape | None
    input_size: int
    rope_layout: str
    sliding_window: int
    has_sinks: bool
    has_indexer: bool
    shares_cache: bool
    undescribed: tuple[str, ...]


@dataclass(frozen=True)
class ModelConfig:
    """A validated config, from `load_config`.

    Attributes:
        head_size: The width of a cached head; for MLA, the latent and the rope key together.
        attentions: The modules that have a KV cache, in order. A layer may have none, or several.
    """

    model_type: str
    num_layers: int
    hidden_size: int
    head_size: int
    is_mla: bool
    attentions: tuple[AttentionConfig, ...] = field(repr=False)
    warnings: tuple[str, ...]
    _handle: _native.Config = field(repr=False, compare=False)

    def shard(self, ranks: int) -> "ModelConfig":
        """The config of one of `ranks` tensor-parallel ranks."""
        return _wrap(self._handle.shard(ranks))

    def __deepcopy__(self, memo: object) -> "ModelConfig":
        return self


def _wrap_module(values: dict[str, Any]) -> AttentionConfig:
    for name in ("shape", "expanded_shape"):
        if values[name] is not None:
            values[name] = AttentionShape(*values[name])
    return AttentionConfig(**values)


def _wrap(handle: _native.Config) -> ModelConfig:
    values = handle.describe()
    values["attentions"] = tuple(map(_wrap_module, values["attentions"]))
    return ModelConfig(**values, _handle=handle)


def encode_path(path: StrPath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"the path {path!r} has a null character")
    return encoded


def _assignments(overrides: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in (overrides or {}).items()]


def load_config(
    source: StrPath | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> ModelConfig:
    """Reads and validates a model's config.

    Args:
        source: A config.json, params.json or GGUF file, a checkpoint's folder, or the keys of a
            config.json.
        overrides: Keys to replace before anything is derived.
    """
    if isinstance(source, Mapping):
        return _wrap(_native.parse_config(json.dumps(dict(source)), _assignments(overrides)))
    return _wrap(_native.load_config(encode_path(source), _assignments(overrides)))


def inspect(
    path: StrPath,
    *,
    tp: int | None = None,
    cache: str = "bf16",
    context: int | None = None,
    memory: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The report of `latentkv inspect --json`: sizes, scales, their origins and cache memory.

    For a checkpoint's folder, report["checkpoint"]["problems"] lists tensors that do not fit.

    Args:
        tp: Also describe one of this many tensor-parallel ranks.
        cache: The cache format.
        context: Also give the cache's size for a sequence of this many tokens.
        memory: Also give the number of tokens that fit in this many bytes.
    """
    load_config(path, overrides)  # Raises the exception of the right type for a bad file.
    options = {"tp": tp, "cache": cache, "context": context, "memory": memory}
    command = [str(COMMAND), "inspect", "--json", os.path.abspath(path)]
    command += [f"--{name}={value}" for name, value in options.items() if value is not None]
    command += [f"--set={assignment}" for assignment in _assignments(overrides)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not run.stdout:
        raise InvalidArgumentError(run.stderr.strip())
    report: dict[str, Any] = json.loads(run.stdout)
    return report
