// Judges by its name whether a key that no rule has read is known to leave attention alone.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text.hpp"

namespace latentkv::detail {

/// Whole keys that change no attention module, and that no word below rules out.
inline constexpr std::string_view kHarmlessKeys =
    // transformers' own settings, and its trainer's.
    "use_cache cache_implementation output_attentions output_hidden_states output_past is_decoder "
    "return_dict_in_generate do_sample early_stopping torchscript use_bfloat16 "
    "tie_encoder_decoder gradient_checkpointing low_cpu_mem_usage trust_remote_code "
    "remove_invalid_values output_scores auto_map architectures model_type "
    "task_specific_params problem_type num_labels weight_map name steps max_steps "
    // Generation.
    "generation_config temperature top_k top_p min_p typical_p max_length min_length num_beams "
    "num_beam_groups num_return_sequences max_new_tokens bad_words_ids "
    // Choices of kernel or of precision.
    "_attn_implementation _attn_implementation_autoset _attn_implementation_internal "
    "attn_implementation attn_config.attn_impl use_flash_attn use_flash_attention "
    "_flash_attn_2_enabled attention_softmax_in_fp32 scale_attention_softmax_in_fp32 "
    "apply_query_key_layer_scaling reorder_and_upcast_attn masked_softmax_fusion "
    "use_associative_scan kv_cache_dtype kv_cache_quant_algo kv_cache_scheme "
    "compression_config quantize_config transformers.js_config ep_size tp_size tensor_data_layout "
    // The layer around the module.
    "parallel_attn num_ln_in_parallel_attn attn_res_block_size attn_res.block_size "
    "n_layers_per_attn_res_block sandwich_norm use_sandwich_norm use_post_norm post_layer_norm "
    "rmsnorm farskip gated_norm_rank do_layer_norm_before layer_norm_elementwise_affine "
    "scale_depth dim_model_base norm_type latent_moe_use_norm moe_latent_size expert_latent_length "
    "original_rope learnable_sink_init index_share_for_mtp_iteration "
    // The feed-forward block and the embeddings.
    "hidden_dim inter_dim block_multiple_of hidden_size_per_layer_input "
    "embedding_length_per_layer_input heads_per_ngram lm_head_multiplier n_group "
    "n_limited_groups num_limited_groups d_inner n_inner dff afn multiple_of pooling_type "
    // Other kinds of layer.
    "num_kv_heads_for_linear_attn conv_l_cache group_norm_size attention.group_norm_groups "
    // GGUF's epsilons of the norms around the module, and a note on training.
    "attention.layer_norm_epsilon attention.group_norm_epsilon rope.scaling.finetuned "
    // Heads and inputs of draft models.
    "lm_head rm_head sample_from_anchor num_target_layers target_layers "
    "target_layer_ids target_num_hidden_layers target_hidden_size eagle_config "
    // Limits on the context.
    "max_source_positions max_target_positions n_ctx initial_context_length "
    "max_seq_length max_sequence_length "
    // The second stack of an encoder-decoder model.
    "encoder_attention_heads encoder_layers num_encoder_attention_heads num_encoder_layers";

/// Phrases in which a word of attention means something else. They are dropped from a name.
inline constexpr std::string_view kIgnoredPhrases =
    "first_k top_k token_index _start_index _end_index";

// The lists below hold words of a key's name, or pairs of them, and apply in this order.

/// Training, other modalities, extra prediction heads and the storage of weights.
inline constexpr std::string_view kUnrelatedWords =
    "dropout pdrop layerdrop initializer loss vision visual image video audio speech mm "
    "multimodal projector mtp nextn markov confidence quantization unsloth tokenizer "
    "ignore_index view_pos";

/// Layers without a KV cache. Once their places are read, their sizes do not matter.
inline constexpr std::string_view kOtherMixerWords = "linear mamba ssm kda gdn lightning shortconv";
inline constexpr std::string_view kPlacementWords =
    "layer layers pattern indices idx idxs ids period interval freq every";

inline constexpr std::string_view kAttentionWords =
    "attn attention attentions mla mha gqa mqa dsa nsa swa rope mrope rotary nope yarn alibi kv qk "
    "qkv q k v query queries key keys value values head heads latent lora window sliding sink "
    "sinks index indexer cache causal bidirectional softmax ssmax position positions positional "
    "pos theta";

/// The rest of a model, and notes on it. A word that attention uses too, such as "token", "topk",
/// "dense" or "logit", counts only in a pair.
inline constexpr std::string_view kOtherPartWords =
    // The feed-forward block.
    "moe moe_k expert experts router routed route routing mlp ffn ff feed intermediate act "
    "activation swiglu gelu topk_group topk_method norm_topk grouped_topk scoring_func score_func "
    "score_function dense_layers dense_block dense_blocks dense_replace sparse_step "
    // Tokens and embeddings.
    "vocab embedding embeddings embed emb tie tied token_id token_ids bos eos pad padding_idx unk "
    "suppress_tokens ngram engram ple oe hash "
    // The residual stream and the output.
    "residual hc mhc ihc hyper altup laurel eps epsilon post_layernorm final_logit output_logit "
    "logit_scale logits_scaling logits_to logits_mup adapter adapters classifier summary penalty "
    // Training and provenance.
    "train training trained pretraining finetuning aux init seed warmup epochs lr learning_rate "
    "optimizer batch dataset dtype version model_name path url author license comment comments "
    "note notes remark remarks description metadata";

/// Sizes that belong to the layers without a KV cache, in a model that has such layers.
inline constexpr std::string_view kMixerSizeWords =
    "conv conv1d time_step chunk_size expand n_groups state_size lru";

/// Features that are on by default, so a key that sets one to false or 0 matters too.
inline constexpr std::string_view kDefaultOnWords =
    "rope rotary causal kv_a kv_norm kv_layernorm latent_norm";
/// The same, but only in a name that also has an attention word.
inline constexpr std::string_view kScaleWords = "scale scaled scaling temperature";

/// Whether `value`, a scalar as JSON, is false or 0.
inline bool is_off(std::string_view value) {
  return value == "false" || value == "0" || value == "0.0";
}

/// `name` is a key's whole path, without a text config's or a GGUF architecture's prefix.
class KeyClassifier {
 public:
  /// `has_other_layers`: whether the config gives some layers another mixer than attention.
  KeyClassifier(std::string_view name, bool has_other_layers)
      : name_(lower_case(name)), has_other_layers_(has_other_layers) {
    static const std::vector<std::string_view> phrases = words(kIgnoredPhrases);
    static const Vocabulary vocabulary = make_vocabulary();
    const auto lists_of = [&](std::string_view word) {
      const auto entry = vocabulary.find(word);
      return entry == vocabulary.end() ? 0U : entry->second;
    };
    lists_ = lists_of(name_) & harmless_key;
    for (const std::string_view phrase : phrases) {
      if (const std::size_t at = name_.find(phrase); at != std::string::npos) {
        name_.erase(at, phrase.size());
      }
    }
    for (std::string_view rest = name_; !rest.empty();) {
      std::string_view word = rest.substr(0, rest.find_first_of(kSeparators));
      const std::string_view pair =
          rest.substr(0, rest.find_first_of(kSeparators, word.size() + 1));
      if ((lists_of(pair) & ~harmless_key) != 0) word = pair;
      lists_ |= lists_of(word) & ~harmless_key;
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    }
  }

