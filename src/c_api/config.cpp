// Configs, and what is derived from them.
#include "config.hpp"

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "boundary.hpp"
#include "enums.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/layer/rope_table.hpp"
#ifdef LATENTKV_HAS_IO
#include "latentkv/io/config_file.hpp"
#include "latentkv/io/quantisation_config.hpp"
#endif

using namespace latentkv;
using namespace latentkv::c_api;

namespace {

std::string join_lines(std::span<const std::string> lines) {
  std::string text;
  for (const std::string& line : lines) {
    text += text.empty() ? line : "\n" + line;
  }
  return text;
}

/// The module's undescribed features, and those that only the C++ fields can express.
std::vector<std::string> undescribed_in_c(const AttentionFields& fields) {
  const IndexerConfig indexer = fields.indexer.value_or(IndexerConfig());
  const std::pair<bool, const char*> features[] = {
      {fields.cache_source_distance > 0, "a cache shared between layers"},
      {fields.compress_ratio > 0, "compressed KV"},
      {fields.dims.o_groups > 0, "a grouped output projection"},
      {fields.rope_key_norm, "an RMSNorm on the rope key"},
      {fields.learned_query_scale, "a learned query scale for each head"},
      {fields.rope.learned_frequencies, "learned RoPE frequencies"},
      {fields.input_width() != fields.dims.hidden_size, "an input wider than the hidden state"},
      {indexer.queries_from_input, "indexer queries made from the module's input"},
      {indexer.first_tokens > 0, "first tokens that the indexer always selects"},
      {indexer.recent_tokens > 0, "recent tokens that the indexer always selects"}};
  std::vector<std::string> lines = fields.undescribed;
  for (const auto& [is_present, feature] : features) {
    if (is_present) lines.emplace_back(feature);
  }
  return lines;
}

latentkv_config* new_config(ModelArchConfig arch, std::string warnings,
                            Result<WeightOptions> weight_options) {
  std::vector<std::string> undescribed;
  for (const AttentionConfig& module : arch.attentions()) {
    undescribed.push_back(join_lines(undescribed_in_c(module.fields())));
  }
  return new latentkv_config{std::move(arch), std::move(warnings), std::move(undescribed),
                             std::move(weight_options)};
}

Result<std::vector<double>> to_factors(std::string_view name, const double* data,
                                       std::size_t count) {
  LATENTKV_ASSIGN(const auto factors, to_span(name, data, count));
  return std::vector(factors.begin(), factors.end());
}

Result<RopeConfig> to_rope(const latentkv_rope_fields* caller) {
  RopeConfig rope;
  if (caller == nullptr) return rope;
  LATENTKV_ASSIGN(const latentkv_rope_fields given, read_struct("rope", caller));
  LATENTKV_ASSIGN(rope.layout, kRopeLayoutTable.from_c("rope.layout", given.layout));
  LATENTKV_ASSIGN(rope.scaling, kRopeScalingTable.from_c("rope.scaling", given.scaling));
  rope.theta = or_default(given.theta, rope.theta);
  rope.factor = or_default(given.factor, rope.factor);
  rope.original_max_position_embeddings = given.original_max_position_embeddings;
  rope.truncate = given.untruncated == 0;
  rope.beta_fast = or_default(given.beta_fast, rope.beta_fast);
  rope.beta_slow = or_default(given.beta_slow, rope.beta_slow);
  rope.mscale = or_default(given.mscale, rope.mscale);
  rope.mscale_all_dim = given.mscale_all_dim;
  LATENTKV_ASSIGN(rope.short_factor,
                  to_factors("rope.short_factor", given.short_factor, given.num_factors));
  LATENTKV_ASSIGN(rope.long_factor,
                  to_factors("rope.long_factor", given.long_factor, given.num_factors));
  rope.low_freq_factor = or_default(given.low_freq_factor, rope.low_freq_factor);
  rope.high_freq_factor = or_default(given.high_freq_factor, rope.high_freq_factor);
  if (given.attention_factor != 0) rope.attention_factor = given.attention_factor;
  rope.attn_factor = or_default(given.attn_factor, rope.attn_factor);
  rope.llama_4_scaling_beta = given.llama_4_scaling_beta;
  return rope;
}

Result<ModelArchConfig> to_arch(const latentkv_config_fields* caller) {
  LATENTKV_ASSIGN(const latentkv_config_fields given, read_struct("fields", caller));
  AttentionFields fields{.dims = {.hidden_size = given.hidden_size,
                                  .num_heads = given.num_heads,
                                  .q_lora_rank = given.q_lora_rank,
                                  .kv_lora_rank = given.kv_lora_rank,
                                  .qk_nope_head_dim = given.qk_nope_head_dim,
                                  .qk_rope_head_dim = given.qk_rope_head_dim,
                                  .v_head_dim = given.v_head_dim,
                                  .num_key_value_heads = given.num_key_value_heads,
                                  .head_dim = given.head_dim,
                                  .rotary_dim = given.rotary_dim},
                         .sliding_window = given.sliding_window};
  LATENTKV_ASSIGN(fields.rope, to_rope(given.rope));
  if (given.softmax_scale != 0) fields.softmax_scale = given.softmax_scale;
  return ModelArchConfig::create(std::move(fields), given.num_layers);
}

Result<std::vector<std::string>> to_overrides(const char* const* overrides, std::size_t count) {
  LATENTKV_ASSIGN(const auto given, to_span("overrides", overrides, count));
  std::vector<std::string> texts;
  for (const char* text : given) {
    LATENTKV_TRY(check_not_null(detail::concat("overrides[", texts.size(), "]"), text));
    texts.emplace_back(text);
  }
  return texts;
}

Result<const AttentionConfig*> find_module(const latentkv_config* config, int attention) {
  LATENTKV_TRY(check_not_null("config", config));
  LATENTKV_TRY(detail::check_range("attention", attention, 0, config->arch.num_attentions() - 1));
  return &config->arch.attentions()[attention];
}

Status check_positions(const std::int32_t* positions, std::size_t tokens) {
  LATENTKV_ASSIGN(const auto given, to_span("positions", positions, tokens));
  for (std::size_t token = 0; token < tokens; ++token) {
    if (given[token] < 0) {
      return detail::invalid("positions[", token, "] is ", given[token], ", expected 0 or more");
    }
  }
  return {};
}

Status fill_shape(latentkv_shape* caller, latentkv_shape_kind kind, const AttentionShape& shape) {
  LATENTKV_TRY(check_struct("shape", caller));
  fill_struct(caller, {.kind = kind,
                       .num_heads = shape.num_heads(),
                       .num_kv_heads = shape.num_kv_heads(),
                       .key_dim = shape.key_dim(),
                       .rope_dim = shape.rope_dim(),
                       .value_dim = shape.value_dim(),
                       .softmax_scale = shape.softmax_scale()});
  return {};
}

}  // namespace

