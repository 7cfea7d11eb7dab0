// Implements TileOps for one instruction set, and chooses the tile size and the GEMMs for a plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "latentkv/detail/cpu/f32_skipping_gemms.hpp"
#include "latentkv/detail/cpu/few_row_gemms.hpp"
#include "latentkv/detail/cpu/int16_gemms.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"
#include "latentkv/detail/simd/flush_to_zero.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The number of rows for each KV head up to which the few-row GEMMs are faster than `Gemms`, as
/// measured. It is at most kVecPairLanes.
template <class Gemms>
int choose_few_rows_threshold(const AttentionShape& shape, const PlanOptions& options) {
  // The main and the few-row GEMMs round differently.
  if (options.batch_invariant) return 0;
  if (kLanes < 8) return kLanes / 2;
  const bool in_place = FewRowGemms::reads_in_place(shape, options.cache_format);
  if constexpr (!Gemms::kComputesInF32) {
    return Gemms::few_rows_threshold(shape, in_place);
  } else {
    if (!shape.values_alias_keys()) return in_place ? 2 * kLanes : kLanes;
    if (!in_place) return kLanes / 2;
    return kLanes == 16 ? 28 : kLanes;
  }
}

/// More rows amortise the packing of a key tile better. But the rows' queries and accumulators are
/// read for every key tile, and should stay in L2: 1 MiB or more with AVX-512, and else 512 KiB.
inline int choose_max_rows(const AttentionShape& shape, const PlanOptions& options,
                           int element_bytes) {
  // Batch-invariant plans keep many states of this size in their workspace.
  const int budget_bytes = (kLanes == 16 && !options.batch_invariant ? 600 : 400) << 10;
  const int row_bytes =
      (shape.key_dim() + shape.rope_dim()) * element_bytes + shape.value_dim() * 4;
  const int budget_rows = std::clamp(budget_bytes / row_bytes / kVecPairLanes * kVecPairLanes,
                                     kVecPairLanes, kMaxTileRows);
  const std::int64_t tokens = options.mask == MaskKind::sparse ? 1 : options.max_query_tokens;
  const bool spans_kv_heads = !options.batch_invariant && shape.group_size() <= kVecPairLanes;
  const int kv_heads = spans_kv_heads ? shape.num_kv_heads() : 1;
  const std::int64_t needed = shape.group_size() * tokens * kv_heads;
  return static_cast<int>(std::min<std::int64_t>(round_up(needed, kLanes), budget_rows));
}

template <class Widths, template <class> class MainGemms>
class SimdTileOps final : public TileOps {
 public:
  SimdTileOps(const AttentionShape& shape, const PlanOptions& options)
      : SimdTileOps(shape, options, choose_max_rows(shape, options, Gemms::kElementBytes)) {}

  SimdTileOps(const AttentionShape& shape, const PlanOptions& options, int max_rows)
      : shape_(shape),
        options_(options),
        widths_(shape),
        max_rows_(max_rows),
        few_rows_threshold_(choose_few_rows_threshold<Gemms>(shape, options)) {
    const bool only_few =
        std::int64_t{shape.group_size()} * options.max_query_tokens <= few_rows_threshold_;
    name_ = concat(only_few ? FewRowGemms::kName : Gemms::kName, "-", Widths::name());
    if constexpr (Gemms::kApproximate) {
      fallback_.reset(new SimdTileOps<Widths, F32Gemms>(shape, options, max_rows));
    }
  }

  std::string_view name() const override { return name_; }
  TileLimits limits() const override { return {max_rows_, kLanes, few_rows_threshold_}; }

  std::size_t scratch_bytes() const override {
    Arena main_arena;
    Arena few_row_arena;
    static_cast<void>(Gemms(shape_, max_rows_, main_arena));
    static_cast<void>(FewRowGemms(shape_, options_.cache_format, max_rows_, {}, few_row_arena));
    return std::max(main_arena.bytes(), few_row_arena.bytes());
  }

  SoftmaxState allocate_state(Arena& arena) const override {
    const std::int64_t stride = accumulator_stride(widths_.value);
    const auto take_rows = [&] { return arena.take<float>(max_rows_); };
    return {take_rows(), take_rows(), arena.take<float>(max_rows_ * stride), stride,
            RowErrors{take_rows(), take_rows(), take_rows(), take_rows()}};
  }

