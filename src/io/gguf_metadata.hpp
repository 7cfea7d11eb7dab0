// Reads the keys and the tensor list at the start of a GGUF file (versions 2 and 3, little-endian).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/core/tensor.hpp"
#include "text.hpp"

namespace latentkv::detail {

inline constexpr std::string_view kGgufMagic = "GGUF";

/// Views of the file's bytes.
struct GgufValue {
  std::uint32_t type = 0;
  std::string_view bytes;  ///< All that follows the type.
};

using GgufMetadata = std::map<std::string_view, GgufValue, std::less<>>;

struct GgufTensorInfo {
  std::string_view name;
  TensorShape shape;         ///< Row-major, which reverses the file's order.
  std::uint32_t type = 0;    ///< ggml's number for it.
  std::uint64_t offset = 0;  ///< In bytes from the start of the tensors' data.
};

struct GgufHeader {
  GgufMetadata metadata;
  std::vector<GgufTensorInfo> tensors;
  std::size_t size = 0;  ///< In bytes, without the padding that aligns the data.
};

class GgufParser {
 public:
  static constexpr std::size_t kMaxMetadataBytes = 100'000'000;
  static constexpr std::uint64_t kMaxKeys = 1 << 16;
  static constexpr std::uint64_t kMaxTensors = 1 << 20;
  static constexpr std::uint64_t kMaxListedTensors = 1 << 16;
  static constexpr std::uint64_t kMaxArrayEntries = 1 << 24;
  static constexpr int kMaxArrayDepth = 8;

  /// `bytes` starts with the magic. Nothing beyond the metadata is touched.
  static Result<GgufMetadata> parse(std::string_view bytes) {
    return GgufParser(bytes).read_metadata();
  }

  /// `parse`, and then the list of tensors.
  static Result<GgufHeader> parse_header(std::string_view bytes) {
    GgufParser parser(bytes);
    GgufHeader header;
    LATENTKV_ASSIGN(header.metadata, parser.read_metadata());
    if (parser.tensor_count_ > kMaxListedTensors) {
      return invalid("the GGUF tensor count is ", parser.tensor_count_, ", over the limit of ",
                     kMaxListedTensors, " for reading tensors");
    }
    for (std::uint64_t i = 0; i < parser.tensor_count_; ++i) {
      LATENTKV_ASSIGN(const std::string_view name, parser.read_string());
      Result<GgufTensorInfo> info = parser.read_tensor_info(name);
      if (!info.ok()) return info.status().with_context("tensor " + printable(name));
      header.tensors.push_back(*std::move(info));
    }
    header.size = parser.offset_;
    return header;
  }

  // `as_string` and `as_json` take values that `parse` returned.

  static std::optional<std::string_view> as_string(const GgufValue& value) {
    if (value.type != kString) return std::nullopt;
    return value.bytes.substr(sizeof(std::uint64_t));
  }

  /// An integer of any width that is not negative.
  static std::optional<std::int64_t> as_size(const GgufValue& value) {
    const std::optional<std::string> text = scalar_json(value.type, value.bytes);
    const auto number = text ? parse_number<std::int64_t>(*text) : std::nullopt;
    return number && *number >= 0 ? number : std::nullopt;
  }

  /// A number, a boolean, or a list of them of at most kMaxLayers entries, as JSON.
  static std::optional<std::string> as_json(const GgufValue& value) {
    if (value.type != kArray) return scalar_json(value.type, value.bytes);
    const auto type = load<std::uint32_t>(value.bytes);
    const auto count = load<std::uint64_t>(value.bytes.substr(sizeof type));
    if (scalar_bytes(type) == 0 || count > kMaxLayers) return std::nullopt;
    const std::string_view entries = value.bytes.substr(sizeof type + sizeof count);
    std::string json = "[";
    for (std::uint64_t i = 0; i < count; ++i) {
      json += concat(i == 0 ? "" : ",", *scalar_json(type, entries.substr(i * scalar_bytes(type))));
    }
    return json + "]";
  }

 private:
  // The format's type numbers.
  static constexpr std::uint32_t kU8 = 0, kI8 = 1, kU16 = 2, kI16 = 3, kU32 = 4, kI32 = 5, kF32 = 6,
                                 kBool = 7, kString = 8, kArray = 9, kU64 = 10, kI64 = 11,
                                 kF64 = 12;

  explicit GgufParser(std::string_view bytes) : bytes_(bytes) {}

  template <class T>
  static T load(std::string_view bytes) {
    T value{};
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }

  /// 0 for the types that are not scalars.
  static constexpr std::size_t scalar_bytes(std::uint32_t type) {
    if (type == kU8 || type == kI8 || type == kBool) return 1;
    if (type == kU16 || type == kI16) return 2;
    if (type == kU32 || type == kI32 || type == kF32) return 4;
    return type == kU64 || type == kI64 || type == kF64 ? 8 : 0;
  }

  /// An f32 is written in its shortest form, which recovers the decimal it was made from.
  template <class Float>
  static std::string float_json(Float value) {
    const std::string text = concat(value);
    const bool is_finite = text.find('n') == std::string::npos;
    return is_finite ? text : concat('"', text, '"');
  }

  static std::optional<std::string> scalar_json(std::uint32_t type, std::string_view bytes) {
    switch (type) {
      case kU8: return concat(int{load<std::uint8_t>(bytes)});
      case kI8: return concat(int{load<std::int8_t>(bytes)});
      case kU16: return concat(load<std::uint16_t>(bytes));
      case kI16: return concat(load<std::int16_t>(bytes));
      case kU32: return concat(load<std::uint32_t>(bytes));
      case kI32: return concat(load<std::int32_t>(bytes));
      case kU64: return concat(load<std::uint64_t>(bytes));
      case kI64: return concat(load<std::int64_t>(bytes));
      case kF32: return float_json(load<float>(bytes));
      case kF64: return float_json(load<double>(bytes));
      case kBool: return concat(bytes[0] != 0);
      default: return std::nullopt;
    }
  }

