"""FlashInfer's BatchMLAPagedAttentionWrapper, on any back end.

    from latentkv.flashinfer import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

As in FlashInfer, both are also in the submodule `mla`.
"""

from . import mla
from .mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata", "mla"]
