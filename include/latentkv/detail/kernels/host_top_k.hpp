// An indexer's top-k selection on the host, in memory that does not grow with the context.
//
// A work item is a range of query tokens and one split of their candidates. It dequantises each
// tile of candidates once, scores it for all those tokens, and adds the scores to a heap for each
// token and split. The splits' heaps are then merged.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "latentkv/core/executor.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/kernels/indexer_ops.hpp"
#include "latentkv/detail/kernels/online_softmax_pool.hpp"
#include "latentkv/detail/kernels/token_metadata.hpp"
#include "latentkv/detail/kernels/top_k_heap.hpp"

namespace latentkv::detail {

/// Runs one selection. Holds references to its constructor's arguments.
class HostTopK {
 public:
  HostTopK(const IndexerOps& arithmetic, const Executor& executor, const TopKArgs& args,
           Arena arena)
      : arithmetic_(arithmetic),
        executor_(executor),
        args_(args),
        shape_(args.shape),
        sizes_(args.shape),
        workers_(count_workers()),
        splits_(std::clamp(kItemsPerWorker * workers_ / std::max(args.tokens, 1), 1, workers_)),
        memory_(partition(arena, args.shape, executor.workers)) {}

  static std::size_t workspace_bytes(const TopKShape& shape, int workers) {
    Arena arena;
    partition(arena, shape, workers);
    return arena.bytes();
  }

  void run() const {
    const int tokens = args_.tokens;
    const int ranges = workers_ == 1 ? 1 : std::min(tokens, kItemsPerWorker * workers_ / splits_);
    for_each(tokens, [&](int /*worker*/, int token) { start(token); });
    for_each(ranges * splits_, [&](int worker, int item) {
      // Later tokens see more keys, so they go first.
      const std::int64_t range = ranges - 1 - item / splits_;
      scan(worker, static_cast<int>(tokens * range / ranges),
           static_cast<int>(tokens * (range + 1) / ranges), item % splits_);
    });
    for_each(tokens, [&](int /*worker*/, int token) { write_selection(token); });
  }

 private:
  static constexpr int kTileKeys = 96;
  /// Workers take items in turn, which evens out sequences of different lengths.
  static constexpr int kItemsPerWorker = 4;

  struct Sizes {
    explicit Sizes(const TopKShape& shape)
        : tile(round_up(ceil_div(kTileKeys, shape.pool), kCandidateMultiple)),
          tile_keys(std::int64_t{tile} * shape.pool),
          row_stride(round_up(shape.row_width(), kKeyRowMultiple)),
          padded_heads(round_up(shape.heads, kHeadGroup)),
          query_floats(padded_heads * (shape.head_dim + 1)) {}

    int tile;  ///< Candidates that are scored at once.
    std::int64_t tile_keys;
    std::int64_t row_stride;
    std::int64_t padded_heads;
    std::int64_t query_floats;  ///< A token's head weights, and then its packed queries.
  };

  struct Memory {
    float* queries;          ///< [tokens, query_floats]
    ScoredKey* heaps;        ///< [tokens, splits, top_candidates]
    float* rows;             ///< [workers, tile_keys, row_stride]
    float* scores;           ///< [workers, padded tile]
    PartAddress* addresses;  ///< [workers, 2, tile_keys]: of this tile's keys and the next one's.
  };

  /// Query tokens [first, end) of one sequence.
  struct Queries {
    int sequence;
    int first;
    int end;
  };

  static Memory partition(Arena& arena, const TopKShape& shape, int workers) {
    const Sizes sizes(shape);
    const std::int64_t heaps = std::max(shape.max_query_tokens, kItemsPerWorker * workers);
    return {arena.take<float>(shape.max_query_tokens * sizes.query_floats),
            arena.take<ScoredKey>(heaps * shape.top_candidates),
            arena.take<float>(workers * sizes.tile_keys * sizes.row_stride),
            arena.take<float>(workers * round_up<std::int64_t>(sizes.tile, kHeadGroup)),
            arena.take<PartAddress>(workers * sizes.tile_keys * 2)};
  }

