// The definitions of WindowIndicesArgs' and CompressArgs' results, one token at a time, for the
// host and for GPUs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cache/checked_slot.hpp"
#include "latentkv/detail/kernels/online_softmax_pool.hpp"
#include "latentkv/detail/kernels/token_metadata.hpp"

namespace latentkv::detail {

template <class ThreadGroup>
LATENTKV_HOST_DEVICE void list_token_slots(const ThreadGroup& group, const WindowIndicesArgs& args,
                                           int token) {
  const TokenLocation place = locate_token(args.batch, token);
  const int rows = place.visible / args.tokens_per_row;
  const int length = rows < args.width ? rows : args.width;
  if (group.rank() == 0) args.lengths[token] = length;
  if (args.slots == nullptr) return;
  std::int32_t* const slots = args.slots + std::int64_t{token} * args.width;
  for (int index = group.rank(); index < length; index += group.size()) {
    slots[index] = static_cast<std::int32_t>(
        checked_slot(args.batch.page_table, args.cache, place.sequence, rows - length + index));
  }
}

/// One token of a CompressArgs. Holds a reference to them.
class TokenCompressor {
 public:
  LATENTKV_HOST_DEVICE TokenCompressor(const CompressArgs& args, int token)
      : args_(args), token_(token), place_(locate_token(args.batch, token)) {}

  LATENTKV_HOST_DEVICE void write_slots() const {
    const int length = place_.visible;
    args_.state_slots[token_] =
        length > 0 ? checked_slot(args_.state_table, args_.state, place_.sequence, length - 1) : -1;
    args_.entry_slots[token_] = completes_entry()
                                    ? checked_slot(args_.batch.page_table, args_.entries,
                                                   place_.sequence, length / args_.ratio - 1)
                                    : -1;
  }

  /// Pools up to `Columns` columns from `first`. Each column has its own online softmax over the
  /// entry's tokens and, with overlap, over those of the entry before.
  template <int Columns>
  LATENTKV_HOST_DEVICE void pool(const CompressorColumns& compressor, int first) const {
    const int count = compressor.width - first < Columns ? compressor.width - first : Columns;
    const int state_width = compressor.width * (args_.overlaps ? 2 : 1);
    const int ratio = args_.ratio;
    const int own_begin = place_.visible - ratio;
    const int begin = args_.overlaps && own_begin > 0 ? own_begin - ratio : own_begin;
    OnlineSoftmaxPool averages[Columns];
    for (int position = begin; completes_entry() && position < place_.visible; ++position) {
      const std::byte* const row = state_of(position);
      if (row == nullptr) continue;
      const int half = args_.overlaps && position >= own_begin ? compressor.width : 0;
      const float* const bias =
          compressor.position_bias + std::int64_t{position % ratio} * state_width;
      for (int index = 0; index < count; ++index) {
        const int column = half + first + index;
        const float logit = read_unaligned<float>(row, compressor.first + state_width + column);
        averages[index].add(logit + bias[column],
                            read_unaligned<float>(row, compressor.first + column));
      }
    }
    float* const pooled = compressor.pooled + std::int64_t{token_} * compressor.width + first;
    for (int index = 0; index < count; ++index) {
      pooled[index] = averages[index].result();
    }
  }

 private:
  constexpr bool completes_entry() const {
    return place_.visible > 0 && place_.visible % args_.ratio == 0;
  }

  /// Null if the position is before the step, and has no slot.
  LATENTKV_HOST_DEVICE const std::byte* state_of(int position) const {
    const CacheView& state = args_.state;
    const std::int64_t token = token_ - (place_.visible - 1 - position);
    if (token >= 0 && token >= args_.batch.query_offsets.data()[place_.sequence]) {
      return reinterpret_cast<const std::byte*>(args_.new_state + token * state.layout.key_dim());
    }
    const std::int64_t slot = checked_slot(args_.state_table, state, place_.sequence, position);
    return slot < 0 ? nullptr : state.key.at(slot / state.page_size, slot % state.page_size);
  }

  const CompressArgs& args_;
  int token_;
  TokenLocation place_;
};

}  // namespace latentkv::detail
