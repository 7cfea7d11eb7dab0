"""A batch's offsets, lengths and pages, in either of FlashInfer's two forms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._compat import check_tensor
from .._errors import InvalidArgumentError


@dataclass(frozen=True)
class MLAPlanMetadata:
    """Made by `csr`, `dense` or `dual`. All tensors are int32, on the CPU or the wrapper's GPU."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> "MLAPlanMetadata":
        """Sequence i has the pages kv_indices[kv_indptr[i] : kv_indptr[i + 1]]."""
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        """Sequence i has the pages block_tables[i]."""
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        """Both forms, which must agree."""
        csr = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        return cls(*csr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


@dataclass(frozen=True)
class Batch:
    """The index arrays of Plan.attend. Without `page_offsets`, the table is padded."""

    query_offsets: Tensor
    page_offsets: Tensor | None
    block_table: Tensor
    kv_lengths: Tensor

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.query_offsets, self.page_offsets, self.block_table, self.kv_lengths

    def copy_to(self, device: torch.device) -> "Batch":
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        page_offsets = None if self.page_offsets is None else copy(self.page_offsets)
        return Batch(
            copy(self.query_offsets), page_offsets, copy(self.block_table), copy(self.kv_lengths)
        )

    def compressed(self, page_size: int) -> "Batch":
        """The same batch in host memory, with only the pages that hold keys, one after another."""
        lengths, table = self.kv_lengths.cpu(), self.block_table.cpu()
        counts = _pages_for(lengths, page_size)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        if self.page_offsets is None:
            starts = torch.arange(len(table), device="cpu") * table.shape[1]
        else:
            starts = self.page_offsets.cpu()[:-1]
        shifts = (starts - offsets[:-1]).repeat_interleave(counts)
        pages = table.flatten()[torch.arange(len(shifts), device="cpu") + shifts]
        return Batch(self.query_offsets.cpu(), offsets.int(), pages, lengths)


def _pages_for(lengths: Tensor, page_size: int) -> Tensor:
    return (lengths.long() + page_size - 1) // page_size


def _counts(name: str, offsets: Tensor) -> Tensor:
    """The differences of offsets, on the host."""
    offsets = offsets.cpu().long()
    if len(offsets) == 0 or offsets[0] != 0 or (offsets.diff() < 0).any():
        raise InvalidArgumentError(f"{name} must start at 0, and never decrease")
    return offsets.diff()


def _check_lengths(name: str, lengths: Tensor, pages: Tensor | int, page_size: int) -> None:
    lengths = lengths.cpu()
    is_bad = (lengths < 0) | (_pages_for(lengths, page_size) > pages)
    if is_bad.any():
        index = int(is_bad.nonzero()[0])
        raise InvalidArgumentError(
            f"{name}[{index}] is {int(lengths[index])}, which is negative or exceeds its pages"
        )


def _check_csr(metadata: MLAPlanMetadata, page_size: int) -> Batch:
    offsets = check_tensor("qo_indptr", metadata.qo_indptr, (None,), torch.int32)
    sequences = len(_counts("qo_indptr", offsets))
    page_offsets = check_tensor("kv_indptr", metadata.kv_indptr, (sequences + 1,), torch.int32)
    pages = check_tensor("kv_indices", metadata.kv_indices, (None,), torch.int32)
    lengths = check_tensor("kv_len_arr", metadata.kv_len_arr, (sequences,), torch.int32)
    counts = _counts("kv_indptr", page_offsets)
    end = int(counts.sum())
    if end > len(pages):
        raise InvalidArgumentError(f"kv_indptr ends at {end}, but kv_indices has {len(pages)}")
    _check_lengths("kv_len_arr", lengths, counts, page_size)
    return Batch(offsets, page_offsets, pages[:end], lengths)


def _check_dense(metadata: MLAPlanMetadata, page_size: int) -> Batch:
    offsets = check_tensor("cum_seq_lens_q", metadata.cum_seq_lens_q, (None,), torch.int32)
    queries = _counts("cum_seq_lens_q", offsets)
    table = check_tensor("block_tables", metadata.block_tables, (len(queries), None), torch.int32)
    lengths = check_tensor("seq_lens", metadata.seq_lens, (len(queries),), torch.int32)
    _check_lengths("seq_lens", lengths, table.shape[1], page_size)
    if metadata.max_q_len is not None and (queries > metadata.max_q_len).any():
        raise InvalidArgumentError(
            f"max_q_len is {metadata.max_q_len}, expected at least {int(queries.max())}"
        )
    return Batch(offsets, None, table, lengths)


def forms_of(metadata: MLAPlanMetadata) -> tuple[bool, bool]:
    """Whether any field of the compressed form is given, and any of the dense one."""
    csr = (metadata.qo_indptr, metadata.kv_indptr, metadata.kv_indices, metadata.kv_len_arr)
    dense = (metadata.cum_seq_lens_q, metadata.block_tables, metadata.seq_lens, metadata.max_q_len)
    return any(field is not None for field in csr), any(field is not None for field in dense)


def check_metadata(metadata: MLAPlanMetadata, page_size: int) -> Batch:
    """Reads the offsets and lengths on the host, since a GPU's kernels cannot report a bad one."""
    has_csr, has_dense = forms_of(metadata)
    if not has_dense:
        return _check_csr(metadata, page_size)
    dense = _check_dense(metadata, page_size)
    if has_csr:
        forms = (dense.compressed(page_size), _check_csr(metadata, page_size).compressed(page_size))
        for first, second in zip(forms[0].tensors(), forms[1].tensors(), strict=True):
            if first is not None and second is not None and not torch.equal(first, second):
                raise InvalidArgumentError("the metadata's two forms describe different batches")
    return dense
