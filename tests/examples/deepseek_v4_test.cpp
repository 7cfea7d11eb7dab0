// DeepSeek-V4's modules against transformers, and the faults that engines shipped with them.
#include <cmath>
#include <string>
#include <vector>

#include "common/options.hpp"
#include "examples/model_runs.hpp"
#include "examples/recorded_modules.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/cpu.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::testing {
namespace {

void check_every_split(const std::string& folder, std::size_t modules) {
  CAPTURE(folder);
  const RecordedModules model(must(cpu_backend({.threads = 1})), folder);
  CHECK(model.size() == modules);
  for (const int chunk : {1, 2, 5, 13, 129, 999}) {
    for (const int page_size : {1, 6, 64}) {
      CAPTURE(chunk, page_size);
      model.check_steps(example::step_sizes(model.tokens(), model.tokens() - 3, chunk), page_size);
    }
  }
  RecordedModules(reference_backend(), folder).check(2);
}

// Beyond top-k entries, the selection depends on index keys that earlier chunks cached.
TEST_CASE("regression: V4's layers match transformers in chunks, long after top-k starts to bite") {
  check_every_split(own("v4_three_kinds"), 3);
}

TEST_CASE("every module of both V4 checkpoints matches transformers", "[data]") {
  check_every_split(published("deepseek-v4/deepseek_v4"), 4);
  check_every_split(published("deepseek-v4/deepseek_v4_published"), 3);
}

TEST_CASE("V4 shards by groups and by parts of a group") {
  const std::string folder = own("v4_three_kinds");
  CHECK(attention_error(folder, "--cache f32 --tp 3") < kAttentionTolerance);
  CHECK(attention_error(folder, "--cache f32 --tp 6") < kAttentionTolerance);
  check_fails(attention_layer(folder, "--tp 2"), 1, {"output groups", "1, 3, 6"});
}

TEST_CASE("V4's published checkpoint runs sharded, and on other engines' cache rows", "[data]") {
  const std::string folder = published("deepseek-v4/deepseek_v4_published");
  CHECK(attention_error(folder, "--cache f32 --tp 4 --chunk 50") < kAttentionTolerance);
  // A few selections change with the rounded index keys, which moves those tokens' outputs.
  CHECK(attention_error(folder, "--cache fp8_v4") < 0.15);
  CHECK(attention_error(folder, "--cache mxfp8") < 0.15);
}

/// The error of module `layer` of the own V4 checkpoint, with the config that `change` makes.
template <class Change>
double error_with(int layer, const Change& change) {
  const std::string folder = own("v4_three_kinds");
  const ModelArchConfig model = must(load_config(folder)).arch;
  AttentionFields fields = model.attentions()[layer].fields();
  change(fields, model);
  const AttentionConfig config = must(AttentionConfig::create(fields));
  const Checkpoint expected = must(Checkpoint::open(folder + "/expected.safetensors"));
  const std::string ending = layer == 0 ? "" : concat(".", layer);
  std::vector<float> states = floats_of(expected, "attn_input" + ending);
  const int tokens = static_cast<int>(states.size()) / model.hidden_size();

  const BackendPtr backend = must(cpu_backend({.threads = 1}));
  const auto weights = must(example::AttentionModule::load(
      config, must(Checkpoint::open(folder)), concat("model.layers.", layer, ".self_attn"), {}));
  const auto module =
      must(example::AttentionModule::create(backend, weights,
                                            {.plan = {.cache_format = CacheFormat::f32,
                                                      .max_query_tokens = tokens,
                                                      .max_kv_length = tokens}}));
  PagedCache cache =
      must(PagedCache::create(backend, must(ModelArchConfig::create({{config}})),
                              {.cache_format = CacheFormat::f32, .max_tokens = tokens}));
  std::vector<std::byte> workspace(module.workspace_bytes());
  example::Step step(backend);
  must(step.begin(cache, cache.add_sequence(), tokens, tokens));
  must(step.forward(module, 0, states, states, workspace));
  return relative_error(states, floats_of(expected, "attn_output" + ending));
}

// The unchanged modules match, so the fixture also catches entries rotated at another position and
// an output that is not rotated back: it depends on RoPE as strongly as these cases show.
TEST_CASE("regression: V4's sliding layers take plain RoPE, and the others YaRN without mscale") {
  using Model = const ModelArchConfig&;
  constexpr int kSparse = 0;
  constexpr int kSliding = 1;
  constexpr int kHeavy = 2;
  constexpr double kClearlyWrong = 100 * kAttentionTolerance;
  const auto yarn_on_sliding = [](AttentionFields& fields, Model model) {
    const double theta = fields.rope.theta;
    fields.rope = model.attentions()[kHeavy].rope();
    fields.rope.theta = theta;
  };
  const auto sliding_base = [](AttentionFields& fields, Model model) {
    fields.rope.theta = model.attentions()[kSliding].rope().theta;
  };
  const auto with_mscale = [](AttentionFields& fields, Model) {
    fields.rope.attention_factor = 1 + 0.1 * std::log(fields.rope.factor);
  };
  CHECK(error_with(kSliding, yarn_on_sliding) > kClearlyWrong);
  for (const int layer : {kSparse, kHeavy}) {
    CHECK(error_with(layer, sliding_base) > kClearlyWrong);
    CHECK(error_with(layer, with_mscale) > kClearlyWrong);
  }
  for (const int layer : {kSparse, kSliding, kHeavy}) {
    CHECK(error_with(layer, [](AttentionFields&, Model) {}) < kAttentionTolerance);
  }
}

TEST_CASE("V4's caches have the sizes of other engines' formats", "[data]") {
  const auto footprint = [](std::string_view name) {
    const ConfigFile file = must(load_config(published(concat("configs/", name, ".json"))));
    return must(CacheFootprint::create(file.arch, CacheFormat::fp8_v4));
  };
  const CacheFootprint flash = footprint("deepseek-v4-flash");
  CHECK(flash.bytes_per_token_beyond_windows() == 3850);
  CHECK(flash.fixed_bytes() == 43 * 128 * 584 + (21 * 80 + 20 * 512) * 1024);
  CHECK(footprint("deepseek-v4-pro").bytes_per_token_beyond_windows() == 5511);
}

TEST_CASE("regression: RoPE blocks that transformers would read otherwise are flagged") {
  const std::string folder = own("v4_three_kinds");
  const std::string block = "--set rope_parameters.compress.";
  check_has(attention_layer(folder, block + "attention_factor=null").err,
            {"warning", "attention_factor"});
  check_fails(attention_layer(folder, block + "partial_rotary_factor=0.2"), 1,
              {"partial_rotary_factor"});
}

TEST_CASE("V4.1's layers are refused by name, and a whole V4 model too") {
  check_fails(attention_layer(fixture("converted/deepseek41.json"), "--dummy-weights --layer 2"), 1,
              {"DeepSeek-V4.1", "kv_source_layer_ids", "index_source_layer_ids"});
  check_fails(tiny_deepseek(own("v4_three_kinds"), "--dummy-weights"), 1, {"hyper-connections"});
}

}  // namespace
}  // namespace latentkv::testing
