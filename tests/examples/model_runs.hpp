// Runs the programs that ATTENTION_LAYER and TINY_DEEPSEEK name on a checkpoint, and compares what
// they write with what transformers computed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/io/checkpoint.hpp"
#include "latentkv/layer/linear.hpp"
#include "support/programs.hpp"
#include "support/relative_error.hpp"

namespace latentkv::testing {

inline constexpr double kAttentionTolerance = 1e-4;
inline constexpr double kLogitTolerance = 1e-3;

inline std::string own(std::string_view name) {
  return fixture(concat("checkpoints/", name));
}

inline std::string published(std::string_view name) {
  return concat(LATENTKV_TEST_DATA "/", name);
}

/// The cases in `parent`, sorted.
inline std::vector<std::string> folders_in(const std::string& parent) {
  std::vector<std::string> folders;
  for (const auto& entry : std::filesystem::directory_iterator(parent)) {
    if (entry.is_directory()) folders.push_back(entry.path().string());
  }
  std::sort(folders.begin(), folders.end());
  return folders;
}

/// What --model takes for the case in `folder`: its first GGUF file, or else the folder.
inline std::string model_in(const std::string& folder) {
  std::set<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".gguf") files.insert(entry.path().string());
  }
  return files.empty() ? folder : *files.begin();
}

inline Run attention_layer(const std::string& model, std::string_view options) {
  return run_program(ATTENTION_LAYER, concat("--model ", shell_word(model), " ", options));
}

inline Run tiny_deepseek(const std::string& model, std::string_view options) {
  return run_program(TINY_DEEPSEEK, concat("--model ", shell_word(model), " ", options));
}

inline std::vector<float> floats_of(const Checkpoint& file, std::string_view name) {
  return must(load_floats(file, name, must(file.stored(name)).shape));
}

inline std::vector<std::int64_t> ids_of(const Checkpoint& file, std::string_view name) {
  const StoredTensor stored = must(file.stored(name));
  std::vector<std::int64_t> ids(stored.shape.at(0));
  std::memcpy(ids.data(), stored.bytes.data(), stored.bytes.size());
  return ids;
}

/// The error of `attention_layer` on the case in `folder`.
inline double attention_error(const std::string& folder, std::string_view options) {
  const ScratchFolder scratch;
  const std::string input = folder + "/expected.safetensors";
  const Checkpoint expected = must(Checkpoint::open(input));
  json_of(attention_layer(model_in(folder), concat("--json --no-reference --module ",
                                                   expected.metadata("attn_module").value(),
                                                   " --input ", shell_word(input), " --output ",
                                                   shell_word(scratch.path("out")), " ", options)));
  return relative_error(floats_of(must(Checkpoint::open(scratch.path("out"))), "attn_output"),
                        floats_of(expected, "attn_output"));
}

/// Checks `tiny_deepseek`'s logits and greedy tokens for the case in `folder`.
inline void check_generation(const std::string& folder, std::string_view options) {
  const Checkpoint expected = must(Checkpoint::open(folder + "/expected.safetensors"));
  std::string ids;
  for (const std::int64_t id : ids_of(expected, "input_ids")) {
    ids += concat(ids.empty() ? "" : ",", id);
  }
  CAPTURE(folder, options);
  const ScratchFolder scratch;
  const ConfigKeys report =
      json_of(tiny_deepseek(folder, concat("--json --cache f32 --new 16 --ids ", ids, " --logits ",
                                           shell_word(scratch.path("out")), " ", options)));
  CHECK(must(report.get_ints("generated_ids")) == ids_of(expected, "greedy_ids"));
  CHECK(relative_error(floats_of(must(Checkpoint::open(scratch.path("out"))), "logits"),
                       floats_of(expected, "logits")) < kLogitTolerance);
}

}  // namespace latentkv::testing
