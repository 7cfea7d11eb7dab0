// Cache formats, and the bytes that one token takes in each. docs/cache.md draws the layouts.
//
// A new format is added here, in detail/cache/row_codec.hpp (its scalar definition), in
// detail/cpu/cache_formats.hpp, in src/gpu/attention/cache_codecs.hpp and in latentkv.h. No switch
// over formats has a default, so -Wswitch finds each.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

enum class CacheFormat {
  f32,
  f16,
  bf16,
  fp8,        ///< E4M3FN, times one scale for the whole cache.
  fp8_fnuz,   ///< AMD's E4M3FNUZ, times one scale for the whole cache.
  fp8_block,  ///< FlashMLA's row: E4M3FN latent, an f32 scale for each 128 values, bf16 rope.
  q8_0,       ///< ggml's blocks: an f16 scale, then 32 int8 values.
  q16,        ///< An f32 scale, then int16 values: the compute type of `fast` CPU kernels.
};

/// Every format, in the order of the enum. The C constants follow this order, so a new format goes
/// at the end.
inline constexpr std::array kCacheFormats = {
    CacheFormat::f32,      CacheFormat::f16,       CacheFormat::bf16, CacheFormat::fp8,
    CacheFormat::fp8_fnuz, CacheFormat::fp8_block, CacheFormat::q8_0, CacheFormat::q16};

constexpr std::string_view to_string(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32: return "f32";
    case CacheFormat::f16: return "f16";
    case CacheFormat::bf16: return "bf16";
    case CacheFormat::fp8: return "fp8";
    case CacheFormat::fp8_fnuz: return "fp8_fnuz";
    case CacheFormat::fp8_block: return "fp8_block";
    case CacheFormat::q8_0: return "q8_0";
    case CacheFormat::q16: return "q16";
  }
  return "unknown";
}

inline Result<CacheFormat> parse_cache_format(std::string_view name) {
  std::string known;
  for (const CacheFormat format : kCacheFormats) {
    if (name == to_string(format)) return format;
    known += detail::concat(known.empty() ? "" : ", ", to_string(format));
  }
  return detail::invalid("cache format is '", name, "', expected one of ", known);
}

namespace detail {

constexpr bool lists_every_cache_format() {
  int index = 0;
  for (const CacheFormat format : kCacheFormats) {
    if (static_cast<int>(format) != index++) return false;
  }
  return to_string(static_cast<CacheFormat>(index)) == "unknown";
}
static_assert(lists_every_cache_format(), "kCacheFormats must list every CacheFormat, in order");

inline constexpr int kQ8BlockValues = 32;
inline constexpr int kQ8ScaleBytes = 2;
inline constexpr int kQ8BlockBytes = kQ8ScaleBytes + kQ8BlockValues;
inline constexpr int kFp8BlockValues = 128;
inline constexpr int kQ16ScaleBytes = 4;
/// Limits of int16 codes. By Cauchy-Schwarz, two rows of at most this L2 norm have a dot product
/// below 2^31, with room for rounding. Bounding the norm keeps far more precision than bounding
/// each code alone would.
inline constexpr float kMaxInt16Norm = 46000.0F;
inline constexpr float kMaxInt16Code = 32700.0F;

/// The width of every part stored in `format` must be a multiple of this many values.
constexpr int width_multiple(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block: return 1;
    case CacheFormat::q8_0:
    case CacheFormat::q16: return kQ8BlockValues;
  }
  return 1;
}

/// Whether `format` stores only MLA latents, and so no separate values.
constexpr bool is_mla_only(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::q8_0:
    case CacheFormat::q16: return false;
    case CacheFormat::fp8_block: return true;
  }
  return false;
}

/// The format of the rope part in a cache of `format`.
constexpr CacheFormat rope_format(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::q8_0:
    case CacheFormat::q16: return format;
    case CacheFormat::fp8_block: return CacheFormat::bf16;  // Only the latent is quantised.
  }
  return format;
}

/// The scales of an `fp8_block` part follow its codes, at the next multiple of four bytes.
constexpr int fp8_block_scales_offset(int width) {
  return round_up(width, 4);
}

/// Bytes of `width` values of one part (latent, rope, key or value) of one head.
constexpr int part_bytes(CacheFormat format, int width) {
  switch (format) {
    case CacheFormat::f32: return 4 * width;
    case CacheFormat::f16:
    case CacheFormat::bf16: return 2 * width;
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz: return width;
    case CacheFormat::fp8_block:
      return fp8_block_scales_offset(width) + 4 * ceil_div(width, kFp8BlockValues);
    case CacheFormat::q8_0: return width / kQ8BlockValues * kQ8BlockBytes;
    case CacheFormat::q16: return width == 0 ? 0 : kQ16ScaleBytes + 2 * width;
  }
  return 0;
}

}  // namespace detail

/// The sizes of one token's cached data in one layer. Exists only if the format suits the shape.
class RowLayout {
 public:
  static Result<RowLayout> create(const AttentionShape& shape, CacheFormat format) {
    LATENTKV_TRY(detail::check_range("cache format", static_cast<int>(format), 0,
                                     static_cast<int>(kCacheFormats.size()) - 1));
    if (detail::is_mla_only(format) && !shape.values_alias_keys()) {
      return detail::unsupported("cache format ", to_string(format),
                                 " holds MLA latents only; use fp8 or q8_0");
    }
    LATENTKV_TRY(
        check_width(format, shape.values_alias_keys() ? "latent" : "key", shape.key_dim()));
    LATENTKV_TRY(check_width(detail::rope_format(format), "rope", shape.rope_dim()));
    LATENTKV_TRY(check_width(format, "value", shape.value_dim()));
    return RowLayout(shape, format);
  }

  constexpr CacheFormat format() const { return format_; }
  constexpr int num_kv_heads() const { return num_kv_heads_; }
  constexpr int key_dim() const { return key_dim_; }
  constexpr int rope_dim() const { return rope_dim_; }
  /// Width of the stored values: 0 where they alias the keys.
  constexpr int stored_value_dim() const { return stored_value_dim_; }

  /// Bytes of one head's key (for MLA, of the latent).
  constexpr int key_bytes() const { return detail::part_bytes(format_, key_dim_); }
  constexpr int rope_bytes() const {
    return detail::part_bytes(detail::rope_format(format_), rope_dim_);
  }
  /// Bytes of one head's value.
  constexpr int value_bytes() const { return detail::part_bytes(format_, stored_value_dim_); }
  /// Bytes of one token: all heads' keys, the rope part, all heads' values. Never 0.
  constexpr std::int64_t row_bytes() const {
    return std::int64_t{num_kv_heads_} * (key_bytes() + value_bytes()) + rope_bytes();
  }

  constexpr bool operator==(const RowLayout&) const = default;

 private:
  constexpr RowLayout(const AttentionShape& shape, CacheFormat format)
      : format_(format),
        num_kv_heads_(shape.num_kv_heads()),
        key_dim_(shape.key_dim()),
        rope_dim_(shape.rope_dim()),
        stored_value_dim_(shape.values_alias_keys() ? 0 : shape.value_dim()) {}

  static Status check_width(CacheFormat format, std::string_view part, int width) {
    const int multiple = detail::width_multiple(format);
    if (width % multiple == 0) return {};
    return detail::unsupported("cache format ", to_string(format), ": the ", part, " width is ",
                               width, ", expected a multiple of ", multiple);
  }

  CacheFormat format_;
  int num_kv_heads_;
  int key_dim_;
  int rope_dim_;
  int stored_value_dim_;
};

}  // namespace latentkv
