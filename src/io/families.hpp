// All that the config reader knows of particular models, as tables.
#pragma once

#include <string_view>

namespace latentkv::detail {

/// Other spellings of a key, separated by spaces. The key itself is tried first, then each in turn.
struct Alias {
  std::string_view key;
  std::string_view spellings;
};

inline constexpr Alias kAliases[] = {
    {"hidden_size", "n_embd n_embed dim d_model model_dim emb_dim"},
    {"num_attention_heads",
     "n_head n_heads num_heads num_query_heads attention_heads decoder_attention_heads"},
    {"num_hidden_layers", "n_layer n_layers num_layers num_transformer_layers decoder_layers"},
    {"num_key_value_heads",
     "n_head_kv num_kv_heads n_kv_heads multi_query_group_num num_attention_groups "
     "attn_config.kv_n_heads"},
    {"head_dim", "hidden_size_per_head attention_head_dim kv_channels d_kv"},
    {"kv_lora_rank", "attention_kv_lora_dim"},
    {"q_lora_rank", "attention_q_lora_dim"},
    {"qk_nope_head_dim", "attention_qk_dim"},
    {"qk_rope_head_dim", "attention_qk_rope_dim rope_head_dim"},
    {"v_head_dim", "attention_v_dim"},
    {"global_num_key_value_heads", "num_global_key_value_heads"},
    {"max_position_embeddings", "max_seq_len n_positions seq_length model_max_length"},
    {"rms_norm_eps", "norm_eps layernorm_epsilon"},
    {"attention_bias", "use_bias"},
    {"qkv_bias", "add_qkv_bias use_qkv_bias"},
    {"softmax_scale", "attention_multiplier"},
    {"rope_theta", "rotary_emb_base rope_base attn_config.rope_theta"},
    {"swa_rope_theta", "rope_local_base_freq"},
    {"rope_interleave", "rope_interleaved rope_traditional"},
    {"partial_rotary_factor", "rotary_pct rope_pct"},
    {"mla_scale_q_lora", "apply_mla_qkv_lora_rescale"},
    {"mla_scale_kv_lora", "apply_mla_qkv_lora_rescale"},
    {"attention_gate_type", "gated_attention_proj_granularity_type"},
    {"mla_use_output_gate", "gated_attention gated_mla"},
    {"index_topk", "dsa_config.index_topk"},
    {"index_n_heads", "dsa_config.index_num_heads"},
    {"index_head_dim", "dsa_config.index_head_dim"},
    {"index_norm_eps", "dsa_config.index_norm_eps"},
    {"qk_head_dim", "q_head_dim"},
    {"attention_sinks", "learnable_sink"},
    {"swa_attention_sinks", "add_swa_attention_sink_bias"},
    {"global_attention_sinks", "add_full_attention_sink_bias"},
    {"sliding_window", "sliding_window_size window_size attention_window_size"},
    {"sliding_window_pattern",
     "_sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers"},
    {"layer_types", "layers_block_type attention_layers"},
    {"full_attention_interval", "layer_group_size"},
    {"attn_layer_indices", "full_attn_idxs hybrid_layer_ids gqa_layers"},
    {"use_qk_norm", "qk_norm qk_layernorm"},
    {"alibi", "attn_config.alibi"},
    {"clip_qkv", "attn_config.clip_qkv"},
};

/// What a family's modelling code knows and its configs do not say, written as config keys. Every
/// row that matches applies, earlier rows first. A model that matches none still resolves.
struct Family {
  /// Model types. A final '*' matches any ending, and also the lower-cased `architectures`. A
  /// leading '.' matches a config that has that key.
  std::string_view names;
  /// Values of keys that the file leaves out.
  std::string_view defaults;
  /// Values that hold whatever the file says, because the family's code ignores the key.
  std::string_view fixed = {};
};

inline constexpr Family kFamilies[] = {
    // MLA.
    {"deepseek_v2", "", "rope_interleave=true"},
    {"deepseek_v32 deepseek32", "index_n_heads=64",
     "rope_interleave=true indexer_rope_interleave=false"},
    {"glm_moe_dsa glm-dsa", "q_lora_rank=2048 index_n_heads=32",
     "rope_interleave=true indexer_rope_interleave=true"},
    {"glm4_moe_lite", "q_lora_rank=768"},
    {"glm5_next glm5_next_text glm5-next",
     "qk_nope_head_dim=256 qk_rope_head_dim=0 v_head_dim=256 index_n_heads=32 index_kpool=16 "
     "full_attention_interval=4 rms_norm_eps=1e-5 latent_norm_uses_rms_norm_eps=true"},
    {"hy_v4 hy_v4_vl hy_v4_vl_text",
     "index_n_heads=16 index_topk_freq=4 indexer_rope_last=true indexer_rope_interleave=true "
     "rms_norm_eps=1e-5 indexer_norm_uses_rms_norm_eps=true mla_use_output_gate=true "
     "attention_sinks=true"},
    {"axk2",
     "q_lora_rank=384 kv_lora_rank=128 qk_nope_head_dim=64 qk_rope_head_dim=32 v_head_dim=64 "
     "index_n_heads=16 attention_gate_type=from_query",
     "rope_interleave=true indexer_rope_interleave=false"},
    {"minicpm3",
     "q_lora_rank=768 kv_lora_rank=256 qk_nope_head_dim=64 qk_rope_head_dim=32 "
     "v_head_dim_is_hidden_per_head=true",
     "rope_interleave=false"},
    {"mistral4", "q_lora_rank=1024 kv_lora_rank=256 qk_nope_head_dim=64"},
    {"mistral_large4* mistral-large4",
     "q_lora_rank=null qk_nope_head_dim=64 index_n_heads=32 no_rope_layer_interval=4 "
     "no_rope_layers_drop_rope_key=true rms_norm_eps=1e-5 latent_norm_uses_rms_norm_eps=true "
     "learned_rope_frequencies=true ssmax_scaling=true indexer_ssmax_scaling=true "
     "indexer_queries_from_input=true",
     "rope_interleave=true indexer_rope_interleave=true"},
    {"kimi-k3 kimi-k31", "mla_use_nope=true mla_use_output_gate=true"},
    {".dsa_config", "indexer_norm_uses_rms_norm_eps=true"},  // Kimi K3.1.
    {"kimi_linear kimi-linear", "q_lora_rank=null mla_use_nope=true"},
    {"longcat*",
     "attentions_per_layer=2 rope_theta=10000000 indexer_rope_interleave=true "
     "indexer_norm_uses_rms_norm_eps=true",
     "rope_interleave=true mla_scale_q_lora=true mla_scale_kv_lora=true"},
    // llama.cpp's converter multiplies the latent norms' weights by the scales.
    {"dots3note", "mla_scale_q_lora=false mla_scale_kv_lora=false"},
    {"dots3_note_text", "layer_types_name_sparse_layers=true"},
    {"dots3*",
     "q_lora_rank=1024 index_n_heads=64 rope_theta=80000000 swa_rope_theta=50000 "
     "k_rope_only_layernorm=true rms_norm_eps=1e-5 latent_norm_uses_rms_norm_eps=true "
     "indexer_rope_interleave=true attention_gate_type=headwise mla_scale_q_lora=true "
     "mla_scale_kv_lora=true softmax_scale_has_mscale=false"},
    // Ling 2.5 and 2.6 have Ling 3's model_type, and no gate.
    {"bailingmoev2*", "attention_gate_type=none"},
    {"bailing_hybrid bailingmoe3",
     "q_lora_rank=null rope_theta=6000000 attention_gate_type=headwise"},
    {"sarvam_mla", "q_lora_rank=null"},
    {"deepseek_vl_v2", "num_attention_heads=32 num_hidden_layers=30"},
    {"eagle3* llamaforcausallmeagle3*", "eagle3_input=true"},
    {"deepseek_v32 glm_moe_dsa glm5_next glm5_next_text hy_v4 hy_v4_vl_text axk2 mistral_large4* "
     "dots3_note*",
     "index_topk=2048 index_head_dim=128"},
    {"glm_moe_dsa glm4_moe_lite hy_v4 hy_v4_vl_text", "qk_nope_head_dim=192 v_head_dim=256"},
    {"deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 kimi_linear youtu axk1 longcat* mistral4 "
     "glm_moe_dsa glm4_moe_lite glm5_next glm5_next_text hy_v4 hy_v4_vl_text mistral_large4* "
     "dots3_note* bailing_hybrid sarvam_mla",
     "q_lora_rank=1536 kv_lora_rank=512 qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128"},
    // Their keys say all that differs from DeepSeek-V3.
    {"deepseek2 k3_dspark openpangu_v2 pangu_ultra_moe plm telechat3_moe xing4_0", ""},

    // A shared row.
    {"deepseek_v41* deepseek41 .index_source_layer_ids",
     "query_head_norm=false compressor_position_bias=false index_keys_from_entries=true"},
    {"deepseek_v4",
     "head_dim=512 q_lora_rank=1024 o_groups=8 o_lora_rank=1024 sliding_window=128 "
     "index_n_heads=64 index_head_dim=128 index_topk=512 compress_rope_theta=160000"},
    {"deepseek4", ""},

    // MHA, GQA and MQA.
    {"gemma2 vaultgemma", "sliding_window_pattern=2"},
    {"gemma3 gemma3_text",
     "num_attention_heads=8 num_key_value_heads=4 head_dim=256 query_pre_attn_scalar=256 "
     "rope_theta=1000000 swa_rope_theta=10000 sliding_window_pattern=6"},
    {"gemma3n* gemma4*", "softmax_scale=1"},
    {"gemma3* olmo3", "swa_rope_scaling=null"},
    {"gemma3* gemma4* qwen3* olmo2 olmo3 olmoe olmo_hybrid flex_olmo exaone4* exaone_moe afmoe "
     "apertus* doge hy_v3 inkling* laguna lfm2* lfm3 mellum minimax_m2 minimax_m3* beam dots1 "
     "ergo flint hunyuan_v1* kolibri1* lara_mini nanochat qwen4*",
     "use_qk_norm=true"},
    {"qwen3_next qwen3_5* minicpm5_moe", "attn_output_gate=true"},
    {"cohere2*", "sliding_window_pattern=4"},
    {"cohere2* exaone4* exaone_moe afmoe", "full_layers_lack_rope=true"},
    {"cohere2_moe", "prefix_dense_sliding_window_pattern=1"},
    {"granite_swa granitemoe_swa", "attention_sinks=true"},
    {"glm glm4 glm4_moe", "attention_out_bias=false"},
    {"bitnet", "attention_sub_norm=true"},
    {"diffllama", "differential_attention=true"},
    {"mimo_v2_flash", "swa_kv_heads_are_doubled=true"},
    {"qwen2*", "qkv_bias=true"},
    {"gpt_oss gpt-oss", "attention_sinks=true sliding_window_pattern=2"},
    {"llava*", "hidden_size=4096 num_attention_heads=32 num_hidden_layers=32"},
    {"chatglm", "partial_rotary_factor=0.5"},
    {"chatglm glm glm4 cohere* gptj codegen ernie4_5* llama4* helium", "rope_interleave=true"},
    {"gpt2 gpt_bigcode gpt_neo opt bloom mpt jamba nemotron_h granitemoehybrid zamba inkling* "
     "bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot* camembert cpmant ctrl "
     "data2vec-text electra ernie git gpt-sw3 marian mbart megatron-bert mvp openai-gpt pegasus "
     "plbart "
     "rembert roberta* roc_bert trocr whisper xglm xlm* xlnet xmod",
     "use_rope=false"},
    // Their older configs leave RoPE's base of 10000 to the code.
    {"llama falcon gpt_neox gemma", ""},
    {"gpt2 gpt_bigcode opt bloom phi", "attention_bias=true"},
    {"bloom", "alibi=true"},
    {"mamba mamba2 falcon_mamba rwkv* xlstm", "use_attention=false"},
};

/// A family's config should have at least one of these keys. Without any, transformers falls back
/// on a default that `Family::defaults` cannot express.
struct RequiredKeys {
  std::string_view model_types;
  std::string_view keys;
  std::string_view fallback;  ///< What transformers then takes.
  bool decides_kind = false;  ///< True makes a missing key an error, not a warning.
};

inline constexpr RequiredKeys kNeededKeys[] = {
    {"mistral_large4 mistral_large4_text", "rope_parameters rope_scaling yarn",
     "YaRN of factor 2048"},
    {"dots3_note dots3_note_text", "layer_types sliding_window_pattern",
     "sliding layers with their own sizes"},
    {"cohere2_moe", "mlp_layer_types", "its own pattern in the first_k_dense_replace layers"},
    {"bailing_hybrid", "layer_types layer_group_size", "linear attention in five layers of six"},
    {"mistral4", "rope_parameters rope_scaling yarn", "YaRN of factor 128 with a query scale"},
    {"kimi_linear", "layer_types linear_attn_config.full_attn_layers",
     "linear attention in three layers of four"},
    {"deepseek_v4", "compress_ratios compress_rates", "a shared row with compressed KV", true},
};

enum class FeatureScope {
  any_kind,
  grouped_only,  ///< In MLA models the key is about other layers.
  cache_size,    ///< Applies to any kind, and changes what is cached.
};

/// A key that, unless it is absent, null, false or 0, asks for attention that `AttentionFields`
/// cannot express.
struct UndescribedFeature {
  std::string_view key;
  std::string_view feature;
  FeatureScope scope = FeatureScope::any_kind;
};

inline constexpr UndescribedFeature kUndescribedFeatures[] = {
    {"alibi", "ALiBi position biases"},
    {"attn_logit_softcapping", "soft-capping of attention logits"},
    {"attention_value_scale", "scaled values"},
    {"clip_qkv", "clipping of queries, keys and values"},
    {"scale_attn_by_inverse_layer_idx", "a softmax scale that falls with depth"},
    {"is_encoder_decoder", "cross-attention"},
    {"rope_factors_in_tensors", "divisors of RoPE's frequencies"},
    {"attention_sub_norm", "a norm before the output projection"},
    {"differential_attention", "the difference of two softmaxes"},
    {"param_sink_number", "learned sink keys and values"},
    {"kv_source_layer_ids", "cached rows shared between layers", FeatureScope::cache_size},
    {"use_cla", "a cache shared between layers", FeatureScope::cache_size},
    {"use_qk_norm", "norms on each head's query and key", FeatureScope::grouped_only},
    {"attention_hidden_size", "an input wider than the hidden state", FeatureScope::grouped_only},
    {"attention_k_eq_v", "values made by the key projection", FeatureScope::grouped_only},
    {"attn_output_gate", "an output gate made by the query projection", FeatureScope::grouped_only},
    {"attn_temperature_tuning", "a query scale in layers without RoPE", FeatureScope::grouped_only},
};

}  // namespace latentkv::detail
