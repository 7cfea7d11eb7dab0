// The definition of `Backend::transform_rows`, one row at a time, for the host and for GPUs.
#pragma once

#include <cmath>
#include <cstdint>

#include "latentkv/attention/operations.hpp"
#include "latentkv/cache/format.hpp"
#include "latentkv/core/dtype.hpp"

namespace latentkv::detail {

/// The transform that `write_latents` applies to a token's latent before quantising it.
inline TransformArgs latent_transform(const LatentRows& rows, const RowLayout& layout) {
  // In host code, nvcc 12.0 drops every designated initialiser that follows a skipped field.
  TransformArgs args{.input = rows.latent};
  args.width = layout.key_dim();
  args.norm = rows.norm;
  args.scale = rows.scale;
  return args;
}

/// The transform that `write_latents` applies to a token's rope key.
inline TransformArgs rope_transform(const LatentRows& rows, const RowLayout& layout) {
  if (layout.rope_dim() == 0) return {};
  TransformArgs args{.input = rows.rope};
  args.width = layout.rope_dim();
  args.rotation = rows.rotation;
  return args;
}

/// The row of the cos/sin table that `token` reads; negative if its position is not in the table.
LATENTKV_HOST_DEVICE inline std::int64_t cos_sin_row(const Rotation& rotation, std::int64_t token) {
  if (rotation.layout == RopeLayout::none || rotation.positions.empty()) return token;
  const std::int32_t position = rotation.positions.data()[token];
  return position < rotation.table_rows ? position : -1;
}

/// Computes each value on demand, so a row of any width needs no memory.
class TransformedRow {
 public:
  /// All threads of `group` construct the row together. The token's `cos_sin_row` must not be
  /// negative.
  template <class ThreadGroup>
  LATENTKV_HOST_DEVICE TransformedRow(const ThreadGroup& group, const TransformArgs& args,
                                      std::int64_t token, int head)
      : args_(&args),
        input_(args.input.at(token, head)),
        gate_(args.gate.from(token, head).data),
        scale_(args.token_scales.empty() ? args.scale
                                         : args.scale * args.token_scales.data()[token]) {
    const Rotation& rotation = args.rotation;
    if (rotation.layout != RopeLayout::none) {
      cos_sin_ = rotation.cos_sin.at(cos_sin_row(rotation, token));
      pairs_ = rotation.width / 2;
    }
    if (args.norm.kind != NormKind::none) compute_norm_stats(group);
  }

  /// The same row, reading its options from `equal_args`.
  LATENTKV_HOST_DEVICE TransformedRow(const TransformedRow& row, const TransformArgs& equal_args)
      : TransformedRow(row) {
    args_ = &equal_args;
  }

  LATENTKV_HOST_DEVICE float operator[](int column) const {
    // Device code inlines this many times, so it calls each of its steps as seldom as it can.
    const int offset = column - args_->rotation.first_column;
    const bool is_rotated = offset >= 0 && offset < 2 * pairs_;
    const bool is_second = writes_interleaved() ? offset % 2 == 1 : offset >= pairs_;
    const int index = writes_interleaved() ? offset / 2 : offset - (is_second ? pairs_ : 0);
    const int source = is_rotated ? pair_column(index) : column;
    float value = normalised(source);
    if (is_rotated) {
      const Pair pair = rotated(index, value, normalised(source + pair_gap()));
      value = is_second ? pair.second : pair.first;
    }
    return scale_and_gate(value, column);
  }

  /// `output` may be the input's row: a thread reads both columns of a pair before it writes them.
  template <class ThreadGroup>
  LATENTKV_HOST_DEVICE void store(const ThreadGroup& group, DType dtype, void* output) const {
    const auto put = [&](int column, float value) {
      store_element(dtype, output, column, scale_and_gate(value, column));
    };
    for (int index = group.rank(); index < pairs_; index += group.size()) {
      const int source = pair_column(index);
      const Pair pair = rotated(index, normalised(source), normalised(source + pair_gap()));
      const int column = writes_interleaved() ? source : args_->rotation.first_column + index;
      put(column, pair.first);
      put(column + (writes_interleaved() ? 1 : pairs_), pair.second);
    }
    for (int index = group.rank(); index < args_->width - 2 * pairs_; index += group.size()) {
      const int column = index < args_->rotation.first_column ? index : index + 2 * pairs_;
      put(column, normalised(column));
    }
  }

