#include "latentkv/io/checkpoint.hpp"

#include <filesystem>
#include <map>
#include <utility>

#include "file.hpp"
#include "gguf_blocks.hpp"
#include "gguf_tensors.hpp"
#include "safetensors.hpp"
#include "text.hpp"

namespace latentkv {
namespace detail {

struct CheckpointShard {
  std::string path;  ///< Escaped for printing.
  Status status;     ///< Why the file could not be read. On an error, the fields below are empty.
  TensorFile file;
  std::shared_ptr<const void> mapping;
};

}  // namespace detail

namespace {

using detail::concat;
using detail::printable;
using detail::printable_path;

constexpr std::string_view kModelFiles[] = {"model.safetensors", "model.safetensors.index.json",
                                            "consolidated.safetensors",
                                            "consolidated.safetensors.index.json"};
constexpr std::size_t kMaxShards = 1 << 14;
/// For all shards' names together, as the system takes time for each step of a path.
constexpr std::size_t kMaxShardNameBytes = 1 << 22;

detail::CheckpointShard open_shard(const std::string& path,
                                   const Result<detail::FileBytes>& mapped) {
  if (!mapped.ok()) return {printable_path(path), mapped.status()};
  Result<detail::TensorFile> file = detail::parse_safetensors(mapped->bytes);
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
  std::vector<detail::CheckpointShard> shards;
  detail::NameMap<std::size_t> shard_of_tensor;
  std::optional<detail::GgufRowOrder> row_order;  ///< Only for GGUF.

  Status open_file(const std::string& file) {
    const Result<detail::FileBytes> mapped = detail::map_file(file);
    if (mapped.ok() && mapped->bytes.starts_with(detail::kGgufMagic)) {
      return open_gguf(file, *mapped);
    }
    const detail::CheckpointShard& shard = shards.emplace_back(open_shard(file, mapped));
    for (const auto& tensor : shard.file.tensors) {
      shard_of_tensor.emplace_hint(shard_of_tensor.end(), tensor.first, 0);
    }
    return shard.status;
  }

  Status open_gguf(const std::string& first, const detail::FileBytes& mapped) {
    LATENTKV_ASSIGN(detail::GgufFile head, detail::parse_gguf(mapped.bytes));
    row_order = head.row_order;
    const std::int64_t count = head.split_count;
    LATENTKV_TRY(detail::check_range("split.count", count, 0, kMaxShards));
    LATENTKV_TRY(add_gguf_part(first, std::move(head), mapped));
    for (std::int64_t index = 1; index < count; ++index) {
      LATENTKV_ASSIGN(const std::string file, detail::gguf_split_path(first, index, count));
      LATENTKV_TRY(open_gguf_part(file).with_context(printable_path(file)));
    }
    return {};
  }

  Status open_gguf_part(const std::string& file) {
    LATENTKV_ASSIGN(const detail::FileBytes mapped, detail::map_file(file));
    LATENTKV_ASSIGN(detail::GgufFile part, detail::parse_gguf(mapped.bytes));
    return add_gguf_part(file, std::move(part), mapped);
  }

  Status add_gguf_part(const std::string& file, detail::GgufFile part,
                       const detail::FileBytes& mapped) {
    // This also keeps one file from being read again through many links.
    if (part.split_index != std::ssize(shards)) {
      return detail::invalid("split.no is ", part.split_index, ", expected ", shards.size(),
                             shards.empty() ? "; give the model's first file" : "");
    }
    for (const auto& tensor : part.file.tensors) {
      if (shard_of_tensor.emplace(tensor.first, shards.size()).second) continue;
      return detail::invalid("tensor ", printable(tensor.first), " is in an earlier file too");
    }
    shards.push_back({printable_path(file), {}, std::move(part.file), mapped.owner});
    return {};
  }

  Status open_index(const std::string& index) {
    LATENTKV_ASSIGN(const detail::FileBytes mapped, detail::map_file(index));
    LATENTKV_ASSIGN(const auto file_of_tensor, detail::parse_shard_index(mapped.bytes));
    // Links are not resolved: in a Hugging Face cache they lead to a folder of unnamed blobs.
    const std::string folder = std::filesystem::path(index).parent_path() / "";
    detail::NameMap<std::size_t> shard_of_file;
    std::map<detail::FileIdentity, std::size_t> shard_of_identity;
    std::size_t name_bytes = 0;
    for (const auto& [name, file] : file_of_tensor) {
      const auto [shard, is_new] = shard_of_file.try_emplace(file, shards.size());
      if (shard_of_file.size() > kMaxShards) {
        return detail::invalid("weight_map names more files than the limit of ", kMaxShards);
      }
      if (is_new) {
        name_bytes += file.size();
        if (name_bytes > kMaxShardNameBytes) {
          return detail::invalid("weight_map's file names are longer in all than the limit of ",
                                 kMaxShardNameBytes, " bytes");
        }
        // A file is parsed once, however many spellings and links lead to it.
        const std::string full = folder + file;
        if (const auto identity = detail::identify_file(full)) {
          shard->second = shard_of_identity.emplace(*identity, shards.size()).first->second;
        }
        if (shard->second == shards.size()) {
          shards.push_back(open_shard(full, detail::map_file(full)));
        }
      }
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
    const detail::CheckpointShard& shard = shards[listed->second];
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
  const bool is_gguf = contents_->row_order.has_value();
  // A packed type explains an unexpected shape, so the type is checked first.
  const Result<StoredTensor> any = stored(name);
  const detail::GgufType* const blocks =
      any.ok() && is_gguf ? detail::readable_block_type(any->dtype) : nullptr;
  if (any.ok() && blocks == nullptr && !detail::to_dtype(any->dtype)) {
    return detail::unsupported(any->file, ": tensor ", printable(name), " is ",
                               printable(any->dtype), " ", detail::shape_text(any->shape),
                               ", expected ", detail::shape_text(expected), " in F32, F16, BF16, ",
                               is_gguf ? detail::readable_block_types() : "F8_E4M3 or F8_E4M3FNUZ");
  }
  LATENTKV_ASSIGN(const StoredTensor found, stored(name, expected));
  const detail::CheckpointShard& shard =
      contents_->shards[contents_->shard_of_tensor.find(name)->second];
  Result<Tensor> tensor = blocks != nullptr ? detail::dequantise_blocks(*blocks, found)
                                            : Tensor{*detail::to_dtype(found.dtype), found.shape,
                                                     found.bytes.data(), shard.mapping};
  if (tensor.ok() && is_gguf) tensor = contents_->row_order->restore(name, *tensor);
  if (tensor.ok()) return tensor;
  return tensor.status().with_context(concat(shard.path, ": tensor ", printable(name)));
}

std::optional<std::vector<std::string>> Checkpoint::names_with_prefix(
    std::string_view prefix) const {
  return detail::keys_with_prefix(contents_->shard_of_tensor, prefix);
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
  for (const detail::CheckpointShard& shard : contents_->shards) {
    const auto entry = shard.file.metadata.find(key);
    if (entry != shard.file.metadata.end()) return entry->second;
  }
  return std::nullopt;
}

}  // namespace latentkv
