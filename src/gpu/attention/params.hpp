// One attention call as the kernels see it: plain values and device addresses.
#pragma once

#include <cstdint>

#include "gpu/fast_divmod.hpp"
#include "gpu/primitives.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail::gpu {

/// The kernels keep logits and log-sum-exps in base 2.
inline constexpr float kLog2E = 1.44269504088896340736F;
inline constexpr float kLn2 = 0.69314718055994530942F;

enum Part { key_part, rope_part, value_part };

/// A cache, and the table that locates a query's keys in it.
struct KvCacheParams {
  CachePart parts[3];
  FastDivmod page_size;
  int num_pages;
  /// The page table's pages, a contiguous table's first slots, or the sparse slots.
  const std::int32_t* entries;
  int entries_per_row;  ///< The stride of KeyLookup::row.
  int first_key;        ///< The position of a row's first key; a multiple of the key tile.
  const std::int32_t* list_lengths;  ///< Of the sparse lists, or null.
};

struct AttentionParams {
  /// The extra cache's keys are numbered after the first cache's. Without an extra cache, the
  /// second repeats the first, with no entries and a `first_key` that no key reaches.
  KvCacheParams caches[2];

  int kv_heads;
  int group_size;  ///< Query heads for each KV head.
  int value_dim;
  float logit_scale;   ///< Turns a dot product into a logit.
  float output_scale;  ///< The values' scale, where it is applied in the epilogue.

  int sequences;
  const std::int32_t* query_offsets;
  const std::int32_t* kv_lengths;
  PageTableView::Kind table_kind;
  std::int64_t page_entries;
  const std::int32_t* page_offsets;
  FastDivmod keys_per_entry;  ///< Keys for each entry of the page table or sparse list.

  MaskKind mask;
  const KeyRange* ranges;
  const std::uint64_t* tree;  ///< A tree mask's bits, `MaskData::drafts`, or null.

  InputView query;
  InputView query_rope;
  OutputView output;
  OutputView lse;
  const float* sinks;

  /// Widths are the same in both caches.
  constexpr const CachePart& part(int index) const { return caches[0].parts[index]; }

  /// The cache of the key at `position`, which must be the same for the whole warp.
  template <class Gpu>
  LATENTKV_DEVICE const KvCacheParams& cache_at(int position) const {
    return caches[Gpu::uniform(position >= caches[1].first_key ? 1 : 0)];
  }
};

struct QueryRow {
  int token;
  int head;
};

/// A Q tile: query rows of one sequence that one block attends together. Rows run over the heads
/// that share a KV head, then over tokens. Under a sparse mask a tile has only one token.
struct QTile {
  int table_row;   ///< The sequence; in a compressed page table, its first entry; if sparse, the
                   ///< token.
  int token;       ///< The first row's token.
  int first_head;  ///< The first row's head, counted within its KV head's group.
  int rows;
  /// The union of the rows' visible keys. Every key in it has a page table entry.
  KeyRange keys;
  int causal_end;  ///< The end of the first token's keys under the causal mask.
  /// With draft bits, the position of the first draft key; without them, kMaxKvLength. Under a
  /// sparse mask, the number of keys in the first cache.
  int prefix;

  constexpr QueryRow row(int index, int kv_head, int group) const {
    return {token + (first_head + index) / group, kv_head * group + (first_head + index) % group};
  }
};

template <class Gpu>
LATENTKV_DEVICE KeyRange load_range(const KeyRange* range) {
  return {Gpu::load(&range->begin), Gpu::load(&range->end)};
}

/// Loads a struct with 16-byte accesses. Its size and address must be multiples of 16.
template <class Gpu, class Record>
LATENTKV_DEVICE Record load_struct(const Record* record) {
  struct {
    Vec16B vecs[sizeof(Record) / kVecBytes];
  } copy;
  LATENTKV_GPU_UNROLL
  for (std::size_t index = 0; index < sizeof(Record) / kVecBytes; ++index) {
    copy.vecs[index] = Gpu::load(reinterpret_cast<const Vec16B*>(record) + index);
  }
  return __builtin_bit_cast(Record, copy);
}

template <class Gpu, class Record>
LATENTKV_DEVICE void store_struct(Record* target, const Record& record) {
  struct Vecs {
    Vec16B vecs[sizeof(Record) / kVecBytes];
  };
  const auto copy = __builtin_bit_cast(Vecs, record);
  LATENTKV_GPU_UNROLL
  for (std::size_t index = 0; index < sizeof(Record) / kVecBytes; ++index) {
    Gpu::store(reinterpret_cast<Vec16B*>(target) + index, copy.vecs[index]);
  }
}

}  // namespace latentkv::detail::gpu
