#include "decoder.hpp"

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

#include "program/memory_limit.hpp"
#include "program/output.hpp"

namespace example {

using namespace latentkv;

Result<std::vector<float>> Decoder::forward(PagedCache& cache, SequenceId sequence,
                                            std::span<const int> ids, int prompt_length,
                                            int num_logits) {
  // The cache hands out the new tokens' slots once, for all layers.
  const std::span selection(reinterpret_cast<std::int32_t*>(selection_.data.get()),
                            selection_.size / sizeof(std::int32_t));
  LATENTKV_TRY(
      step_.begin(cache, sequence, static_cast<int>(ids.size()), prompt_length, selection));

  std::vector<float> states = embed(ids);
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    std::vector<float> block_output = layer.input_norm.apply(states);
    LATENTKV_TRY(
        step_.forward(layer.attention, index, block_output, block_output, workspace_.span()));
    add_residual(states, block_output);

    LATENTKV_ASSIGN(block_output,
                    layer.feed_forward.apply(gemm_, layer.post_attention_norm.apply(states)));
    add_residual(states, block_output);
  }

  const std::size_t last_values = static_cast<std::size_t>(num_logits) * config_.hidden_size;
  std::vector<float> last = outer_.final_norm.apply(std::span(states).last(last_values));
  for (float& value : last) {
    value *= config_.final_scale;
  }
  return gemm_.apply(outer_.lm_head, last);
}

std::vector<float> Decoder::embed(std::span<const int> ids) const {
  const WeightView& table = outer_.embeddings.view();
  std::vector<float> states;
  states.reserve(ids.size() * table.cols);
  for (const int id : ids) {
    for (int column = 0; column < table.cols; ++column) {
      const float stored = load_element(table.dtype, table.at(id, column), 0);
      states.push_back(stored * table.scale_at(id, column) * config_.embedding_scale);
    }
  }
  return states;
}

void Decoder::add_residual(std::vector<float>& states,
                           const std::vector<float>& block_output) const {
  for (std::size_t index = 0; index < states.size(); ++index) {
    states[index] += block_output[index] * config_.residual_scale;
  }
}

Decoder::Decoder(DecoderConfig config, Gemm gemm, OuterWeights outer)
    : config_(std::move(config)),
      gemm_(std::move(gemm)),
      outer_(std::move(outer)),
      step_(gemm_.backend()) {}

double Decoder::count_weights(const ModelArchConfig& arch, const DecoderConfig& config) {
  const double table = static_cast<double>(config.vocab_size) * config.hidden_size;
  double count = config.tie_word_embeddings ? table : 2 * table;
  for (int layer = 0; layer < arch.num_layers(); ++layer) {
    count += example::count_weights(arch.attentions()[layer]);
    count += FeedForward::count_weights(config, layer);
  }
  return count;
}

Result<Decoder> Decoder::load(const BackendPtr& backend, const ModelArchConfig& arch,
                              const DecoderConfig& config, const ModelWeights& weights,
                              const MlaOptions& options) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kProgressInterval{500};
  Clock::time_point last_report = Clock::now();

  LATENTKV_ASSIGN(OuterWeights outer, load_outer_weights(weights, config));
  LATENTKV_ASSIGN(outer.lm_head, outer.lm_head.placed_on(*backend));
  Decoder decoder(config, Gemm(backend, options.plan.batch_invariant), std::move(outer));
  for (int layer = 0; layer < arch.num_layers(); ++layer) {
    if (Clock::now() - last_report > kProgressInterval) {
      cli::print_note(concat("loading layer ", layer + 1, " of ", arch.num_layers()));
      last_report = Clock::now();
    }
    LATENTKV_TRY(decoder.add_layer(arch.attentions()[layer], weights, options));
  }
  LATENTKV_TRY(decoder.allocate_scratch(options.plan.max_query_tokens));
  return decoder;
}

Result<Decoder::OuterWeights> Decoder::load_outer_weights(const ModelWeights& weights,
                                                          const DecoderConfig& config) {
  const auto load_table = [&](const std::string& name) {
    return load_linear(weights, name, config.vocab_size, config.hidden_size, /*has_bias=*/false,
                       weights.options());
  };
  LATENTKV_ASSIGN(const Linear embeddings, load_table(weights.prefix() + "embed_tokens"));
  LATENTKV_ASSIGN(RmsNorm norm, RmsNorm::load(weights, weights.prefix() + "norm", config));
  const bool is_nested = weights.prefix().starts_with("language_model.");
  const std::string head = is_nested ? "language_model.lm_head" : "lm_head";
  OuterWeights outer{embeddings, std::move(norm), embeddings};
  if (!config.tie_word_embeddings || weights.contains(head + ".weight")) {
    LATENTKV_ASSIGN(outer.lm_head, load_table(head));
  }
  return outer;
}

Status Decoder::add_layer(const AttentionConfig& attention, const ModelWeights& weights,
                          const MlaOptions& options) {
  const int index = static_cast<int>(layers_.size());
  const std::string prefix = concat(weights.prefix(), "layers.", index, ".");
  const std::string module_name = prefix + "self_attn";
  LATENTKV_ASSIGN(RmsNorm input_norm, RmsNorm::load(weights, prefix + "input_layernorm", config_));
  LATENTKV_ASSIGN(const AttentionModule::Weights attention_weights,
                  AttentionModule::load(attention, weights, module_name, weights.options()));
  LATENTKV_ASSIGN(AttentionModule module,
                  AttentionModule::create(gemm_.backend(), attention_weights, options));
  LATENTKV_ASSIGN(RmsNorm post_attention_norm,
                  RmsNorm::load(weights, prefix + "post_attention_layernorm", config_));
  LATENTKV_ASSIGN(FeedForward feed_forward, FeedForward::load(weights, prefix, config_, index));
  LATENTKV_TRY(feed_forward.place_on(*gemm_.backend()));
  layers_.push_back({std::move(input_norm), std::move(module), std::move(post_attention_norm),
                     std::move(feed_forward)});
  return weights.check_all_loaded(prefix, module_name);
}

Status Decoder::allocate_scratch(int max_tokens) {
  std::size_t workspace_bytes = 0;
  std::size_t selection_entries = 0;
  for (const Layer& layer : layers_) {
    const std::size_t selection_width = layer.attention.selection_width();
    workspace_bytes = std::max(workspace_bytes, layer.attention.workspace_bytes());
    selection_entries = std::max(selection_entries, selection_width * max_tokens);
  }
  LATENTKV_TRY(latentkv::cli::check_memory(
      {{"workspace, which a smaller --chunk shrinks,", static_cast<double>(workspace_bytes)},
       {"selected keys", static_cast<double>(selection_entries * sizeof(std::int32_t))}}));
  LATENTKV_ASSIGN(workspace_, gemm_.backend()->allocate(workspace_bytes));
  LATENTKV_ASSIGN(selection_, gemm_.backend()->allocate(selection_entries * sizeof(std::int32_t)));
  return {};
}

}  // namespace example