  Result<std::string_view> take(std::uint64_t count) {
    if (count > kMaxMetadataBytes - offset_) {
      return invalid("the GGUF metadata is longer than the limit of ", kMaxMetadataBytes, " bytes");
    }
    if (count > bytes_.size() - offset_) {
      return invalid("the GGUF file is truncated: its metadata goes on beyond its ", bytes_.size(),
                     " bytes");
    }
    offset_ += count;
    return bytes_.substr(offset_ - count, count);
  }

  template <class T>
  Result<T> read() {
    LATENTKV_ASSIGN(const std::string_view bytes, take(sizeof(T)));
    return load<T>(bytes);
  }

  Result<std::uint64_t> read_count(std::string_view what, std::uint64_t limit) {
    LATENTKV_ASSIGN(const std::uint64_t count, read<std::uint64_t>());
    if (count <= limit) return count;
    return invalid("the GGUF ", what, " is ", count, ", over the limit of ", limit);
  }

  Result<std::string_view> read_string() {
    LATENTKV_ASSIGN(const std::uint64_t length, read<std::uint64_t>());
    return take(length);
  }

  /// Returns the number of keys.
  Result<std::uint64_t> read_preamble() {
    LATENTKV_TRY(take(kGgufMagic.size()).status());
    LATENTKV_ASSIGN(const std::uint32_t version, read<std::uint32_t>());
    if (version != 0 && (version & 0xFFFF) == 0) {
      return unsupported("the GGUF file is big-endian, expected little-endian");
    }
    if (version != 2 && version != 3) {
      return unsupported("the GGUF version is ", version, ", expected 2 or 3");
    }
    LATENTKV_ASSIGN(tensor_count_, read_count("tensor count", kMaxTensors));
    return read_count("key count", kMaxKeys);
  }

  Result<GgufMetadata> read_metadata() {
    LATENTKV_ASSIGN(const std::uint64_t key_count, read_preamble());
    GgufMetadata metadata;
    for (std::uint64_t i = 0; i < key_count; ++i) {
      LATENTKV_ASSIGN(const std::string_view key, read_string());
      const Result<GgufValue> value = read_value();
      if (!value.ok()) return value.status().with_context("key " + printable(key));
      const auto [first, is_new] = metadata.emplace(key, *value);
      if (!is_new && (first->second.type != value->type || first->second.bytes != value->bytes)) {
        return invalid("duplicate key ", printable(key), " has two values");
      }
    }
    return metadata;
  }

  Result<GgufTensorInfo> read_tensor_info(std::string_view name) {
    constexpr std::uint32_t kMaxRank = 4;
    constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 62;
    LATENTKV_ASSIGN(const std::uint32_t rank, read<std::uint32_t>());
    LATENTKV_TRY(check_range("the GGUF rank", rank, 0, kMaxRank));
    GgufTensorInfo info{name, TensorShape(rank)};
    for (std::uint32_t axis = rank; axis-- > 0;) {
      LATENTKV_ASSIGN(info.shape[axis], read_count("extent", kMaxSize));
    }
    LATENTKV_ASSIGN(info.type, read<std::uint32_t>());
    LATENTKV_ASSIGN(info.offset, read_count("data offset", kMaxSize));
    return info;
  }

  Result<GgufValue> read_value() {
    LATENTKV_ASSIGN(const std::uint32_t type, read<std::uint32_t>());
    const std::size_t start = offset_;
    LATENTKV_TRY(skip(type, 1, 0));
    return GgufValue{type, bytes_.substr(start, offset_ - start)};
  }

  /// Skips a string, or an array of scalars, if it is well formed. A file may hold ten million of
  /// them, so this makes no Status.
  bool skip_flat_entry(std::uint32_t type) {
    const std::size_t left = std::min(bytes_.size(), kMaxMetadataBytes) - offset_;
    const std::size_t head = (type == kArray ? sizeof(std::uint32_t) : 0) + sizeof(std::uint64_t);
    if (left < head) return false;
    const char* const start = bytes_.data() + offset_;
    const auto count = read_unaligned<std::uint64_t>(start + head - sizeof(std::uint64_t));
    const std::size_t width =
        type == kArray ? scalar_bytes(read_unaligned<std::uint32_t>(start)) : 1;
    if (width == 0 || count > kMaxArrayEntries || count * width > left - head) return false;
    offset_ += head + count * width;
    return true;
  }

  Status skip(std::uint32_t type, std::uint64_t count, int depth) {
    if (scalar_bytes(type) > 0) return take(count * scalar_bytes(type)).status();
    if (type != kString && type != kArray) {
      return invalid("the GGUF value type is ", type, ", expected 0 to ", kF64);
    }
    if (type == kArray && depth == kMaxArrayDepth) {
      return invalid("GGUF arrays are nested deeper than the limit of ", kMaxArrayDepth);
    }
    for (std::uint64_t i = 0; i < count; ++i) {
      if (skip_flat_entry(type)) continue;
      if (type == kString) {
        LATENTKV_TRY(read_string().status());
        continue;
      }
      LATENTKV_ASSIGN(const std::uint32_t entry_type, read<std::uint32_t>());
      LATENTKV_ASSIGN(const std::uint64_t entries, read_count("array length", kMaxArrayEntries));
      LATENTKV_TRY(skip(entry_type, entries, depth + 1));
    }
    return {};
  }

  std::string_view bytes_;
  std::size_t offset_ = 0;
  std::uint64_t tensor_count_ = 0;
};

}  // namespace latentkv::detail
