// The checked description of one attention module: all that its weights, cache and kernels need.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "latentkv/config/attention_fields.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

inline constexpr int kMaxHiddenSize = 1 << 20;

namespace detail {

inline constexpr int kMaxTokenCount = 1 << 30;

inline Status check_mla_dims(const AttentionDims& dims) {
  LATENTKV_TRY(check_range("qk_nope_head_dim", dims.qk_nope_head_dim, 1, kMaxHeadWidth));
  return check_range("v_head_dim", dims.v_head_dim, 1, kMaxHeadWidth);
}

inline Status check_head_dims(const AttentionDims& dims) {
  LATENTKV_TRY(check_range("head_dim", dims.head_dim, 0, kMaxHeadWidth));
  LATENTKV_TRY(check_range("v_head_dim", dims.v_head_dim, 0, kMaxHeadWidth));
  LATENTKV_TRY(check_range("num_key_value_heads", dims.num_key_value_heads, 0, dims.num_heads));
  if (dims.head_dim == 0 && dims.hidden_size % dims.num_heads != 0) {
    return invalid("hidden_size is ", dims.hidden_size, ", expected a multiple of ",
                   "num_attention_heads (", dims.num_heads, ") since no head_dim is given");
  }
  if (dims.num_heads % dims.num_kv_heads() != 0) {
    return invalid("num_key_value_heads is ", dims.num_kv_heads(),
                   ", expected a divisor of num_attention_heads (", dims.num_heads, ")");
  }
  if (dims.shared_row) {
    LATENTKV_TRY(check_range("o_groups", dims.o_groups, 0, dims.num_heads));
    LATENTKV_TRY(
        check_range("o_lora_rank", dims.o_lora_rank, dims.o_groups > 0 ? 1 : 0, kMaxHeadWidth));
    if (dims.o_groups > 0 && dims.num_heads % dims.o_groups != 0) {
      return invalid("o_groups is ", dims.o_groups, ", expected a divisor of num_attention_heads (",
                     dims.num_heads, ")");
    }
    return check_range("qk_rope_head_dim", dims.qk_rope_head_dim, 0, dims.head_size());
  }
  return check_range("rotary_dim", dims.rotary_dim, 0, dims.head_size());
}

inline Status check_dims(const AttentionDims& dims, RopeLayout layout) {
  LATENTKV_TRY(check_range("hidden_size", dims.hidden_size, 1, kMaxHiddenSize));
  LATENTKV_TRY(check_range("num_attention_heads", dims.num_heads, 1, kMaxHeads));
  LATENTKV_TRY(check_range("q_lora_rank", dims.q_lora_rank, 0, kMaxHeadWidth));
  LATENTKV_TRY(check_range("kv_lora_rank", dims.kv_lora_rank, 0, kMaxHeadWidth));
  LATENTKV_TRY(check_range("qk_rope_head_dim", dims.qk_rope_head_dim, 0, kMaxHeadWidth));
  LATENTKV_TRY(dims.kind() == AttentionKind::mla ? check_mla_dims(dims) : check_head_dims(dims));
  if (layout == RopeLayout::none || dims.rope_dim() % 2 == 0) return {};
  const char* grouped_field = dims.rotary_dim > 0 ? "rotary_dim" : "head_dim";
  return invalid(dims.kind() == AttentionKind::grouped ? grouped_field : "qk_rope_head_dim", " is ",
                 dims.rope_dim(), ", which is odd; expected an even width, as RoPE rotates pairs");
}

inline Status check_indexer(const IndexerConfig& indexer, const AttentionDims& dims) {
  const int rotated = indexer.rope_layout == RopeLayout::none ? 0 : dims.rope_dim();
  LATENTKV_TRY(check_range("index_n_heads", indexer.num_heads, 1, kMaxHeads));
  LATENTKV_TRY(
      check_range("index_head_dim", indexer.head_dim, std::max(rotated, 1), kMaxHeadWidth));
  LATENTKV_TRY(check_range("index_topk", indexer.top_k, 1, kMaxTokenCount));
  LATENTKV_TRY(check_range("index_kpool", indexer.pool_size, 0, indexer.top_k));
  if (indexer.pool_size > 0 && indexer.top_k % indexer.pool_size != 0) {
    return invalid("index_topk is ", indexer.top_k, ", expected a multiple of index_kpool (",
                   indexer.pool_size, ")");
  }
  // With pools, a token cannot be selected by itself.
  const int max_forced = indexer.pool_size > 0 ? 0 : indexer.top_k;
  LATENTKV_TRY(check_range("index_init_tokens", indexer.first_tokens, 0, max_forced));
  LATENTKV_TRY(check_range("index_local_tokens", indexer.recent_tokens, 0,
                           max_forced - indexer.first_tokens));
  LATENTKV_TRY(check_range("candidate_topk_blocks", indexer.candidate_blocks, 0, kMaxTokenCount));
  LATENTKV_TRY(check_range("candidate_block_size", indexer.candidate_block_size,
                           indexer.candidate_blocks > 0 ? 1 : 0, kMaxTokenCount));
  if (dims.q_lora_rank == 0 && !indexer.queries_from_input) {
    return invalid("q_lora_rank is 0 or null, expected a query latent for the indexer to read");
  }
  if (indexer.key_norm != NormKind::rms && indexer.key_norm != NormKind::layer) {
    return invalid("indexer.key_norm is none or unknown, expected rms or layer");
  }
  return check_not_negative("indexer norm epsilon", indexer.key_norm_eps);
}

inline Status check_mla_options(const AttentionFields& fields) {
  if (fields.dims.kind() == AttentionKind::mla) return {};
  const std::pair<const char*, bool> options[] = {
      {"rope_key_norm", fields.rope_key_norm},
      {"learned_query_scale", fields.learned_query_scale},
      {"rope.learned_frequencies", fields.rope.learned_frequencies}};
  for (const auto& [name, is_set] : options) {
    if (is_set) return invalid(name, " is set, expected only in MLA");
  }
  return {};
}

inline Status check_fields(const AttentionFields& fields) {
  LATENTKV_TRY(check_dims(fields.dims, fields.rope.layout));
  LATENTKV_TRY(check_rope(fields.rope, fields.dims.rope_dim()));
  LATENTKV_TRY(check_not_negative("latent_norm_eps", fields.latent_norm_eps));
  LATENTKV_TRY(check_positive("query_scale", fields.query_scale));
  LATENTKV_TRY(check_positive("latent_scale", fields.latent_scale));
  LATENTKV_TRY(check_range("sliding_window", fields.sliding_window, 0, kMaxTokenCount));
  LATENTKV_TRY(check_range("compress_ratio", fields.compress_ratio, 0,
                           fields.dims.shared_row ? kMaxTokenCount : 0));
  LATENTKV_TRY(check_range("compressor.source_distance", fields.compressor.source_distance, 0,
                           fields.compress_ratio > 0 ? kMaxTokenCount : 0));
  LATENTKV_TRY(check_range("input_size", fields.input_size, 0, std::int64_t{2} * kMaxHiddenSize));
  LATENTKV_TRY(check_range("cache_source_distance", fields.cache_source_distance, 0,
                           fields.shares_cache ? kMaxTokenCount : 0));
  LATENTKV_TRY(check_mla_options(fields));
  if (fields.output_gate == OutputGate::from_query && fields.dims.q_lora_rank == 0) {
    return invalid("q_lora_rank is 0 or null, expected a query latent for the gate to read");
  }
  return fields.indexer ? check_indexer(*fields.indexer, fields.dims) : Status();
}

/// Derives the fields that were left at 0, and clears the fields that the kind does not use, so
/// that equal modules have equal fields and no stale `head_dim` is there to be misread.
constexpr AttentionDims resolved(const AttentionDims& dims) {
  const bool is_mla = dims.kind() == AttentionKind::mla;
  const bool is_grouped = dims.kind() == AttentionKind::grouped;
  return {.hidden_size = dims.hidden_size,
          .num_heads = dims.num_heads,
          .q_lora_rank = is_grouped ? 0 : dims.q_lora_rank,
          .kv_lora_rank = is_mla ? dims.kv_lora_rank : 0,
          .qk_nope_head_dim = is_mla ? dims.qk_nope_head_dim : 0,
          .qk_rope_head_dim = is_grouped ? 0 : dims.qk_rope_head_dim,
          .v_head_dim = dims.value_dim(),
          .num_key_value_heads = dims.num_kv_heads(),
          .head_dim = is_mla ? 0 : dims.head_size(),
          .rotary_dim = is_grouped ? dims.rope_dim() : 0,
          .shared_row = dims.shared_row,
          .o_groups = dims.shared_row ? dims.o_groups : 0,
          .o_lora_rank = dims.shared_row ? dims.o_lora_rank : 0};
}

inline Result<AttentionShape> cached_shape(const AttentionDims& dims, double softmax_scale) {
  if (dims.kind() == AttentionKind::grouped) {
    return AttentionShape::grouped(dims.num_heads, dims.num_kv_heads(), dims.head_size(),
                                   dims.value_dim(), softmax_scale);
  }
  // A shared row's rotated columns belong to the value too, so they are not a separate part.
  const int rope_part = dims.shared_row ? 0 : dims.rope_dim();
  return AttentionShape::absorbed(dims.num_heads, dims.head_size() - rope_part, rope_part,
                                  softmax_scale);
}

/// KV heads are split among the ranks while there are enough of them, and replicated beyond that.
/// A rank has whole output groups, or a part of one.
constexpr bool can_shard(const AttentionDims& dims, int ranks) {
  if (ranks < 1 || dims.num_heads % ranks != 0) return false;
  if (dims.o_groups % ranks != 0 && ranks % dims.o_groups != 0) return false;
  return dims.num_kv_heads() % ranks == 0 || ranks % dims.num_kv_heads() == 0;
}

/// The error for a split into `ranks`, listing the sizes for which `is_possible` holds.
template <class Predicate>
Status shard_error(int ranks, int num_heads, const Predicate& is_possible) {
  std::string possible = "1";
  for (int size = 2; size <= num_heads; ++size) {
    if (is_possible(size)) possible += concat(", ", size);
  }
  return invalid("tensor-parallel size is ", ranks, ", which cannot split ", num_heads,
                 " heads and their KV heads or output groups evenly; expected one of ", possible);
}

}  // namespace detail

