// The dimensions of one attention problem, as kernels and caches see them.
#pragma once

#include <limits>

#include "latentkv/core/status.hpp"

namespace latentkv {

/// Limits that keep every product of a head count and a width inside 31 bits.
inline constexpr int kMaxHeads = 1 << 14;
inline constexpr int kMaxHeadWidth = 1 << 15;

/// Query heads attend to cached keys made of two parts: `key_dim` values for each KV head, then
/// `rope_dim` values that all KV heads share. A shape exists only when it is valid.
///
/// | Factory    | KV heads  | Key                 | Value      |
/// |------------|-----------|---------------------|------------|
/// | `absorbed` | 1         | latent, rope        | the latent |
/// | `expanded` | all heads | k_nope, shared rope | v          |
/// | `grouped`  | as given  | k                   | v          |
class AttentionShape {
 public:
  /// MLA over the latent cache. `softmax_scale` is the model's, which follows from nope + rope and
  /// YaRN and not from the width of a cache row; so it has no default.
  static Result<AttentionShape> absorbed(int num_heads, int kv_lora_rank, int rope_dim,
                                         double softmax_scale) {
    LATENTKV_TRY(detail::check_range("kv_lora_rank", kv_lora_rank, 1, kMaxHeadWidth));
    return checked({num_heads, 1, kv_lora_rank, rope_dim, kv_lora_rank, true, softmax_scale});
  }

  /// MLA over keys and values that `kv_b_proj` has expanded for every head.
  static Result<AttentionShape> expanded(int num_heads, int nope_dim, int rope_dim, int v_head_dim,
                                         double softmax_scale) {
    LATENTKV_TRY(detail::check_range("qk_nope_head_dim", nope_dim, 1, kMaxHeadWidth));
    return checked({num_heads, num_heads, nope_dim, rope_dim, v_head_dim, false, softmax_scale});
  }

  /// MHA, GQA or MQA. Query head h reads KV head h / (num_heads / num_kv_heads).
  static Result<AttentionShape> grouped(int num_heads, int num_kv_heads, int head_dim,
                                        int v_head_dim, double softmax_scale) {
    LATENTKV_TRY(detail::check_range("head_dim", head_dim, 1, kMaxHeadWidth));
    return checked({num_heads, num_kv_heads, head_dim, 0, v_head_dim, false, softmax_scale});
  }

  constexpr int num_heads() const { return num_heads_; }
  constexpr int num_kv_heads() const { return num_kv_heads_; }
  /// Query heads for each KV head.
  constexpr int group_size() const { return num_heads_ / num_kv_heads_; }
  constexpr int key_dim() const { return key_dim_; }
  constexpr int rope_dim() const { return rope_dim_; }
  constexpr int value_dim() const { return value_dim_; }
  /// Whether the values are the keys' first part, so that a cache stores no values of its own.
  constexpr bool values_alias_keys() const { return values_alias_keys_; }
  constexpr double softmax_scale() const { return softmax_scale_; }

  constexpr bool operator==(const AttentionShape&) const = default;

 private:
  constexpr AttentionShape(int num_heads, int num_kv_heads, int key_dim, int rope_dim,
                           int value_dim, bool values_alias_keys, double softmax_scale)
      : num_heads_(num_heads),
        num_kv_heads_(num_kv_heads),
        key_dim_(key_dim),
        rope_dim_(rope_dim),
        value_dim_(value_dim),
        values_alias_keys_(values_alias_keys),
        softmax_scale_(softmax_scale) {}

  static Result<AttentionShape> checked(const AttentionShape& shape) {
    LATENTKV_TRY(detail::check_range("num_heads", shape.num_heads_, 1, kMaxHeads));
    LATENTKV_TRY(detail::check_range("num_kv_heads", shape.num_kv_heads_, 1, shape.num_heads_));
    LATENTKV_TRY(detail::check_range("rope_dim", shape.rope_dim_, 0, kMaxHeadWidth));
    LATENTKV_TRY(detail::check_range("v_head_dim", shape.value_dim_, 1, kMaxHeadWidth));
    if (shape.num_heads_ % shape.num_kv_heads_ != 0) {
      return detail::invalid("num_kv_heads is ", shape.num_kv_heads_,
                             ", expected a divisor of num_heads (", shape.num_heads_, ")");
    }
    const bool usable_in_f32 = shape.softmax_scale_ >= std::numeric_limits<float>::min() &&
                               shape.softmax_scale_ <= std::numeric_limits<float>::max();
    if (!usable_in_f32) {
      return detail::invalid("softmax_scale is ", shape.softmax_scale_,
                             ", expected a positive finite number");
    }
    return shape;
  }

  int num_heads_;
  int num_kv_heads_;
  int key_dim_;
  int rope_dim_;
  int value_dim_;
  bool values_alias_keys_;
  double softmax_scale_;
};

}  // namespace latentkv
