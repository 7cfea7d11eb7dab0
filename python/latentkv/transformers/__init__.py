"""Runs the MLA models of Hugging Face transformers on latentkv's kernels and paged cache.

    latentkv.transformers.enable(model)
    model.generate(**inputs)

Projections, norms, RoPE, gates and indexers remain the model's own code.
"""

from ._cache import LatentCache
from ._enable import disable, enable

__all__ = ["LatentCache", "disable", "enable"]