  int count_workers() const {
    constexpr double kMultiplyAddsPerWorker = 5e5;
    double candidates = 0;
    for (int token = 0; token < args_.tokens; ++token) {
      if (needs_top_k(token)) candidates += visible_candidates(token);
    }
    const double workers = candidates * shape_.heads * shape_.head_dim / kMultiplyAddsPerWorker;
    return static_cast<int>(std::clamp<double>(workers, 1, executor_.workers));
  }

  /// Calls visit(worker, index) for each index below `count`.
  template <class Visit>
  void for_each(int count, const Visit& visit) const {
    const int workers = std::min(workers_, count);
    std::atomic<int> next = workers;
    for_each_worker(executor_, workers, [&](int worker) {
      for (int index = worker; index < count; index = next.fetch_add(1)) {
        visit(worker, index);
      }
    });
  }

  VisibleKeys keys_of(int token) const {
    VisibleKeys keys =
        keys_of_token(args_.batch, args_.drafts, token, locate_token(args_.batch, token));
    keys.prefix /= shape_.tokens_per_key;
    return keys;
  }
  int visible_candidates(int token) const { return keys_of(token).count() / shape_.pool; }
  /// A query with no more candidates than top-k selects them all, and needs no scores.
  bool needs_top_k(int token) const { return visible_candidates(token) > shape_.top_candidates; }

  std::int64_t slot(int sequence, int position) const {
    return args_.batch.page_table.slot(sequence, position, args_.keys.page_size);
  }

  TopKHeap heap_of(std::int64_t token, int split) const {
    return TopKHeap({memory_.heaps + (token * splits_ + split) * shape_.top_candidates,
                     static_cast<std::size_t>(shape_.top_candidates)});
  }

  /// Packs the token's queries, and clears its heaps.
  void start(int token) const {
    if (!needs_top_k(token)) return;
    float* const weights = memory_.queries + token * sizes_.query_floats;
    const std::int64_t first_head = std::int64_t{token} * shape_.heads;
    for (std::int64_t head = 0; head < sizes_.padded_heads; ++head) {
      const bool exists = head < shape_.heads;
      weights[head] = exists ? args_.head_weights[first_head + head] : 0;
      float* const lane = weights + sizes_.padded_heads +
                          head / kHeadGroup * kHeadGroup * shape_.head_dim + head % kHeadGroup;
      const std::int64_t query = (first_head + head) * shape_.head_dim;
      for (std::int64_t column = 0; column < shape_.head_dim; ++column) {
        lane[column * kHeadGroup] = exists ? args_.queries[query + column] : 0;
      }
    }
    for (int split = 0; split < splits_; ++split) {
      heap_of(token, split).clear();
    }
  }

  void scan(int worker, int first_token, int end_token, int split) const {
    for (int token = first_token; token < end_token;) {
      const int sequence = locate_token(args_.batch, token).sequence;
      const int end = std::min(end_token, args_.batch.query_offsets[sequence + 1]);
      while (token < end && !needs_top_k(token)) {
        ++token;
      }
      if (token < end) scan(worker, {sequence, token, end}, split);
      token = end;
    }
  }

  void scan(int worker, const Queries& queries, int split) const {
    const int length = args_.batch.kv_lengths[queries.sequence];
    const std::int64_t candidates =
        args_.drafts == nullptr || count_queries(args_.batch, queries.sequence) > kMaxDraftTokens
            ? visible_candidates(queries.end - 1)
            : length;
    const auto begin = static_cast<int>(candidates * split / splits_);
    const auto end = static_cast<int>(candidates * (split + 1) / splits_);
    PartAddress* addresses = memory_.addresses + worker * sizes_.tile_keys * 2;
    PartAddress* spare = addresses + sizes_.tile_keys;
    float* const rows = memory_.rows + worker * sizes_.tile_keys * sizes_.row_stride;

    std::span<const PartAddress> next = locate_tile(queries.sequence, begin, end, addresses);
    for (int first = begin; first < end; first += sizes_.tile) {
      arithmetic_.load_keys(CachePart::key(args_.keys), next, rows, sizes_.row_stride);
      const int count = std::min(sizes_.tile, end - first);
      if (shape_.has_pool_logits) pool_keys(rows, count);
      std::swap(addresses, spare);
      next = locate_tile(queries.sequence, first + count, end, addresses);
      for (int token = queries.first; token < queries.end; ++token) {
        const bool prefetches = token == queries.end - 1;
        score(worker, token, split, rows, {first, first + count},
              next.first(prefetches ? next.size() : 0));
      }
    }
  }

