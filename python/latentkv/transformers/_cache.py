"""A transformers Cache whose latents are in pages."""

import operator
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer

from .._errors import InvalidArgumentError, UnsupportedError
from .._paged_cache import PagedCache
from .._shape import AttentionShape
from ._pages import PageOptions, Pages
from ._rows import Rows
from ._steps import has_pages, is_in_step, step


class LatentLayer(DynamicLayer):
    """One MLA module's latents and rope keys. `keys` and `values` stay None."""

    supports_early_init = False

    def __init__(self, options: PageOptions) -> None:
        super().__init__()
        self.options = options
        self.pages: Pages | None = None

    def update(
        self, latents: torch.Tensor, rope: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Rows, Rows]:
        if self.pages is None or self.pages.length == 0:
            self.pages = Pages(self.options, latents, rope)
            self.is_initialized = True
        rows = self.pages.append(latents, rope)
        return rows, rows

    def get_seq_length(self) -> int:
        return self.pages.length if self.pages else 0

    def reset(self) -> None:
        self.pages = None
        self.is_initialized = False

    def crop(self, tokens_to_remove: int) -> None:
        if self.pages:
            self.pages.truncate(max(self.pages.length + tokens_to_remove, 0))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.pages:
            # PyTorch checks the indices, as it does for the other layers.
            batch = torch.arange(self.pages.batch_size)
            self.pages.select(batch.index_select(0, beam_idx.cpu()).tolist())


class IndexedLatentLayer(DynamicCompressedLayer, LatentLayer):
    """The same for a sparse module. Its indexer's keys stay in transformers' tensors.

    A module that reads another's latents has only those keys, so it counts their tokens itself.
    The base class would take its length to be 0, and drop every key at the first crop.
    """

    indexed_tokens = 0

    def update_compressed_states(
        self, states: torch.Tensor, attention_mask: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """`attention_mask` is [batch, 1 + tokens]."""
        self.indexed_tokens = attention_mask.shape[-1] - 1
        return super().update_compressed_states(states, attention_mask, *args, **kwargs)

    def get_seq_length(self) -> int:
        return self.pages.length if self.pages else self.indexed_tokens

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self.indexed_tokens = max(self.indexed_tokens + tokens_to_remove, 0)

    def reset(self) -> None:
        super().reset()
        self.indexed_tokens = 0


_PAGED_LAYERS = {DynamicLayer: LatentLayer, DynamicCompressedLayer: IndexedLatentLayer}


class LatentCache(Cache):
    """The cache of a model that `enable` has set up. `generate` makes one if it is given none.

    Beams share their pages. Sliding windows, indexer keys and the states of linear attention stay
    in transformers' own layers, and in the model's type. A cache can be deep-copied and pickled.

    Args:
        config: The model's.
        max_tokens: A fixed capacity, for all sequences and their padding together, in whole pages.
            By default the cache grows.
        format: The format of the rows; by default the model's type.
        fp8_scale: In the formats "fp8" and "fp8_fnuz", a number is its code times this.
    """

    def __init__(
        self,
        config: Any,
        *,
        max_tokens: int | None = None,
        format: str | None = None,
        page_size: int = 64,
        fp8_scale: float = 1.0,
    ) -> None:
        text_config = config.get_text_config(decoder=True)
        if not any(getattr(layer, "kv_lora_rank", None) for layer in text_config.per_layer_config):
            raise UnsupportedError(
                f"{config.model_type} has no kv_lora_rank, so no latents to cache"
            )
        if max_tokens is not None and operator.index(max_tokens) < 1:
            raise InvalidArgumentError(f"max_tokens is {max_tokens}, expected at least 1")
        options = PageOptions(max_tokens, format, page_size, fp8_scale)
        _check_options(options)
        layers = DynamicCache(config=config).layers
        for index, layer in enumerate(layers):
            if type(layer) in _PAGED_LAYERS:
                layers[index] = _PAGED_LAYERS[type(layer)](options=options)
        super().__init__(layers=layers)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._check_step()
        return super().update(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_step()
        return super().update_conv_state(*args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes a negative count, as every cache of transformers does."""
        count = operator.index(tokens_to_remove)
        if count > 0:
            raise InvalidArgumentError(f"crop takes minus the tokens to remove, but got {count}")
        # A layer that has not recorded its past refuses. Pages come last, as cutting them is final.
        with step(self):
            for layer in sorted(self.layers, key=lambda x: (has_pages(x), type(x) is LatentLayer)):
                layer.crop(count)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch_size > 0:
            self.reorder_cache(torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch_size > 0:
            self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        """-1 before the first step."""
        return next((layer.pages.batch_size for layer in self.layers if has_pages(layer)), -1)

    def _check_step(self) -> None:
        if not is_in_step(self):
            raise UnsupportedError(
                "a LatentCache works only inside a model that latentkv.transformers.enable set up"
            )


def _check_options(options: PageOptions) -> None:
    """Tries them on one page of DeepSeek's rows, so that a mistake shows before the first step."""
    PagedCache(
        AttentionShape.absorbed(1, 512, 64, 1.0),
        1,
        max_tokens=options.page_size,
        format="f32" if options.format is None else options.format,
        page_size=options.page_size,
        fp8_scale=options.fp8_scale,
    )
