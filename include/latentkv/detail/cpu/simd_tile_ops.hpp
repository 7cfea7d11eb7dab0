// Choosing the tile size and the arithmetic for a plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "latentkv/detail/cpu/f32_gemms.hpp"
#include "latentkv/detail/cpu/int16_gemms.hpp"
#include "latentkv/detail/cpu/mainloop.hpp"
#include "latentkv/detail/cpu/tiled_kernel.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths, template <class> class ManyRowProducts>
class VectorEngine final : public TileEngine {
 public:
  VectorEngine(const AttentionShape& shape, const PlanOptions& options)
      : shape_(shape),
        widths_(shape),
        mask_(options.mask),
        max_rows_(choose_max_rows(shape, options)),
        // The two kinds of products round differently, so invariant mode keeps to one.
        few_rows_(options.batch_invariant ? 0 : kFewRows) {
    const bool only_few = std::int64_t{shape.group_size()} * options.max_query_tokens <= few_rows_;
    name_ = concat(LATENTKV_STRING(LATENTKV_ISA), "-", only_few ? "f32dot" : Products::kName, "-",
                   Widths::name());
  }

  std::string_view name() const override { return name_; }
  TileLimits limits() const override { return {max_rows_, kLanes}; }

  std::size_t scratch_bytes() const override {
    Arena many;
    Arena few;
    static_cast<void>(Products(shape_, max_rows_, many));
    static_cast<void>(FewRowProducts<Widths>(shape_, max_rows_, few));
    return std::max(many.bytes(), few.bytes());
  }

  TileState take_state(Arena& arena) const override {
    const std::int64_t stride = std::int64_t{widths_.value} * kChunk + kLineFloats;
    return {arena.take<float>(max_rows_), arena.take<float>(max_rows_),
            arena.take<float>(max_rows_ * stride), stride};
  }

  void load_queries(const AttentionArgs& args, const Tile& tile, Arena scratch) const override {
    with_products(tile, scratch,
                  [&](const auto& products) { products.load_queries(shape_, args, tile); });
  }

  void attend(const AttentionCall& call, const Tile& tile, KeyRange keys, Arena scratch,
              const TileState& state) const override {
    with_products(tile, scratch, [&](const auto& products) {
      TileAlgorithm(products, widths_.value, mask_, call, tile, state).attend(keys);
    });
  }

  void fold(const TileState& state, const TileState& later, int row) const override {
    fold_row(state, later, row, widths_.value);
  }

  void store_row(const AttentionArgs& args, const Tile& tile, const TileState& state,
                 int row) const override {
    store_output_row(args, tile, state, row, shape_.value_dim());
  }

 private:
  using Products = ManyRowProducts<Widths>;

  /// The more rows share a block, the less its loading costs each. But their queries and sums are
  /// read for every block, and should stay in a second-level cache of 512 KiB.
  static int choose_max_rows(const AttentionShape& shape, const PlanOptions& options) {
    constexpr int kRowsBudgetBytes = 400 << 10;
    const int query_bytes = (shape.key_dim() + shape.rope_dim()) * 4 / Products::kKeysPerWord;
    const int fitting = kRowsBudgetBytes / (query_bytes + shape.value_dim() * 4) / kChunk * kChunk;
    const std::int64_t tokens = options.mask == MaskKind::sparse ? 1 : options.max_query_tokens;
    const std::int64_t needed = round_up(shape.group_size() * tokens, kLanes);
    return static_cast<int>(
        std::min<std::int64_t>(needed, std::clamp(fitting, kChunk, kMaxTileRows)));
  }

  template <class Visit>
  void with_products(const Tile& tile, Arena scratch, const Visit& visit) const {
    if (tile.rows <= few_rows_) return visit(FewRowProducts<Widths>(shape_, max_rows_, scratch));
    visit(Products(shape_, max_rows_, scratch));
  }

  AttentionShape shape_;
  Widths widths_;
  MaskKind mask_;
  int max_rows_;
  int few_rows_;
  std::string name_;
};

/// The engine of the first listed FixedWidths that fit the shape, or else the one for any widths.
template <class Widths = AnyWidths, class... Others>
std::unique_ptr<const TileEngine> make_engine(const AttentionShape& shape,
                                              const PlanOptions& options) {
  if constexpr (!std::is_same_v<Widths, AnyWidths>) {
    if (!Widths::fits(shape)) return make_engine<Others...>(shape, options);
  }
#if LATENTKV_HAS_INT16_PRODUCTS
  // Few rows gain little from int16, and have too few errors to average out.
  const bool always_few = options.batch_invariant && shape.group_size() <= kFewRows;
  if (options.precision == Precision::fast && !always_few) {
    return std::unique_ptr<const TileEngine>(
        new VectorEngine<Widths, Int16Products>(shape, options));
  }
#endif
  return std::unique_ptr<const TileEngine>(new VectorEngine<Widths, F32Products>(shape, options));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
