// Vectorised reading and writing of rows: cache parts in any format, arrays of any element type.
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

static_assert(kQ8BlockValues % kChunk == 0, "a chunk must not straddle two scales");

/// Loads elements of one type. A loaded value times `kUnit` is the element's value; callers fold
/// that factor into a scale which they apply anyway.
template <DType Type>
struct Elements {
  static constexpr std::ptrdiff_t kBytes = dtype_bytes(Type);
  static constexpr float kUnit = Type == DType::fp8_e4m3       ? 256
                                 : Type == DType::fp8_e4m3fnuz ? 128
                                                               : 1;

  LATENTKV_INLINE static Chunk load(const std::byte* codes) {
    if constexpr (Type == DType::f32) return load_f32(codes);
    if constexpr (Type == DType::f16) return load_f16(codes);
    if constexpr (Type == DType::bf16) return load_bf16(codes);
    if constexpr (Type == DType::fp8_e4m3) return load_e4m3_over_256(codes);
    if constexpr (Type == DType::fp8_e4m3fnuz) return load_e4m3fnuz_over_128(codes);
  }

  /// Reads `count` < kChunk elements and no byte beyond them. The rest of the chunk is zero.
  [[gnu::noinline]] static void load_tail(const std::byte* codes, int count, Chunk& chunk) {
    std::array<std::byte, kChunk * kBytes> padded{};
    std::memcpy(padded.data(), codes, count * kBytes);
    chunk = load(padded.data());
  }

  /// The first `count` elements, or a whole chunk if there are more.
  LATENTKV_INLINE static Chunk load(const std::byte* codes, int count) {
    if (count >= kChunk) [[likely]] {
      return load(codes);
    }
    Chunk chunk;
    load_tail(codes, count, chunk);
    return chunk;
  }
};

/// Calls visit(Elements<type>{}).
template <class Visit>
LATENTKV_INLINE void with_elements(DType type, const Visit& visit) {
  switch (type) {
    case DType::f32: return visit(Elements<DType::f32>{});
    case DType::f16: return visit(Elements<DType::f16>{});
    case DType::bf16: return visit(Elements<DType::bf16>{});
    case DType::fp8_e4m3: return visit(Elements<DType::fp8_e4m3>{});
    case DType::fp8_e4m3fnuz: return visit(Elements<DType::fp8_e4m3fnuz>{});
  }
}

/// A row of values in memory, and how they are encoded.
struct EncodedRow {
  const std::byte* data;  ///< Null stands for a row of zeros.
  CacheFormat format;
  float fp8_scale;
  int width;

  /// For f32, f16 and bf16.
  static EncodedRow of_array(const void* data, DType type, int width) {
    const CacheFormat narrow = type == DType::f16 ? CacheFormat::f16 : CacheFormat::bf16;
    return {static_cast<const std::byte*>(data), type == DType::f32 ? CacheFormat::f32 : narrow, 1,
            width};
  }
};

/// Columns [begin, end) of an array of elements. 8-bit elements are multiplied by `scale`.
template <DType Type, class Sink>
LATENTKV_INLINE void read_elements(const std::byte* codes, int begin, int end, float scale,
                                   Sink& sink) {
  using Loader = Elements<Type>;
  const F32 factor = splat(scale * Loader::kUnit);
  int column = begin;
  LATENTKV_UNROLL_SOME
  for (; column + kChunk <= end; column += kChunk) {
    const Chunk chunk = Loader::load(codes + column * Loader::kBytes);
    sink.take(Loader::kBytes == 1 ? chunk * factor : chunk);
  }
  if (column < end) {
    const Chunk chunk = Loader::load(codes + column * Loader::kBytes, end - column);
    sink.take(Loader::kBytes == 1 ? chunk * factor : chunk);
  }
}

template <class Sink>
LATENTKV_INLINE void read_fp8_block(const EncodedRow& row, Sink& sink) {
  const std::byte* const scales = row.data + fp8_block_scales_offset(row.width);
  for (int begin = 0; begin < row.width; begin += kFp8BlockValues) {
    const int end = std::min(begin + kFp8BlockValues, row.width);
    const auto scale = read_unaligned<float>(scales, begin / kFp8BlockValues);
    read_elements<DType::fp8_e4m3>(row.data, begin, end, scale, sink);
  }
}

