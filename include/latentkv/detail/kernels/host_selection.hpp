// An indexer's top-k selection on the host. Each chunk of keys is gathered, multiplied by the
// queries, and added to each query's heap.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "latentkv/attention/backend.hpp"
#include "latentkv/detail/kernels/top_k_heap.hpp"
#include "latentkv/detail/layer/workspace.hpp"

namespace latentkv::detail {

/// Pools `keys` [pools, pool_size, width], and writes each result over the pool's first key. Each
/// column has its own softmax over the pool of `logits` + `bias` [pool_size, width].
inline void pool_keys(const Rows& keys, const Rows& logits, const float* bias) {
  for (int pool = 0; pool < keys.tokens; ++pool) {
    for (int column = 0; column < keys.width; ++column) {
      const auto logit = [&](int member) {
        return logits.at(pool, member)[column] + bias[std::int64_t{member} * keys.width + column];
      };
      float row_max = logit(0);
      for (int member = 1; member < keys.heads; ++member) {
        row_max = std::max(row_max, logit(member));
      }
      float row_sum = 0;
      float acc = 0;
      for (int member = 0; member < keys.heads; ++member) {
        const float prob = std::exp(logit(member) - row_max);
        row_sum += prob;
        acc += prob * keys.at(pool, member)[column];
      }
      keys.at(pool)[column] = acc / row_sum;
    }
  }
}

/// scores[key] = the sum over heads of weights[head] * max(dots[token, head, key], 0).
inline void sum_relu_logits(const Rows& logits, int token, const float* weights, float* scores) {
  std::fill_n(scores, logits.width, 0.0F);
  for (int head = 0; head < logits.heads; ++head) {
    const float* const row = logits.at(token, head);
    const float weight = weights[head];
    for (int key = 0; key < logits.width; ++key) {
      scores[key] += weight * std::max(row[key], 0.0F);
    }
  }
}

/// Runs one selection. Holds references to its constructor's arguments.
class HostSelection {
 public:
  HostSelection(const Backend& backend, const SelectionArgs& args, Arena arena)
      : backend_(backend),
        args_(args),
        shape_(args.shape),
        chunk_(chunk_candidates(args.shape)),
        scratch_(partition(arena, args.shape)) {}

  static std::size_t workspace_bytes(const SelectionShape& shape) {
    Arena arena;
    partition(arena, shape);
    return arena.bytes();
  }

  Status run() const {
    const Batch& batch = args_.batch;
    for (int index = 0; index < batch.num_sequences(); ++index) {
      const Sequence sequence{args_.keys, slice_table(batch.page_table, index),
                              batch.query_offsets[index], batch.query_offsets[index + 1],
                              batch.kv_lengths[index]};
      if (sequence.first_token == sequence.end_token) continue;
      LATENTKV_TRY(rank_candidates(sequence));
      for (int token = sequence.first_token; token < sequence.end_token; ++token) {
        const std::size_t width = shape_.width;
        write_selection(sequence, token, {args_.selection + token * width, width});
      }
    }
    return {};
  }

 private:
  static constexpr int kChunkKeys = 256;
  static constexpr int kBlockQueries = 8;

  struct Sequence {
    const CacheView& cache;
    PageTableView table;
    int first_token;
    int end_token;
    int length;

    int visible_keys(int token) const { return std::max(length - (end_token - 1 - token), 0); }
    std::int64_t slot(int position) const { return table.slot(0, position, cache.page_size); }
  };

  struct Scratch {
    Rows chunk;           ///< [candidates of a chunk, keys of a candidate, row]
    Rows logits;          ///< [queries of a block, heads, candidates of a chunk]
    float* scores;        ///< [candidates of a chunk]
    std::int64_t* slots;  ///< [keys of a chunk]
    ScoredKey* top_k;     ///< [tokens, top_candidates]
  };

  static int chunk_candidates(const SelectionShape& shape) {
    return ceil_div(kChunkKeys, shape.pool);
  }

  static Scratch partition(Arena& arena, const SelectionShape& shape) {
    const int chunk = chunk_candidates(shape);
    return {take_rows(arena, chunk, chunk, shape.pool, shape.row_width()),
            take_rows(arena, kBlockQueries, kBlockQueries, shape.heads, chunk),
            arena.take<float>(chunk), arena.take<std::int64_t>(std::int64_t{chunk} * shape.pool),
            arena.take<ScoredKey>(std::int64_t{shape.max_query_tokens} * shape.top_candidates)};
  }

  /// A query with no more candidates than top-k selects them all, and needs no scores.
  bool needs_top_k(const Sequence& sequence, int token) const {
    return sequence.visible_keys(token) / shape_.pool > shape_.top_candidates;
  }

