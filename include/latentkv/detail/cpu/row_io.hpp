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

  LATENTKV_INLINE static VecPair load(const std::byte* data) {
    if constexpr (Type == DType::f32) return load_f32(data);
    if constexpr (Type == DType::f16) return load_f16(data);
    if constexpr (Type == DType::bf16) return load_bf16(data);
    if constexpr (Type == DType::fp8_e4m3) return load_e4m3_over_256(data);
    if constexpr (Type == DType::fp8_e4m3fnuz) return load_e4m3fnuz_over_128(data);
  }

  /// Reads `count` < kVecPairLanes elements and no byte beyond them. The rest of the vector pair is
  /// zero.
  [[gnu::noinline]] static void load_tail(const std::byte* data, int count, VecPair& vec_pair) {
    std::array<std::byte, kVecPairLanes * kBytes> padded{};
    std::memcpy(padded.data(), data, count * kBytes);
    vec_pair = load(padded.data());
  }

  /// Loads the first `count` elements, or a whole vector pair if there are more.
  LATENTKV_INLINE static VecPair load(const std::byte* data, int count) {
    if (count >= kVecPairLanes) [[likely]] {
      return load(data);
    }
    VecPair vec_pair;
    load_tail(data, count, vec_pair);
    return vec_pair;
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
struct RowView {
  const std::byte* data;  ///< Null stands for a row of zeros.
  CacheFormat format;
  float fp8_scale;
  int width;
  const std::byte* scales = nullptr;  ///< For a format with a scale plane.
};

/// Passes columns [begin, end) of an array to `writer.write`, a vector pair at a time. 8-bit
/// elements are multiplied by `scale`.
template <DType Type, class Writer>
LATENTKV_INLINE void dequantise_elements(const std::byte* data, int begin, int end, float scale,
                                         Writer& writer) {
  using Loader = ElementLoader<Type>;
  const F32 factor = splat(scale * Loader::kLoadScale);
  int column = begin;
  LATENTKV_UNROLL_4
  for (; column + kVecPairLanes <= end; column += kVecPairLanes) {
    const VecPair vec_pair = Loader::load(data + column * Loader::kBytes);
    writer.write(Loader::kBytes == 1 ? vec_pair * factor : vec_pair);
  }
  if (column < end) {
    const VecPair vec_pair = Loader::load(data + column * Loader::kBytes, end - column);
    writer.write(Loader::kBytes == 1 ? vec_pair * factor : vec_pair);
  }
}

/// Writes vector pairs to an array of `width` f32, f16 or bf16 elements, dropping what lies beyond
/// it.
class RowWriter {
 public:
  RowWriter(void* data, DType type, int width)
      : next_(static_cast<std::byte*>(data)), type_(type), remaining_(width) {}

  LATENTKV_INLINE void write(const VecPair& vec_pair) {
    const int count = std::min(remaining_, kVecPairLanes);
    if (count == kVecPairLanes && type_ == DType::f32) {
      store(reinterpret_cast<float*>(next_), vec_pair);
    } else {
      float values[kVecPairLanes];
      store(values, vec_pair);
      convert(values, type_, count, next_);
    }
    next_ += std::ptrdiff_t{count} * dtype_bytes(type_);
    remaining_ -= count;
  }

 private:
  [[gnu::noinline]] static void convert(const float* values, DType type, int count,
                                        std::byte* out) {
    std::uint16_t halves[kVecPairLanes];
    if (type == DType::f16) {
      store_f16(reinterpret_cast<std::byte*>(halves), load(values));
      store_f16(reinterpret_cast<std::byte*>(halves + kLanes), load(values + kLanes));
    } else if (type == DType::bf16) {
      for (int index = 0; index < kVecPairLanes; ++index) {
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
