#include "common/model_files.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <vector>

#include "latentkv/io/quantisation_config.hpp"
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

/// `path` is a GGUF file, a folder, or a config file in one.
Result<latentkv::Checkpoint> open_checkpoint(std::filesystem::path path) {
  std::error_code error;
  if (!std::filesystem::is_directory(path, error) && !is_gguf(path)) path = path.parent_path();
  Result<latentkv::Checkpoint> checkpoint =
      latentkv::Checkpoint::open(path.empty() ? "." : path.string());
  if (checkpoint.status().code() != latentkv::StatusCode::not_found) return checkpoint;
  return Status(latentkv::StatusCode::not_found,
                checkpoint.status().message() + "; --dummy-weights runs a config by itself");
}

/// The share of the checkpoint's matrices that loading dequantises, by their number.
double packed_share(const latentkv::Checkpoint& checkpoint) {
  double matrices = 0;
  double packed = 0;
  for (const std::string_view name : checkpoint.names()) {
    if (!name.ends_with("weight") && !name.ends_with(".weight_packed")) continue;
    const Result<latentkv::StoredTensor> stored = checkpoint.stored(name);
    if (!stored.ok() || stored->shape.size() < 2) continue;
    ++matrices;
    if (!stored->dtype.starts_with('F') && stored->dtype != "BF16") ++packed;
  }
  return packed / std::max(matrices, 1.0);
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

bool is_gguf(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return false;
  std::string magic(4, '\0');
  std::ifstream(path, std::ios::binary).read(magic.data(), std::ssize(magic));
  return magic == "GGUF";
}

Result<latentkv::ConfigFile> read_config(const CommonOptions& options) {
  LATENTKV_ASSIGN(latentkv::ConfigFile config,
                  latentkv::load_config(options.model, options.overrides));
  for (const std::string& warning : config.warnings) {
    latentkv::cli::print_note("warning: " + warning);
  }
  return config;
}

Result<latentkv::Linear> load_linear(const latentkv::TensorSource& source, const std::string& name,
                                     int outputs, int inputs, bool has_bias,
                                     const latentkv::WeightOptions& options) {
  return latentkv::Linear::load(source, name, outputs, inputs, has_bias, options.scale_block,
                                options.quantisation);
}

Result<ModelWeights> ModelWeights::open(const CommonOptions& options,
                                        const latentkv::ConfigKeys& keys) {
  ModelWeights weights(dummy_dtype(options.dummy_type), options.seed);
  if (options.dummy_weights) return weights;
  LATENTKV_ASSIGN(weights.options_, latentkv::read_weight_options(keys));
  weights.options_.allow_unused_tensors = options.allow_unused_tensors;
  LATENTKV_ASSIGN(weights.checkpoint_, open_checkpoint(options.model));
  weights.prefix_ = decoder_prefix(*weights.checkpoint_).value_or(weights.prefix_);
  return weights;
}

Result<latentkv::Tensor> ModelWeights::get(std::string_view name,
                                           const latentkv::TensorShape& expected) const {
  loaded_.emplace(name);
  return source().get(name, expected);
}

Result<latentkv::StoredTensor> ModelWeights::get_stored(std::string_view name) const {
  loaded_.emplace(name);
  return source().get_stored(name);
}

latentkv::WeightOptions ModelWeights::options(int rank, int ranks) const {
  latentkv::WeightOptions shard = options_;
  shard.rank = rank;
  shard.ranks = ranks;
  return shard;
}

double ModelWeights::resident_bytes(double count) const {
  if (checkpoint_) return count * packed_share(*checkpoint_) * sizeof(float);
  return count * latentkv::dtype_bytes(dummy_type_);
}

Status ModelWeights::check_all_loaded(const std::string& prefix, const std::string& module) const {
  if (!checkpoint_ || options_.allow_unused_tensors) return {};
  const std::vector<std::string> names = *checkpoint_->names_with_prefix(prefix);
  for (const std::string& name : names) {
    if (name.starts_with(module + ".") || loaded_.contains(name)) continue;
    // These scales serve only to quantise activations.
    if (name.ends_with(".input_scale") || name.ends_with(".input_global_scale") ||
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
