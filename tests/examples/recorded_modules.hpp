// Runs all of a model's attention modules in order on one cache, each on the input that
// transformers recorded for it. That reaches modules which read another's rows or selection.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/attention_module.hpp"
#include "examples/model_runs.hpp"
#include "latentkv/io/config_file.hpp"

namespace latentkv::testing {

class RecordedModules {
 public:
  /// `folder` has a recording for each module of its model.
  RecordedModules(const BackendPtr& backend, const std::string& folder)
      : backend_(backend), model_(must(load_config(folder)).arch) {
    const Checkpoint checkpoint = must(Checkpoint::open(folder));
    const Checkpoint expected = must(Checkpoint::open(folder + "/expected.safetensors"));
    tokens_ = static_cast<int>(must(expected.stored("attn_input")).shape.front());
    const MlaOptions options{.plan = {.cache_format = CacheFormat::f32,
                                      .max_query_tokens = tokens_,
                                      .max_kv_length = tokens_}};
    for (int layer = 0; layer < model_.num_layers(); ++layer) {
      for (const AttentionConfig& config : model_.layers()[layer]) {
        std::string ending = concat(".", layer);
        if (!expected.contains("attn_input" + ending)) ending.clear();
        const std::string prefix(expected.metadata("attn_module" + ending).value());
        const auto weights = must(example::AttentionModule::load(config, checkpoint, prefix, {}));
        modules_.push_back({must(example::AttentionModule::create(backend, weights, options)),
                            floats_of(expected, "attn_input" + ending),
                            floats_of(expected, "attn_output" + ending)});
      }
    }
  }

  /// Prefills in two chunks, decodes the last `decoded` tokens, and compares every module's output.
  void check(int decoded) const {
    std::vector<int> steps = {(tokens_ - decoded) / 3};
    steps.push_back(tokens_ - decoded - steps.front());
    steps.insert(steps.end(), decoded, 1);
    check_steps(steps, 5);
  }

  void check_steps(const std::vector<int>& steps, int page_size) const {
    const std::vector<std::vector<float>> outputs = run(steps, page_size);
    for (std::size_t index = 0; index < modules_.size(); ++index) {
      CAPTURE(index);
      CHECK(relative_error(outputs[index], modules_[index].expected) < kAttentionTolerance);
    }
  }

  int tokens() const { return tokens_; }
  std::size_t size() const { return modules_.size(); }

 private:
  struct Module {
    example::AttentionModule layer;
    std::vector<float> input;     ///< [tokens, hidden]
    std::vector<float> expected;  ///< [tokens, hidden]
  };

  std::vector<std::vector<float>> run(const std::vector<int>& steps, int page_size) const {
    CacheOptions options{
        .cache_format = CacheFormat::f32, .page_size = page_size, .max_tokens = tokens_};
    options.trim_windows = true;
    options.max_sequences = 1;
    options.max_step_tokens = *std::max_element(steps.begin(), steps.end());
    options.max_rollback = 0;
    PagedCache cache = must(PagedCache::create(backend_, model_, options));
    std::size_t workspace_bytes = 0;
    std::size_t selected = 1;
    std::vector<std::vector<float>> outputs;
    for (const Module& module : modules_) {
      workspace_bytes = std::max(workspace_bytes, module.layer.workspace_bytes());
      selected = std::max<std::size_t>(selected, module.layer.selection_width());
      outputs.emplace_back(module.expected.size());
    }
    const Buffer workspace = must(backend_->allocate(workspace_bytes));
    const Buffer selection = must(backend_->allocate(selected * tokens_ * sizeof(std::int32_t)));
    const SequenceId sequence = cache.add_sequence();
    const std::size_t hidden = model_.hidden_size();
    example::Step step(backend_);
    std::size_t done = 0;
    for (const int tokens : steps) {
      must(step.begin(cache, sequence, tokens, tokens_,
                      {reinterpret_cast<std::int32_t*>(selection.data.get()), selected * tokens_}));
      for (std::size_t index = 0; index < modules_.size(); ++index) {
        must(step.forward(modules_[index].layer, index,
                          std::span(modules_[index].input).subspan(done * hidden, tokens * hidden),
                          std::span(outputs[index]).subspan(done * hidden, tokens * hidden),
                          workspace.span()));
      }
      done += tokens;
    }
    return outputs;
  }

  BackendPtr backend_;
  ModelArchConfig model_;
  int tokens_ = 0;
  std::vector<Module> modules_;
};

/// The project's own cases with several recorded modules, and the reference checkpoints.
inline constexpr const char* kOwnRecordedModels[] = {"mistral_shared_latents",
                                                     "dots3_two_geometries"};
inline constexpr const char* kNewerFamilies[] = {"bailing_hybrid", "deepseek_v32",   "dots3_note",
                                                 "hy_v4",          "mistral_large4", "sarvam_mla"};

}  // namespace latentkv::testing