/// Exists only when it is valid. Immutable, and cheap to copy.
class AttentionConfig {
 public:
  static Result<AttentionConfig> create(AttentionFields fields) {
    if (fields.dims.kind() != AttentionKind::grouped && fields.dims.qk_rope_head_dim == 0) {
      fields.rope.layout = RopeLayout::none;
      fields.rope_key_norm = false;
    }
    if (fields.rope.layout == RopeLayout::none) fields.rope.learned_frequencies = false;
    if (fields.indexer && fields.rope.layout == RopeLayout::none) {
      fields.indexer->rope_layout = RopeLayout::none;
    }
    LATENTKV_TRY(detail::check_fields(fields));
    fields.dims = detail::resolved(fields.dims);
    const double factor =
        fields.dims.kind() == AttentionKind::mla ? fields.rope.softmax_factor() : 1;
    const double scale =
        fields.softmax_scale.value_or(factor / std::sqrt(fields.dims.qk_head_dim()));
    LATENTKV_ASSIGN(const AttentionShape shape, detail::cached_shape(fields.dims, scale));
    return AttentionConfig(std::move(fields), shape);
  }

  /// The fields, with sizes that were 0 resolved and sizes that the kind does not use set to 0.
  const AttentionFields& fields() const { return *fields_; }
  const AttentionDims& dims() const { return fields_->dims; }
  const RopeConfig& rope() const { return fields_->rope; }
  AttentionKind kind() const { return dims().kind(); }
  double softmax_scale() const { return shape_.softmax_scale(); }

