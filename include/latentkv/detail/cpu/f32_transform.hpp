// The row transform (norm, RoPE, scale, gate) where every array is f32, as in the layers. Each
// stage is one plain loop, which the compiler vectorises. TransformedRow is the general form.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/kernels/transformed_row.hpp"
#include "latentkv/detail/simd/target.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

inline bool inputs_are_f32(const TransformArgs& args) {
  const auto is_f32 = [](const InputView& view) {
    return view.data == nullptr || view.dtype == DType::f32;
  };
  return is_f32(args.input) && is_f32(args.norm.weight) && is_f32(args.norm.bias) &&
         is_f32(args.rotation.cos_sin) && is_f32(args.gate);
}

/// `transform_f32` rotates in place, and so cannot move a pair to other columns.
inline bool suits_transform_f32(const TransformArgs& args) {
  return inputs_are_f32(args) && !args.rotation.deinterleave;
}

inline void norm_f32(const RowNorm& norm, int width, float* row) {
  if (norm.kind == NormKind::layer) {
    double sum = 0;
    for (int column = 0; column < width; ++column) {
      sum += row[column];
    }
    const auto mean = static_cast<float>(sum / width);
    for (int column = 0; column < width; ++column) {
      row[column] -= mean;
    }
  }
  double sum_squares = 0;
  for (int column = 0; column < width; ++column) {
    sum_squares += static_cast<double>(row[column]) * row[column];
  }
  const auto factor = static_cast<float>(1 / std::sqrt(sum_squares / width + norm.epsilon));
  const auto* const weight = static_cast<const float*>(norm.weight.data);
  for (int column = 0; column < width; ++column) {
    row[column] = row[column] * factor * weight[column];
  }
  const auto* const bias = static_cast<const float*>(norm.bias.data);
  for (int column = 0; bias != nullptr && column < width; ++column) {
    row[column] += bias[column];
  }
}

inline void rope_f32(const Rotation& rotation, std::int64_t token, float* row) {
  const std::ptrdiff_t pairs = rotation.width / 2;
  const std::ptrdiff_t stride = rotation.layout == RopeLayout::interleaved ? 2 : 1;
  const std::ptrdiff_t pair_offset = rotation.layout == RopeLayout::interleaved ? 1 : pairs;
  const auto* const cosines =
      static_cast<const float*>(rotation.cos_sin.at(cos_sin_row(rotation, token)));
  const float* const sines = cosines + pairs;
  row += rotation.first_column;
  for (std::ptrdiff_t pair = 0; pair < pairs; ++pair) {
    const float first = row[pair * stride];
    const float second = row[pair * stride + pair_offset];
    row[pair * stride] = first * cosines[pair] - second * sines[pair];
    row[pair * stride + pair_offset] = second * cosines[pair] + first * sines[pair];
  }
}

/// Writes one row's result to `row`, which may be its input.
inline void transform_f32(const TransformArgs& args, std::int64_t token, int head, float* row) {
  const int width = args.width;
  const auto* const input = static_cast<const float*>(args.input.at(token, head));
  if (input != row) std::copy_n(input, width, row);
  if (args.norm.kind != NormKind::none) norm_f32(args.norm, width, row);
  if (args.rotation.layout != RopeLayout::none) rope_f32(args.rotation, token, row);

  const float scale =
      args.token_scales.empty() ? args.scale : args.scale * args.token_scales[token];
  for (int column = 0; scale != 1 && column < width; ++column) {
    row[column] *= scale;
  }
  const auto* const logits = static_cast<const float*>(args.gate.from(token, head).data);
  for (int column = 0; logits != nullptr && column < width; ++column) {
    row[column] /= 1 + std::exp(-logits[args.gate_per_head ? 0 : column]);
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
