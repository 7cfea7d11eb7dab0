// Rebuilds kv_b_proj from the two absorbed halves that llama.cpp and MLX store in its place.
#pragma once

#include <cstdint>
#include <string_view>

#include "latentkv/core/tensor.hpp"

namespace latentkv::detail {

struct SplitKvBNames {
  std::string_view key;    ///< [heads, kv_lora_rank, key width]: each head's rows, transposed.
  std::string_view value;  ///< [heads, v_head_dim, kv_lora_rank]
};

inline constexpr SplitKvBNames kSplitKvBNames[] = {{"attn_k_b", "attn_v_b"},
                                                   {"embed_q", "unembed_out"}};

/// Returns [heads * (key width + v_head_dim), kv_lora_rank], in the halves' type if they have the
/// same and otherwise in f32.
inline Result<Tensor> join_kv_b(const Tensor& key, const Tensor& value) {
  const std::int64_t heads = key.shape[0];
  const std::int64_t rank = key.shape[1];
  const std::int64_t key_width = key.shape[2];
  const std::int64_t value_width = value.shape[1];
  const DType type = key.dtype == value.dtype ? key.dtype : DType::f32;
  return make_tensor(type, {heads * (key_width + value_width), rank}, [&](void* data) {
    std::int64_t next = 0;
    const auto append = [&](const Tensor& half, std::int64_t index) {
      store_element(type, data, next++, load_element(half.dtype, half.data, index));
    };
    for (std::int64_t head = 0; head < heads; ++head) {
      for (std::int64_t row = 0; row < key_width; ++row) {
        for (std::int64_t col = 0; col < rank; ++col) {
          append(key, (head * rank + col) * key_width + row);
        }
      }
      for (std::int64_t index = 0; index < value_width * rank; ++index) {
        append(value, head * value_width * rank + index);
      }
    }
  });
}

}  // namespace latentkv::detail