 private:
  struct Pair {
    float first;
    float second;
  };

  /// `load_element` without the 8-bit types, which no view has. They would double a kernel's code.
  static LATENTKV_HOST_DEVICE float load(DType type, const void* data, int index) {
    if (type == DType::f32) return read_unaligned<float>(data, index);
    const auto code = read_unaligned<std::uint16_t>(data, index);
    return type == DType::f16 ? f16_to_float(code) : bf16_to_float(code);
  }

  LATENTKV_HOST_DEVICE bool is_interleaved() const {
    return args_->rotation.layout == RopeLayout::interleaved;
  }
  LATENTKV_HOST_DEVICE bool writes_interleaved() const {
    return is_interleaved() && !args_->rotation.deinterleave;
  }
  /// The first input column of pair `index`.
  LATENTKV_HOST_DEVICE int pair_column(int index) const {
    return args_->rotation.first_column + (is_interleaved() ? 2 * index : index);
  }
  /// From a pair's first column to its second.
  LATENTKV_HOST_DEVICE int pair_gap() const { return is_interleaved() ? 1 : pairs_; }
  LATENTKV_HOST_DEVICE float input(int column) const {
    return load(args_->input.dtype, input_, column);
  }

  /// Computes the norm's mean and inverse standard deviation. Accumulates in double, where no f32
  /// square overflows.
  template <class ThreadGroup>
  LATENTKV_HOST_DEVICE void compute_norm_stats(const ThreadGroup& group) {
    if (args_->norm.kind == NormKind::layer) {
      double sum = 0;
      for (int column = group.rank(); column < args_->width; column += group.size()) {
        sum += input(column);
      }
      mean_ = static_cast<float>(group.sum(sum) / args_->width);
    }
    double squares = 0;
    for (int column = group.rank(); column < args_->width; column += group.size()) {
      const double centred = input(column) - mean_;
      squares += centred * centred;
    }
    const double variance = group.sum(squares) / args_->width;
    inv_std_ = static_cast<float>(1 / std::sqrt(variance + args_->norm.epsilon));
  }

  LATENTKV_HOST_DEVICE float normalised(int column) const {
    const RowNorm& norm = args_->norm;
    const float value = input(column);
    if (norm.kind == NormKind::none) return value;
    const float weighted =
        (value - mean_) * inv_std_ * load(norm.weight.dtype, norm.weight.data, column);
    if (norm.bias.data == nullptr) return weighted;
    return weighted + load(norm.bias.dtype, norm.bias.data, column);
  }

  LATENTKV_HOST_DEVICE Pair rotated(int pair, float first, float second) const {
    const Rotation& rotation = args_->rotation;
    const float cosine = load(rotation.cos_sin.dtype, cos_sin_, pair);
    const float sine = load(rotation.cos_sin.dtype, cos_sin_, pairs_ + pair);
    return {first * cosine - second * sine, second * cosine + first * sine};
  }

  /// A value that is neither scaled nor gated keeps its bits, a NaN's included.
  LATENTKV_HOST_DEVICE float scale_and_gate(float value, int column) const {
    if (scale_ != 1) value *= scale_;
    if (gate_ == nullptr) return value;
    const float logit = load(args_->gate.dtype, gate_, args_->gate_per_head ? 0 : column);
    return value / (1 + std::exp(-logit));
  }

  const TransformArgs* args_;
  const void* input_;
  const void* gate_;  ///< Null without a gate.
  float scale_;
  const void* cos_sin_ = nullptr;
  int pairs_ = 0;  ///< The number of rotated column pairs.
  float mean_ = 0;
  float inv_std_ = 1;
};

}  // namespace latentkv::detail
