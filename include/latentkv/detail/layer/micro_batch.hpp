// Cuts a batch in host memory into micro-batches, so that workspaces need not grow with the batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/attention/problem.hpp"
#include "latentkv/detail/attention/drafts.hpp"
#include "latentkv/detail/attention/sparse_indices.hpp"
#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail {

/// The tokens in a micro-batch of about `rows` rows of one token and head.
constexpr int micro_batch_tokens(int rows, int heads, int max_query_tokens) {
  constexpr int kMinTokens = 4 * kMaxDraftTokens;
  constexpr int kMaxTokens = 4096;
  return std::min(std::clamp(rows / heads, kMinTokens, kMaxTokens), max_query_tokens);
}

/// Tokens [first_token, end_token) of a batch, which lie in sequences [first, end).
struct MicroBatch {
  int first = 0;
  int end = 0;
  int first_token = 0;
  int end_token = 0;

  int tokens() const { return end_token - first_token; }

  /// An empty micro-batch at the start of `sequence`, for `next`.
  static MicroBatch before(const Batch& batch, int sequence) {
    return {sequence, sequence, batch.query_offsets[sequence], batch.query_offsets[sequence]};
  }

  /// The following `max_tokens` tokens at most, within the sequences before `end_sequence`. Empty
  /// at their end. No piece of a cut sequence is so short that draft bits would apply to it.
  MicroBatch next(const Batch& batch, int end_sequence, int max_tokens) const {
    const std::span<const std::int32_t> offsets = batch.query_offsets;
    const int sequence = offsets[end] > end_token ? end - 1 : end;
    MicroBatch micro{sequence, sequence, end_token, end_token};
    while (micro.end < end_sequence && offsets[micro.end + 1] - micro.first_token <= max_tokens) {
      micro.end_token = offsets[++micro.end];
    }
    if (micro.end == end_sequence) return micro;
    const int cut =
        std::min(micro.first_token + max_tokens, offsets[micro.end + 1] - kMaxDraftTokens - 1);
    if (cut - micro.end_token <= kMaxDraftTokens) return micro;
    return {micro.first, micro.end + 1, micro.first_token, cut};
  }
};

/// The arrays that a micro-batch's batch points to.
struct MicroBatchArrays {
  std::int32_t* offsets = nullptr;  ///< [sequences + 1]
  std::int32_t* lengths = nullptr;  ///< [sequences]

  static MicroBatchArrays take(Arena& arena, int max_sequences) {
    return {arena.take<std::int32_t>(std::int64_t{max_sequences} + 1),
            arena.take<std::int32_t>(max_sequences)};
  }

  /// Makes the batch and mask of `args` those of `micro`, with its tokens numbered from 0.
  void narrow(AttentionArgs& args, MaskKind mask, const MicroBatch& micro) const {
    const Batch whole = args.batch;
    const std::size_t count = micro.end - micro.first;
    const int token = micro.first_token;
    for (std::size_t index = 0; index <= count; ++index) {
      offsets[index] =
          std::clamp(whole.query_offsets[micro.first + index], token, micro.end_token) - token;
    }
    args.batch.query_offsets = {offsets, count + 1};
    MaskData& data = args.mask;
    if (mask == MaskKind::sparse) {
      data = SparseIndices::first(args).from(token).as_mask();
      return;
    }
    std::copy_n(whole.kv_lengths.begin() + micro.first, count, lengths);
    if (mask == MaskKind::causal) {
      const int later_tokens = whole.query_offsets[micro.end] - micro.end_token;
      lengths[count - 1] = std::max(lengths[count - 1] - later_tokens, 0);
    }
    args.batch.kv_lengths = {lengths, count};
    args.batch.page_table = slice_table(whole.page_table, micro.first);
    if (mask == MaskKind::ranges) data.ranges = data.ranges.subspan(token);
    if (mask == MaskKind::tree) data.tree = data.tree.subspan(token);
    if (accepts_draft_mask(mask) && !data.drafts.empty()) data.drafts = data.drafts.subspan(token);
  }
};

/// `args` with its queries and outputs starting at `token`.
inline AttentionArgs from_token(AttentionArgs args, int token) {
  args.query = args.query.from(token);
  args.query_rope = args.query_rope.from(token);
  args.output = args.output.from(token);
  args.lse = args.lse.from(token);
  return args;
}

}  // namespace latentkv::detail