  /// Attention over the cache: `absorbed` for MLA and the shared row, otherwise `grouped`.
  const AttentionShape& shape() const { return shape_; }

  /// MLA's attention over keys and values expanded for every head. Fails for the other kinds.
  Result<AttentionShape> expanded_shape() const {
    if (kind() != AttentionKind::mla) {
      return detail::unsupported("attention kind is ", to_string(kind()), ", expected mla");
    }
    return AttentionShape::expanded(dims().num_heads, dims().qk_nope_head_dim, dims().rope_dim(),
                                    dims().value_dim(), softmax_scale());
  }

  /// What one of `ranks` tensor-parallel ranks holds: its share of the heads, with the latents and
  /// the indexer whole. An error lists the possible splits.
  Result<AttentionConfig> shard(int ranks) const {
    const auto is_possible = [&](int size) { return detail::can_shard(dims(), size); };
    if (!is_possible(ranks)) return detail::shard_error(ranks, dims().num_heads, is_possible);
    AttentionFields part = fields();
    part.dims.num_heads /= ranks;
    part.dims.num_key_value_heads = std::max(dims().num_kv_heads() / ranks, 1);
    part.dims.o_groups = detail::ceil_div(dims().o_groups, ranks);
    return create(std::move(part));
  }

  bool operator==(const AttentionConfig& other) const {
    return fields_ == other.fields_ || *fields_ == *other.fields_;
  }

 private:
  AttentionConfig(AttentionFields fields, const AttentionShape& shape)
      : fields_(std::make_shared<const AttentionFields>(std::move(fields))), shape_(shape) {}

  std::shared_ptr<const AttentionFields> fields_;
  AttentionShape shape_;
};

}  // namespace latentkv
