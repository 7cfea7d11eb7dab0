// Vectorised loads and stores of rows of any element type. cache_formats.hpp builds the
// dequantisers of the cache formats on them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "latentkv/cache/format.hpp"
#include "latentkv/core/dtype.hpp"
#include "latentkv/detail/core/math.hpp"
#include "latentkv/detail/simd/simd.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Loads elements of one type. A loaded value times `kLoadScale` is the element's value; callers
/// multiply that constant into a scale which they apply anyway.
template <DType Type>
struct ElementLoader {
  static constexpr std::ptrdiff_t kBytes = dtype_bytes(Type);
  static constexpr float kLoadScale = Type == DType::fp8_e4m3       ? 256
                                      : Type == DType::fp8_e4m3fnuz ? 128
                                                                    : 1;

  LATENTKV_INLINE static Vec2 load(const std::byte* data) {
    if constexpr (Type == DType::f32) return load_f32(data);
    if constexpr (Type == DType::f16) return load_f16(data);
    if constexpr (Type == DType::bf16) return load_bf16(data);
    if constexpr (Type == DType::fp8_e4m3) return load_e4m3_over_256(data);
    if constexpr (Type == DType::fp8_e4m3fnuz) return load_e4m3fnuz_over_128(data);
  }

  /// Reads `count` < kVec2Lanes elements and no byte beyond them. The rest of the Vec2 is zero.
  [[gnu::noinline]] static void load_tail(const std::byte* data, int count, Vec2& vec2) {
    std::array<std::byte, kVec2Lanes * kBytes> padded{};
    std::memcpy(padded.data(), data, count * kBytes);
    vec2 = load(padded.data());
  }

  /// Loads the first `count` elements, or a whole Vec2 if there are more.
  LATENTKV_INLINE static Vec2 load(const std::byte* data, int count) {
    if (count >= kVec2Lanes) [[likely]] {
      return load(data);
    }
    Vec2 vec2;
    load_tail(data, count, vec2);
    return vec2;
  }
};

/// Calls visit(ElementLoader<type>{}).
template <class Visit>
LATENTKV_INLINE void with_element_loader(DType type, const Visit& visit) {
  switch (type) {
    case DType::f32: return visit(ElementLoader<DType::f32>{});
    case DType::f16: return visit(ElementLoader<DType::f16>{});
    case DType::bf16: return visit(ElementLoader<DType::bf16>{});
    case DType::fp8_e4m3: return visit(ElementLoader<DType::fp8_e4m3>{});
    case DType::fp8_e4m3fnuz: return visit(ElementLoader<DType::fp8_e4m3fnuz>{});
  }
}

/// A row of values in memory, and the format that they are stored in.
struct StoredRow {
  const std::byte* data;  ///< Null stands for a row of zeros.
  CacheFormat format;
  float fp8_scale;
  int width;
  const std::byte* scales = nullptr;  ///< For a format with a scale plane.
};

/// Passes columns [begin, end) of an array to `writer.write`, a Vec2 at a time. 8-bit elements are
/// multiplied by `scale`.
template <DType Type, class Writer>
LATENTKV_INLINE void dequantise_elements(const std::byte* data, int begin, int end, float scale,
                                         Writer& writer) {
  using Loader = ElementLoader<Type>;
  const F32 factor = splat(scale * Loader::kLoadScale);
  int column = begin;
  LATENTKV_UNROLL_SOME
  for (; column + kVec2Lanes <= end; column += kVec2Lanes) {
    const Vec2 vec2 = Loader::load(data + column * Loader::kBytes);
    writer.write(Loader::kBytes == 1 ? vec2 * factor : vec2);
  }
  if (column < end) {
    const Vec2 vec2 = Loader::load(data + column * Loader::kBytes, end - column);
    writer.write(Loader::kBytes == 1 ? vec2 * factor : vec2);
  }
}

/// Writes Vec2s to an array of `width` f32, f16 or bf16 elements, dropping what lies beyond it.
class RowWriter {
 public:
  RowWriter(void* data, DType type, int width)
      : next_(static_cast<std::byte*>(data)), type_(type), remaining_(width) {}

  LATENTKV_INLINE void write(const Vec2& vec2) {
    const int count = std::min(remaining_, kVec2Lanes);
    if (count == kVec2Lanes && type_ == DType::f32) {
      store(reinterpret_cast<float*>(next_), vec2);
    } else {
      float values[kVec2Lanes];
      store(values, vec2);
      convert(values, type_, count, next_);
    }
    next_ += std::ptrdiff_t{count} * dtype_bytes(type_);
    remaining_ -= count;
  }

 private:
  [[gnu::noinline]] static void convert(const float* values, DType type, int count,
                                        std::byte* out) {
    std::uint16_t halves[kVec2Lanes];
    if (type == DType::f16) {
      store_f16(reinterpret_cast<std::byte*>(halves), load(values));
      store_f16(reinterpret_cast<std::byte*>(halves + kLanes), load(values + kLanes));
    } else if (type == DType::bf16) {
      for (int index = 0; index < kVec2Lanes; ++index) {
        halves[index] = float_to_bf16(values[index]);
      }
    }
    const void* const converted = type == DType::f32 ? static_cast<const void*>(values) : halves;
    std::memcpy(out, converted, static_cast<std::size_t>(count) * dtype_bytes(type));
  }

  std::byte* next_;
  DType type_;
  int remaining_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