  void load_queries(const AttentionCall& call, const QTile& tile, Arena scratch) const override {
    if (has_few_rows(tile))
      return few_row_gemms(call, tile, scratch).load_queries(shape_, call, tile);
    // The mainloop quantises queries itself.
    if constexpr (!Gemms::kQuantises) {
      Gemms(shape_, max_rows_, scratch).load_queries(shape_, call, tile);
    }
  }

  bool attend(const AttentionCall& call, const QTile& tile, KeyRange keys, Arena scratch,
              const SoftmaxState& state) const override {
    clear_state(state, tile.rows);
    if (has_few_rows(tile)) {
      const FewRowGemms gemms = few_row_gemms(call, tile, scratch);
      const KeyRange done = gemms.attend_unmasked(call, options_.mask, tile, keys, state);
      const Mainloop mainloop(gemms, shape_, options_, call, tile, state);
      for (const KeyRange rest : {KeyRange{keys.begin, done.begin}, KeyRange{done.end, keys.end}}) {
        if (rest.begin < rest.end) mainloop.attend(rest);
      }
      return true;
    }
    // In int16 and bf16, small probabilities times scales underflow. A row that this could harm
    // fails is_accurate.
    const FlushToZero flush(!Gemms::kComputesInF32);
    [[maybe_unused]] const typename Gemms::Scope scope{};
    const Gemms gemms(shape_, max_rows_, scratch);
    return Mainloop(gemms, shape_, options_, call, tile, state).attend(keys);
  }

  void merge_row(const SoftmaxState& state, const SoftmaxState& other, int row) const override {
    merge_state_row(state, other, row, widths_.value);
  }

  void store_row(const AttentionArgs& args, const QTile& tile, const SoftmaxState& state,
                 int row) const override {
    store_output_row(args, tile, state, row, shape_.value_dim());
  }

  const TileOps* fallback() const override { return fallback_.get(); }

  bool prefers_fallback(const QTile& tile) const override {
    if constexpr (!Gemms::kComputesInF32) {
      return !options_.batch_invariant && !has_few_rows(tile) && Gemms::is_too_small(shape_, tile);
    }
    return false;
  }

  bool quantises(const QTile& tile) const override {
    return Gemms::kQuantises && !has_few_rows(tile);
  }

  bool is_accurate(const SoftmaxState& state, int row) const override {
    if constexpr (Gemms::kApproximate) return Gemms::is_accurate(shape_, state, row);
    return true;
  }

 private:
  using Gemms = MainGemms<Widths>;

  bool has_few_rows(const QTile& tile) const {
    return tile.rows_per_kv_head() <= few_rows_threshold_;
  }

  FewRowGemms few_row_gemms(const AttentionCall& call, const QTile& tile, Arena scratch) const {
    return {shape_, call.cache.layout.format(), max_rows_, tile, scratch};
  }

  AttentionShape shape_;
  PlanOptions options_;
  Widths widths_;
  int max_rows_;
  int few_rows_threshold_;
  std::string name_;
  std::unique_ptr<const TileOps> fallback_;
};

#if LATENTKV_HAS_INT16_GEMM
inline bool is_approximate(const AttentionShape& shape, const PlanOptions& options) {
  // Batch-invariant mode cannot choose by the tile, so it chooses for a decode step.
  const int min_group = shape.values_alias_keys() ? 5 : kMinInt16SeparateRows;
  const bool too_few = options.batch_invariant && shape.group_size() < min_group;
  return options.precision == Precision::fast && !too_few;
}
#endif

/// Uses the first listed FixedWidths that fits the shape, or else RuntimeWidths. Without
/// `uses_int16`, `fast` computes in f32 even where the instruction set has int16 GEMMs.
template <class Widths = RuntimeWidths, class... Others>
std::unique_ptr<const TileOps> make_tile_ops(const AttentionShape& shape,
                                             const PlanOptions& options, bool uses_int16) {
  if constexpr (!std::is_same_v<Widths, RuntimeWidths>) {
    if (!Widths::fits(shape)) return make_tile_ops<Others...>(shape, options, uses_int16);
  }
#if LATENTKV_HAS_INT16_GEMM
  if (uses_int16 && is_approximate(shape, options)) {
    return std::unique_ptr<const TileOps>(new SimdTileOps<Widths, Int16Gemms>(shape, options));
  }
#endif
  if (options.precision == Precision::fast && !options.batch_invariant) {
    return std::unique_ptr<const TileOps>(
        new SimdTileOps<Widths, F32SkippingGemms>(shape, options));
  }
  return std::unique_ptr<const TileOps>(new SimdTileOps<Widths, F32Gemms>(shape, options));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
