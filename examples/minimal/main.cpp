#include <cstdio>
#include <latentkv/layers.hpp>

using namespace latentkv;

Status run_one_step() {
  const AttentionDims dims{.hidden_size = 7168,
                           .num_heads = 96,
                           .q_lora_rank = 1536,
                           .kv_lora_rank = 512,
                           .qk_nope_head_dim = 128,
                           .qk_rope_head_dim = 64,
                           .v_head_dim = 128};
  LATENTKV_ASSIGN(auto config, ModelArchConfig::create({.dims = dims}, /*num_layers=*/2));
  LATENTKV_ASSIGN(auto backend, cpu_backend());
  const MlaOptions options{.plan = {.max_sequences = 2, .max_query_tokens = 4}};
  std::vector<MlaLayer> layers;
  for (const AttentionConfig& module : config.attentions()) {
    LATENTKV_ASSIGN(auto weights, MlaWeights::create(module, DummyWeights(), "attn"));
    LATENTKV_ASSIGN(auto layer, MlaLayer::create(backend, weights, options));
    layers.push_back(layer);
  }
  LATENTKV_ASSIGN(auto cache, PagedCache::create(backend, config, {.budget_bytes = 1 << 30}));
  std::vector<std::byte> workspace(layers[0].workspace_bytes());

  const SequenceId sequences[] = {cache.add_sequence(), cache.add_sequence()};
  const int new_tokens[] = {3, 1};
  LATENTKV_ASSIGN(const CacheStep step, cache.begin_step(sequences, new_tokens));
  std::vector<float> hidden(std::size_t{4} * dims.hidden_size, 1.0F);
  const auto states = OutputView::dense(hidden.data(), DType::f32, 1, dims.hidden_size);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    LATENTKV_TRY(layers[i].forward(cache.views()[i], step.args(i, states, states), workspace));
  }
  std::printf("head size %d, output[0] = %.3f\n", config.head_size(), hidden[0]);
  return {};
}

int main() {
  const Status status = run_one_step();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
