// The reference back end: slow, readable and in double precision. It defines every result.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "latentkv/detail/kernels/host_backend.hpp"
#include "latentkv/detail/kernels/merge_scales.hpp"
#include "latentkv/detail/kernels/reference_attention.hpp"

namespace latentkv {
namespace detail {

class ReferenceBackend final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  std::string_view name() const override { return "reference"; }

 private:
  Result<std::shared_ptr<const AttentionKernel>> make_kernel(
      const AttentionShape& shape, const PlanOptions& options) const override {
    return {std::make_shared<ReferenceKernel>(shape, options, executor())};
  }

  void dequantise(const CachePart& part, PartAddress stored, OutputView row) const override {
    dequantise_part(part.format, part.fp8_scale, stored, part.width, row.dtype, row.data);
  }

  void load_keys(const CachePart& part, std::span<const PartAddress> keys, float* rows,
                 std::ptrdiff_t stride) const override {
    for (const PartAddress key : keys) {
      dequantise_part(part.format, part.fp8_scale, key, part.width, DType::f32, rows);
      rows += stride;
    }
  }

  void score_keys(const ScoreArgs& args) const override {
    for (int candidate = 0; candidate < args.candidates; ++candidate) {
      const float* const key = args.keys + candidate * args.key_stride;
      double score = 0;
      for (std::int64_t head = 0; head < args.heads; ++head) {
        const float* const lane =
            args.queries + head / kHeadGroup * kHeadGroup * args.head_dim + head % kHeadGroup;
        double dot = 0;
        for (std::int64_t column = 0; column < args.head_dim; ++column) {
          dot += static_cast<double>(lane[column * kHeadGroup]) * key[column];
        }
        score += args.head_weights[head] * std::max(dot, 0.0);
      }
      args.scores[candidate] = static_cast<float>(score);
    }
  }

  void merge_row(const MergeArgs& args, int token, int head) const override {
    const MergeScales scales(args, token, head);
    for (int column = 0; column < args.width; ++column) {
      double acc = 0.0;
      for (const AttentionState& state : args.states) {
        if (scales.is_empty(state)) continue;
        const float value = load_element(state.output.dtype, state.output.at(token, head), column);
        acc += scales.scale(state) * value;
      }
      store_element(args.output.dtype, args.output.at(token, head), column,
                    static_cast<float>(acc));
    }
    scales.store_lse(args.lse);
  }

  void multiply_slice(const ProductArgs& args, int worker, int workers) const override {
    const int width = args.output_width();
    const WorkRange range = WorkRange::of(std::int64_t{args.heads} * width, worker, workers);
    for (std::int64_t index = range.begin; index < range.end; ++index) {
      for (int token = 0; token < args.tokens; token += kTokenTile) {
        multiply_column(args, static_cast<int>(index / width), static_cast<int>(index % width),
                        token);
      }
    }
  }

  /// Tokens share the dequantisation of each weight, which is most of the cost.
  static constexpr int kTokenTile = 16;

  static void multiply_column(const ProductArgs& args, int head, int column, int first_token) {
    const WeightView weights =
        args.weights.row_window(head * args.head_row_step, args.weights.rows);
    const int tokens = std::min(kTokenTile, args.tokens - first_token);
    const InputView input = args.input.from(first_token, head);
    std::array<double, kTokenTile> acc{};
    if (!args.bias.empty()) acc.fill(args.bias[std::int64_t{head} * args.output_width() + column]);
    for (int inner = 0; inner < args.input_width(); ++inner) {
      const int row = args.transposed ? inner : column;
      const int col = args.transposed ? column : inner;
      const double weight =
          static_cast<double>(load_element(weights.dtype, weights.at(row, col), 0)) *
          weights.scale_at(row, col);
      for (int token = 0; token < tokens; ++token) {
        acc[token] +=
            weight * load_element(input.dtype, input.data, token * input.token_stride + inner);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      store_element(args.output.dtype, args.output.at(first_token + token, head), column,
                    static_cast<float>(acc[token]));
    }
  }
};

}  // namespace detail

/// Takes every shape, format and mask, and ignores Precision. Its results are batch-invariant.
inline BackendPtr reference_backend(const Executor& executor = {}) {
  return std::make_shared<detail::ReferenceBackend>(executor);
}

}  // namespace latentkv
