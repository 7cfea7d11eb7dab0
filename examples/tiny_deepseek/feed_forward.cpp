#include "feed_forward.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "latentkv/layer/tensor_map.hpp"
#include "router.hpp"

namespace example {
namespace {

using latentkv::Linear;

struct MlpShape {
  int hidden;
  int inner;
  bool bias;
  latentkv::WeightOptions options;
};

Result<Mlp> load_mlp(const latentkv::TensorSource& source, const std::string& prefix,
                     const MlpShape& shape) {
  const auto load = [&](const char* name, int outputs, int inputs) {
    return load_linear(source, prefix + name, outputs, inputs, shape.bias, shape.options);
  };
  LATENTKV_ASSIGN(const Linear gate, load("gate_proj", shape.inner, shape.hidden));
  LATENTKV_ASSIGN(const Linear up, load("up_proj", shape.inner, shape.hidden));
  LATENTKV_ASSIGN(const Linear down, load("down_proj", shape.hidden, shape.inner));
  return Mlp{gate, up, down};
}

/// Some checkpoints stack all experts in two tensors. This names each expert's matrices in them.
Result<latentkv::TensorMap> unstack_experts(const latentkv::TensorSource& source,
                                            const std::string& prefix, int experts,
                                            const MlpShape& shape) {
  const std::int64_t inner = shape.inner;
  const std::int64_t hidden = shape.hidden;
  LATENTKV_ASSIGN(const latentkv::Tensor gate_up,
                  source.get(prefix + "gate_up_proj", {experts, 2 * inner, hidden}));
  LATENTKV_ASSIGN(const latentkv::Tensor down,
                  source.get(prefix + "down_proj", {experts, hidden, inner}));
  if (dtype_bytes(gate_up.dtype) == 1) {
    return unsupported("this example's decoder lacks stacked FP8 experts (", prefix, ")");
  }
  const auto matrix = [&](latentkv::Tensor stack, int index, latentkv::TensorShape extents) {
    const std::int64_t bytes = inner * hidden * dtype_bytes(stack.dtype);
    stack.data = static_cast<const std::byte*>(stack.data) + index * bytes;
    stack.shape = std::move(extents);
    return stack;
  };
  latentkv::TensorMap map;
  for (int expert = 0; expert < experts; ++expert) {
    const std::string name = concat(prefix, expert, ".");
    map.set(name + "gate_proj.weight", matrix(gate_up, 2 * expert, {inner, hidden}));
    map.set(name + "up_proj.weight", matrix(gate_up, 2 * expert + 1, {inner, hidden}));
    map.set(name + "down_proj.weight", matrix(down, expert, {hidden, inner}));
  }
  return map;
}

Result<std::vector<Mlp>> load_experts(const latentkv::TensorSource& source,
                                      const std::string& prefix, int count, const MlpShape& shape) {
  const bool is_stacked = source.contains(prefix + "gate_up_proj");
  latentkv::TensorMap unstacked;
  if (is_stacked) {
    LATENTKV_ASSIGN(unstacked, unstack_experts(source, prefix, count, shape));
  }
  std::vector<Mlp> experts;
  for (int expert = 0; expert < count; ++expert) {
    LATENTKV_ASSIGN(Mlp mlp,
                    load_mlp(is_stacked ? unstacked : source, concat(prefix, expert, "."), shape));
    experts.push_back(std::move(mlp));
  }
  return experts;
}

Status place_mlp(const latentkv::Backend& backend, Mlp& mlp) {
  for (Linear* const matrix : {&mlp.gate, &mlp.up, &mlp.down}) {
    LATENTKV_ASSIGN(*matrix, matrix->placed_on(backend));
  }
  return {};
}

Result<std::vector<float>> apply_mlp(Gemm& gemm, const Mlp& mlp, std::span<const float> input) {
  LATENTKV_ASSIGN(const std::vector<float> gate, gemm.apply(mlp.gate, input));
  LATENTKV_ASSIGN(std::vector<float> inner, gemm.apply(mlp.up, input));
  for (std::size_t index = 0; index < inner.size(); ++index) {
    inner[index] *= gate[index] / (1 + std::exp(-gate[index]));
  }
  return gemm.apply(mlp.down, inner);
}

}  // namespace

Result<std::vector<float>> Gemm::apply(const Linear& linear, std::span<const float> input) {
  const std::size_t tokens = input.size() / linear.inputs();
  std::vector<float> output(tokens * linear.outputs());
  LATENTKV_ASSIGN(const std::span<const float> read, input_.upload(input));
  LATENTKV_ASSIGN(const std::span<float> written, output_.output_buffer(output));
  constexpr latentkv::DType kType = latentkv::DType::f32;
  latentkv::ProductArgs args =
      linear.product(latentkv::InputView::dense(read.data(), kType, 1, linear.inputs()),
                     latentkv::OutputView::dense(written.data(), kType, 1, linear.outputs()),
                     static_cast<int>(tokens));
  args.batch_invariant = batch_invariant_;
  LATENTKV_TRY(backend_->multiply(args));
  LATENTKV_TRY(output_.download(output));
  return output;
}

double FeedForward::count_weights(const DecoderConfig& config, int layer) {
  const double weights_per_channel = 3.0 * config.hidden_size;
  if (!config.layer_has_experts[layer]) return weights_per_channel * config.intermediate_size;
  const double routed = config.router.n_routed_experts;
  return weights_per_channel * config.moe_intermediate_size * (routed + config.n_shared_experts) +
         routed * config.hidden_size;
}

Result<FeedForward> FeedForward::load(const ModelWeights& weights, const std::string& prefix,
                                      const DecoderConfig& config, int layer) {
  FeedForward block;
  MlpShape shape{config.hidden_size, config.intermediate_size, config.mlp_bias, weights.options()};
  if (!config.layer_has_experts[layer]) {
    LATENTKV_ASSIGN(block.shared_, load_mlp(weights, prefix + "mlp.", shape));
    return block;
  }
  if (config.n_shared_experts > 0) {
    shape.inner = config.moe_intermediate_size * config.n_shared_experts;
    LATENTKV_ASSIGN(block.shared_, load_mlp(weights, prefix + "mlp.shared_experts.", shape));
  }

  const int experts = config.router.n_routed_experts;
  shape.inner = config.moe_intermediate_size;
  shape.bias = false;
  LATENTKV_ASSIGN(block.experts_, load_experts(weights, prefix + "mlp.experts.", experts, shape));
  block.routing_ = config.router;
  LATENTKV_ASSIGN(block.router_, load_linear(weights, prefix + "mlp.gate", experts, shape.hidden,
                                             shape.bias, shape.options));
  if (config.router.selection_bias) {
    const std::string name = prefix + "mlp.gate.e_score_correction_bias";
    LATENTKV_ASSIGN(block.selection_bias_, latentkv::load_floats(weights, name, {experts}));
  }
  if (config.norm_after_experts) {
    LATENTKV_ASSIGN(block.output_norm_,
                    RmsNorm::load(weights, prefix + "post_mlp_layernorm", config));
  }
  return block;
}

Status FeedForward::place_on(const latentkv::Backend& backend) {
  if (shared_) LATENTKV_TRY(place_mlp(backend, *shared_));
  for (Mlp& expert : experts_) {
    LATENTKV_TRY(place_mlp(backend, expert));
  }
  if (router_) {
    LATENTKV_ASSIGN(router_, router_->placed_on(backend));
  }
  return {};
}

Result<std::vector<float>> FeedForward::apply(Gemm& gemm, std::span<const float> input) const {
  std::vector<float> output(input.size());
  if (shared_) {
    LATENTKV_ASSIGN(output, apply_mlp(gemm, *shared_, input));
  }
  if (router_) LATENTKV_TRY(add_experts(gemm, input, output));
  if (output_norm_) return output_norm_->apply(output);
  return output;
}

/// Sorts the tokens by expert, so that a step reads each expert's weights once at most.
Status FeedForward::add_experts(Gemm& gemm, std::span<const float> input,
                                std::span<float> output) const {
  struct Assignment {
    std::size_t token;
    float weight;
  };
  const std::size_t hidden = router_->inputs();
  const std::size_t experts = experts_.size();
  LATENTKV_ASSIGN(const std::vector<float> logits, gemm.apply(*router_, input));
  std::vector<std::vector<Assignment>> assignments(experts);
  for (std::size_t token = 0; token < input.size() / hidden; ++token) {
    const std::span<const float> own_logits = std::span(logits).subspan(token * experts, experts);
    for (const Route& chosen : route(routing_, own_logits, selection_bias_)) {
      assignments[chosen.expert].push_back({token, static_cast<float>(chosen.weight)});
    }
  }

  for (std::size_t expert = 0; expert < experts; ++expert) {
    if (assignments[expert].empty()) continue;
    std::vector<float> rows;
    for (const Assignment& assignment : assignments[expert]) {
      const std::span<const float> row = input.subspan(assignment.token * hidden, hidden);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    LATENTKV_ASSIGN(rows, apply_mlp(gemm, experts_[expert], rows));
    const float* result = rows.data();
    for (const Assignment& assignment : assignments[expert]) {
      for (float& value : output.subspan(assignment.token * hidden, hidden)) {
        value += assignment.weight * *result++;
      }
    }
  }
  return {};
}

}  // namespace example
