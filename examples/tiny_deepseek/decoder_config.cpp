#include "decoder_config.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <string_view>

#include "latentkv/layer/weights.hpp"
#include "program/output.hpp"

namespace example {
namespace {

using latentkv::ConfigKeys;

constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxExperts = 1 << 16;
constexpr int kMaxSharedExperts = 64;

/// A family's routing is fixed by its code, whatever its config says.
enum class Routing {
  from_keys,    ///< By `scoring_func` and `topk_method`.
  deepseek_v2,  ///< Softmax, `topk_method`, never normalised.
  deepseek_v3,  ///< Sigmoid with a selection bias, groups ranked by top-2 sum.
  mistral4,     ///< Softmax without a bias, groups ranked by top-2 sum.
};

/// What transformers' model of a family does, and its values for keys that a config leaves out.
struct Family {
  std::string_view model_type;
  Routing routing = Routing::from_keys;
  double rms_norm_eps = 1e-6;
  double routed_scaling_factor = 1;
  int first_k_dense_replace = 0;
  int n_shared_experts = 1;
  int n_group = 1;
  int topk_group = 1;
  bool tie_word_embeddings = false;
  bool norm_after_experts = false;
  bool minicpm_scales = false;
  bool ignores_mlp_bias = false;  ///< Implied by Routing::deepseek_v3.
};

constexpr Family kFamilies[] = {
    {.model_type = "deepseek_v2", .routing = Routing::deepseek_v2, .n_shared_experts = 2},
    {"deepseek_v3", Routing::deepseek_v3, 1e-6, 2.5, 3, 1, 8, 4},
    {"deepseek_v32", Routing::deepseek_v3, 1e-6, 2.5, 3, 1, 8, 4},
    {"kimi_k2", Routing::deepseek_v3, 1e-6, 2.5, 3, 1, 8, 4},
    {"axk1", Routing::deepseek_v3, 1e-6, 2.5, 1, 1, 8, 4, false, /*norm_after_experts=*/true},
    {"glm_moe_dsa", Routing::deepseek_v3, 1e-5, 2.5, 3},
    {"glm4_moe_lite", Routing::deepseek_v3, 1e-5, 1.8, 1},
    {.model_type = "mistral4", .routing = Routing::mistral4, .ignores_mlp_bias = true},
    {.model_type = "youtu", .tie_word_embeddings = true, .ignores_mlp_bias = true},
    {.model_type = "minicpm3",
     .rms_norm_eps = 1e-5,
     .tie_word_embeddings = true,
     .minicpm_scales = true},
    {.model_type = "llama"},
    {.model_type = "mistral", .ignores_mlp_bias = true},
    {.model_type = "qwen2", .ignores_mlp_bias = true},
};

/// A key that, unless it is absent, null, false or 0, asks for a part that this decoder lacks.
struct UnsupportedPart {
  std::string_view key;
  std::string_view part;
};

constexpr UnsupportedPart kUnsupportedParts[] = {
    {"hc_mult", "hyper-connections"},
    {"attn_res_block_size", "attention over residuals"},
    {"gated_norm_rank", "gated RMSNorms"},
    {"sandwich_norm", "norms after each block"},
    {"layer_norm_epsilon", "LayerNorms"},
    {"swiglu_limit", "a clamped SwiGLU"},
    {"zero_expert_num", "identity experts"},
    {"num_hash_layers", "routing by token hash"},
    {"routed_expert_hidden_size", "experts in a latent space"},
    {"draft_vocab_size", "a draft model's input from its target"},
    {"embedding_multiplier", "Granite's multipliers"},
    {"final_logit_softcapping", "soft-capped logits"},
};

/// Keys that count experts in models whose mixture is not DeepSeek's.
constexpr std::string_view kUnsupportedExpertKeys[] = {"num_experts", "num_local_experts",
                                                       "num_routed_experts", "moe"};

bool is_set(const ConfigKeys& keys, std::string_view key) {
  const Result<bool> flag = keys.get_bool(key, false);
  return !flag.ok() || *flag;
}

/// `key`, or its spelling in DeepSeek's own inference configs if only that one is present.
std::string_view key_or_alias(const ConfigKeys& keys, std::string_view key,
                              std::string_view native) {
  return !keys.has(key) && keys.has(native) ? native : key;
}

Status check_attention(std::span<const latentkv::ModelArchConfig::Layer> layers) {
  for (const latentkv::ModelArchConfig::Layer& layer : layers) {
    for (const latentkv::AttentionConfig& attention : layer) {
      LATENTKV_TRY(latentkv::check_runnable(attention));
    }
  }
  return {};
}

Status check_parts(const latentkv::ConfigFile& file, int layers) {
  const ConfigKeys& keys = file.keys;
  std::string missing;
  const auto add = [&](const auto&... words) {
    missing += concat(missing.empty() ? "" : "; ", words...);
  };
  const auto run = file.arch.layers().first(layers);
  if (std::any_of(run.begin(), run.end(), [](const auto& layer) { return layer.empty(); })) {
    add("linear attention or other layers without a KV cache");
  }
  if (std::any_of(run.begin(), run.end(), [](const auto& layer) { return layer.size() > 1; })) {
    add("double layers with a shortcut mixture of experts");
  }
  if (file.arch.attentions().front().fields().input_width() != file.arch.hidden_size()) {
    add("EAGLE-3's input of an embedding beside a hidden state");
  }
  for (const UnsupportedPart& entry : kUnsupportedParts) {
    if (is_set(keys, entry.key)) add(entry.part, " (", entry.key, ")");
  }
  for (const std::string_view key : kUnsupportedExpertKeys) {
    if (is_set(keys, key) && !keys.has("n_routed_experts")) {
      add("a mixture of experts other than DeepSeek's (", key, ")");
    }
  }
  const std::string_view activation_key = key_or_alias(keys, "hidden_act", "hidden_activation");
  LATENTKV_ASSIGN(const std::string activation, keys.get_string(activation_key, "silu"));
  if (activation != "silu" && activation != "swish") {
    add("the activation ", keys.describe(activation_key));
  }
  if (keys.is_list("moe_layer_freq")) add("experts placed by a list (moe_layer_freq)");
  Status attention = check_attention(run);
  if (missing.empty()) return attention;
  return unsupported("this example's decoder lacks ", missing,
                     attention.ok() ? ". attention_layer runs the model's attention alone"
                                    : ". Also, " + attention.message());
}

Family family_of(const std::string& model_type) {
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
  }
  latentkv::cli::print_note(concat("warning: model_type '", model_type,
                                   "' is not known; its decoder is taken to be DeepSeek's"));
  return {};
}

Status read_routing_rule(const ConfigKeys& keys, Routing routing, RouterConfig& router) {
  if (routing == Routing::deepseek_v3 || routing == Routing::mistral4) {
    router.selection_bias = routing == Routing::deepseek_v3;
    router.scoring = router.selection_bias ? Scoring::sigmoid : Scoring::softmax;
    router.group_score = GroupScore::top_two_sum;
    LATENTKV_ASSIGN(router.norm_topk_prob, keys.get_bool("norm_topk_prob", true));
    return {};
  }
  const std::string_view scoring_key = key_or_alias(keys, "scoring_func", "score_func");
  LATENTKV_ASSIGN(const std::string scoring, keys.get_string(scoring_key, "softmax"));
  if (scoring != "softmax" && scoring != "sigmoid") {
    return unsupported("this example's decoder lacks the router ", keys.describe(scoring_key));
  }
  const bool sigmoid = scoring == "sigmoid" && routing == Routing::from_keys;
  router.scoring = sigmoid ? Scoring::sigmoid : Scoring::softmax;
  LATENTKV_ASSIGN(const std::string method,
                  keys.get_string("topk_method", sigmoid ? "noaux_tc" : "greedy"));
  if (method == "group_limited_greedy") {
    router.group_score = GroupScore::maximum;
  } else if (method == "noaux_tc") {
    router.group_score = GroupScore::top_two_sum;
    router.selection_bias = true;
  } else if (method != "greedy") {
    return unsupported("this example's decoder lacks the topk_method ",
                       keys.describe("topk_method"));
  }
  if (routing == Routing::from_keys) {
    LATENTKV_ASSIGN(router.norm_topk_prob, keys.get_bool("norm_topk_prob", sigmoid));
  }
  return {};
}

Result<RouterConfig> read_router(const ConfigKeys& keys, const Family& family) {
  RouterConfig router;
  LATENTKV_ASSIGN(router.n_routed_experts, keys.get_size("n_routed_experts", 1, kMaxExperts));
  const int experts = router.n_routed_experts;
  LATENTKV_TRY(read_routing_rule(keys, family.routing, router));
  if (router.group_score != GroupScore::none) {
    LATENTKV_ASSIGN(router.n_group, keys.get_size(key_or_alias(keys, "n_group", "n_expert_groups"),
                                                  1, experts, family.n_group));
    LATENTKV_ASSIGN(router.topk_group,
                    keys.get_size(key_or_alias(keys, "topk_group", "n_limited_groups"), 1,
                                  router.n_group, std::min(family.topk_group, router.n_group)));
  }
  if (experts % router.n_group != 0) {
    return invalid("n_group is ", router.n_group, ", expected a divisor of n_routed_experts (",
                   experts, ")");
  }
  const int eligible = experts / router.n_group * router.topk_group;
  LATENTKV_ASSIGN(
      router.num_experts_per_tok,
      keys.get_size(key_or_alias(keys, "num_experts_per_tok", "n_activated_experts"), 1, eligible));
  LATENTKV_ASSIGN(router.routed_scaling_factor,
                  keys.get_double(key_or_alias(keys, "routed_scaling_factor", "route_scale"),
                                  family.routed_scaling_factor));
  return router;
}

Result<std::vector<bool>> place_experts(const ConfigKeys& keys, const Family& family, int layers) {
  std::vector<bool> has_experts(layers);
  if (!is_set(keys, "n_routed_experts")) return has_experts;
  if (keys.has("mlp_layer_types")) {
    LATENTKV_ASSIGN(const std::vector<std::string> types, keys.get_strings("mlp_layer_types"));
    if (std::ssize(types) < layers) {
      return invalid("mlp_layer_types has ", types.size(), " entries, expected ", layers);
    }
    std::transform(types.begin(), types.begin() + layers, has_experts.begin(),
                   [](const std::string& type) { return type == "sparse"; });
    return has_experts;
  }
  LATENTKV_ASSIGN(const int first,
                  keys.get_size(key_or_alias(keys, "first_k_dense_replace", "n_dense_layers"), 0,
                                kMaxWidth, family.first_k_dense_replace));
  LATENTKV_ASSIGN(const int period, keys.get_size("moe_layer_freq", 1, kMaxWidth, 1));
  for (int layer = first; layer < layers; ++layer) {
    has_experts[layer] = layer % period == 0;
  }
  return has_experts;
}

/// An absent key takes MiniCPM3-4B's value, and a null one switches its factor off.
Status read_minicpm_scales(const latentkv::ConfigFile& file, DecoderConfig& config) {
  const auto read = [&](std::string_view key, double absent, double neutral) {
    return file.keys.get_double(key, file.keys.is_null(key) ? neutral : absent);
  };
  const double root_of_depth = std::sqrt(file.arch.num_layers());
  LATENTKV_ASSIGN(const double embedding, read("scale_emb", 12, 1));
  LATENTKV_ASSIGN(const double depth, read("scale_depth", 1.4, root_of_depth));
  LATENTKV_ASSIGN(const double base, read("dim_model_base", 256, config.hidden_size));
  config.embedding_scale = static_cast<float>(embedding);
  config.residual_scale = static_cast<float>(depth / root_of_depth);
  config.final_scale = static_cast<float>(base / config.hidden_size);
  return {};
}

}  // namespace

