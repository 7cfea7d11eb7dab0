// The tensors that a checkpoint holds for one attention module.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "latentkv/config/attention_config.hpp"
#include "latentkv/core/tensor.hpp"

namespace latentkv {

struct ExpectedTensor {
  /// transformers' name below the module, such as "q_b_proj.weight". The gate and the sinks, whose
  /// names differ between families, are "linear_gate.weight" and "learnable_sink_param".
  std::string name;
  TensorShape shape;  ///< Matrices are [outputs, inputs].
};

namespace detail {

class TensorList {
 public:
  explicit TensorList(const AttentionFields& fields)
      : fields_(fields),
        dims_(fields.dims),
        inputs_(fields.input_width()),
        heads_(dims_.num_heads) {
    switch (dims_.kind()) {
      case AttentionKind::mla: add_mla(); break;
      case AttentionKind::shared_row: add_shared_row(); break;
      case AttentionKind::grouped: add_grouped(); break;
    }
  }

  const std::vector<ExpectedTensor>& tensors() const { return tensors_; }

 private:
  void add_linear(const std::string& name, std::int64_t outputs, std::int64_t inputs,
                  bool bias = false) {
    tensors_.push_back({name + ".weight", {outputs, inputs}});
    if (bias) tensors_.push_back({name + ".bias", {outputs}});
  }

  void add_query_scale(const std::string& owner, std::int64_t heads) {
    tensors_.push_back({owner + "ssmax_scaling.s", {heads}});
    tensors_.push_back({owner + "ssmax_scaling.b", {heads}});
  }

  void add_mla() {
    const bool gated = fields_.output_gate == OutputGate::from_query;
    const std::int64_t query_rows = heads_ * (dims_.qk_head_dim() + (gated ? dims_.v_head_dim : 0));
    const std::int64_t query_rank = dims_.q_lora_rank;
    if (query_rank > 0) {
      add_linear("q_a_proj", query_rank, inputs_, fields_.input_bias);
      tensors_.push_back({"q_a_layernorm.weight", {query_rank}});
      add_linear("q_b_proj", query_rows, gated ? 2 * query_rank : query_rank);
    } else {
      add_linear("q_proj", query_rows, inputs_);
    }
    if (fields_.learned_query_scale) add_query_scale("", heads_);
    if (!fields_.shares_cache) {
      add_linear("kv_a_proj_with_mqa", dims_.head_size(), inputs_, fields_.input_bias);
      tensors_.push_back({"kv_a_layernorm.weight", {dims_.kv_lora_rank}});
      if (fields_.rope_key_norm) {
        tensors_.push_back({"k_rope_only_layernorm.weight", {dims_.qk_rope_head_dim}});
      }
    }
    add_linear("kv_b_proj", heads_ * (dims_.qk_nope_head_dim + dims_.v_head_dim),
               dims_.kv_lora_rank);
    add_output();
    if (fields_.indexer && !fields_.indexer->shared) add_indexer(*fields_.indexer);
  }

  void add_shared_row() {
    const std::int64_t width = dims_.head_size();
    if (dims_.q_lora_rank > 0) {
      add_linear("q_a_proj", dims_.q_lora_rank, inputs_);
      tensors_.push_back({"q_a_norm.weight", {dims_.q_lora_rank}});
      add_linear("q_b_proj", heads_ * width, dims_.q_lora_rank);
    }
    add_linear("kv_proj", width, inputs_);
    tensors_.push_back({"kv_norm.weight", {width}});
    if (fields_.sinks) tensors_.push_back({"learnable_sink_param", {heads_}});
    if (dims_.o_groups > 0) {
      const std::int64_t ranks = std::int64_t{dims_.o_groups} * dims_.o_lora_rank;
      add_linear("o_a_proj", ranks, heads_ / dims_.o_groups * width);
      add_linear("o_b_proj", dims_.hidden_size, ranks);
    }
    if (fields_.compress_ratio == 0) return;
    if (fields_.compressor.source_distance == 0) add_compressor("compressor.", width);
    if (fields_.indexer && !fields_.indexer->shared) add_entry_indexer(*fields_.indexer);
  }

