#include "common/model_files.hpp"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <vector>

#include "program/output.hpp"

namespace example {
namespace {

using latentkv::DType;

DType dummy_dtype(const std::string& name) {
  if (name == "f32") return DType::f32;
  if (name == "f16") return DType::f16;
  if (name == "fp8") return DType::fp8_e4m3;
  if (name == "fp8_fnuz") return DType::fp8_e4m3fnuz;
  return DType::bf16;
}

/// A config key that identifies a quantisation scheme. The first key that is present decides.
struct SchemeKey {
  std::string_view key;
  std::string_view tool;
};

constexpr SchemeKey kSchemeKeys[] = {
    {"quantization_config.quant_method", ""},
    {"quantization_config.quant_algo", "ModelOpt's "},
    {"quantization_config.quantization.quant_algo", "ModelOpt's "},
    {"quantization_config.bits", "MLX's or GPTQ's "},
    {"quantization_config.load_in_4bit", "bitsandbytes' "},
    {"quantization_config.load_in_8bit", "bitsandbytes' "},
    {"quantization.bits", "MLX's "},
};

/// Accepts a config that names no scheme, or block FP8.
Status check_scheme(const latentkv::ConfigKeys& keys) {
  for (const auto& [key, tool] : kSchemeKeys) {
    if (!keys.has(key)) continue;
    const Result<std::string> method = keys.get_string(key);
    if (tool.empty() && method.ok() && *method == "fp8") return {};
    return unsupported(tool.empty() ? "the " : tool, "quantisation scheme with ", keys.path(key),
                       " ", keys.describe(key), " is not supported, expected \"fp8\" in blocks");
  }
  if (!keys.has("quantization_config")) return {};
  return unsupported(keys.path("quantization_config"),
                     " names no quantisation scheme, expected the quant_method \"fp8\"");
}

Result<latentkv::ScaleBlock> read_scale_block(const latentkv::ConfigKeys& keys) {
  constexpr std::string_view kBlock = "quantization_config.weight_block_size";
  constexpr std::int64_t kMaxBlock = 1 << 30;
  LATENTKV_TRY(check_scheme(keys));
  if (keys.is_null(kBlock)) {
    return unsupported("the quantisation scheme \"fp8\" with one scale for each tensor (",
                       keys.path(kBlock), " is null) is not supported, expected blocks");
  }
  if (!keys.has(kBlock)) return latentkv::ScaleBlock{};
  LATENTKV_ASSIGN(const std::vector<std::int64_t> block, keys.get_ints(kBlock));
  if (block.size() != 2 || std::min(block[0], block[1]) < 1 ||
      std::max(block[0], block[1]) > kMaxBlock) {
    return invalid(keys.path(kBlock), " is ", keys.describe(kBlock), ", expected two sizes");
  }
  return latentkv::ScaleBlock{static_cast<int>(block[0]), static_cast<int>(block[1])};
}

/// `path` is a folder, or a config file in one.
Result<latentkv::Checkpoint> open_checkpoint(std::filesystem::path path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) path = path.parent_path();
  Result<latentkv::Checkpoint> checkpoint =
      latentkv::Checkpoint::open(path.empty() ? "." : path.string());
  if (checkpoint.status().code() != latentkv::StatusCode::not_found) return checkpoint;
  return Status(latentkv::StatusCode::not_found,
                checkpoint.status().message() + "; --dummy-weights runs a config by itself");
}

/// Finds the decoder's tensor prefix, which is nested in vision-language models.
std::optional<std::string> decoder_prefix(const latentkv::Checkpoint& checkpoint) {
  const std::vector<std::string_view> names = checkpoint.names();
  for (const char* prefix : {"model.", "model.language_model.", "language_model.model.", ""}) {
    const std::string layers = concat(prefix, "layers.");
    const auto next = std::lower_bound(names.begin(), names.end(), layers);
    if (next != names.end() && next->starts_with(layers)) return prefix;
  }
  return std::nullopt;
}

}  // namespace

Result<latentkv::ConfigFile> read_config(const CommonOptions& options) {
  LATENTKV_ASSIGN(latentkv::ConfigFile config,
                  latentkv::load_config(options.model, options.overrides));
  for (const std::string& warning : config.warnings) {
    latentkv::cli::print_note("warning: " + warning);
  }
  return config;
}

Result<ModelWeights> ModelWeights::open(const CommonOptions& options,
                                        const latentkv::ConfigKeys& keys) {
  ModelWeights weights(dummy_dtype(options.dummy_type), options.seed);
  if (options.dummy_weights) return weights;
  LATENTKV_ASSIGN(weights.scale_block_, read_scale_block(keys));
  LATENTKV_ASSIGN(weights.checkpoint_, open_checkpoint(options.model));
  weights.prefix_ = decoder_prefix(*weights.checkpoint_).value_or(weights.prefix_);
  return weights;
}

Result<latentkv::Tensor> ModelWeights::get(std::string_view name,
                                           const latentkv::TensorShape& expected) const {
  loaded_.emplace(name);
  return source().get(name, expected);
}

double ModelWeights::resident_bytes(double count) const {
  return checkpoint_ ? 0 : count * latentkv::dtype_bytes(dummy_type_);
}

Status ModelWeights::check_all_loaded(const std::string& prefix) const {
  if (!checkpoint_) return {};
  for (const std::string_view name : checkpoint_->names()) {
    if (!name.starts_with(prefix) || loaded_.contains(name)) continue;
    // RoPE frequencies follow from the config. The scales serve only to quantise activations.
    if (name.ends_with(".inv_freq") || name.ends_with(".input_scale") ||
        name.ends_with(".activation_scale")) {
      continue;
    }
    // transformers saves a block of width 0, such as absent shared experts, as empty tensors.
    const Result<latentkv::StoredTensor> stored = checkpoint_->stored(name);
    if (stored.ok() && stored->bytes.empty()) continue;
    return unsupported("the checkpoint's tensor '", name,
                       "' belongs to a part of the model that is not implemented");
  }
  return {};
}

}  // namespace example
