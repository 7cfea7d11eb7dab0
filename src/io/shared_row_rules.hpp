// Reads what only DeepSeek-V4 and V4.1 have: the grouped output projection and the compressor.
#pragma once

#include "field_reader.hpp"
#include "latentkv/config/attention_config.hpp"
#include "layer_spec.hpp"

namespace latentkv::detail {

struct SharedRowRules {
  static void apply(FieldReader& reader, const LayerSpec& spec, AttentionFields& fields) {
    fields.dims.o_groups = reader.size("o_groups", 0, kMaxHeads, 0);
    fields.dims.o_lora_rank = reader.size("o_lora_rank", 0, kMaxHeadWidth, 0);
    fields.latent_norm_eps = reader.number("rms_norm_eps", fields.latent_norm_eps);
    fields.query_head_norm = reader.flag("query_head_norm", true);
    fields.compress_ratio = spec.compress_ratio;
    const bool has_position_bias = reader.flag("compressor_position_bias", true);
    if (spec.compress_ratio == 0) return;
    fields.compressor = {.overlaps = spec.overlaps_entries,
                         .has_gate = has_position_bias || spec.compress_ratio > 1,
                         .has_position_bias = has_position_bias,
                         .source_distance = spec.entry_source_distance};
  }
};

}  // namespace latentkv::detail
