#include "common/attention_module.hpp"

#include <numeric>

#include "latentkv/layer/gqa_layer.hpp"
#include "latentkv/layer/mla_layer.hpp"
#include "latentkv/layer/shared_row_layer.hpp"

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
  if (config.kind() == AttentionKind::shared_row) {
    LATENTKV_ASSIGN(SharedRowWeights weights,
                    SharedRowWeights::create(config, source, prefix, options));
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
  if (const auto* const shared = std::get_if<SharedRowWeights>(&weights)) {
    LATENTKV_ASSIGN(SharedRowLayer layer, SharedRowLayer::create(backend, *shared, options.plan));
    return AttentionModule(std::make_shared<const SharedRowLayer>(std::move(layer)));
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
  if (const auto* const layer = std::get_if<std::shared_ptr<const SharedRowLayer>>(&layer_)) {
    return (*layer)->selection_width();
  }
  const auto* const layer = std::get_if<std::shared_ptr<const MlaLayer>>(&layer_);
  return layer == nullptr ? 0 : (*layer)->selection_width();
}

Status AttentionModule::forward(const CacheView& cache, const LayerArgs& args,
                                std::span<std::byte> workspace) const {
  return std::visit([&](const auto& layer) { return layer->forward(cache, args, workspace); },
                    layer_);
}

Step::Step(const BackendPtr& backend)
    : staged_prompt_length_(backend), input_(backend), output_(backend) {}

Status Step::begin(PagedCache& cache, SequenceId sequence, int tokens, int prompt_length,
                   std::span<std::int32_t> selection) {
  views_ = cache.views();
  selection_ = selection;
  prompt_length_ = prompt_length;
  LATENTKV_ASSIGN(prompt_lengths_, staged_prompt_length_.upload({&prompt_length_, 1}));
  LATENTKV_ASSIGN(step_, cache.begin_step({&sequence, 1}, {&tokens, 1}));
  return {};
}

Status Step::forward(const AttentionModule& module, std::size_t index, std::span<const float> input,
                     std::span<float> output, std::span<std::byte> workspace) {
  if (!step_) return invalid("no step has begun");
  LATENTKV_ASSIGN(const std::span<const float> read, input_.upload(input));
  LATENTKV_ASSIGN(const std::span<float> written, output_.output_buffer(output));
  const AttentionFields& fields = module.config().fields();
  LayerArgs args =
      step_->args(index, InputView::dense(read.data(), DType::f32, 1, fields.input_width()),
                  OutputView::dense(written.data(), DType::f32, 1, fields.dims.hidden_size));
  args.prompt_lengths = prompt_lengths_;
  args.selection = selection_;
  LATENTKV_TRY(module.forward(views_[index], args, workspace));
  return output_.download(output);
}

}  // namespace example
