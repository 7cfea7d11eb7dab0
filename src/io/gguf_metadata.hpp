// Reads the key-value section at the start of a GGUF file (versions 2 and 3, little-endian).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/core/status.hpp"
#include "text.hpp"

namespace latentkv::detail {

inline constexpr std::string_view kGgufMagic = "GGUF";

/// Views of the file's bytes.
struct GgufValue {
  std::uint32_t type = 0;
  std::string_view bytes;  ///< All that follows the type.
};

using GgufMetadata = std::map<std::string_view, GgufValue, std::less<>>;

class GgufParser {
 public:
  static constexpr std::size_t kMaxMetadataBytes = 100'000'000;
  static constexpr std::uint64_t kMaxKeys = 1 << 16;
  static constexpr std::uint64_t kMaxTensors = 1 << 20;
  static constexpr std::uint64_t kMaxArrayEntries = 1 << 24;
  static constexpr int kMaxArrayDepth = 8;

  /// `bytes` starts with the magic. Nothing beyond the metadata is touched.
  static Result<GgufMetadata> parse(std::string_view bytes) {
    GgufParser parser(bytes);
    LATENTKV_ASSIGN(const std::uint64_t key_count, parser.read_preamble());
    GgufMetadata metadata;
    for (std::uint64_t i = 0; i < key_count; ++i) {
      LATENTKV_ASSIGN(const std::string_view key, parser.read_string());
      const Result<GgufValue> value = parser.read_value();
      if (!value.ok()) return value.status().with_context("key " + printable(key));
      const GgufValue& first = metadata.emplace(key, *value).first->second;
      if (first.type != value->type || first.bytes != value->bytes) {
        return invalid("duplicate key ", printable(key), " has two values");
      }
    }
    return metadata;
  }

  // `as_string` and `as_json` take values that `parse` returned.

  static std::optional<std::string_view> as_string(const GgufValue& value) {
    if (value.type != kString) return std::nullopt;
    return value.bytes.substr(sizeof(std::uint64_t));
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
    LATENTKV_TRY(read_count("tensor count", kMaxTensors).status());
    return read_count("key count", kMaxKeys);
  }

  Result<GgufValue> read_value() {
    LATENTKV_ASSIGN(const std::uint32_t type, read<std::uint32_t>());
    const std::size_t start = offset_;
    LATENTKV_TRY(skip(type, 1, 0));
    return GgufValue{type, bytes_.substr(start, offset_ - start)};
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
};

}  // namespace latentkv::detail
