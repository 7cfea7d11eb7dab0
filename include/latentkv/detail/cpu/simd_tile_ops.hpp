// Implements TileOps for one instruction set, and chooses the tile size and the GEMMs for a plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "latentkv/detail/cpu/f32_gemms.hpp"
#include "latentkv/detail/cpu/int16_gemms.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"
#include "latentkv/detail/simd/flush_to_zero.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths, template <class> class MainGemms>
class SimdTileOps final : public TileOps {
 public:
  SimdTileOps(const AttentionShape& shape, const PlanOptions& options)
      : shape_(shape),
        widths_(shape),
        mask_(options.mask),
        max_rows_(choose_max_rows(shape, options)),
        // The main and the few-row GEMMs round differently, so batch-invariant mode uses only the
        // main ones.
        few_rows_(options.batch_invariant ? 0 : kFewRows) {
    const bool only_few = std::int64_t{shape.group_size()} * options.max_query_tokens <= few_rows_;
    name_ = concat(LATENTKV_STRING(LATENTKV_ISA), "-", only_few ? "f32dot" : Gemms::kName, "-",
                   Widths::name());
    if constexpr (Gemms::kEstimatesError) {
      fallback_.reset(new SimdTileOps<Widths, F32Gemms>(shape, options));
    }
  }

  std::string_view name() const override { return name_; }
  TileLimits limits() const override { return {max_rows_, kLanes}; }

  std::size_t scratch_bytes() const override {
    Arena main_arena;
    Arena few_row_arena;
    static_cast<void>(Gemms(shape_, max_rows_, main_arena));
    static_cast<void>(FewRowGemms<Widths>(shape_, max_rows_, few_row_arena));
    return std::max(main_arena.bytes(), few_row_arena.bytes());
  }

  SoftmaxState allocate_state(Arena& arena) const override {
    const std::int64_t stride = std::int64_t{widths_.value} * kChunk + kLineFloats;
    const auto take_rows = [&] { return arena.take<float>(max_rows_); };
    return {take_rows(), take_rows(), arena.take<float>(max_rows_ * stride), stride,
            RowErrors{take_rows(), take_rows(), take_rows()}};
  }

  void load_queries(const AttentionCall& call, const Tile& tile, Arena scratch) const override {
    with_gemms(tile, scratch, [&](const auto& gemms) { gemms.load_queries(shape_, call, tile); });
  }

  void attend(const AttentionCall& call, const Tile& tile, KeyRange keys, Arena scratch,
              const SoftmaxState& state) const override {
    with_gemms(tile, scratch, [&]<class TileGemms>(const TileGemms& gemms) {
#if LATENTKV_HAS_INT16_GEMM
      // Small probabilities times scales underflow. A row that this could harm fails is_accurate.
      std::optional<FlushToZero> flush;
      if constexpr (TileGemms::kEstimatesError) flush.emplace();
#endif
      Mainloop(gemms, widths_.value, mask_, call, tile, state).attend(keys);
    });
  }

  void merge_row(const SoftmaxState& state, const SoftmaxState& other, int row) const override {
    merge_state_row(state, other, row, widths_.value);
  }

  void store_row(const AttentionArgs& args, const Tile& tile, const SoftmaxState& state,
                 int row) const override {
    store_output_row(args, tile, state, row, shape_.value_dim());
  }

  const TileOps* fallback() const override {
    return fallback_.get();
  }

  bool is_accurate([[maybe_unused]] const Tile& tile, [[maybe_unused]] const SoftmaxState& state,
                   [[maybe_unused]] int row) const override {
#if LATENTKV_HAS_INT16_GEMM
    if constexpr (Gemms::kEstimatesError) {
      return tile.rows <= few_rows_ || is_within_bound(shape_, state, row);
    }
#endif
    return true;
  }

 private:
  using Gemms = MainGemms<Widths>;

  /// More rows amortise the loading of a key tile better. But the rows' queries and accumulators
  /// are read for every key tile, and should stay in an L2 of 512 KiB.
  static int choose_max_rows(const AttentionShape& shape, const PlanOptions& options) {
    constexpr int kRowsBudgetBytes = 400 << 10;
    const int query_bytes = (shape.key_dim() + shape.rope_dim()) * 4 / Gemms::kKeysPerWord;
    const int budget_rows =
        kRowsBudgetBytes / (query_bytes + shape.value_dim() * 4) / kChunk * kChunk;
    const std::int64_t tokens = options.mask == MaskKind::sparse ? 1 : options.max_query_tokens;
    const std::int64_t needed = round_up(shape.group_size() * tokens, kLanes);
    return static_cast<int>(
        std::min<std::int64_t>(needed, std::clamp(budget_rows, kChunk, kMaxTileRows)));
  }

  template <class Visit>
  void with_gemms(const Tile& tile, Arena scratch, const Visit& visit) const {
    if (tile.rows <= few_rows_) return visit(FewRowGemms<Widths>(shape_, max_rows_, scratch));
    visit(Gemms(shape_, max_rows_, scratch));
  }

  AttentionShape shape_;
  Widths widths_;
  MaskKind mask_;
  int max_rows_;
  int few_rows_;
  std::string name_;
  std::unique_ptr<const TileOps> fallback_;
};

/// Uses the first listed FixedWidths that fits the shape, or else RuntimeWidths.
template <class Widths = RuntimeWidths, class... Others>
std::unique_ptr<const TileOps> make_tile_ops(const AttentionShape& shape,
                                             const PlanOptions& options) {
  if constexpr (!std::is_same_v<Widths, RuntimeWidths>) {
    if (!Widths::fits(shape)) return make_tile_ops<Others...>(shape, options);
  }
#if LATENTKV_HAS_INT16_GEMM
  // Tiles of few rows gain little from int16, and have too few rounding errors to average out.
  const bool always_few = options.batch_invariant && shape.group_size() <= kFewRows;
  if (options.precision == Precision::fast && !always_few) {
    return std::unique_ptr<const TileOps>(new SimdTileOps<Widths, Int16Gemms>(shape, options));
  }
#endif
  return std::unique_ptr<const TileOps>(new SimdTileOps<Widths, F32Gemms>(shape, options));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
