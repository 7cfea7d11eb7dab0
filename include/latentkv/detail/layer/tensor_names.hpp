// What families and file formats call the tensors of an attention module.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "latentkv/detail/layer/matrix_reader.hpp"
#include "latentkv/detail/layer/unused_tensors.hpp"

namespace latentkv::detail {

struct TensorAlias {
  std::string_view name;  ///< The name in `expected_tensors`.
  std::string_view alias;
};

inline constexpr auto kTensorAliases = std::to_array<TensorAlias>({
    {"q_b_proj", "q_gate_proj"},
    {"o_proj", "dense"},
    {"linear_gate", "g_proj"},
    {"linear_gate", "gate_proj"},
    {"learnable_sink_param", "sinks"},
    {"learnable_sink_param", "attention_sink_bias"},
    // Mistral's names for MLA.
    {"q_proj", "wq"},
    {"q_a_proj", "wq_a"},
    {"q_b_proj", "wq_b"},
    {"kv_a_proj_with_mqa", "wkv_a_with_mqa"},
    {"kv_b_proj", "wkv_b"},
    {"o_proj", "wo"},
    {"q_a_layernorm.weight", "q_a_norm.weight"},
    {"kv_a_layernorm.weight", "kv_a_norm.weight"},
    // DeepSeek's names for V4, which transformers also saves under.
    {"q_a_norm.weight", "q_norm.weight"},
    {"kv_proj", "wkv"},
    {"kv_norm.weight", "norm.weight"},
    {"learnable_sink_param", "attn_sink"},
    {"o_a_proj", "wo_a"},
    {"o_b_proj", "wo_b"},
    {"compressor.kv_proj", "compressor.wkv"},
    {"compressor.gate_proj", "compressor.wgate"},
    {"compressor.position_bias", "compressor.ape"},
    {"compressor.kv_norm.weight", "compressor.norm.weight"},
    {"compressor.indexer.kv_proj", "indexer.compressor.wkv"},
    {"compressor.indexer.gate_proj", "indexer.compressor.wgate"},
    {"compressor.indexer.position_bias", "indexer.compressor.ape"},
    {"compressor.indexer.kv_norm.weight", "indexer.compressor.norm.weight"},
    {"compressor.indexer.q_b_proj", "indexer.wq_b"},
    {"compressor.indexer.weights_proj", "indexer.weights_proj"},
    {"compressor.indexer.weights_proj", "compressor.indexer.scorer.weights_proj"},
});

/// llama.cpp's names, which follow "blk.N.".
inline constexpr TensorAlias kGgufAliases[] = {
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},
    {"o_proj", "attn_output"},
    {"q_a_proj", "attn_q_a"},
    {"q_b_proj", "attn_q_b"},
    {"kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"kv_b_proj", "attn_kv_b"},
    {"q_a_layernorm.weight", "attn_q_a_norm.weight"},
    {"kv_a_layernorm.weight", "attn_kv_a_norm.weight"},
    {"k_rope_only_layernorm.weight", "attn_k_norm.weight"},
    {"linear_gate", "attn_gate"},
    {"learnable_sink_param", "attn_sinks.weight"},
    {"ssmax_scaling.s", "attn_ssmax.weight"},
    {"ssmax_scaling.b", "attn_ssmax.bias"},
    {"indexer.ssmax_scaling.s", "indexer.ssmax.weight"},
    {"indexer.ssmax_scaling.b", "indexer.ssmax.bias"},
    {"indexer.q_input_norm.weight", "indexer.q_norm.weight"},
    {"indexer.q_input_norm.bias", "indexer.q_norm.bias"},
    {"indexer.wq_b", "indexer.attn_q_b"},
    {"indexer.wk", "indexer.attn_k"},
    {"indexer.weights_proj", "indexer.proj"},
    {"indexer.index_kpool_compress_ape", "indexer_compressor_ape.weight"},
    {"indexer.index_kpool_compress_gate", "indexer_compressor_gate.weight"},
    {"q_a_norm.weight", "attn_q_a_norm.weight"},
    {"kv_proj", "attn_kv"},
    {"kv_norm.weight", "attn_kv_a_norm.weight"},
    {"o_a_proj", "attn_output_a"},
    {"o_b_proj", "attn_output_b"},
    {"compressor.kv_proj", "attn_compressor_kv"},
    {"compressor.gate_proj", "attn_compressor_gate"},
    {"compressor.position_bias", "attn_compressor_ape.weight"},
    {"compressor.kv_norm.weight", "attn_compressor_norm.weight"},
    {"compressor.indexer.kv_proj", "indexer_compressor_kv"},
    {"compressor.indexer.gate_proj", "indexer_compressor_gate"},
    {"compressor.indexer.position_bias", "indexer_compressor_ape.weight"},
    {"compressor.indexer.kv_norm.weight", "indexer_compressor_norm.weight"},
    {"compressor.indexer.q_b_proj", "indexer.attn_q_b"},
    {"compressor.indexer.weights_proj", "indexer.proj"},
};

/// The full name for `name` below `prefix`: the first of its spellings for which `exists` holds.
/// Falls back to the usual spelling in that kind of file, for the error message.
template <class Exists>
std::string find_spelling(const std::string& prefix, std::string_view name, const Exists& exists) {
  std::string usual = concat(prefix, name);
  if (exists(usual)) return usual;
  for (const TensorAlias& entry : kTensorAliases) {
    if (entry.name == name && exists(concat(prefix, entry.alias)))
      return concat(prefix, entry.alias);
  }
  for (const TensorAlias& entry : kGgufAliases) {
    if (entry.name == name && (is_gguf_prefix(prefix) || exists(concat(prefix, entry.alias)))) {
      return concat(prefix, entry.alias);
    }
  }
  return usual;
}

/// Whether `source` has the matrix `name`, in any format.
inline bool is_matrix(const TensorSource& source, std::string_view name) {
  return std::any_of(std::begin(kWeightParts), std::end(kWeightParts), [&](std::string_view part) {
    return source.contains(concat(name, ".", part));
  });
}

inline std::string matrix_name(const TensorSource& source, const std::string& prefix,
                               std::string_view name) {
  return find_spelling(prefix, name,
                       [&](std::string_view full) { return is_matrix(source, full); });
}

}  // namespace latentkv::detail