latentkv_status latentkv_config_create(const latentkv_config_fields* fields,
                                       latentkv_config** config) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(ModelArchConfig arch, to_arch(fields));
    LATENTKV_TRY(check_not_null("config", config));
    *config = new_config(std::move(arch), "", WeightOptions());
    return {};
  });
}

latentkv_status latentkv_config_load(const char* path, const char* const* overrides,
                                     size_t num_overrides, latentkv_config** config) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("path", path));
    LATENTKV_ASSIGN(const auto texts, to_overrides(overrides, num_overrides));
    LATENTKV_TRY(check_not_null("config", config));
#ifdef LATENTKV_HAS_IO
    LATENTKV_ASSIGN(ConfigFile file, load_config(path, texts));
    *config =
        new_config(std::move(file.arch), join_lines(file.warnings), read_weight_options(file.keys));
    return {};
#else
    return no_readers();
#endif
  });
}

latentkv_status latentkv_config_shard(const latentkv_config* config, int32_t ranks,
                                      latentkv_config** shard) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("config", config));
    LATENTKV_TRY(check_not_null("shard", shard));
    LATENTKV_ASSIGN(ModelArchConfig part, config->arch.shard(ranks));
    *shard =
        new_config(std::move(part), config->warnings,
                   ranks == 1 ? config->weight_options
                              : detail::invalid("config is a shard, expected the whole model's"));
    return {};
  });
}

void latentkv_config_destroy(latentkv_config* config) {
  delete config;
}

latentkv_status latentkv_config_get_info(const latentkv_config* config,
                                         latentkv_config_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("config", config));
    LATENTKV_TRY(check_struct("info", info));
    fill_struct(info, {.num_layers = config->arch.num_layers(),
                       .num_attentions = config->arch.num_attentions(),
                       .hidden_size = config->arch.hidden_size(),
                       .head_size = config->arch.head_size(),
                       .warnings = config->warnings.c_str()});
    return {};
  });
}