  /// Finds the keys of the tile of candidates that starts at `first`, and stops at `end`.
  std::span<const PartAddress> locate_tile(int sequence, int first, int end,
                                           PartAddress* addresses) const {
    const CachePart part = CachePart::key(args_.keys);
    const int page_size = args_.keys.page_size;
    const int keys = std::min(sizes_.tile, end - first) * shape_.pool;
    for (int key = 0; key < keys;) {
      const std::int64_t first_slot = slot(sequence, first * shape_.pool + key);
      const std::int64_t page = first_slot / page_size;
      for (std::int64_t token = first_slot % page_size; token < page_size && key < keys; ++token) {
        addresses[key++] = part.in_page(page, token, 0);
      }
    }
    return {addresses, static_cast<std::size_t>(keys)};
  }

  /// Writes each pool's average over its first key. Each column has its own softmax over the pool.
  void pool_keys(float* rows, int pools) const {
    const std::int64_t width = shape_.head_dim;
    for (int pool = 0; pool < pools; ++pool, rows += shape_.pool * sizes_.row_stride) {
      for (int column = 0; column < width; ++column) {
        OnlineSoftmaxPool average;
        for (int member = 0; member < shape_.pool; ++member) {
          const float* const row = rows + member * sizes_.row_stride;
          average.add(row[width + column] + args_.pool_bias[member * width + column], row[column]);
        }
        rows[column] = average.result();
      }
    }
  }

  void score(int worker, int token, int split, const float* rows, KeyRange tile,
             std::span<const PartAddress> next) const {
    const VisibleKeys keys = keys_of(token);
    const int visible = keys.count() / shape_.pool;
    const int count = std::min(tile.end, keys.end() / shape_.pool) - tile.begin;
    if (count <= 0 || visible <= shape_.top_candidates) return;
    const float* const weights = memory_.queries + token * sizes_.query_floats;
    float* const scores = memory_.scores + worker * round_up<std::int64_t>(sizes_.tile, kHeadGroup);
    arithmetic_.score_keys({.queries = weights + sizes_.padded_heads,
                            .head_weights = weights,
                            .heads = shape_.heads,
                            .head_dim = shape_.head_dim,
                            .keys = rows,
                            .key_stride = shape_.pool * sizes_.row_stride,
                            .candidates = count,
                            .scores = scores,
                            .next = next,
                            .next_bytes = args_.keys.layout.key_bytes()});
    for (int offset = 0; offset < count; ++offset) {
      const int candidate = tile.begin + offset;
      if (shape_.is_forced(keys.position_id(candidate), visible)) scores[offset] = kInfinity;
      if (!keys.contains(candidate)) scores[offset] = -kInfinity;
    }
    heap_of(token, split).push(tile.begin, {scores, static_cast<std::size_t>(count)});
  }

  void write_selection(int token) const {
    const int sequence = locate_token(args_.batch, token).sequence;
    std::int32_t* next = args_.selection + std::int64_t{token} * shape_.width;
    std::int32_t* const end_of_list = next + shape_.width;
    const VisibleKeys keys = keys_of(token);
    const auto add_positions = [&](int begin, int end) {
      for (int position = begin; position < end; ++position) {
        if (keys.contains(position)) *next++ = static_cast<std::int32_t>(slot(sequence, position));
      }
    };
    const int visible = keys.end();
    const int pooled = visible - visible % shape_.pool;
    if (needs_top_k(token)) {
      const TopKHeap top_k = heap_of(token, 0);
      for (int split = 1; split < splits_; ++split) {
        top_k.merge(heap_of(token, split));
      }
      for (const ScoredKey candidate : top_k.finish()) {
        add_positions(candidate.index * shape_.pool, (candidate.index + 1) * shape_.pool);
      }
    } else {
      add_positions(0, pooled);
    }
    if (shape_.selects_tail) add_positions(pooled, visible);
    std::fill(next, end_of_list, -1);
  }

  const IndexerOps& arithmetic_;
  const Executor& executor_;
  const TopKArgs& args_;
  const TopKShape& shape_;
  Sizes sizes_;
  int workers_;
  int splits_;  ///< Of each token's candidates.
  Memory memory_;
};

}  // namespace latentkv::detail
