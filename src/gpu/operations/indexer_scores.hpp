// An indexer's scores on a GPU. One thread scores one candidate, for all heads.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "gpu/primitives.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::detail::gpu {

/// The slot of a sequence's `position`, or -1 if the table gives it none inside the cache.
constexpr std::int64_t slot_or_none(const PageTableView& table, const CacheView& cache,
                                    int sequence, int position) {
  const std::int32_t* const offsets = table.offsets().data();
  std::int64_t slot = -1;
  if (table.kind() == PageTableView::Kind::contiguous) {
    slot = std::int64_t{offsets[sequence]} + position;
  } else {
    const bool is_padded = table.kind() == PageTableView::Kind::padded;
    const std::int64_t first = first_entry(table, sequence);
    const std::int64_t end = is_padded ? first + table.row_stride() : offsets[sequence + 1];
    const std::int64_t entry = first + position / cache.page_size;
    const auto entries = static_cast<std::int64_t>(table.pages().size());
    if (entry < 0 || entry >= min(end, entries)) return -1;
    slot = std::int64_t{table.pages().data()[entry]} * cache.page_size + position % cache.page_size;
  }
  return slot >= 0 && slot < cache.num_slots() ? slot : -1;
}

/// One candidate of one sequence. A key without a slot reads as zeros.
template <class Gpu>
class Candidate {
 public:
  LATENTKV_DEVICE Candidate(const SelectionArgs& args, int sequence, int index)
      : args_(args),
        sequence_(sequence),
        first_position_(index * args.shape.pool),
        first_row_(row_of(0)) {}

  LATENTKV_DEVICE float score(int token) const {
    // Each key value is dequantised once for this many heads.
    constexpr int kHeadsPerIter = 16;
    float score = 0;
    for (int first = 0; first < args().shape.heads; first += kHeadsPerIter) {
      const std::int64_t first_row = std::int64_t{token} * args().shape.heads + first;
      float dots[kHeadsPerIter] = {};
      for (int column = 0; column < args().shape.head_dim; ++column) {
        const float key = args().shape.has_pool_logits ? pooled(column) : value(first_row_, column);
        const SelectionArgs& reloaded = args();
        LATENTKV_GPU_UNROLL
        for (int head = 0; head < kHeadsPerIter; ++head) {
          if (head >= reloaded.shape.heads - first) continue;
          dots[head] +=
              key * reloaded.queries[(first_row + head) * reloaded.shape.head_dim + column];
        }
      }
      const SelectionArgs& reloaded = args();
      LATENTKV_GPU_UNROLL
      for (int head = 0; head < kHeadsPerIter; ++head) {
        if (head >= reloaded.shape.heads - first) continue;
        score += reloaded.head_weights[first_row + head] * max(dots[head], 0.0F);
      }
    }
    return score;
  }

 private:
  /// Reloaded at each use, as these loops would hold more than AMD's scalar registers can.
  LATENTKV_DEVICE const SelectionArgs& args() const { return Gpu::reload(args_); }

  LATENTKV_DEVICE const std::byte* row_of(int member) const {
    const SelectionArgs& reloaded = args();
    const CacheView& keys = reloaded.keys;
    const std::int64_t slot =
        slot_or_none(reloaded.batch.page_table, keys, sequence_, first_position_ + member);
    return slot < 0 ? nullptr : keys.key.at(slot / keys.page_size, slot % keys.page_size);
  }

  LATENTKV_DEVICE float value(const std::byte* row, int column) const {
    if (row == nullptr) return 0;
    const CacheView& keys = args().keys;
    return dequantise_value(keys.layout.format(), keys.fp8_scale, {const_cast<std::byte*>(row)},
                            keys.layout.key_dim(), column);
  }

  /// One column of the pooled key: the pool's keys averaged under that column's online softmax.
  LATENTKV_DEVICE float pooled(int column) const {
    const int width = args().shape.head_dim;
    float running_max = -kInfinity;
    float denominator = 0;
    float sum = 0;
    for (int member = 0; member < args().shape.pool; ++member) {
      const std::byte* const row = row_of(member);
      const float bias = args().pool_bias[std::int64_t{member} * width + column];
      const float logit = value(row, width + column) + bias;
      const float new_max = max(running_max, logit);
      const float rescale = std::exp(running_max - new_max);
      const float prob = std::exp(logit - new_max);
      denominator = denominator * rescale + prob;
      sum = sum * rescale + prob * value(row, column);
      running_max = new_max;
    }
    return sum / denominator;
  }

  const SelectionArgs& args_;
  int sequence_;
  int first_position_;
  const std::byte* first_row_;
};

}  // namespace latentkv::detail::gpu
