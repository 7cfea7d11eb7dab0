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

Step::Step(const BackendPtr& backend)
    : staged_indices_(backend), staged_slots_(backend), input_(backend), output_(backend) {}

Result<LayerArgs> Step::begin(PagedCache& cache, SequenceId sequence, int tokens,
                              int prompt_length) {
  LATENTKV_ASSIGN(const int cached, cache.length(sequence));
  LATENTKV_ASSIGN(slots_, cache.append(sequence, tokens));
  LATENTKV_ASSIGN(const BatchPages table, cache.batch({&sequence, 1}));
  indices_ = {0, tokens, cached + tokens, prompt_length};
  for (int token = 0; token < tokens; ++token) {
    indices_.push_back(cached + token);
  }
  indices_.insert(indices_.end(), table.pages.begin(), table.pages.end());

  LATENTKV_ASSIGN(std::span<const std::int32_t> rest, staged_indices_.upload(indices_));
  const auto take = [&rest](std::size_t count) {
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  LayerArgs args;
  args.batch.query_offsets = take(2);
  args.batch.kv_lengths = take(1);
  args.prompt_lengths = take(1);
  args.positions = take(tokens);
  args.batch.page_table = PageTableView::padded(rest, static_cast<int>(rest.size()));
  LATENTKV_ASSIGN(args.slots, staged_slots_.upload(slots_));
  return args;
}

Status Step::forward(const AttentionModule& module, const CacheView& cache, LayerArgs args,
                     std::span<const float> input, std::span<float> output,
                     std::span<std::byte> workspace) {
  LATENTKV_ASSIGN(const std::span<const float> read, input_.upload(input));
  LATENTKV_ASSIGN(const std::span<float> written, output_.output_buffer(output));
  const int hidden = module.config().dims().hidden_size;
  args.input = InputView::dense(read.data(), DType::f32, 1, module.config().fields().input_width());
  args.output = OutputView::dense(written.data(), DType::f32, 1, hidden);
  LATENTKV_TRY(module.forward(cache, args, workspace));
  return output_.download(output);
}

}  // namespace example
