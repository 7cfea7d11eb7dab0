// The CPU back end as templates, for an engine that builds it with its own flags and widths and
// links nothing. detail/simd/target.hpp says how the instruction set is chosen.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "latentkv/detail/cpu/cache_formats.hpp"
#include "latentkv/detail/cpu/f32_transform.hpp"
#include "latentkv/detail/cpu/indexer_scores.hpp"
#include "latentkv/detail/cpu/simd_tile_ops.hpp"
#include "latentkv/detail/cpu/weight_matmul.hpp"
#include "latentkv/detail/kernels/host_backend.hpp"
#include "latentkv/detail/kernels/merge_scales.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv {
namespace detail {
inline namespace LATENTKV_ISA {

template <class... Widths>
class SimdBackend : public HostBackend {
 public:
  explicit SimdBackend(const Executor& executor) : HostBackend(executor) {}

  std::string_view name() const override { return "cpu-" LATENTKV_STRING(LATENTKV_ISA); }

 protected:
  virtual std::unique_ptr<const TileOps> choose_tile_ops(const AttentionShape& shape,
                                                         const PlanOptions& options) const {
    return make_tile_ops<Widths...>(shape, options, /*uses_int16=*/true);
  }

 private:
  Result<std::shared_ptr<const AttentionKernel>> make_kernel(
      const AttentionShape& shape, const PlanOptions& options) const override {
    return {
        std::make_shared<TiledKernel>(shape, options, executor(), choose_tile_ops(shape, options))};
  }

  void dequantise(const CachePart& part, PartAddress stored, OutputView row) const override {
    RowWriter writer(row.data, row.dtype, part.width);
    dequantise_row({stored.codes, part.format, part.fp8_scale, part.width, stored.scales}, writer);
  }

  void load_keys(const CachePart& part, std::span<const PartAddress> keys, float* rows,
                 std::ptrdiff_t stride) const override {
    for (const PartAddress key : keys) {
      dequantise_vec_pairs({key.codes, part.format, part.fp8_scale, part.width, key.scales}, rows,
                           kVecPairLanes);
      rows += stride;
    }
  }

  void score_keys(const ScoreArgs& args) const override { score_candidates(args); }

  void transform_row(const TransformArgs& args, std::int64_t token, int head) const override {
    if (args.output.dtype != DType::f32 || !suits_transform_f32(args)) {
      return HostBackend::transform_row(args, token, head);
    }
    transform_f32(args, token, head, static_cast<float*>(args.output.at(token, head)));
  }

  void transform_and_quantise(const CachePart& part, const TransformArgs& transform,
                              std::int64_t token, PartAddress stored) const override {
    constexpr int kMaxStackWidth = 2048;
    if (part.width > kMaxStackWidth || !suits_transform_f32(transform)) {
      return HostBackend::transform_and_quantise(part, transform, token, stored);
    }
    float values[kMaxStackWidth];
    transform_f32(transform, token, 0, values);
    quantise_part<const float*>(part.format, part.fp8_scale, values, part.width, stored);
  }

  void merge_row(const MergeArgs& args, int token, int head) const override {
    // Columns are merged in segments that fit on the stack.
    constexpr int kSegmentColumns = 512;
    const MergeScales scales(args, token, head);
    RowWriter writer(args.output.at(token, head), args.output.dtype, args.width);
    for (int first = 0; first < args.width; first += kSegmentColumns) {
      const int width = std::min(kSegmentColumns, args.width - first);
      float values[kSegmentColumns];
      float acc[kSegmentColumns];
      std::fill_n(acc, round_up(width, kVecPairLanes), 0.0F);
      for (const AttentionState& state : args.states) {
        if (scales.is_empty(state)) continue;
        const F32 scale = splat(static_cast<float>(scales.scale(state)));
        const InputView& view = state.output;
        dequantise_vec_pairs(array_row(view.at(token, head, first), view.dtype, width), values,
                             kVecPairLanes);
        for (int column = 0; column < width; column += kVecPairLanes) {
          store(acc + column,
                multiply_add(load_vec_pair(values + column), scale, load_vec_pair(acc + column)));
        }
      }
      for (int column = 0; column < width; column += kVecPairLanes) {
        writer.write(load_vec_pair(acc + column));
      }
    }
    scales.store_lse(args.lse);
  }

  void multiply_slice(const ProductArgs& args, int worker, int workers) const override {
    matmul_for_worker(args, worker, workers);
  }
};

}  // namespace LATENTKV_ISA
}  // namespace detail

inline namespace LATENTKV_ISA {

/// Widths to build a specialised kernel for: `KernelWidths<512, 64, 512>` is DeepSeek's absorbed
/// form, `KernelWidths<128, 64, 128>` its expanded form.
template <int KeyDim, int RopeDim, int ValueDim>
using KernelWidths = detail::FixedWidths<KeyDim, RopeDim, ValueDim>;

/// A CPU back end with a kernel for each of `Widths`, and one for all other widths.
template <class... Widths>
BackendPtr instantiate_cpu_backend(const Executor& executor = {}) {
  return BackendPtr(new detail::SimdBackend<Widths...>(executor));
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv
LATENTKV_END_TARGET
