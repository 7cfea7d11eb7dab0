// An indexer's exact top-k on a GPU, in memory that does not grow with the context.
//
// A block takes one split of one query's candidates: with few queries, there are enough splits to
// fill the chip. It appends a chunk of scored candidates to its list, reduces the list to the top
// k, and repeats. Further launches merge the splits' lists, as a tree. Lists stay sorted by
// position.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "gpu/operations/indexer_scores.hpp"
#include "gpu/operations/radix_select.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/kernels/token_metadata.hpp"

namespace latentkv::detail::gpu {

/// The workspace of a selection.
struct TopKWorkspace {
  static constexpr int kMaxBlocks = 512;
  static constexpr int kMinChunkSize = 256;
  /// The lists that one block merges. Two rounds merge all blocks' lists.
  static constexpr int kFanIn = 24;

  int blocks;
  int chunk_size;  ///< Candidates that are scored between two reductions.
  std::int64_t capacity;
  RadixEntry* lists;       ///< [blocks, 2, capacity]: ping-pong lists.
  RadixEntry* results[2];  ///< [tokens, splits, top_candidates], before and after a merge.

  /// The most splits that a query's candidates are worth.
  static constexpr int max_splits(const TopKShape& shape) {
    const int candidates = shape.max_kv_length / shape.tokens_per_key / shape.pool;
    return max(candidates / kMinChunkSize, 1);
  }

  static TopKWorkspace take(const TopKShape& shape, Arena& arena) {
    const int chunk_size = max(shape.top_candidates, kMinChunkSize);
    const std::int64_t capacity = std::int64_t{shape.top_candidates} + chunk_size;
    const std::int64_t blocks =
        min<std::int64_t>(std::int64_t{shape.max_query_tokens} * max_splits(shape), kMaxBlocks);
    return {static_cast<int>(blocks),
            chunk_size,
            capacity,
            arena.take<RadixEntry>(2 * capacity * blocks),
            {arena.take<RadixEntry>(blocks * shape.top_candidates),
             arena.take<RadixEntry>(blocks * shape.top_candidates)}};
  }
};

/// What one query sees, and how its selection is written.
template <class Gpu>
struct TopKQuery {
  int token;
  int sequence;
  int candidates;  ///< The visible ones.
  int end;         ///< One past the last visible candidate.

  static LATENTKV_DEVICE TopKQuery of(const TopKArgs& args, int token) {
    const VisibleKeys keys = keys_of(args, token);
    return {token, locate_token(args.batch, token).sequence, keys.count() / args.shape.pool,
            keys.end() / args.shape.pool};
  }

  /// Recomputed at each use, to save registers.
  static LATENTKV_DEVICE VisibleKeys keys_of(const TopKArgs& args, int token) {
    TokenLocation location = locate_token(args.batch, token);
    location.visible = min(location.visible, args.shape.max_kv_length);
    VisibleKeys keys = keys_of_token(args.batch, args.drafts, token, location);
    keys.prefix /= args.shape.tokens_per_key;
    return keys;
  }

  /// If not, the query selects all its candidates.
  constexpr bool needs_top_k(const TopKShape& shape) const {
    return candidates > shape.top_candidates;
  }

  /// `best` is read only if the query `needs_top_k`.
  LATENTKV_DEVICE void write(const TopKArgs& args, const RadixEntry* best, int threads) const {
    const TopKShape& shape = args.shape;
    const int pooled = candidates * shape.pool;
    const int chosen = min(candidates, shape.top_candidates) * shape.pool;
    const VisibleKeys keys = keys_of(args, token);
    const int tail = shape.selects_tail ? keys.count() - pooled : 0;
    std::int32_t* const selection = args.selection + std::int64_t{token} * shape.width;
    for (int entry = Gpu::thread(); entry < shape.width; entry += threads) {
      std::int64_t slot = -1;
      if (entry < chosen + tail) {
        int position = keys.key(entry < chosen ? entry : pooled + entry - chosen);
        if (entry < chosen && needs_top_k(shape)) {
          position = best[entry / shape.pool].index * shape.pool + entry % shape.pool;
        }
        if (keys.contains(position)) {
          slot = checked_slot(args.batch.page_table, args.keys, sequence, position);
        }
      }
      selection[entry] = static_cast<std::int32_t>(slot);
    }
  }
};

/// Scores the candidates. With one split it writes the selections, and otherwise `results[0]`.
template <class Gpu>
struct TopKKernel {
  using Tile = ScoreTile<Gpu>;
  static constexpr int kThreads = Tile::kThreads;
  using Select = RadixSelect<Gpu, kThreads>;

  struct Shared {
    typename Tile::Shared tile;
    typename Select::Shared select;
  };

  TopKArgs args;
  TopKWorkspace memory;
  int splits;

  LATENTKV_DEVICE void operator()() const {
    for (int item = Gpu::block(); item < args.tokens * splits; item += Gpu::blocks()) {
      Gpu::reload(*this).select(item);
      Gpu::barrier();  // The next item reuses the lists.
    }
  }

 private:
  using Query = TopKQuery<Gpu>;

  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }

  LATENTKV_DEVICE void select(int item) const {
    const Query query = Query::of(args, item / splits);
    const RadixEntry* best = nullptr;
    int length = 0;
    if (query.needs_top_k(args.shape)) {
      const int per_split =
          max(round_up(ceil_div(query.end, splits), Tile::kSize), TopKWorkspace::kMinChunkSize);
      const std::int64_t begin = std::int64_t{item % splits} * per_split;
      const auto end = static_cast<int>(min<std::int64_t>(begin + per_split, query.end));
      best = choose(query, static_cast<int>(min<std::int64_t>(begin, end)), end, length);
    }
    Gpu::reload(*this).finish(item, query, best, length);
  }

