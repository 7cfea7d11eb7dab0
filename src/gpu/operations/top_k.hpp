// An indexer's exact top-k on a GPU: a block for each query, in memory that does not grow with the
// context. The block appends a chunk of scored candidates to its list, reduces the list to the top
// k, and repeats. The list stays sorted by position.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/operations/collectives.hpp"
#include "gpu/operations/indexer_scores.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/kernels/token_setup.hpp"

namespace latentkv::detail::gpu {

struct KeyedCandidate {
  std::uint32_t radix_key;  ///< The score as an integer that sorts the same way.
  std::int32_t index;
};

/// NaN sorts with -infinity. A score is a sum that starts at +0, so it is never -0.
constexpr std::uint32_t radix_key_of(float score) {
  constexpr std::uint32_t kSign = 0x80000000;
  const auto bits = std::bit_cast<std::uint32_t>(is_nan(score) ? -kInfinity : score);
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// The sizes of the workspace, which holds two ping-pong lists for each block.
struct SelectionLists {
  int blocks;
  int chunk;  ///< Candidates that are scored between two reductions.
  std::int64_t capacity;

  static constexpr SelectionLists of(const SelectionShape& shape) {
    constexpr int kMaxBlocks = 512;
    constexpr int kMinChunk = 256;
    const int chunk = max(shape.top_candidates, kMinChunk);
    return {min(shape.max_query_tokens, kMaxBlocks), chunk,
            std::int64_t{shape.top_candidates} + chunk};
  }

  KeyedCandidate* take(Arena& arena) const {
    return arena.take<KeyedCandidate>(2 * capacity * blocks);
  }
};

template <class Gpu>
struct SelectionKernel {
  static constexpr int kThreads = 256;

  struct Shared {
    int warp_sums[kThreads / Gpu::kLanes];
    int above[kThreads];  ///< For each thread's part of the list: keys above the threshold.
    int tied[kThreads];   ///< Keys equal to the threshold.
  };

  SelectionArgs args;
  SelectionLists sizes;
  KeyedCandidate* lists;

  LATENTKV_DEVICE void operator()() const {
    for (int token = Gpu::block(); token < args.tokens; token += Gpu::blocks()) {
      Gpu::reload(*this).select(token);
      Gpu::barrier();  // The next token reuses the lists.
    }
  }

 private:
  static LATENTKV_DEVICE Shared& shared() {
    return *reinterpret_cast<Shared*>(Gpu::shared_memory());
  }

  LATENTKV_DEVICE void select(int token) const {
    TokenLocation location = locate_token(args.batch, token);
    location.visible = min(location.visible, args.shape.max_kv_length);
    const int candidates = location.visible / args.shape.pool;
    const bool must_choose = candidates > args.shape.top_candidates;
    const KeyedCandidate* const best =
        must_choose ? choose(token, location.sequence, candidates) : nullptr;
    Gpu::reload(*this).write_selection(token, location, best);
  }

  /// Returns the list of the top `top_candidates` candidates.
  LATENTKV_DEVICE const KeyedCandidate* choose(int token, int sequence, int candidates) const {
    KeyedCandidate* list = lists + 2 * sizes.capacity * Gpu::block();
    KeyedCandidate* spare = list + sizes.capacity;
    int length = 0;
    for (int first = 0, count = 0; first < candidates; first += count) {
      count = min(sizes.chunk, candidates - first);
      for (int offset = Gpu::thread(); offset < count; offset += kThreads) {
        const float score =
            Candidate<Gpu>(args, Gpu::reload(sequence), first + offset).score(Gpu::reload(token));
        const bool is_forced = Gpu::reload(args).shape.is_forced(first + offset, candidates);
        list[length + offset] = {radix_key_of(is_forced ? kInfinity : score), first + offset};
      }
      Gpu::barrier();
      length += count;
      if (length <= args.shape.top_candidates) continue;

      const std::uint32_t cutoff = Gpu::reload(*this).threshold(list, length);
      Gpu::reload(*this).keep_best(list, length, cutoff, spare);
      length = args.shape.top_candidates;
      KeyedCandidate* const emptied = list;
      list = spare;
      spare = emptied;
    }
    return list;
  }

  /// Radix select: finds a key that at least `top_candidates` entries reach and at most
  /// `top_candidates` exceed.
  LATENTKV_DEVICE std::uint32_t threshold(const KeyedCandidate* list, int length) const {
    std::uint32_t found = 0;
    for (std::uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      int not_below = 0;
      for (int entry = Gpu::thread(); entry < length; entry += kThreads) {
        if (list[entry].radix_key >= (found | bit)) ++not_below;
      }
      not_below = block_reduce_sum<Gpu, kThreads>(not_below, shared().warp_sums);
      if (not_below >= args.shape.top_candidates) found |= bit;
      if (not_below == args.shape.top_candidates) break;
    }
    return found;
  }

  /// Copies to `best`, in order, the entries above `cutoff` and then enough of the earliest ties.
  LATENTKV_DEVICE void keep_best(const KeyedCandidate* list, int length, std::uint32_t cutoff,
                                 KeyedCandidate* best) const {
    const int own = Gpu::reload(Gpu::thread());
    const int per_thread = ceil_div(length, kThreads);
    const int begin = min(own * per_thread, length);
    const int end = min(begin + per_thread, length);
    int above = 0;
    int tied = 0;
    for (int entry = begin; entry < end; ++entry) {
      if (list[entry].radix_key > cutoff) ++above;
      if (list[entry].radix_key == cutoff) ++tied;
    }
    Shared& counts = shared();
    counts.above[own] = above;
    counts.tied[own] = tied;
    Gpu::barrier();

    int tie_slots = args.shape.top_candidates;
    int above_before = 0;
    int tied_before = 0;
    for (int other = 0; begin < end && other * per_thread < length; ++other) {
      tie_slots -= counts.above[other];
      if (other < own) above_before += counts.above[other];
      if (other < own) tied_before += counts.tied[other];
    }
    int next = above_before + min(tied_before, tie_slots);
    for (int entry = begin; entry < end; ++entry) {
      const KeyedCandidate candidate = list[entry];
      const bool wins_tie = candidate.radix_key == cutoff && tied_before++ < tie_slots;
      if (candidate.radix_key > cutoff || wins_tie) best[next++] = candidate;
    }
    Gpu::barrier();
  }

  /// `best` is null if the query selects all its candidates.
  LATENTKV_DEVICE void write_selection(int token, TokenLocation location,
                                       const KeyedCandidate* best) const {
    const SelectionShape& shape = args.shape;
    const int pooled = location.visible - location.visible % shape.pool;
    const int chosen = best == nullptr ? pooled : shape.top_candidates * shape.pool;
    const int tail = shape.selects_tail ? location.visible - pooled : 0;
    std::int32_t* const selection = args.selection + std::int64_t{token} * shape.width;
    for (int entry = Gpu::thread(); entry < shape.width; entry += kThreads) {
      std::int64_t slot = -1;
      if (entry < chosen + tail) {
        int position = entry < chosen ? entry : pooled + entry - chosen;
        if (entry < chosen && best != nullptr) {
          position = best[entry / shape.pool].index * shape.pool + entry % shape.pool;
        }
        slot = slot_or_none(args.batch.page_table, args.keys, location.sequence, position);
      }
      selection[entry] = static_cast<std::int32_t>(slot);
    }
  }
};

inline std::size_t selection_bytes(const SelectionShape& shape) {
  Arena arena;
  SelectionLists::of(shape).take(arena);
  return arena.bytes();
}

template <class Api>
Status select_keys(const Device<Api>& device, const SelectionArgs& args,
                   std::span<std::byte> workspace, Stream stream) {
  using Kernel = SelectionKernel<typename Api::Gpu>;
  const SelectionLists sizes = SelectionLists::of(args.shape);
  Arena arena(workspace);
  const Kernel kernel{args, sizes, sizes.take(arena)};
  const int blocks = device.blocks_for(min(args.tokens, sizes.blocks));
  return device.launch(kernel, blocks, sizeof(typename Kernel::Shared), stream);
}

}  // namespace latentkv::detail::gpu