latentkv_status latentkv_config_get_attention_info(const latentkv_config* config, int32_t attention,
                                                   latentkv_attention_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const AttentionConfig* module, find_module(config, attention));
    LATENTKV_TRY(check_struct("info", info));
    const AttentionFields& fields = module->fields();
    const AttentionDims& dims = module->dims();
    fill_struct(info, {.kind = kAttentionKindTable.to_c(module->kind()),
                       .num_heads = dims.num_heads,
                       .num_kv_heads = dims.num_kv_heads(),
                       .head_size = dims.head_size(),
                       .qk_head_dim = dims.qk_head_dim(),
                       .v_head_dim = dims.value_dim(),
                       .q_lora_rank = dims.q_lora_rank,
                       .kv_lora_rank = dims.kv_lora_rank,
                       .qk_nope_head_dim = dims.qk_nope_head_dim,
                       .rope_dim = dims.rope_dim(),
                       .rope_layout = kRopeLayoutTable.to_c(fields.rope.layout),
                       .sliding_window = fields.sliding_window,
                       .index_top_k = fields.indexer ? fields.indexer->top_k : 0,
                       .has_sinks = fields.sinks,
                       .softmax_scale = module->softmax_scale(),
                       .latent_norm_eps = fields.latent_norm_eps,
                       .query_scale = fields.query_scale,
                       .latent_scale = fields.latent_scale,
                       .undescribed = config->undescribed[attention].c_str()});
    return {};
  });
}

latentkv_status latentkv_config_get_shape(const latentkv_config* config, int32_t attention,
                                          latentkv_shape* shape) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const AttentionConfig* module, find_module(config, attention));
    const bool is_absorbed = module->shape().values_alias_keys();
    return fill_shape(shape, is_absorbed ? LATENTKV_SHAPE_ABSORBED : LATENTKV_SHAPE_GROUPED,
                      module->shape());
  });
}

latentkv_status latentkv_config_get_expanded_shape(const latentkv_config* config, int32_t attention,
                                                   latentkv_shape* shape) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const AttentionConfig* module, find_module(config, attention));
    LATENTKV_ASSIGN(const AttentionShape expanded, module->expanded_shape());
    return fill_shape(shape, LATENTKV_SHAPE_EXPANDED, expanded);
  });
}

latentkv_status latentkv_config_get_cache_bytes(const latentkv_config* config,
                                                latentkv_cache_format format, int64_t tokens,
                                                int64_t* bytes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("config", config));
    LATENTKV_TRY(check_not_null("bytes", bytes));
    LATENTKV_ASSIGN(const CacheFormat stored, kFormatTable.from_c("format", format));
    LATENTKV_ASSIGN(const CacheFootprint footprint, CacheFootprint::create(config->arch, stored));
    const std::optional<std::int64_t> size = footprint.bytes(tokens);
    if (!size) {
      return detail::invalid("tokens is ", tokens,
                             ", expected a count from 0 whose cache is below 2^63 bytes");
    }
    *bytes = *size;
    return {};
  });
}

latentkv_status latentkv_config_get_cos_sin(const latentkv_config* config, int32_t attention,
                                            const int32_t* positions, size_t tokens,
                                            int64_t prompt_length, float* cos_sin) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const AttentionConfig* module, find_module(config, attention));
    const RopeTable table(*module);
    if (table.width() == 0) return detail::unsupported("attention ", attention, " has no RoPE");
    if (module->rope().learned_frequencies) {
      return detail::unsupported("attention ", attention, " has learned RoPE frequencies, which ",
                                 "are weights and not in the config");
    }
    LATENTKV_TRY(check_positions(positions, tokens));
    LATENTKV_TRY(check_array("cos_sin", cos_sin, tokens, table.width() * sizeof(float)));
    for (std::size_t token = 0; token < tokens; ++token) {
      table.fill(positions[token], prompt_length, cos_sin + token * table.width());
    }
    return {};
  });
}

latentkv_status latentkv_config_get_token_scales(const latentkv_config* config, int32_t attention,
                                                 const int32_t* positions, size_t tokens,
                                                 float* token_scales) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const AttentionConfig* module, find_module(config, attention));
    if (module->fields().learned_query_scale) {
      return detail::unsupported("attention ", attention, " has a learned query scale for each ",
                                 "head, which is a weight and not in the config");
    }
    LATENTKV_TRY(check_positions(positions, tokens));
    LATENTKV_ASSIGN(const auto scales, to_span("token_scales", token_scales, tokens));
    for (std::size_t token = 0; token < tokens; ++token) {
      scales[token] = static_cast<float>(module->rope().query_scale(positions[token]));
    }
    return {};
  });
}