  /// Returns the list of the top candidates in [begin, end), and sets its `length`.
  LATENTKV_DEVICE const RadixEntry* choose(const Query& query, int begin, int end,
                                           int& length) const {
    RadixEntry* list = memory.lists + 2 * memory.capacity * Gpu::block();
    RadixEntry* spare = list + memory.capacity;
    for (int first = begin, count = 0; first < end; first += count) {
      count = min(Gpu::reload(*this).memory.chunk_size, end - first);
      for (int offset = 0; offset < count; offset += Tile::kSize) {
        append(query, first + offset, min(Tile::kSize, count - offset), list + length + offset);
      }
      Gpu::barrier();
      length += count;
      const int top_k = Gpu::reload(args).shape.top_candidates;
      if (length <= top_k) continue;

      Select::select_top_k(list, length, top_k, spare, shared().select);
      length = top_k;
      RadixEntry* const emptied = list;
      list = spare;
      spare = emptied;
    }
    return list;
  }

  LATENTKV_DEVICE void append(const Query& query, int first, int count, RadixEntry* entries) const {
    const Float4 scores = Tile::scores(args, Gpu::reload(query.token), Gpu::reload(query.sequence),
                                       first, count, shared().tile);
    if (Gpu::thread() % Tile::kHeadLanes != 0) return;
    const VisibleKeys keys = Query::keys_of(Gpu::reload(args), query.token);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Tile::kPerThread; ++index) {
      const int offset = Tile::first_candidate() + index;
      if (offset >= count) continue;
      const bool is_forced =
          Gpu::reload(args).shape.is_forced(keys.position_id(first + offset), query.candidates);
      const float score = is_forced ? kInfinity : scores[index];
      entries[offset] = {radix_key_of(keys.contains(first + offset) ? score : -kInfinity),
                         first + offset};
    }
  }

  LATENTKV_DEVICE void finish(int item, const Query& query, const RadixEntry* best,
                              int length) const {
    if (splits == 1) return query.write(args, best, kThreads);
    if (!query.needs_top_k(args.shape)) return;
    RadixEntry* const result = memory.results[0] + std::int64_t{item} * args.shape.top_candidates;
    for (int entry = Gpu::thread(); entry < args.shape.top_candidates; entry += kThreads) {
      result[entry] = entry < length ? best[entry] : RadixEntry{};
    }
  }
};

/// One round of the merge, with a block for each merged list. The last round writes the selections.
template <class Gpu>
struct TopKMergeKernel {
  static constexpr int kThreads = 256;
  using Select = RadixSelect<Gpu, kThreads>;
  using Shared = typename Select::Shared;

  TopKArgs args;
  const RadixEntry* lists;  ///< [tokens, splits, top_candidates]
  RadixEntry* merged;       ///< [tokens, merged_splits(), top_candidates]
  int splits;

  constexpr int merged_splits() const { return ceil_div(splits, TopKWorkspace::kFanIn); }

  LATENTKV_DEVICE void operator()() const {
    const auto query = TopKQuery<Gpu>::of(args, Gpu::block() / merged_splits());
    const std::int64_t top_k = args.shape.top_candidates;
    RadixEntry* const best = merged + Gpu::block() * top_k;
    if (query.needs_top_k(args.shape)) {
      const int first = Gpu::block() % merged_splits() * TopKWorkspace::kFanIn;
      const int count = min(TopKWorkspace::kFanIn, splits - first);
      Select::select_top_k(lists + (query.token * splits + first) * top_k,
                           count * args.shape.top_candidates, args.shape.top_candidates, best,
                           *reinterpret_cast<Shared*>(Gpu::shared_memory()));
    }
    if (merged_splits() == 1) query.write(Gpu::reload(args), best, kThreads);
  }
};

inline std::size_t top_k_workspace_bytes(const TopKShape& shape) {
  Arena arena;
  TopKWorkspace::take(shape, arena);
  return arena.bytes();
}

template <class Api>
Status indexer_top_k(const Device<Api>& device, const TopKArgs& args,
                     std::span<std::byte> workspace, Stream stream) {
  using Kernel = TopKKernel<typename Api::Gpu>;
  using MergeKernel = TopKMergeKernel<typename Api::Gpu>;
  constexpr int kBlocksPerMultiprocessor = 4;
  if (args.tokens == 0) return {};
  Arena arena(workspace);
  TopKWorkspace memory = TopKWorkspace::take(args.shape, arena);
  const int blocks = min(memory.blocks, device.chip().multiprocessors * kBlocksPerMultiprocessor);
  // A merged list's length must fit an int.
  const bool can_merge = args.shape.top_candidates <= kMaxKvLength / TopKWorkspace::kFanIn;
  int splits =
      min(max(blocks / args.tokens, 1), can_merge ? TopKWorkspace::max_splits(args.shape) : 1);
  LATENTKV_TRY(device.launch(Kernel{args, memory, splits}, min(args.tokens * splits, blocks),
                             sizeof(typename Kernel::Shared), stream));
  while (splits > 1) {
    const MergeKernel merge{args, memory.results[0], memory.results[1], splits};
    splits = merge.merged_splits();
    LATENTKV_TRY(
        device.launch(merge, args.tokens * splits, sizeof(typename MergeKernel::Shared), stream));
    std::swap(memory.results[0], memory.results[1]);
  }
  return {};
}

}  // namespace latentkv::detail::gpu
