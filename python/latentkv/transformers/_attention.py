"""The attention function that enabled modules call, and what it asks of them."""

import functools
from typing import Any

import torch

from .._errors import UnsupportedError
from .._plan import Plan
from .._shape import AttentionShape
from ._masks import translate_mask
from ._pages import FORMAT_OF_DTYPE
from ._rows import Rows

IMPLEMENTATION = "latentkv"
# Under these a model states all that a query may see in a dense mask. Flash attention's packed
# sequences and windows are not in its mask.
_DENSE_MASKS = (None, "eager", "sdpa")
_UNSUPPORTED_ARGUMENTS = ("softcap", "position_bias")


class ModuleConfig:
    """The model's config as an enabled module sees it: only the attention function differs.

    The config itself stays as it is, since vision towers and other models may share it.
    """

    _attn_implementation = IMPLEMENTATION

    def __init__(self, model_config: Any, precision: str) -> None:
        self.model_config = model_config
        self.precision = precision

    def __getattr__(self, name: str) -> Any:
        if name == "model_config" or name.startswith("__"):  # Copying asks an empty object.
            raise AttributeError(name)
        return getattr(self.model_config, name)


def check_module(module: Any, config: Any) -> None:
    """Refuses a module whose attention we would not reproduce. Adapters may come at any time."""
    if problem := _projection_problem(module.kv_b_proj):
        raise UnsupportedError(
            f"kv_b_proj of {type(module).__name__} {module.layer_idx} {problem}; latentkv reads "
            "its weight, so dequantise it and merge its adapters into a torch.nn.Linear"
        )
    if config._attn_implementation not in _DENSE_MASKS:
        raise UnsupportedError(
            f"the model makes masks for {config._attn_implementation}; "
            "call model.set_attn_implementation with 'sdpa' or 'eager'"
        )


def _projection_problem(projection: Any) -> str | None:
    kind = type(projection)
    if kind is not torch.nn.Linear:
        return f"is a {kind.__module__}.{kind.__name__}"
    weight = projection.weight
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"has a weight of type {type(weight).__name__}"
    if weight.dtype not in FORMAT_OF_DTYPE:
        return f"is {weight.dtype}, not float32, float16 or bfloat16"
    if weight.device.type not in ("cpu", "cuda"):
        return f"is on the device {weight.device}"
    if projection.bias is not None:
        return "has a bias"
    if projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection):
        return "has a hook, which would not run"
    return None


def keep_compressed(latents: Rows | torch.Tensor, rope: Rows | torch.Tensor) -> tuple[Rows, Rows]:
    """Replaces a module's `expand_kv`. Tensors come from a DynamicCache, or from no cache."""
    rows = latents if isinstance(latents, Rows) else Rows.from_tensors(latents, rope)
    return rows, rows


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise leave attention out without a word."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise UnsupportedError("latentkv's attention has no gradient; call disable(model) to train")


@functools.lru_cache(maxsize=64)
def _plan(sizes: tuple[int, int, int, int], scale: float, mask: str, precision: str) -> Plan:
    return Plan(AttentionShape.expanded(*sizes, scale), mask=mask, precision=precision)


def _check_call(module: Any, dropout: float, arguments: dict[str, Any]) -> None:
    config = module.config.model_config
    check_module(module, config)
    if dropout or (module.training and torch.is_grad_enabled()):
        raise UnsupportedError(
            "the model is in training mode, but latentkv's attention has no gradient or dropout; "
            "call model.eval(), or disable(model) to train"
        )
    if arguments.get("output_attentions", config.output_attentions):
        raise UnsupportedError("output_attentions is set, but the kernels keep no probabilities")
    for name in _UNSUPPORTED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise UnsupportedError(f"{type(module).__name__} attends with {name}")


def attention(
    module: Any,
    query: torch.Tensor,
    keys: Rows,
    values: Rows,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float,
    dropout: float = 0.0,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """An entry of transformers' AttentionInterface.

    An indexer's `indices` and a `sliding_window` are not read, because the mask holds both.

    Args:
        query: [batch, heads, queries, nope + rope].
        s_aux: The sinks, one for each head.

    Returns:
        The output [batch, queries, heads, v_head_dim], and no probabilities.
    """
    if not isinstance(keys, Rows) or values is not keys:
        raise UnsupportedError(f"{type(module).__name__} was not set up by enable(model)")
    _check_call(module, dropout, arguments)
    batch, heads, queries, width = query.shape
    if is_causal is None:
        is_causal = module.is_causal
    # Eager attention is causal only through its mask.
    is_causal = is_causal and module.config.model_config._attn_implementation == "sdpa"
    kind, mask_arguments = translate_mask(attention_mask, keys, queries, is_causal)

    sizes = (heads, module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim)
    weight = module.kv_b_proj.weight
    output = _plan(sizes, scaling, kind, module.config.precision).attend(
        query.detach().transpose(1, 2).reshape(batch * queries, heads, width),
        keys.view,
        kv_b_proj=weight.detach().contiguous(),
        sinks=None if s_aux is None else s_aux.detach().float(),
        **mask_arguments,
    )
    if torch.is_grad_enabled():
        output = _NoGradient.apply(output, query, weight, s_aux, *keys.sources)
    return output.view(batch, queries, heads, -1), None
