// The steps of a layer that run on the host and not through Backend: norms, rotation and gates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "latentkv/config/rope.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv::detail {

/// f32 rows [tokens, heads, width] in host memory.
struct Rows {
  float* data = nullptr;
  int tokens = 0;
  int heads = 1;
  int width = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  static Rows dense(float* data, int tokens, int heads, int width) {
    return {data, tokens, heads, width, std::int64_t{heads} * width, width};
  }

  float* at(int token, int head = 0) const {
    return data + token * token_stride + head * head_stride;
  }

  /// Columns [first, first + count) of every row.
  Rows columns(int first, int count) const {
    return {data + first, tokens, heads, count, token_stride, head_stride};
  }

  OutputView output() const { return {data, DType::f32, token_stride, head_stride}; }
  InputView input() const { return output().input(); }

  /// Calls visit(row, token, head) for every row.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int token = 0; token < tokens; ++token) {
      for (int head = 0; head < heads; ++head) {
        visit(at(token, head), token, head);
      }
    }
  }
};

/// to = from / rms(from) * weight * scale. The two may be the same rows.
inline void rms_norm(const Rows& from, std::span<const float> weight, double epsilon, double scale,
                     const Rows& to) {
  from.for_each([&](const float* row, int token, int head) {
    double squares = 0;
    for (int column = 0; column < from.width; ++column) {
      squares += static_cast<double>(row[column]) * row[column];
    }
    const auto factor = static_cast<float>(scale / std::sqrt(squares / from.width + epsilon));
    float* const normed = to.at(token, head);
    for (int column = 0; column < from.width; ++column) {
      normed[column] = row[column] * factor * weight[column];
    }
  });
}

inline void layer_norm(const Rows& rows, std::span<const float> weight, std::span<const float> bias,
                       double epsilon) {
  rows.for_each([&](float* row, int /*token*/, int /*head*/) {
    double sum = 0;
    for (int column = 0; column < rows.width; ++column) {
      sum += row[column];
    }
    const auto mean = static_cast<float>(sum / rows.width);
    for (int column = 0; column < rows.width; ++column) {
      row[column] -= mean;
    }
  });
  rms_norm(rows, weight, epsilon, 1, rows);
  rows.for_each([&](float* row, int /*token*/, int /*head*/) {
    for (int column = 0; column < rows.width; ++column) {
      row[column] += bias[column];
    }
  });
}

/// Turns the first `cos_sin.width` columns of `rows` by each token's row of `RopeTable::fill`.
inline void rotate(const Rows& rows, const Rows& cos_sin, RopeLayout layout) {
  if (layout == RopeLayout::none) return;
  const std::int64_t pairs = cos_sin.width / 2;
  const std::int64_t step = layout == RopeLayout::interleaved ? 2 : 1;
  const std::int64_t partner = layout == RopeLayout::interleaved ? 1 : pairs;
  rows.for_each([&](float* row, int token, int /*head*/) {
    const float* const cosines = cos_sin.at(token);
    const float* const sines = cosines + pairs;
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const float first = row[pair * step];
      const float second = row[pair * step + partner];
      row[pair * step] = first * cosines[pair] - second * sines[pair];
      row[pair * step + partner] = second * cosines[pair] + first * sines[pair];
    }
  });
}

/// Multiplies each token's queries by `scale` and by the factor of its position.
inline void scale_queries(const Rows& queries, double scale, const RopeConfig& rope,
                          std::span<const std::int32_t> positions) {
  if (scale == 1 && rope.llama_4_scaling_beta == 0) return;
  queries.for_each([&](float* row, int token, int /*head*/) {
    const auto factor = static_cast<float>(scale * rope.query_scale(positions[token]));
    for (int column = 0; column < queries.width; ++column) {
      row[column] *= factor;
    }
  });
}

/// values *= sigmoid(logits). `logits` is as wide as `values`, or one wide for a gate on each head.
inline void apply_gate(const Rows& values, const Rows& logits) {
  values.for_each([&](float* row, int token, int head) {
    const float* const gate = logits.at(token, head);
    for (int column = 0; column < values.width; ++column) {
      row[column] /= 1 + std::exp(-gate[logits.width == 1 ? 0 : column]);
    }
  });
}

/// Mixes the keys [pools, pool_size, width] of each pool into its first key. Each column has its
/// own softmax over the pool of `logits` + `bias` [pool_size, width].
inline void pool_keys(const Rows& keys, const Rows& logits, std::span<const float> bias) {
  for (int pool = 0; pool < keys.tokens; ++pool) {
    for (int column = 0; column < keys.width; ++column) {
      const auto logit = [&](int member) {
        return logits.at(pool, member)[column] + bias[std::int64_t{member} * keys.width + column];
      };
      float largest = logit(0);
      for (int member = 1; member < keys.heads; ++member) {
        largest = std::max(largest, logit(member));
      }
      float total = 0;
      float mixed = 0;
      for (int member = 0; member < keys.heads; ++member) {
        const float share = std::exp(logit(member) - largest);
        total += share;
        mixed += share * keys.at(pool, member)[column];
      }
      keys.at(pool)[column] = mixed / total;
    }
  }
}

/// scores[key] = the sum over heads of weights[head] * max(dots[token, head, key], 0).
inline void sum_rectified(const Rows& dots, int token, const float* weights, float* scores) {
  std::fill_n(scores, dots.width, 0.0F);
  for (int head = 0; head < dots.heads; ++head) {
    const float* const row = dots.at(token, head);
    const float weight = weights[head];
    for (int key = 0; key < dots.width; ++key) {
      scores[key] += weight * std::max(row[key], 0.0F);
    }
  }
}

}  // namespace latentkv::detail
