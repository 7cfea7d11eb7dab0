#include "gguf_tensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "gguf_blocks.hpp"

namespace latentkv::detail {
namespace {

/// The architectures whose query and key rows the converter interleaves, and those whose rows it
/// keeps.
constexpr std::string_view kInterleaved = "llama mistral3";
constexpr std::string_view kKept =
    "deepseek2 deepseek32 glm-dsa glm5-next minicpm3 kimi-linear kimi-k3 kimi-k31 bailingmoe3 "
    "deepseek4 hy_v4 dots3note mistral4 mistral-large4 plm xing4_0 qwen2 qwen2moe";

bool is_listed(std::string_view list, std::string_view word) {
  const std::vector<std::string_view> all = words(list);
  return std::find(all.begin(), all.end(), word) != all.end();
}

/// The size under `key`, or `fallback` if the key is absent.
Result<std::int64_t> size_of(const GgufMetadata& metadata, std::string_view key,
                             std::int64_t fallback) {
  const auto entry = metadata.find(key);
  if (entry == metadata.end()) return fallback;
  if (const std::optional<std::int64_t> size = GgufParser::as_size(entry->second)) return *size;
  return invalid(key, " is malformed, expected a whole number that is not negative");
}

/// A tensor of an unknown type gets no bytes, so that only a request for its values fails.
Result<TensorEntry> make_entry(GgufTensorInfo info) {
  const GgufType* const type = gguf_type(info.type);
  if (type == nullptr) return TensorEntry{concat("ggml type ", info.type), std::move(info.shape)};
  const std::int64_t row = info.shape.empty() ? 1 : info.shape.back();
  if (row % type->block_values != 0) {
    return invalid("a row has ", row, " values, expected a multiple of ", type->block_values,
                   " for ", type->name);
  }
  const std::optional<std::int64_t> values = byte_count(info.shape, 1);
  const auto bytes =
      values ? checked_product({*values / type->block_values, type->block_bytes}) : std::nullopt;
  if (!bytes) return invalid("the size of shape ", shape_text(info.shape), " overflows 63 bits");
  return TensorEntry{std::string(type->name), std::move(info.shape), info.offset,
                     info.offset + *bytes};
}

}  // namespace

GgufRowOrder::GgufRowOrder(const GgufMetadata& metadata) {
  const auto entry = metadata.find("general.architecture");
  if (entry == metadata.end()) return;
  architecture_ = printable(GgufParser::as_string(entry->second).value_or(""));
  const auto heads = [&](std::string_view key, std::int64_t fallback) {
    const Result<std::int64_t> count = size_of(metadata, concat(architecture_, key), fallback);
    return count.ok() ? *count : 0;
  };
  heads_ = heads(".attention.head_count", 0);
  kv_heads_ = heads(".attention.head_count_kv", heads_);
}

Result<Tensor> GgufRowOrder::restore(std::string_view name, const Tensor& tensor) const {
  const auto is = [&](std::string_view matrix) {
    return name.ends_with(concat(".", matrix, ".weight")) ||
           name.ends_with(concat(".", matrix, ".bias"));
  };
  const bool is_key = is("attn_k") || is("attn_kv_a_mqa");
  if ((!is_key && !is("attn_q") && !is("attn_q_b")) || is_listed(kKept, architecture_)) {
    return tensor;
  }
  if (!is_listed(kInterleaved, architecture_)) {
    return unsupported("general.architecture is '", architecture_,
                       "', for which the order of query and key rows is not known");
  }
  const std::int64_t heads = is_key ? kv_heads_ : heads_;
  const std::int64_t rows = tensor.shape.empty() ? 0 : tensor.shape.front();
  const std::int64_t bytes = *byte_count(tensor.shape, dtype_bytes(tensor.dtype));
  if (heads == 0 || rows == 0 || bytes == 0 || rows % heads != 0 || rows / heads % 2 != 0) {
    return invalid("its shape is ", shape_text(tensor.shape),
                   ", expected pairs of rows for each of ", heads, " heads");
  }
  const std::int64_t width = rows / heads;
  const std::int64_t row_bytes = bytes / rows;
  return make_tensor(tensor.dtype, tensor.shape, [&](void* data) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t original = row / width * width + row % 2 * (width / 2) + row % width / 2;
      std::memcpy(static_cast<std::byte*>(data) + original * row_bytes,
                  static_cast<const std::byte*>(tensor.data) + row * row_bytes, row_bytes);
    }
  });
}

Result<GgufFile> parse_gguf(std::string_view bytes) {
  constexpr std::int64_t kDefaultAlignment = 32;
  LATENTKV_TRY(check_not_placeholder(bytes, "a GGUF file"));
  if (!bytes.starts_with(kGgufMagic)) return invalid("this is not a GGUF file");
  LATENTKV_ASSIGN(GgufHeader header, GgufParser::parse_header(bytes));
  GgufFile gguf{{}, GgufRowOrder(header.metadata)};
  LATENTKV_ASSIGN(gguf.split_index, size_of(header.metadata, "split.no", 0));
  LATENTKV_ASSIGN(gguf.split_count, size_of(header.metadata, "split.count", 1));
  LATENTKV_ASSIGN(const std::uint64_t alignment,
                  size_of(header.metadata, "general.alignment", kDefaultAlignment));
  if (!std::has_single_bit(alignment)) {
    return invalid("general.alignment is ", alignment, ", expected a power of two");
  }
  gguf.file.data = bytes.substr(std::min(round_up(header.size, alignment), bytes.size()));
  for (GgufTensorInfo& info : header.tensors) {
    const std::string_view name = info.name;
    Result<TensorEntry> entry = make_entry(std::move(info));
    if (!entry.ok()) return entry.status().with_context("tensor " + printable(name));
    if (!gguf.file.tensors.emplace(name, *std::move(entry)).second) {
      return invalid("tensor ", printable(name), " is in the header twice");
    }
  }
  LATENTKV_TRY(check_no_overlap(gguf.file.tensors));
  return gguf;
}

Result<std::string> gguf_split_path(std::string_view first, std::int64_t index,
                                    std::int64_t count) {
  const auto ending = [&](std::int64_t number) {
    const auto five_digits = [](std::int64_t value) { return concat(100'000 + value).substr(1); };
    return concat("-", five_digits(number), "-of-", five_digits(count), ".gguf");
  };
  if (!first.ends_with(ending(1))) {
    return invalid("split.count is ", count, ", expected a file name that ends in ", ending(1));
  }
  return concat(first.substr(0, first.size() - ending(1).size()), ending(index + 1));
}

}  // namespace latentkv::detail
