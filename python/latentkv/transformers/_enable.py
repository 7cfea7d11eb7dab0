"""Sets a model up to use our attention and cache, and undoes that."""

from typing import Any

import torch
from transformers import AttentionInterface, Cache, DynamicCache, GenerationMixin, PreTrainedModel

from .._errors import UnsupportedError
from .._plan import Plan
from .._shape import AttentionShape
from ._attention import IMPLEMENTATION, ModuleConfig, attention, check_module, keep_compressed
from ._cache import LatentCache
from ._steps import is_in_step, step

# What transformers' MLA modules have in common.
_MLA_ATTRIBUTES = ["expand_kv", "config", "layer_idx", "is_causal"]
_MLA_ATTRIBUTES += ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]


class _Override:
    """Replaces a method of one module. Unlike a closure, it follows a copy of that module."""

    method: str

    def __init__(self, module: Any) -> None:
        self.module = module
        self.previous = vars(module).get(self.method)

    @property
    def __wrapped__(self) -> Any:
        """The method as it was. transformers reads signatures, and `inspect` finds them here."""
        return self.previous or getattr(type(self.module), self.method).__get__(self.module)

    @classmethod
    def install(cls, module: Any) -> None:
        if not isinstance(vars(module).get(cls.method), cls):
            setattr(module, cls.method, cls(module))

    @classmethod
    def remove(cls, module: Any) -> None:
        override = vars(module).get(cls.method)
        if isinstance(override, cls):
            delattr(module, cls.method)
            if override.previous is not None:
                setattr(module, cls.method, override.previous)


class _ExpandKv(_Override):
    method = "expand_kv"

    def __call__(self, latents: Any, rope: Any) -> Any:
        return keep_compressed(latents, rope)


class _Forward(_Override):
    """The outermost call with a cache is one step, which succeeds or leaves the cache as it was."""

    method = "forward"

    @torch.compiler.disable  # Pages are assigned, and masks are read, on the host.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Continuous batching passes a cache that is no Cache.
        caches = (x for x in (*args, *kwargs.values()) if isinstance(x, Cache))
        cache = next(caches, kwargs.get("cache"))
        if cache is None or (isinstance(cache, Cache) and is_in_step(cache)):
            return self.__wrapped__(*args, **kwargs)
        offloads = getattr(cache, "offloading", False)
        if offloads or not isinstance(cache, (LatentCache, DynamicCache)):
            article = "an offloaded" if offloads else "a"
            raise UnsupportedError(
                f"the cache is {article} {type(cache).__name__}, "
                "expected a LatentCache or a DynamicCache on the model's device"
            )
        with step(cache):
            return self.__wrapped__(*args, **kwargs)


class _PrepareCache(_Override):
    """Gives `generate` a LatentCache where it would have made its default one."""

    method = "_prepare_cache_for_generation"

    def __call__(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        is_default = (
            model_kwargs.get("cache") is None and not generation_config.cache_implementation
        )
        self.__wrapped__(generation_config, model_kwargs, *args, **kwargs)
        if is_default and type(model_kwargs.get("cache")) is DynamicCache:
            cache = model_kwargs["cache"] = LatentCache(self.module.config)
            if generation_config.is_assistant:
                drafts = generation_config.num_assistant_tokens
                cache.activate_past_recording(recurrent_states_to_keep=drafts)


def enable(model: torch.nn.Module, *, precision: str = "exact") -> None:
    """Makes the model's MLA modules attend to their latents with our kernels.

    `generate` then uses a LatentCache, unless it is given a cache. The weights and the config do
    not change, and a refused model does not change at all.

    Args:
        model: A model of transformers, or a part of one.
        precision: As in `Plan`.

    Raises:
        UnsupportedError: Names what the model has that is not served.
    """
    modules = _mla_modules(model)
    if not modules:
        model_type = getattr(getattr(model, "config", None), "model_type", "no model_type")
        raise UnsupportedError(
            f"{type(model).__name__} ({model_type}) has no MLA module, that is none with a "
            "kv_b_proj; grouped attention and DeepSeek-V4's compressed attention are not served"
        )
    for module in modules:
        _check_supported(module, precision)

    disable(model)
    AttentionInterface.register(IMPLEMENTATION, attention)
    for module in modules:
        module.config = ModuleConfig(module.config, precision)
        _ExpandKv.install(module)
        _Forward.install(module)
    for module in model.modules():
        if (module is model or isinstance(module, PreTrainedModel)) and _mla_modules(module):
            _Forward.install(module)
            if isinstance(module, GenerationMixin):
                _PrepareCache.install(module)


def disable(model: torch.nn.Module) -> None:
    """Gives the model transformers' own attention back."""
    for module in model.modules():
        if isinstance(vars(module).get("config"), ModuleConfig):
            module.config = module.config.model_config
        for override in (_ExpandKv, _Forward, _PrepareCache):
            override.remove(module)


def _mla_modules(model: torch.nn.Module) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return [module for module in model.modules() if "kv_b_proj" in module._modules]


def _check_supported(module: Any, precision: str) -> None:
    name = type(module).__name__
    for attribute in _MLA_ATTRIBUTES:
        if not hasattr(module, attribute):
            raise UnsupportedError(
                f"{name} has no {attribute}; only MLA modules written as transformers' own are "
                "served, so load the model without trust_remote_code"
            )
    check_module(module, getattr(module.config, "model_config", module.config))
    nope_dim, value_dim = module.qk_nope_head_dim, module.v_head_dim
    heads = module.kv_b_proj.weight.shape[0] // (nope_dim + value_dim)
    shape = AttentionShape.expanded(heads, nope_dim, module.qk_rope_head_dim, value_dim, 1.0)
    Plan(shape, precision=precision)
    if not _expands_linearly(module, heads):
        raise UnsupportedError(f"expand_kv of {name} does more than apply kv_b_proj")


@torch.no_grad()
def _expands_linearly(module: Any, heads: int) -> bool:
    """Tries `expand_kv` on two tokens. Absorption is right only if it is the plain projection."""
    weight = module.kv_b_proj.weight
    widths = [module.kv_lora_rank, module.qk_rope_head_dim]
    rows = torch.randn((1, 1, 2, sum(widths)), generator=torch.Generator().manual_seed(0))
    latents, rope = (part.to(weight).contiguous() for part in rows.split(widths, -1))
    expand_kv = module.expand_kv
    if isinstance(expand_kv, _ExpandKv):
        expand_kv = expand_kv.__wrapped__
    keys, values = expand_kv(latents, rope)

    projected = module.kv_b_proj(latents).view(1, 2, heads, -1).transpose(1, 2)
    nope, expected_values = projected.split([module.qk_nope_head_dim, module.v_head_dim], -1)
    expected_keys = torch.cat([nope, rope.to(nope).expand(-1, heads, -1, -1)], -1)
    return bool(torch.equal(keys, expected_keys) and torch.equal(values, expected_values))
