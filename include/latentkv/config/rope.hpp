// Rotary position embedding: its parameters, and the frequencies and scales that follow from them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string_view>
#include <vector>

#include "latentkv/core/status.hpp"
#include "latentkv/detail/config/rope_angles.hpp"

namespace latentkv {

/// Which columns frequency i rotates, in a part `width` wide.
enum class RopeLayout {
  none,         ///< Nothing is rotated. MLA's rope columns, if any, are cached as they are.
  interleaved,  ///< Columns 2i and 2i + 1.
  half_split,   ///< Columns i and i + width / 2.
};

enum class RopeScaling { none, linear, yarn, longrope, llama3 };

constexpr std::string_view to_string(RopeLayout layout) {
  switch (layout) {
    case RopeLayout::none: return "none";
    case RopeLayout::interleaved: return "interleaved";
    case RopeLayout::half_split: return "half_split";
  }
  return "unknown";
}

constexpr std::string_view to_string(RopeScaling scaling) {
  switch (scaling) {
    case RopeScaling::none: return "none";
    case RopeScaling::linear: return "linear";
    case RopeScaling::yarn: return "yarn";
    case RopeScaling::longrope: return "longrope";
    case RopeScaling::llama3: return "llama3";
  }
  return "unknown";
}

/// Fields keep the spelling of a config's RoPE block. The member functions require parameters that
/// `AttentionConfig::create` has accepted.
struct RopeConfig {
  RopeLayout layout = RopeLayout::interleaved;
  double theta = 10000;
  RopeScaling scaling = RopeScaling::none;
  /// How many times longer the context is than in training.
  double factor = 1;
  /// The context in training. Needed by YaRN, LongRoPE, llama3 and the query scale.
  int original_max_position_embeddings = 0;

  // YaRN.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  ///< Whether the ramp starts and ends at whole frequencies.
  double mscale = 1;
  double mscale_all_dim = 0;

  // LongRoPE: one divisor for each frequency.
  std::vector<double> short_factor;
  std::vector<double> long_factor;

  // llama3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  /// Replaces the cos/sin scale that the other fields give.
  std::optional<double> attention_factor;
  /// Multiplies the cos/sin scale that the other fields give.
  double attn_factor = 1;
  /// See `query_scale`.
  double llama_4_scaling_beta = 0;
  /// MLA only: frequency i is also multiplied by exp(alpha[i]). alpha is a weight of the model, so
  /// `inverse_frequencies` leaves it out.
  bool learned_frequencies = false;

  /// Radians per position of each of the `width / 2` pairs. LongRoPE switches to `long_factor` once
  /// `sequence_length` exceeds `original_max_position_embeddings`; the others ignore the length.
  std::vector<double> inverse_frequencies(int width, std::int64_t sequence_length) const;

  /// Multiplies cos and sin, so it reaches the rotated columns only.
  double cos_sin_scale() const;

  /// YaRN's factor in MLA's softmax scale. `AttentionConfig::softmax_scale` already includes it.
  double softmax_factor() const;

  /// Multiplies the whole query at `position` >= 0.
  double query_scale(std::int64_t position) const;