Result<DecoderConfig> read_decoder_config(const latentkv::ConfigFile& file, int layers) {
  LATENTKV_TRY(check_parts(file, layers));
  const ConfigKeys& keys = file.keys;
  const Family family = family_of(file.model_type);
  DecoderConfig config{.hidden_size = file.arch.hidden_size(),
                       .norm_after_experts = family.norm_after_experts};
  LATENTKV_ASSIGN(config.vocab_size, keys.get_size("vocab_size", 1, kMaxWidth));
  LATENTKV_ASSIGN(config.rms_norm_eps, keys.get_double("rms_norm_eps", family.rms_norm_eps));
  LATENTKV_ASSIGN(config.tie_word_embeddings,
                  keys.get_bool("tie_word_embeddings", family.tie_word_embeddings));
  LATENTKV_ASSIGN(
      config.intermediate_size,
      keys.get_size(key_or_alias(keys, "intermediate_size", "inter_dim"), 1, kMaxWidth));
  // DeepSeek-V3's MLPs have no biases, though some of its descendants' configs have the key.
  if (family.routing != Routing::deepseek_v3 && !family.ignores_mlp_bias) {
    LATENTKV_ASSIGN(config.mlp_bias, keys.get_bool("mlp_bias", false));
  }
  if (family.minicpm_scales || keys.has("scale_emb")) {
    LATENTKV_TRY(read_minicpm_scales(file, config));
  }

  LATENTKV_ASSIGN(config.layer_has_experts, place_experts(keys, family, layers));
  const std::vector<bool>& placed = config.layer_has_experts;
  if (std::find(placed.begin(), placed.end(), true) == placed.end()) return config;
  LATENTKV_ASSIGN(config.router, read_router(keys, family));
  LATENTKV_ASSIGN(
      config.moe_intermediate_size,
      keys.get_size(key_or_alias(keys, "moe_intermediate_size", "moe_inter_dim"), 1, kMaxWidth));
  const int shared_if_absent = keys.is_null("n_shared_experts") ? 0 : family.n_shared_experts;
  LATENTKV_ASSIGN(config.n_shared_experts,
                  keys.get_size("n_shared_experts", 0, kMaxSharedExperts, shared_if_absent));
  return config;
}

}  // namespace example
