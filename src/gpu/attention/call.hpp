// One attention call as the kernels see it: plain values and device addresses.
#pragma once

#include <cstdint>

#include "gpu/divisor.hpp"
#include "gpu/primitives.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail::gpu {

/// The kernels take logits, and keep log-sum-exps, in base 2.
inline constexpr float kLog2E = 1.44269504088896340736F;
inline constexpr float kLn2 = 0.69314718055994530942F;

enum Part { key_part, rope_part, value_part };

struct Call {
  CachePart parts[3];
  Divisor page_size;
  int num_pages;

  int kv_heads;
  int group;  ///< Query heads for each KV head.
  int value_dim;
  float logit_scale;   ///< Turns a dot product into a logit.
  float output_scale;  ///< A factor of the values that the kernel leaves until the end.

  int sequences;
  const std::int32_t* query_offsets;
  const std::int32_t* kv_lengths;
  PageTableView::Kind table_kind;
  const std::int32_t* pages;
  std::int64_t page_entries;
  const std::int32_t* page_offsets;
  Divisor keys_per_entry;  ///< Of the page table, or of the list of sparse slots.
  int pages_per_row;

  MaskKind mask;
  const KeyRange* ranges;
  const std::uint64_t* tree;
  const std::int32_t* sparse_slots;
  int sparse_width;

  InputView query;
  InputView query_rope;
  OutputView output;
  OutputView lse;
  const float* sinks;
};

struct QueryRow {
  int token;
  int head;
};

/// Query rows of one sequence that are attended together. Rows run over the heads that share a KV
/// head, then over tokens; under a sparse mask a tile keeps to one token.
struct RowTile {
  int table_row;  ///< The sequence; in a compressed page table, its first entry.
  int token;      ///< Of the first row.
  int member;     ///< The first row's place among the heads of its KV head.
  int rows;
  /// Holds every key that a row sees; each has an entry in the page table.
  KeyRange keys;
  int causal_end;  ///< Where the keys end that the first token sees under the causal mask.
  int prefix;      ///< The sequence's keys before its queries' own.

  constexpr QueryRow row(int index, int kv_head, int group) const {
    return {token + (member + index) / group, kv_head * group + (member + index) % group};
  }
};

template <class Gpu>
LATENTKV_DEVICE KeyRange load_range(const KeyRange* range) {
  return {Gpu::load(&range->begin), Gpu::load(&range->end)};
}

/// Loads a struct of 16-byte units, aligned to them.
template <class Gpu, class Record>
LATENTKV_DEVICE Record load_record(const Record* record) {
  struct {
    Unit units[sizeof(Record) / kUnitBytes];
  } copy;
  LATENTKV_GPU_UNROLL
  for (std::size_t index = 0; index < sizeof(Record) / kUnitBytes; ++index) {
    copy.units[index] = Gpu::load(reinterpret_cast<const Unit*>(record) + index);
  }
  return __builtin_bit_cast(Record, copy);
}

template <class Gpu, class Record>
LATENTKV_DEVICE void store_record(Record* target, const Record& record) {
  struct Units {
    Unit units[sizeof(Record) / kUnitBytes];
  };
  const auto copy = __builtin_bit_cast(Units, record);
  LATENTKV_GPU_UNROLL
  for (std::size_t index = 0; index < sizeof(Record) / kUnitBytes; ++index) {
    Gpu::store(reinterpret_cast<Unit*>(target) + index, copy.units[index]);
  }
}

}  // namespace latentkv::detail::gpu
