// Helpers that build and examine configs in tests.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "files.hpp"
#include "latentkv/io/config_file.hpp"

namespace latentkv::testing {

using Overrides = std::vector<std::string>;
using Numbers = std::vector<std::int64_t>;

inline ConfigFile config(const std::string& json, const Overrides& overrides = {}) {
  INFO(json.substr(0, 400));
  return must(parse_config(json, overrides));
}

inline AttentionConfig first(const ConfigFile& file) {
  return file.arch.attentions().front();
}

inline std::string gqa_json(std::string_view more) {
  return concat(R"({"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4, )", more,
                "}");
}

/// An MLA config with a YaRN block of factor 40, to which the keys in `block` are added.
inline std::string yarn_json(std::string_view block) {
  return mla_json(concat(R"("rope_scaling": {"type": "yarn", "factor": 40,
                            "original_max_position_embeddings": 4096, )",
                         block, "}"));
}

inline std::string replaced(std::string text, std::string_view old_text,
                            std::string_view new_text) {
  return text.replace(text.find(old_text), old_text.size(), new_text);
}

inline std::string joined(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) {
    text += line + "\n";
  }
  return text;
}

inline bool mentions(const std::vector<std::string>& lines, std::string_view word) {
  return joined(lines).find(word) != std::string::npos;
}

inline ValueOrigin origin(const ConfigFile& file, std::string_view value) {
  for (const ValueOrigin& entry : file.origins) {
    if (entry.name == value) return entry;
  }
  return {};
}

/// One letter per layer: '-' no cache, 'W' sliding window, 'S' shared selection, 'I' indexer, 'A'
/// any other attention.
inline std::string layer_letters(const ConfigFile& file) {
  std::string letters;
  for (const ModelArchConfig::Layer& layer : file.arch.layers()) {
    if (layer.empty()) letters += '-';
    for (const AttentionConfig& module : layer) {
      const auto& indexer = module.fields().indexer;
      const char dense = module.fields().sliding_window > 0 ? 'W' : 'A';
      letters += !indexer ? dense : indexer->shared ? 'S' : 'I';
    }
  }
  return letters;
}

}  // namespace latentkv::testing
