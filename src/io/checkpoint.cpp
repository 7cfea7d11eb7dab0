#include "latentkv/io/checkpoint.hpp"

#include <filesystem>
#include <utility>

#include "file.hpp"
#include "safetensors.hpp"
#include "text.hpp"

namespace latentkv {
namespace {

using detail::concat;
using detail::printable;
using detail::printable_path;

constexpr std::string_view kModelFiles[] = {"model.safetensors", "model.safetensors.index.json",
                                            "consolidated.safetensors",
                                            "consolidated.safetensors.index.json"};
constexpr std::size_t kMaxShards = 1 << 14;

struct Shard {
  std::string path;  ///< Escaped for printing.
  Status status;     ///< Why the file could not be read. On an error, the fields below are empty.
  detail::SafetensorsFile file;
  std::shared_ptr<const void> mapping;
};

Shard open_shard(const std::string& path) {
  const Result<detail::FileBytes> mapped = detail::map_file(path);
  if (!mapped.ok()) return {printable_path(path), mapped.status()};
  Result<detail::SafetensorsFile> file = detail::parse_safetensors(mapped->bytes);
  if (!file.ok()) return {printable_path(path), file.status()};
  return {printable_path(path), {}, *std::move(file), mapped->owner};
}

Result<std::string> find_model_file(const std::string& path) {
  if (!detail::is_folder(path)) return path;
  for (const std::string_view name : kModelFiles) {
    std::string file = std::filesystem::path(path) / name;
    if (detail::has_entry(file)) return file;
  }
  return Status(StatusCode::not_found, concat(printable_path(path), ": the folder has no ",
                                              kModelFiles[0], " or ", kModelFiles[1]));
}

}  // namespace

struct Checkpoint::Contents {
  std::string path;  ///< The single file or the shard index, escaped for printing.
  std::vector<Shard> shards;
  detail::NameMap<std::size_t> shard_of_tensor;

  Status open_file(const std::string& file) {
    const Shard& shard = shards.emplace_back(open_shard(file));
    for (const auto& tensor : shard.file.tensors) {
      shard_of_tensor.emplace_hint(shard_of_tensor.end(), tensor.first, 0);
    }
    return shard.status;
  }

  Status open_index(const std::string& index) {
    LATENTKV_ASSIGN(const detail::FileBytes mapped, detail::map_file(index));
    LATENTKV_ASSIGN(const auto file_of_tensor, detail::parse_shard_index(mapped.bytes));
    // Links are not resolved: in a Hugging Face cache they lead to a folder of unnamed blobs.
    const std::filesystem::path folder = std::filesystem::path(index).parent_path();
    detail::NameMap<std::size_t> shard_of_file;
    for (const auto& [name, file] : file_of_tensor) {
      const auto [shard, is_new] = shard_of_file.emplace(file, shards.size());
      if (shard_of_file.size() > kMaxShards) {
        return detail::invalid("weight_map names more files than the limit of ", kMaxShards);
      }
      if (is_new) shards.push_back(open_shard(folder / file));
      shard_of_tensor.emplace_hint(shard_of_tensor.end(), name, shard->second);
    }
    return {};
  }

  /// `expected` is null if any shape will do.
  Result<StoredTensor> find(std::string_view name, const TensorShape* expected) const {
    const auto error = [&](StatusCode code, std::string_view file, std::string_view state,
                           std::string_view cause = "") {
      const std::string wanted =
          expected == nullptr ? "" : ", expected " + detail::shape_text(*expected);
      return Status(code, concat(file, ": tensor ", printable(name), " ", state, wanted,
                                 cause.empty() ? "" : ": ", cause));
    };
    const auto listed = shard_of_tensor.find(name);
    if (listed == shard_of_tensor.end()) return error(StatusCode::not_found, path, "is missing");
    const Shard& shard = shards[listed->second];
    if (!shard.status.ok()) {
      return error(StatusCode::io_error, shard.path, "cannot be read", shard.status.message());
    }
    const auto tensor = shard.file.tensors.find(name);
    if (tensor == shard.file.tensors.end()) {
      return error(StatusCode::not_found, shard.path, "is missing",
                   "the index puts it in this file");
    }

    const detail::TensorEntry& entry = tensor->second;
    const Result<std::string_view> bytes = detail::tensor_bytes(shard.file, entry);
    if (!bytes.ok() || (expected != nullptr && entry.shape != *expected)) {
      return error(StatusCode::invalid_argument, shard.path,
                   "has shape " + detail::shape_text(entry.shape), bytes.status().message());
    }
    return StoredTensor{entry.dtype, entry.shape,
                        std::as_bytes(std::span(bytes->data(), bytes->size())), shard.path};
  }
};

Result<Checkpoint> Checkpoint::open(const std::string& path) {
  LATENTKV_ASSIGN(const std::string file, find_model_file(path));
  auto contents = std::make_shared<Contents>();
  contents->path = printable_path(file);
  const Status status =
      file.ends_with(".json") ? contents->open_index(file) : contents->open_file(file);
  if (!status.ok()) return status.with_context(contents->path);
  return Checkpoint(std::move(contents));
}

bool Checkpoint::contains(std::string_view name) const {
  return contents_->shard_of_tensor.contains(name);
}

Result<Tensor> Checkpoint::get(std::string_view name, const TensorShape& expected) const {
  // A packed type explains an unexpected shape, so the type is checked first.
  if (const Result<StoredTensor> any = stored(name); any.ok() && !detail::to_dtype(any->dtype)) {
    return detail::unsupported(any->file, ": tensor ", printable(name), " is ",
                               printable(any->dtype), " ", detail::shape_text(any->shape),
                               ", expected ", detail::shape_text(expected),
                               " in F32, F16, BF16, F8_E4M3 or F8_E4M3FNUZ");
  }
  LATENTKV_ASSIGN(const StoredTensor tensor, stored(name, expected));
  const Shard& shard = contents_->shards[contents_->shard_of_tensor.find(name)->second];
  return Tensor{*detail::to_dtype(tensor.dtype), tensor.shape, tensor.bytes.data(), shard.mapping};
}

Result<StoredTensor> Checkpoint::stored(std::string_view name) const {
  return contents_->find(name, nullptr);
}

Result<StoredTensor> Checkpoint::stored(std::string_view name, const TensorShape& expected) const {
  return contents_->find(name, &expected);
}

std::vector<std::string_view> Checkpoint::names() const {
  std::vector<std::string_view> all;
  all.reserve(contents_->shard_of_tensor.size());
  for (const auto& tensor : contents_->shard_of_tensor) {
    all.emplace_back(tensor.first);
  }
  return all;
}

std::optional<std::string_view> Checkpoint::metadata(std::string_view key) const {
  for (const Shard& shard : contents_->shards) {
    const auto entry = shard.file.metadata.find(key);
    if (entry != shard.file.metadata.end()) return entry->second;
  }
  return std::nullopt;
}

}  // namespace latentkv
