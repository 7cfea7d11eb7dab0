// Checks a checkpoint's attention tensors against its config, reading headers only.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/text.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/detail/layer/module_loader.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/io/quantisation_config.hpp"
#include "program/messages.hpp"

namespace latentkv::cli {

/// The shapes that a checkpoint has for one module, by the names in `expected_tensors`.
using FoundShapes = std::map<std::string, TensorShape>;

/// Finds the config values that would give the shapes found.
class ImpliedSizes {
 public:
  /// Returns text like "kv_lora_rank 256 (the config gives 512)", or "" if no sizes fit.
  static std::string find(const AttentionFields& configured, const FoundShapes& found) {
    const auto latent_norm = found.find("kv_a_layernorm.weight");
    if (configured.dims.kind() == AttentionKind::grouped && latent_norm != found.end() &&
        latent_norm->second.size() == 1) {
      return concat("MLA with kv_lora_rank ", latent_norm->second[0], " (the config has no MLA)");
    }
    AttentionFields fields = configured;
    if (fields.dims.kind() == AttentionKind::mla) follow_query_tensors(found, fields.dims);
    // Every extent is linear in each size. Repeatedly apply the change that fixes the most extents.
    while (wrong_extents(fields, found) > 0) {
      AttentionFields best = fields;
      for (const Size& size : sizes_of(fields)) {
        for (AttentionFields& trial : trials(fields, size, found)) {
          if (wrong_extents(trial, found) < wrong_extents(best, found)) best = std::move(trial);
        }
      }
      if (best == fields) return "";
      fields = std::move(best);
    }
    // If some weights are missing, sizes that fit the others are not reliable.
    return has_every_weight(fields, found) ? differences(configured, std::move(fields)) : "";
  }

 private:
  struct Size {
    std::string_view key;
    int AttentionDims::*dims_field = nullptr;
    int IndexerConfig::*indexer_field = nullptr;

    int& in(AttentionFields& fields) const {
      return dims_field != nullptr ? fields.dims.*dims_field : *fields.indexer.*indexer_field;
    }
  };

  static std::vector<Size> sizes_of(const AttentionFields& fields) {
    std::vector<Size> sizes = {{"hidden_size", &AttentionDims::hidden_size},
                               {"num_attention_heads", &AttentionDims::num_heads},
                               {"q_lora_rank", &AttentionDims::q_lora_rank},
                               {"kv_lora_rank", &AttentionDims::kv_lora_rank},
                               {"qk_nope_head_dim", &AttentionDims::qk_nope_head_dim},
                               {"qk_rope_head_dim", &AttentionDims::qk_rope_head_dim},
                               {"num_key_value_heads", &AttentionDims::num_key_value_heads},
                               {"head_dim", &AttentionDims::head_dim},
                               {"v_head_dim", &AttentionDims::v_head_dim}};
    if (fields.dims.shared_row) sizes.push_back({"o_lora_rank", &AttentionDims::o_lora_rank});
    if (fields.indexer) {
      sizes.push_back({"index_n_heads", nullptr, &IndexerConfig::num_heads});
      sizes.push_back({"index_head_dim", nullptr, &IndexerConfig::head_dim});
    }
    return sizes;
  }

  /// q_lora_rank decides which tensors exist, and not only their shapes.
  static void follow_query_tensors(const FoundShapes& found, AttentionDims& dims) {
    const auto down = found.find("q_a_proj.weight");
    if (down == found.end() && found.contains("q_proj.weight")) dims.q_lora_rank = 0;
    if (down != found.end() && dims.q_lora_rank == 0) dims.q_lora_rank = 1;
  }

  /// Calls `visit(expected, found)` for each axis of each tensor that exists with the right rank.
  template <class Visit>
  static void for_each_extent(const AttentionFields& fields, const FoundShapes& found,
                              const Visit& visit) {
    const detail::TensorList list(fields);
    for (const ExpectedTensor& tensor : list.tensors()) {
      const auto actual = found.find(tensor.name);
      if (actual == found.end() || actual->second.size() != tensor.shape.size()) continue;
      for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
        visit(tensor.shape[axis], actual->second[axis]);
      }
    }
  }