  void add_compressor(const std::string& owner, std::int64_t width) {
    const CompressorConfig& compressor = fields_.compressor;
    const std::int64_t columns = width * (compressor.overlaps ? 2 : 1);
    add_linear(owner + "kv_proj", columns, inputs_);
    if (compressor.has_gate) add_linear(owner + "gate_proj", columns, inputs_);
    if (compressor.has_position_bias) {
      tensors_.push_back({owner + "position_bias", {fields_.compress_ratio, columns}});
    }
    tensors_.push_back({owner + "kv_norm.weight", {width}});
  }

  void add_entry_indexer(const IndexerConfig& indexer) {
    const std::int64_t width = indexer.head_dim;
    if (!indexer.keys_from_entries) {
      add_compressor("compressor.indexer.", width);
    } else if (fields_.compressor.source_distance == 0) {
      add_linear("indexer.wk", width, dims_.head_size());
      tensors_.push_back({"indexer.k_norm.weight", {width}});
    }
    add_linear("compressor.indexer.q_b_proj", indexer.num_heads * width, dims_.q_lora_rank);
    add_linear("compressor.indexer.weights_proj", indexer.num_heads, inputs_);
  }

  void add_grouped() {
    const std::int64_t kv_heads = dims_.num_kv_heads();
    add_linear("q_proj", heads_ * dims_.head_size(), inputs_, fields_.input_bias);
    add_linear("k_proj", kv_heads * dims_.head_size(), inputs_, fields_.input_bias);
    add_linear("v_proj", kv_heads * dims_.value_dim(), inputs_, fields_.input_bias);
    add_output();
  }

  void add_output() {
    const std::int64_t values = heads_ * dims_.value_dim();
    add_linear("o_proj", dims_.hidden_size, values, fields_.output_bias);
    if (fields_.output_gate == OutputGate::per_value) add_linear("linear_gate", values, inputs_);
    if (fields_.output_gate == OutputGate::per_head) add_linear("linear_gate", heads_, inputs_);
    if (fields_.sinks) tensors_.push_back({"learnable_sink_param", {heads_}});
  }

  void add_indexer(const IndexerConfig& indexer) {
    const std::int64_t width = indexer.head_dim;
    if (indexer.queries_from_input) {
      tensors_.push_back({"indexer.q_input_norm.weight", {inputs_}});
      tensors_.push_back({"indexer.q_input_norm.bias", {inputs_}});
    }
    add_linear("indexer.wq_b", indexer.num_heads * width,
               indexer.queries_from_input ? inputs_ : dims_.q_lora_rank);
    if (indexer.learned_query_scale) add_query_scale("indexer.", indexer.num_heads);
    add_linear("indexer.wk", width, inputs_);
    tensors_.push_back({"indexer.k_norm.weight", {width}});
    if (indexer.key_norm == NormKind::layer) {
      tensors_.push_back({"indexer.k_norm.bias", {width}});
    }
    add_linear("indexer.weights_proj", indexer.num_heads, inputs_);
    if (indexer.pool_size > 0) {
      tensors_.push_back({"indexer.index_kpool_compress_ape", {indexer.pool_size, width}});
      tensors_.push_back({"indexer.index_kpool_compress_gate", {width, inputs_}});
    }
  }

  const AttentionFields& fields_;
  const AttentionDims& dims_;
  std::int64_t inputs_;
  std::int64_t heads_;
  std::vector<ExpectedTensor> tensors_;
};

}  // namespace detail

/// The module's tensors, in the order in which it uses them, the indexer's last.
inline std::vector<ExpectedTensor> expected_tensors(const AttentionConfig& attention) {
  return detail::TensorList(attention.fields()).tensors();
}

}  // namespace latentkv