  bool is_harmless() const {
    return has(harmless_key) || has(unrelated) ||
           (has_other_layers_ && has(other_mixer) && !has(placement));
  }

  bool names_attention() const { return !is_harmless() && has(attention); }

  /// A name with no known word is assumed to affect attention.
  bool may_bear_on_attention(bool is_switched_off) const {
    if (is_harmless()) return false;
    const bool is_elsewhere = has(other_part) || (has_other_layers_ && has(mixer_size));
    if (!is_switched_off) return has(attention) || !is_elsewhere;
    return (has(assumed) && name_.find("non_") == std::string::npos) ||
           (has(attention) && has(scale));
  }

 private:
  static constexpr std::string_view kSeparators = "_.- ";

  /// One bit for each of the lists above.
  enum List : unsigned {
    harmless_key = 1,
    unrelated = 2,
    other_mixer = 4,
    placement = 8,
    attention = 16,
    other_part = 32,
    assumed = 64,
    scale = 128,
    mixer_size = 256,
  };
  using Vocabulary = std::unordered_map<std::string_view, unsigned>;

  static Vocabulary make_vocabulary() {
    const std::pair<std::string_view, List> lists[] = {
        {kHarmlessKeys, harmless_key},   {kUnrelatedWords, unrelated},
        {kOtherMixerWords, other_mixer}, {kPlacementWords, placement},
        {kAttentionWords, attention},    {kOtherPartWords, other_part},
        {kDefaultOnWords, assumed},      {kScaleWords, scale},
        {kMixerSizeWords, mixer_size}};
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
  bool has_other_layers_;
  unsigned lists_ = 0;  ///< The lists that have the name or one of its words.
};

/// The warning for such a key. `value` is printable.
inline std::string unread_key_warning(std::string_view key, std::string_view value) {
  return concat(key, " is ", value, ", which may bear on attention and is not applied");
}

}  // namespace latentkv::detail