  static bool has_every_weight(const AttentionFields& fields, const FoundShapes& found) {
    const detail::TensorList list(fields);
    return std::all_of(
        list.tensors().begin(), list.tensors().end(), [&](const ExpectedTensor& tensor) {
          const bool may_be_absent =
              !tensor.name.ends_with(".weight") || tensor.name == "linear_gate.weight";
          return may_be_absent || found.contains(tensor.name);
        });
  }

  static int wrong_extents(const AttentionFields& fields, const FoundShapes& found) {
    int count = 0;
    for_each_extent(fields, found,
                    [&](auto expected, auto actual) { count += expected != actual; });
    return count;
  }

  static AttentionFields with(AttentionFields fields, const Size& size, int value) {
    // Where a config has no v_head_dim of its own, it follows head_dim.
    AttentionDims& dims = fields.dims;
    if (size.key == "head_dim" && dims.v_head_dim == dims.head_dim) dims.v_head_dim = value;
    size.in(fields) = value;
    return fields;
  }

  /// `fields` with each value of `size` that fixes at least one extent.
  static std::vector<AttentionFields> trials(AttentionFields fields, const Size& size,
                                             const FoundShapes& found) {
    const int current = size.in(fields);
    const bool may_be_zero = size.key == "qk_rope_head_dim";
    if (current == 0 && !may_be_zero) return {};  // This kind of attention does not use it.
    std::vector<std::int64_t> one_more;
    for_each_extent(with(fields, size, current + 1), found,
                    [&](auto expected, auto /*actual*/) { one_more.push_back(expected); });
    std::vector<AttentionFields> candidates;
    std::size_t index = 0;
    for_each_extent(fields, found, [&](std::int64_t expected, std::int64_t actual) {
      const std::int64_t slope = one_more[index++] - expected;
      if (slope <= 0 || actual == expected || (actual - expected) % slope != 0) return;
      const std::int64_t value = current + (actual - expected) / slope;
      if (value < (may_be_zero ? 0 : 1) || value > kMaxHiddenSize) return;
      candidates.push_back(with(fields, size, static_cast<int>(value)));
    });
    return candidates;
  }

  static std::string differences(AttentionFields configured, AttentionFields implied) {
    std::string text;
    for (const Size& size : sizes_of(configured)) {
      const int given = size.in(configured);
      const int value = size.in(implied);
      const bool follows_head_dim = size.key == "v_head_dim" && value == implied.dims.head_dim &&
                                    given == configured.dims.head_dim;
      if (value == given || follows_head_dim) continue;
      text += concat(text.empty() ? "" : " and ", size.key, " ", value, " (the config gives ",
                     given, ")");
    }
    return text;
  }
};

struct TensorCheck {
  int matching = 0;
  std::vector<std::string> problems;   ///< Each names the file, the tensor and the shapes.
  std::string implied;                 ///< The config values that the first faulty module implies.
  std::vector<std::string> unchecked;  ///< What could not be checked, and why.
  /// Tensors of attention modules that the config does not call for, by their names in the module.
  std::vector<std::string> unexplained;
};

class TensorChecker {
 public:
  static TensorCheck run(const ConfigFile& config, const Checkpoint& checkpoint) {
    const ModelArchConfig& model = config.arch;
    TensorChecker checker(checkpoint, read_weight_options(config.keys));
    std::string_view module;
    std::optional<std::string> layers;
    for (const char* name : {".self_attn.", ".attention.", ".attn."}) {
      module = name;
      layers = checker.find_layers_prefix(module);
      if (layers) break;
    }
    if (!layers)
      return {
          .unchecked = {"no tensor is named like layers.N.self_attn.* or layers.N.attention.*"}};
    for (int i = 0; i < model.num_layers(); ++i) {
      const ModelArchConfig::Layer& layer = model.layers()[i];
      for (std::size_t slot = 0; slot < layer.size(); ++slot) {
        const std::string number = layer.size() > 1 ? concat(slot, ".") : "";
        checker.check_module(layer[slot], concat(*layers, i, module, number));
      }
      if (checker.check_.implied.empty() && !layer.empty() &&
          !checker.has_layer_from(*layers, i, model)) {
        checker.check_.implied =
            concat("num_hidden_layers ", i, " (the config gives ", model.num_layers(), ")");
      }
    }
    return std::move(checker.check_);
  }

 private:
  TensorChecker(const Checkpoint& checkpoint, Result<WeightOptions> options)
      : checkpoint_(checkpoint), names_(checkpoint.names()), options_(std::move(options)) {}