  bool operator==(const RopeConfig&) const = default;
};

namespace detail {

inline constexpr double kTwoPi = 2 * std::numbers::pi;
inline constexpr double kYarnMscaleSlope = 0.1;

inline double yarn_mscale(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + kYarnMscaleSlope * weight * std::log(factor);
}

/// How far YaRN interpolates the frequency of pair `index`: 0 (unchanged) for pairs that rotate
/// more than `beta_fast` times in the training context, 1 (divided by `factor`) for pairs that
/// rotate fewer than `beta_slow` times.
inline double yarn_ramp(const RopeConfig& rope, int width, int index) {
  const auto correction_dim = [&](double rotations) {
    const double period = rope.original_max_position_embeddings / (rotations * kTwoPi);
    return width * std::log(period) / (2 * std::log(rope.theta));
  };
  double low = correction_dim(rope.beta_fast);
  double high = correction_dim(rope.beta_slow);
  if (rope.truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1.0);
  constexpr double kMinRampLength = 0.001;
  const double length = high == low ? kMinRampLength : high - low;
  return std::clamp((index - low) / length, 0.0, 1.0);
}

/// How far llama3 interpolates `frequency`, from 0 to 1. The ramp is linear in the number of
/// rotations.
inline double llama3_ramp(const RopeConfig& rope, double frequency) {
  const double rotations = rope.original_max_position_embeddings * frequency / kTwoPi;
  if (rotations <= rope.low_freq_factor) return 1;
  if (rotations >= rope.high_freq_factor) return 0;
  return (rope.high_freq_factor - rotations) / (rope.high_freq_factor - rope.low_freq_factor);
}

/// Refuses NaN, and anything that is not a positive number within f32's range.
inline Status check_positive(std::string_view field, double value) {
  constexpr double kMax = 1e30;
  if (value >= 1 / kMax && value <= kMax) return {};
  return invalid(field, " is ", value, ", expected a positive finite number");
}

inline Status check_not_negative(std::string_view field, double value) {
  return value == 0 ? Status() : check_positive(field, value);
}

inline Status check_longrope_factors(std::string_view field, const std::vector<double>& factors,
                                     int width) {
  if (factors.size() != static_cast<std::size_t>(width / 2)) {
    return invalid(field, " has ", factors.size(), " entries, expected ", width / 2,
                   " (half the rope width)");
  }
  for (const double factor : factors) {
    LATENTKV_TRY(check_positive(field, factor));
  }
  return {};
}

inline Status check_rope(const RopeConfig& rope, int width) {
  LATENTKV_TRY(check_range("rope layout", static_cast<int>(rope.layout), 0,
                           static_cast<int>(RopeLayout::half_split)));
  LATENTKV_TRY(check_range("rope scaling", static_cast<int>(rope.scaling), 0,
                           static_cast<int>(RopeScaling::llama3)));
  LATENTKV_TRY(check_positive("rope_theta", rope.theta));
  LATENTKV_TRY(check_positive("factor", rope.factor));
  LATENTKV_TRY(check_positive("beta_fast", rope.beta_fast));
  LATENTKV_TRY(check_positive("beta_slow", rope.beta_slow));
  LATENTKV_TRY(check_not_negative("mscale", rope.mscale));
  LATENTKV_TRY(check_not_negative("mscale_all_dim", rope.mscale_all_dim));
  LATENTKV_TRY(check_positive("low_freq_factor", rope.low_freq_factor));
  LATENTKV_TRY(check_positive("high_freq_factor", rope.high_freq_factor));
  LATENTKV_TRY(check_positive("attention_factor", rope.attention_factor.value_or(1)));
  LATENTKV_TRY(check_positive("attn_factor", rope.attn_factor));
  LATENTKV_TRY(check_not_negative("llama_4_scaling_beta", rope.llama_4_scaling_beta));

  const bool has_ramp = rope.scaling != RopeScaling::none && rope.scaling != RopeScaling::linear;
  if ((has_ramp || rope.llama_4_scaling_beta != 0) && rope.original_max_position_embeddings < 2) {
    return invalid("original_max_position_embeddings is ", rope.original_max_position_embeddings,
                   ", expected the context length in training");
  }
  if (rope.scaling == RopeScaling::yarn && rope.theta <= 1) {
    return invalid("rope_theta is ", rope.theta, ", expected more than 1 with YaRN");
  }
  if (rope.scaling == RopeScaling::longrope) {
    LATENTKV_TRY(check_longrope_factors("short_factor", rope.short_factor, width));
    LATENTKV_TRY(check_longrope_factors("long_factor", rope.long_factor, width));
  }
  return {};
}

}  // namespace detail

inline std::vector<double> RopeConfig::inverse_frequencies(int width,
                                                           std::int64_t sequence_length) const {
  const std::vector<double>& divisors =
      sequence_length > original_max_position_embeddings ? long_factor : short_factor;
  std::vector<double> frequencies;
  for (int i = 0; i < width / 2; ++i) {
    double frequency = std::pow(theta, -2.0 * i / width);
    double interpolation = 0;
    switch (scaling) {
      case RopeScaling::none: break;
      case RopeScaling::linear: interpolation = 1; break;
      case RopeScaling::yarn: interpolation = detail::yarn_ramp(*this, width, i); break;
      case RopeScaling::llama3: interpolation = detail::llama3_ramp(*this, frequency); break;
      case RopeScaling::longrope:
        if (static_cast<std::size_t>(i) < divisors.size()) frequency /= divisors[i];
        break;
    }
    frequencies.push_back(frequency * (1 - interpolation + interpolation / factor));
  }
  return frequencies;
}

inline double RopeConfig::cos_sin_scale() const {
  if (attention_factor) return *attention_factor;
  if (scaling == RopeScaling::yarn) {
    return attn_factor * detail::yarn_mscale(factor, mscale) /
           detail::yarn_mscale(factor, mscale_all_dim);
  }
  if (scaling == RopeScaling::longrope && factor > 1) {
    const double log_ratio = std::log(factor) / std::log(original_max_position_embeddings);
    return attn_factor * std::sqrt(1 + log_ratio);
  }
  return attn_factor;
}

inline double RopeConfig::softmax_factor() const {
  if (scaling == RopeScaling::none) return 1;
  const double all_dim_mscale = detail::yarn_mscale(factor, mscale_all_dim);
  return all_dim_mscale * all_dim_mscale;
}

inline double RopeConfig::query_scale(std::int64_t position) const {
  if (llama_4_scaling_beta == 0) return 1;
  return detail::position_scale(llama_4_scaling_beta, original_max_position_embeddings, position);
}

}  // namespace latentkv
