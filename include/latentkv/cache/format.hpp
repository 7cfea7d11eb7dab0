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
  // These keep their scales in `CacheView::scales`, and a rope part in bf16.
  fp8_v4,   ///< DeepSeek-V4's row: E4M3FN with an E8M0 scale for each 64, but the last 64 in bf16.
  fp8_row,  ///< vLLM's indexer key: E4M3FN, and one f32 scale for the row.
  mxfp8,    ///< E4M3FN, with an E8M0 scale for each 32 values.
  nvfp4,    ///< E2M1, with an E4M3FN scale for each 16 values.
};

/// Every format, in the order of the enum. The C constants follow this order, so a new format goes
/// at the end.
inline constexpr std::array kCacheFormats = {
    CacheFormat::f32,      CacheFormat::f16,       CacheFormat::bf16,  CacheFormat::fp8,
    CacheFormat::fp8_fnuz, CacheFormat::fp8_block, CacheFormat::q8_0,  CacheFormat::q16,
    CacheFormat::fp8_v4,   CacheFormat::fp8_row,   CacheFormat::mxfp8, CacheFormat::nvfp4};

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
    case CacheFormat::fp8_v4: return "fp8_v4";
    case CacheFormat::fp8_row: return "fp8_row";
    case CacheFormat::mxfp8: return "mxfp8";
    case CacheFormat::nvfp4: return "nvfp4";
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
inline constexpr int kV4BlockValues = 64;
inline constexpr int kMxBlockValues = 32;
inline constexpr int kNvfp4BlockValues = 16;
/// Limits of int16 codes. By Cauchy-Schwarz, two rows of at most this L2 norm have a dot product
/// below 2^31, with room for rounding. Bounding the norm keeps far more precision than bounding
/// each code alone would.
inline constexpr float kMaxInt16Norm = 46000.0F;
inline constexpr float kMaxInt16Code = 32700.0F;

enum class CodeType { e4m3, e2m1 };
enum class ScaleType { none, e8m0, e4m3, f32 };

constexpr int significand_bits(CodeType type) {
  switch (type) {
    case CodeType::e4m3: return 4;
    case CodeType::e2m1: return 2;
  }
  return 0;
}

constexpr int scale_type_bytes(ScaleType type) {
  switch (type) {
    case ScaleType::none: return 0;
    case ScaleType::e8m0:
    case ScaleType::e4m3: return 1;
    case ScaleType::f32: return 4;
  }
  return 0;
}

/// A format whose scales have a plane of their own. row_codec.hpp computes from this alone.
struct BlockScaling {
  CodeType codes = CodeType::e4m3;
  ScaleType scales = ScaleType::none;  ///< `none` for a format without a scale plane.
  int block_values = 0;                ///< The values that share a scale; 0 for the whole key.
  bool last_block_is_bf16 = false;     ///< It still has a scale, as padding.
  bool scales_follow_page = false;     ///< In a packed cache; otherwise they follow each key.
};

constexpr BlockScaling block_scaling(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block:
    case CacheFormat::q8_0:
    case CacheFormat::q16: break;
    case CacheFormat::fp8_v4:
      return {CodeType::e4m3, ScaleType::e8m0, kV4BlockValues, /*last_block_is_bf16=*/true,
              /*scales_follow_page=*/true};
    case CacheFormat::fp8_row:
      return {CodeType::e4m3, ScaleType::f32, 0, /*last_block_is_bf16=*/false,
              /*scales_follow_page=*/true};
    case CacheFormat::mxfp8: return {CodeType::e4m3, ScaleType::e8m0, kMxBlockValues};
    case CacheFormat::nvfp4: return {CodeType::e2m1, ScaleType::e4m3, kNvfp4BlockValues};
  }
  return {};
}

constexpr bool has_scale_plane(CacheFormat format) {
  return block_scaling(format).scales != ScaleType::none;
}

/// The bytes that a key of `width` values has in the scale plane; 0 without such a plane.
constexpr int scale_plane_bytes(CacheFormat format, int width) {
  const BlockScaling scaling = block_scaling(format);
  const int blocks = scaling.block_values == 0 ? 1 : width / scaling.block_values;
  return blocks * scale_type_bytes(scaling.scales);
}

/// The width of every part stored in `format` must be a multiple of this many values.
constexpr int width_multiple(CacheFormat format) {
  switch (format) {
    case CacheFormat::f32:
    case CacheFormat::f16:
    case CacheFormat::bf16:
    case CacheFormat::fp8:
    case CacheFormat::fp8_fnuz:
    case CacheFormat::fp8_block:
    case CacheFormat::fp8_row: return 1;
    case CacheFormat::q8_0:
    case CacheFormat::q16:
    case CacheFormat::mxfp8:
    case CacheFormat::nvfp4: return 32;
    case CacheFormat::fp8_v4: return kV4BlockValues;
  }
  return 1;
}

/// Whether `CacheView::fp8_scale` and `fp8_value_scale` apply.
constexpr bool has_cache_scale(CacheFormat format) {
  return format == CacheFormat::fp8 || format == CacheFormat::fp8_fnuz;
}

/// Whether `format` stores only MLA latents, and so no separate values.
constexpr bool is_mla_only(CacheFormat format) {
  return format == CacheFormat::fp8_block || has_scale_plane(format);
}

/// The format of the rope part in a cache of `format`. The MLA formats quantise only the latent.
constexpr CacheFormat rope_format(CacheFormat format) {
  return is_mla_only(format) ? CacheFormat::bf16 : format;
}

/// The scales of an `fp8_block` part follow its codes, at the next multiple of four bytes.
constexpr int fp8_block_scales_offset(int width) {
  return round_up(width, 4);
}

/// Bytes of `width` values of one part (latent, rope, key or value) of one head, without those
/// in the scale plane.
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
    case CacheFormat::fp8_v4: return width == 0 ? 0 : width + kV4BlockValues;
    case CacheFormat::fp8_row:
    case CacheFormat::mxfp8: return width;
    case CacheFormat::nvfp4: return width / 2;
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
  /// Bytes of one token in `CacheView::scales`; 0 for most formats. `key_bytes` leaves them out.
  constexpr int scale_bytes() const { return detail::scale_plane_bytes(format_, key_dim_); }
  /// Bytes of one token: all heads' keys, the scales, the rope part, all heads' values. Never 0.
  constexpr std::int64_t row_bytes() const {
    return std::int64_t{num_kv_heads_} * (key_bytes() + value_bytes()) + scale_bytes() +
           rope_bytes();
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