  /// The prefix of the decoder's layers, such as "model.language_model.layers.".
  std::optional<std::string> find_layers_prefix(std::string_view module_name) const {
    for (const std::string_view name : names_) {
      const std::size_t module = name.find(module_name);
      if (module == std::string_view::npos) continue;
      const std::string_view prefix = name.substr(0, name.rfind('.', module - 1) + 1);
      const auto mentions = [&](std::string_view word) {
        return prefix.find(word) != std::string_view::npos;
      };
      const bool is_other_tower = mentions("vision") || mentions("visual") || mentions("audio") ||
                                  mentions("encoder") || mentions("mtp");
      if (prefix.ends_with("layers.") && !is_other_tower) return std::string(prefix);
    }
    return std::nullopt;
  }

  bool has_name_starting(const std::string& prefix) const {
    const auto next = std::lower_bound(names_.begin(), names_.end(), prefix);
    return next != names_.end() && next->starts_with(prefix);
  }

  /// Whether the checkpoint has anything of layer `first` or of the model's last layer.
  bool has_layer_from(const std::string& layers, int first, const ModelArchConfig& model) const {
    return has_name_starting(concat(layers, first, ".")) ||
           has_name_starting(concat(layers, model.num_layers() - 1, "."));
  }

  void skip(const std::string& reason) {
    constexpr std::size_t kMaxReasons = 4;
    auto& reasons = check_.unchecked;
    if (reasons.size() == kMaxReasons) return;
    if (std::find(reasons.begin(), reasons.end(), reason) == reasons.end())
      reasons.push_back(reason);
  }

  /// Why a missing or misshapen tensor is skipped and not reported. Empty if it is an error.
  std::string skip_reason(const std::string& prefix, const std::string& name) const {
    const Result<StoredTensor> tensor = checkpoint_.stored(prefix + name);
    if (tensor.status().code() == StatusCode::io_error) {
      return "tensors in shards that are missing or cannot be read";
    }
    const std::string matrix = prefix + name.substr(0, name.rfind(".weight"));
    const bool is_packed =
        tensor.ok() ? tensor->dtype == "U8" || tensor->dtype == "I32" || tensor->dtype == "U32"
                    : checkpoint_.contains(matrix + ".qweight") ||
                          checkpoint_.contains(matrix + ".weight_packed");
    if (is_packed) return "weights packed into integers";
    if (name == "kv_b_proj.weight" && has_name_starting(prefix + "embed_q.")) {
      return "kv_b_proj, which is stored in halves";
    }
    const bool name_varies = name == "linear_gate.weight" || name == "learnable_sink_param";
    if (name_varies && !checkpoint_.contains(prefix + name))
      return name + ", which is missing or has an unknown name";
    return "";
  }

  /// `name`, one of `expected_tensors`, as the module `prefix` spells it.
  std::string spelled(const std::string& prefix, const std::string& name) const {
    const auto exists = [&](std::string_view full) { return checkpoint_.contains(full); };
    std::string full = detail::find_spelling(prefix, name, exists);
    if (!exists(full) && (name.ends_with(".weight") || name.ends_with(".bias"))) {
      full = detail::matrix_name(checkpoint_, prefix, stem(name)) + name.substr(stem(name).size());
    }
    return full.substr(prefix.size());
  }

  void check_module(const AttentionConfig& attention, const std::string& prefix) {
    const auto has_matrix = [&](const char* name) { return has_name_starting(prefix + name); };
    const bool has_known_names = has_matrix("q_proj.") || has_matrix("k_proj.") ||
                                 has_matrix("q_b_proj.") || has_matrix("kv_b_proj.") ||
                                 has_matrix("wq_b.") ||
                                 checkpoint_.contains(prefix + spelled(prefix, "kv_b_proj.weight"));
    if (!has_known_names && has_name_starting(prefix)) {
      skip("modules whose projections are fused or have other names");
      return;
    }
    const std::size_t earlier_problems = check_.problems.size();
    std::vector<ExpectedTensor> expected = expected_tensors(attention);
    for (ExpectedTensor& tensor : expected) {
      tensor.name = spelled(prefix, tensor.name);
    }
    // A feature that is not described may well change or replace a tensor.
    const bool is_certain = attention.fields().undescribed.empty();
    for (const ExpectedTensor& tensor : expected) {
      const Status status = checkpoint_.stored(prefix + tensor.name, tensor.shape).status();
      if (status.ok()) {
        ++check_.matching;
        check_scales(prefix, tensor);
      } else if (const std::string reason = skip_reason(prefix, tensor.name); !reason.empty()) {
        skip(reason);
      } else if (is_certain) {
        check_.problems.push_back(status.message());
      } else {
        skip(status.message() + ", perhaps because of a feature that is not described");
      }
    }
    list_unexplained(expected, prefix);
    if (earlier_problems == 0 && !check_.problems.empty()) {
      check_.implied =
          ImpliedSizes::find(attention.fields(), found_shapes(expected_tensors(attention), prefix));
    }
  }