  TopKHeap heap_of(int token) const {
    return TopKHeap({scratch_.top_k + std::int64_t{token} * shape_.top_candidates,
                     static_cast<std::size_t>(shape_.top_candidates)});
  }

  Status rank_candidates(const Sequence& sequence) const {
    int token = sequence.first_token;
    while (token < sequence.end_token && !needs_top_k(sequence, token)) {
      ++token;
    }
    if (token == sequence.end_token) return {};
    for (int first = 0; first < sequence.length / shape_.pool; first += chunk_) {
      while (sequence.visible_keys(token) / shape_.pool <= first) {
        ++token;
      }
      LATENTKV_TRY(gather_chunk(sequence, first));
      for (int block = token; block < sequence.end_token; block += kBlockQueries) {
        LATENTKV_TRY(score_block(sequence, block, first));
      }
    }
    return {};
  }

  /// Pads the chunk to its full size with zeros, so that a score's bits do not depend on the
  /// sequence's length.
  Status gather_chunk(const Sequence& sequence, int first_candidate) const {
    const int keys = chunk_ * shape_.pool;
    const int first_key = first_candidate * shape_.pool;
    for (int key = 0; key < keys; ++key) {
      scratch_.slots[key] = key < sequence.length - first_key ? sequence.slot(first_key + key) : -1;
    }
    const Rows rows = Rows::dense(scratch_.chunk.data, keys, 1, scratch_.chunk.width);
    LATENTKV_TRY(backend_.gather_cache(
        sequence.cache, {scratch_.slots, static_cast<std::size_t>(keys)}, {.key = rows.output()}));
    if (!shape_.has_pool_logits) return {};
    const int width = shape_.head_dim;
    Rows pools = scratch_.chunk;
    pools.tokens = std::min(chunk_, sequence.length / shape_.pool - first_candidate);
    pool_keys(pools.columns(0, width), pools.columns(width, width), args_.pool_bias);
    return {};
  }

  /// Computes QK with `Backend::multiply`: the chunk's candidates are the weight matrix, and the
  /// queries' heads are the input rows.
  Status score_block(const Sequence& sequence, int first_token, int first_candidate) const {
    const int tokens = std::min(kBlockQueries, sequence.end_token - first_token);
    const int width = shape_.head_dim;
    const float* const queries = args_.queries + std::int64_t{first_token} * shape_.heads * width;
    LATENTKV_TRY(backend_.multiply(
        {.weights = {scratch_.chunk.data, DType::f32, scratch_.chunk.token_stride, chunk_, width},
         .input = InputView::dense(queries, DType::f32, 1, width),
         .output = OutputView::dense(scratch_.logits.data, DType::f32, 1, chunk_),
         .tokens = tokens * shape_.heads,
         .batch_invariant = args_.batch_invariant}));
    for (int token = first_token; token < first_token + tokens; ++token) {
      sum_relu_logits(scratch_.logits, token - first_token,
                      args_.head_weights + std::int64_t{token} * shape_.heads, scratch_.scores);
      const int visible = sequence.visible_keys(token) / shape_.pool;
      const int count = std::min(chunk_, visible - first_candidate);
      for (int offset = 0; offset < count; ++offset) {
        if (shape_.is_forced(first_candidate + offset, visible))
          scratch_.scores[offset] = kInfinity;
      }
      heap_of(token).offer(first_candidate, {scratch_.scores, static_cast<std::size_t>(count)});
    }
    return {};
  }

  void write_selection(const Sequence& sequence, int token,
                       std::span<std::int32_t> selection) const {
    auto next = selection.begin();
    const auto add_positions = [&](int begin, int end) {
      for (int position = begin; position < end; ++position) {
        *next++ = static_cast<std::int32_t>(sequence.slot(position));
      }
    };
    const int visible = sequence.visible_keys(token);
    const int pooled = visible - visible % shape_.pool;
    if (needs_top_k(sequence, token)) {
      const TopKHeap top_k = heap_of(token);
      for (const ScoredKey candidate : top_k.finish()) {
        add_positions(candidate.index * shape_.pool, (candidate.index + 1) * shape_.pool);
      }
    } else {
      add_positions(0, pooled);
    }
    if (shape_.selects_tail) add_positions(pooled, visible);
    std::fill(next, selection.end(), -1);
  }

  const Backend& backend_;
  const SelectionArgs& args_;
  const SelectionShape& shape_;
  int chunk_;  ///< Candidates that are scored at once.
  Scratch scratch_;
};

}  // namespace latentkv::detail
