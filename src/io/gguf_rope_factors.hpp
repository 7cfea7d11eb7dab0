// The divisors of RoPE's frequencies, which GGUF keeps in tensors and not in keys.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gguf_metadata.hpp"
#include "gguf_tensors.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/dtype.hpp"
#include "safetensors.hpp"

namespace latentkv::detail {

/// A config's `short_factor` and `long_factor`, as JSON lists.
struct RopeFactors {
  std::string short_factor;
  std::string long_factor;
};

/// Holds a view of the file's bytes.
class GgufRopeTensors {
 public:
  static constexpr std::string_view kShort = "rope_factors_short.weight";
  static constexpr std::string_view kLong = "rope_factors_long.weight";
  /// One set of divisors for every length: Llama 3's, among others.
  static constexpr std::string_view kFixed = "rope_freqs.weight";

  /// `tensors` is empty if the file's list of them cannot be read.
  GgufRopeTensors(std::string_view bytes, const std::vector<GgufTensorInfo>& tensors)
      : bytes_(bytes), is_listed_(!tensors.empty()) {
    for (const GgufTensorInfo& tensor : tensors) {
      has_longrope_ = has_longrope_ || tensor.name == kShort || tensor.name == kLong;
      has_fixed_ = has_fixed_ || tensor.name == kFixed;
    }
  }

  bool is_listed() const { return is_listed_; }
  bool has_longrope() const { return has_longrope_; }
  bool has_fixed() const { return has_fixed_; }

  /// Returns nothing if the values are not in the file, as in a partial download, or are not f32.
  std::optional<RopeFactors> read() const {
    if (!has_longrope_ && !has_fixed_) return std::nullopt;
    const Result<GgufFile> gguf = parse_gguf(bytes_);
    if (!gguf.ok()) return std::nullopt;
    const auto when_short = as_json(gguf->file, has_longrope_ ? kShort : kFixed);
    const auto when_long = as_json(gguf->file, has_longrope_ ? kLong : kFixed);
    if (!when_short || !when_long) return std::nullopt;
    return RopeFactors{*when_short, *when_long};
  }

 private:
  static std::optional<std::string> as_json(const TensorFile& file, std::string_view name) {
    const auto entry = file.tensors.find(name);
    if (entry == file.tensors.end() || entry->second.dtype != "F32") return std::nullopt;
    const Result<std::string_view> bytes = tensor_bytes(file, entry->second);
    if (!bytes.ok() || bytes->size() > kMaxHeadWidth * sizeof(float)) return std::nullopt;
    std::string json = "[";
    for (std::int64_t i = 0; i < std::ssize(*bytes) / dtype_bytes(DType::f32); ++i) {
      // As strings, so that the rules refuse NaN and infinity by name.
      json += concat(i == 0 ? "\"" : ",\"", load_element(DType::f32, bytes->data(), i), '"');
    }
    return json + "]";
  }

  std::string_view bytes_;
  bool is_listed_;
  bool has_longrope_ = false;
  bool has_fixed_ = false;
};

}  // namespace latentkv::detail