  /// Checks the FP8 scales of `tensor`, which exists and has the expected shape.
  void check_scales(const std::string& prefix, const ExpectedTensor& tensor) {
    if (tensor.shape.size() != 2 || !tensor.name.ends_with(".weight")) return;
    const std::string weight = prefix + tensor.name;
    const bool has_scales = checkpoint_.contains(weight + "_scale_inv");
    if (!has_scales && !checkpoint_.stored(weight)->dtype.starts_with("F8")) return;
    if (!options_.ok()) return skip("FP8 scales, as " + options_.status().message());
    const Status status = detail::MatrixReader::check_fp8_scales(
        checkpoint_, concat(prefix, stem(tensor.name)), tensor.shape, *options_);
    if (status.code() == StatusCode::io_error) {
      skip("tensors in shards that are missing or cannot be read");
    } else if (status.code() == StatusCode::unsupported) {
      skip("scales of a quantisation method that is not supported");
    } else if (!status.ok()) {
      check_.problems.push_back(status.message());
    }
  }

  /// Turns "o_proj.weight" into "o_proj".
  static std::string_view stem(std::string_view name) { return name.substr(0, name.rfind('.')); }

  /// Whether `name` is `tensor`, or a part of its quantised form.
  static bool belongs_to(std::string_view name, const ExpectedTensor& tensor) {
    const bool is_matrix = tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
    if (name == tensor.name) return true;
    const std::string start = concat(stem(tensor.name), ".");
    return is_matrix && name.starts_with(start) && name.substr(start.size()) != "bias";
  }

  void list_unexplained(const std::vector<ExpectedTensor>& expected, const std::string& prefix) {
    constexpr std::size_t kMaxListed = 16;
    std::vector<std::string>& listed = check_.unexplained;
    const bool is_quantised =
        options_.ok() && options_->quantisation.method != QuantMethod::from_tensors;
    for (auto next = std::lower_bound(names_.begin(), names_.end(), prefix);
         next != names_.end() && next->starts_with(prefix) && listed.size() < kMaxListed; ++next) {
      const std::string_view name = next->substr(prefix.size());
      const auto explains = [&](const ExpectedTensor& tensor) { return belongs_to(name, tensor); };
      const bool is_half = name.starts_with("embed_q.") || name.starts_with("unembed_out.");
      if (is_half || std::any_of(expected.begin(), expected.end(), explains) ||
          detail::is_harmless(checkpoint_, *next, is_quantised)) {
        continue;
      }
      std::string shown = detail::printable(name);
      if (std::find(listed.begin(), listed.end(), shown) == listed.end()) {
        listed.push_back(std::move(shown));
      }
    }
  }

  FoundShapes found_shapes(std::vector<ExpectedTensor> tensors, const std::string& prefix) const {
    for (const char* name : {"q_proj.weight", "q_a_proj.weight", "q_a_layernorm.weight",
                             "q_b_proj.weight", "kv_a_layernorm.weight"}) {
      tensors.push_back({name});
    }
    FoundShapes found;
    for (const ExpectedTensor& tensor : tensors) {
      const std::string name = spelled(prefix, tensor.name);
      const Result<StoredTensor> stored = checkpoint_.stored(prefix + name);
      if (stored.ok() && skip_reason(prefix, name).empty()) found[tensor.name] = stored->shape;
    }
    return found;
  }

  const Checkpoint& checkpoint_;
  std::vector<std::string_view> names_;  ///< Sorted.
  Result<WeightOptions> options_;
  TensorCheck check_;
};

}  // namespace latentkv::cli
