#include "common/attention_module.hpp"

#include <numeric>

namespace example {

using namespace latentkv;

double count_weights(const AttentionConfig& config) {
  double count = 0;
  for (const ExpectedTensor& tensor : expected_tensors(config)) {
    count += std::accumulate(
        tensor.shape.begin(), tensor.shape.end(), 1.0,
        [](double product, std::int64_t extent) { return product * static_cast<double>(extent); });
  }
  return count;
}

Result<AttentionModule::Weights> AttentionModule::load(const AttentionConfig& config,
                                                       const TensorSource& source,
                                                       const std::string& prefix,
                                                       const WeightOptions& options) {
  if (config.kind() == AttentionKind::grouped) {
    LATENTKV_ASSIGN(GqaWeights weights, GqaWeights::create(config, source, prefix, options));
    return Weights(std::move(weights));
  }
  LATENTKV_ASSIGN(MlaWeights weights, MlaWeights::create(config, source, prefix, options));
  return Weights(std::move(weights));
}

Result<AttentionModule> AttentionModule::create(const BackendPtr& backend, const Weights& weights,
                                                const MlaOptions& options) {
  if (const auto* const grouped = std::get_if<GqaWeights>(&weights)) {
    LATENTKV_ASSIGN(GqaLayer layer, GqaLayer::create(backend, *grouped, options.plan));
    return AttentionModule(std::make_shared<const GqaLayer>(std::move(layer)));
  }
  LATENTKV_ASSIGN(MlaLayer layer,
                  MlaLayer::create(backend, std::get<MlaWeights>(weights), options));
  return AttentionModule(std::make_shared<const MlaLayer>(std::move(layer)));
}

const AttentionConfig& AttentionModule::config() const {
  return *std::visit([](const auto& layer) { return &layer->config(); }, layer_);
}

std::string_view AttentionModule::kernel_name() const {
  return std::visit([](const auto& layer) { return layer->kernel_name(); }, layer_);
}

std::size_t AttentionModule::workspace_bytes() const {
  return std::visit([](const auto& layer) { return layer->workspace_bytes(); }, layer_);
}

int AttentionModule::selection_width() const {
  const auto* const layer = std::get_if<std::shared_ptr<const MlaLayer>>(&layer_);
  return layer == nullptr ? 0 : (*layer)->selection_width();
}

Status AttentionModule::forward(const CacheView& cache, const LayerArgs& args,
                                std::span<std::byte> workspace) const {
  return std::visit([&](const auto& layer) { return layer->forward(cache, args, workspace); },
                    layer_);
}

Result<Step> Step::begin(PagedCache& cache, SequenceId sequence, int tokens, int prompt_length) {
  Step step;
  LATENTKV_ASSIGN(const int cached, cache.length(sequence));
  LATENTKV_ASSIGN(step.slots_, cache.append(sequence, tokens));
  LATENTKV_ASSIGN(step.pages_, cache.batch({&sequence, 1}));
  step.query_offsets_ = {0, tokens};
  step.prompt_length_ = prompt_length;
  step.positions_.resize(tokens);
  std::iota(step.positions_.begin(), step.positions_.end(), cached);
  return step;
}

LayerArgs Step::args() const {
  return {.batch = {query_offsets_, pages_.kv_lengths, pages_.view()},
          .positions = positions_,
          .slots = slots_,
          .prompt_lengths = {&prompt_length_, 1}};
}

}  // namespace example
