"""Whole attention modules, and the checkpoints that they are loaded from."""

import sys
from collections.abc import Mapping

from . import _native
from ._arrays import Array, export, framework_of
from ._config import ModelConfig, StrPath, encode_path
from ._paged_cache import CacheStep


class Checkpoint:
    """A safetensors or GGUF file, an index of shards, or a folder of them, mapped into memory."""

    def __init__(self, path: StrPath) -> None:
        self._handle = _native.open_checkpoint(encode_path(path))

    @classmethod
    def dummy(cls, seed: int = 0) -> "Checkpoint":
        """Random bfloat16 weights for any config."""
        checkpoint = cls.__new__(cls)
        checkpoint._handle = _native.dummy_source(seed)
        return checkpoint


def _source_of(weights: Checkpoint | Mapping[str, Array]) -> _native.Source:
    if isinstance(weights, Checkpoint):
        return weights._handle
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights is a {type(weights).__name__}, expected a Checkpoint or a mapping"
        )
    return _native.mapping_source(list(weights), lambda name: export({name: weights[name]})[name])


class Layer:
    """One attention module: projections, norms, RoPE, the cache write and attention.

    It runs on the back end and in the formats of each step's cache. Threads may share it.

    Args:
        module: An index of `config.attentions`.
        weights: A checkpoint, or floating-point arrays in host memory under a checkpoint's names,
            such as a `state_dict()`. The layer keeps those that it uses, and may read them in
            place, so they must not change.
        prefix: What the module's names start with. By default it is found from `module`.
        precision, batch_invariant, form: As for `Plan`.
        rank, ranks: Load one tensor-parallel rank, whose cache is made from `config.shard(ranks)`.
        allow_unused_tensors: Accepts a module with tensors that the config does not explain.
    """

    def __init__(
        self,
        config: ModelConfig,
        module: int,
        weights: Checkpoint | Mapping[str, Array],
        *,
        prefix: str | None = None,
        precision: str = "exact",
        batch_invariant: bool = False,
        form: str = "automatic",
        rank: int = 0,
        ranks: int = 1,
        allow_unused_tensors: bool = False,
    ) -> None:
        if not isinstance(config, ModelConfig):
            raise TypeError(f"config is a {type(config).__name__}, expected a ModelConfig")
        options = ("causal", precision, batch_invariant, form)
        source = _source_of(weights)
        self._handle = _native.load_layer(
            config._handle, module, source, prefix, options, rank, ranks, allow_unused_tensors
        )
        self._hidden_size = config.hidden_size

    def forward(self, hidden: Array, step: CacheStep) -> Array:
        """Caches the step's tokens, and returns the module's output [tokens, hidden_size].

        torch.compile ends its graph here, since a step belongs to the host.

        Args:
            hidden: [tokens, input_size] in float32, float16 or bfloat16, after the layer's input
                norm, sequence after sequence. On a GPU, the activations inside have its type.
        """
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(hidden, step)
        return self._forward(hidden, step)

    def _forward(self, hidden: Array, step: CacheStep) -> Array:
        if not isinstance(step, CacheStep):
            raise TypeError(f"step is a {type(step).__name__}, expected a CacheStep")
        framework = framework_of("hidden", hidden)
        out = framework.empty(hidden, (step.tokens, self._hidden_size))
        arrays = export({"hidden": hidden, "out": out})
        self._handle.forward(step._handle, arrays, framework.queue(hidden))
        return framework.adopt(out, hidden)