template <class Sink>
LATENTKV_INLINE void read_q8_0(const EncodedRow& row, Sink& sink) {
  const std::byte* block = row.data;
  for (int begin = 0; begin < row.width; begin += kQ8BlockValues, block += kQ8BlockBytes) {
    const F32 scale = splat_f16(read_unaligned<std::uint16_t>(block));
    LATENTKV_UNROLL
    for (int column = 0; column < kQ8BlockValues; column += kChunk) {
      sink.take(load_i8(block + kQ8ScaleBytes + column) * scale);
    }
  }
}

template <class Sink>
LATENTKV_INLINE void read_q16(const EncodedRow& row, Sink& sink) {
  const F32 scale = splat(read_unaligned<float>(row.data));
  for (std::ptrdiff_t column = 0; column < row.width; column += kChunk) {
    sink.take(load_i16(row.data + kQ16ScaleBytes + 2 * column) * scale);
  }
}

/// Decodes the row and hands it to `sink.take` chunk by chunk, the last one padded with zeros.
template <class Sink>
LATENTKV_INLINE void read_row(const EncodedRow& row, Sink& sink) {
  if (row.data == nullptr) {
    for (int column = 0; column < row.width; column += kChunk) {
      sink.take(Chunk{splat(0.0F), splat(0.0F)});
    }
    return;
  }
  switch (row.format) {
    case CacheFormat::f32: return read_elements<DType::f32>(row.data, 0, row.width, 1, sink);
    case CacheFormat::f16: return read_elements<DType::f16>(row.data, 0, row.width, 1, sink);
    case CacheFormat::bf16: return read_elements<DType::bf16>(row.data, 0, row.width, 1, sink);
    case CacheFormat::fp8:
      return read_elements<DType::fp8_e4m3>(row.data, 0, row.width, row.fp8_scale, sink);
    case CacheFormat::fp8_fnuz:
      return read_elements<DType::fp8_e4m3fnuz>(row.data, 0, row.width, row.fp8_scale, sink);
    case CacheFormat::fp8_block: return read_fp8_block(row, sink);
    case CacheFormat::q8_0: return read_q8_0(row, sink);
    case CacheFormat::q16: return read_q16(row, sink);
  }
}

/// Decodes the row into whole chunks that start `chunk_stride` floats apart.
inline void decode_chunks(const EncodedRow& row, float* chunks, std::ptrdiff_t chunk_stride) {
  struct Sink {
    float* next;
    std::ptrdiff_t stride;

    LATENTKV_INLINE void take(const Chunk& chunk) {
      store(next, chunk);
      next += stride;
    }
  } sink{chunks, chunk_stride};
  read_row(row, sink);
}

/// Writes chunks to an array of `width` f32, f16 or bf16 elements, dropping what lies beyond it.
class RowWriter {
 public:
  RowWriter(void* data, DType type, int width)
      : next_(static_cast<std::byte*>(data)), type_(type), remaining_(width) {}

  LATENTKV_INLINE void take(const Chunk& chunk) {
    const int count = std::min(remaining_, kChunk);
    if (count == kChunk && type_ == DType::f32) {
      store(reinterpret_cast<float*>(next_), chunk);
    } else {
      float values[kChunk];
      store(values, chunk);
      convert(values, type_, count, next_);
    }
    next_ += std::ptrdiff_t{count} * dtype_bytes(type_);
    remaining_ -= count;
  }

 private:
  [[gnu::noinline]] static void convert(const float* values, DType type, int count,
                                        std::byte* out) {
    std::uint16_t codes[kChunk];
    if (type == DType::f16) {
      store_f16(reinterpret_cast<std::byte*>(codes), load(values));
      store_f16(reinterpret_cast<std::byte*>(codes + kLanes), load(values + kLanes));
    } else if (type == DType::bf16) {
      for (int index = 0; index < kChunk; ++index) {
        codes[index] = float_to_bf16(values[index]);
      }
    }
    const void* const converted = type == DType::f32 ? static_cast<const void*>(values) : codes;
    std::memcpy(out, converted, static_cast<std::size_t>(count) * dtype_bytes(type));
  }

  std::byte* next_;
  DType type_;
  int remaining_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
