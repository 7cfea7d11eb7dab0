// Judges by its name whether a key that no rule has read may bear on attention.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text.hpp"

namespace latentkv::detail {

/// Whole keys that change no attention module, although their words or values suggest it.
inline constexpr std::string_view kHarmlessKeys =
    // transformers' own settings.
    "use_cache cache_implementation output_attentions output_hidden_states output_past is_decoder "
    "return_dict_in_generate do_sample early_stopping torchscript use_bfloat16 "
    "tie_encoder_decoder gradient_checkpointing low_cpu_mem_usage trust_remote_code "
    "remove_invalid_values output_scores auto_map architectures "
    // Choices of kernel or of precision.
    "_attn_implementation _attn_implementation_autoset _attn_implementation_internal "
    "attn_implementation attn_config.attn_impl use_flash_attn use_flash_attention "
    "_flash_attn_2_enabled attention_softmax_in_fp32 scale_attention_softmax_in_fp32 "
    "apply_query_key_layer_scaling reorder_and_upcast_attn masked_softmax_fusion "
    "use_associative_scan kv_cache_dtype kv_cache_quant_algo kv_cache_scheme "
    // The layer around the module.
    "parallel_attn num_ln_in_parallel_attn attn_res_block_size attn_res.block_size "
    "n_layers_per_attn_res_block sandwich_norm use_sandwich_norm use_post_norm post_layer_norm "
    "rmsnorm farskip gated_norm_rank do_layer_norm_before layer_norm_elementwise_affine "
    "scale_depth dim_model_base norm_type latent_moe_use_norm moe_latent_size expert_latent_length "
    "original_rope learnable_sink_init index_share_for_mtp_iteration "
    // The feed-forward block and the embeddings.
    "hidden_dim inter_dim block_multiple_of hidden_size_per_layer_input "
    "embedding_length_per_layer_input heads_per_ngram lm_head_multiplier "
    // Other kinds of layer.
    "linear_attn_config num_kv_heads_for_linear_attn group_norm_size chunk_size use_conv_bias "
    "conv_l_cache "
    "attention.group_norm_groups "
    // GGUF's epsilons of the norms around the module, and a note on training.
    "attention.layer_norm_epsilon attention.group_norm_epsilon rope.scaling.finetuned "
    // Heads and inputs of draft models.
    "block_size lm_head rm_head sample_from_anchor num_target_layers target_layers "
    "target_layer_ids target_num_hidden_layers target_hidden_size eagle_config "
    // Limits on the context.
    "max_source_positions max_target_positions "
    // The second stack of an encoder-decoder model.
    "encoder_attention_heads encoder_layers num_encoder_attention_heads num_encoder_layers";

/// Phrases in which a word of attention means something else. They are dropped from a name.
inline constexpr std::string_view kIdioms =
    "first_k top_k moe_k token_index ignore_index _start_index _end_index view_pos";

// The lists below hold words of a key's name, and apply in this order.

/// Training, tokens, other modalities, extra prediction heads and the storage of weights.
inline constexpr std::string_view kUnrelatedWords =
    "dropout pdrop layerdrop initializer loss version vision visual image video audio speech mm "
    "multimodal projector mtp nextn markov confidence quantization compression unsloth "
    "summary tokenizer";

/// Layers without a KV cache. Their sizes do not matter, but their places do.
inline constexpr std::string_view kOtherMixerWords = "linear mamba ssm kda gdn lightning shortconv";
inline constexpr std::string_view kPlacementWords =
    "layer layers pattern indices idx idxs ids period interval freq every";

inline constexpr std::string_view kAttentionWords =
    "attn attention attentions mla mha gqa mqa dsa nsa swa rope mrope rotary nope yarn alibi kv qk "
    "qkv q k v query queries key keys value values head heads latent lora window sliding sink "
    "sinks index indexer cache causal bidirectional softmax ssmax position positions positional "
    "pos theta";

/// The feed-forward block, the embeddings, the residual stream and the output.
inline constexpr std::string_view kOtherBlockWords =
    "moe expert experts router routed route routing topk mlp ffn ff feed intermediate dense act "
    "activation swiglu gelu vocab embedding embeddings embed emb tie tied token ngram engram ple "
    "hash logit logits residual hc mhc ihc hyper altup laurel eps epsilon layernorm aux step init "
    "adapter adapters classifier";

/// Words that attention shares with the rest of a model.
inline constexpr std::string_view kAmbiguousWords =
    "layer layers block blocks pattern hybrid local global sparse sparsity chunk share shared "
    "sharing gate gated gating norm bias scale scaling multiplier clip cap softcap softcapping "
    "compress rank dim loop loops cycles passes recurrent rel relative";

/// What is assumed unless a key says otherwise, so that false and 0 matter too.
inline constexpr std::string_view kAssumedWords = "rope rotary causal";

/// What matters of a key's value.
enum class Setting {
  off,  ///< false or 0.
  on,   ///< true, or a list with an entry for each layer.
  other,
};

/// `value` is a scalar as JSON.
inline Setting setting_of(std::string_view value) {
  if (value == "true") return Setting::on;
  return value == "false" || value == "0" || value == "0.0" ? Setting::off : Setting::other;
}

/// `name` is a key's whole path, without a text config's or a GGUF architecture's prefix.
class KeyName {
 public:
  explicit KeyName(std::string_view name) : name_(lower_case(name)) {
    static const std::vector<std::string_view> idioms = words(kIdioms);
    static const Vocabulary vocabulary = make_vocabulary();
    for (const std::string_view idiom : idioms) {
      if (const std::size_t at = name_.find(idiom); at != std::string::npos) {
        name_.erase(at, idiom.size());
      }
    }
    const auto lists_of = [&](std::string_view word) {
      const auto entry = vocabulary.find(word);
      return entry == vocabulary.end() ? 0U : entry->second;
    };
    lists_ = lists_of(name_) & harmless_key;
    for (std::string_view rest = name_; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find_first_of("_.- "));
      lists_ |= lists_of(word) & ~harmless_key;
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    }
  }

  bool is_harmless() const {
    return has(harmless_key) || has(unrelated) || (has(other_mixer) && !has(placement));
  }

  bool names_attention() const { return !is_harmless() && has(attention); }

  /// A switch that is on counts even if its name says nothing, since it turns some feature on.
  bool may_bear_on_attention(Setting setting) const {
    if (is_harmless()) return false;
    if (setting == Setting::off) return has(assumed) && name_.find("non_") == std::string::npos;
    return has(attention) || (!has(other_block) && (setting == Setting::on || has(ambiguous)));
  }

 private:
  /// One bit for each of the lists above.
  enum List : unsigned {
    harmless_key = 1,
    unrelated = 2,
    other_mixer = 4,
    placement = 8,
    attention = 16,
    other_block = 32,
    ambiguous = 64,
    assumed = 128,
  };
  using Vocabulary = std::unordered_map<std::string_view, unsigned>;

  static Vocabulary make_vocabulary() {
    const std::pair<std::string_view, List> lists[] = {
        {kHarmlessKeys, harmless_key},   {kUnrelatedWords, unrelated},
        {kOtherMixerWords, other_mixer}, {kPlacementWords, placement},
        {kAttentionWords, attention},    {kOtherBlockWords, other_block},
        {kAmbiguousWords, ambiguous},    {kAssumedWords, assumed}};
    Vocabulary vocabulary;
    for (const auto& [text, list] : lists) {
      for (const std::string_view word : words(text)) {
        vocabulary[word] |= list;
      }
    }
    return vocabulary;
  }

  bool has(List list) const { return (lists_ & list) != 0; }

  std::string name_;
  unsigned lists_ = 0;  ///< The lists that have the name or one of its words.
};

/// The warning for such a key. `value` is printable.
inline std::string unread_key_warning(std::string_view key, std::string_view value) {
  return concat(key, " is ", value, ", which may bear on attention and is not applied");
}

}  // namespace latentkv::detail
