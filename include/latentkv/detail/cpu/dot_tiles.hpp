// The microkernels of the few-row GEMMs. They read keys and values where they lie, and convert them
// in registers. A row's columns lie across the lanes, so no lane is idle.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "latentkv/detail/cpu/kernel_traits.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The most query rows in one register tile.
inline constexpr int kMaxDotRows = kRegisters / 4;

/// Where one part (key, rope or value) of each key starts, for the first KV head.
struct PartRows {
  const std::byte* current[kTileKeys];
  const std::byte* next[kTileKeys];  ///< What to prefetch meanwhile: rows of the same size.
};

/// One part of a key tile's keys, for one KV head.
struct DotPart {
  const PartRows* rows;
  std::ptrdiff_t offset;  ///< Of the KV head, in bytes.
  int chunks;
};

/// Goes with each load of a chunk, so that memory is read at an even pace. The fewest rows also
/// fetch their next columns, or the next KV head's, from L2 ahead of their use.
template <class Loader, int Rows>
LATENTKV_INLINE void prefetch_chunk(const std::byte* current, const std::byte* next) {
  LATENTKV_UNROLL
  for (std::size_t offset = 0; offset < kChunk * Loader::kBytes; offset += kCacheLineBytes) {
    prefetch_line(next + offset);
    if constexpr (Rows <= 4) prefetch_ahead(current, offset + 4 * kCacheLineBytes);
  }
}

/// acc[k][r] += the elementwise product of one part of Keys keys and of Rows queries.
template <class Loader, int Keys, int Rows>
LATENTKV_INLINE void accumulate_dots(const DotPart& part, int first_key, const float* queries,
                                     std::ptrdiff_t query_stride,
                                     RegisterTile<float, Keys, Rows>& tile) {
  const std::byte* rows[Keys];
  const std::byte* next_rows[Keys];
  LATENTKV_UNROLL
  for (int key = 0; key < Keys; ++key) {
    rows[key] = part.rows->current[first_key + key] + part.offset;
    next_rows[key] = part.rows->next[first_key + key] + part.offset;
  }
  const std::ptrdiff_t width = std::ptrdiff_t{part.chunks} * kChunk;
  for (std::ptrdiff_t column = 0; column < width; column += kChunk) {
    LATENTKV_UNROLL
    for (std::ptrdiff_t half = 0; half < 2; ++half) {
      F32 keys[Keys];
      LATENTKV_UNROLL
      for (int key = 0; key < Keys; ++key) {
        const std::ptrdiff_t offset = column * Loader::kBytes;
        if (half == 0) prefetch_chunk<Loader, Rows>(rows[key] + offset, next_rows[key] + offset);
        const Chunk chunk = Loader::load(rows[key] + offset);
        keys[key] = half == 0 ? chunk.low : chunk.high;
      }
      LATENTKV_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const F32 query = in_register(load(queries + row * query_stride + column + half * kLanes));
        LATENTKV_UNROLL
        for (int key = 0; key < Keys; ++key) {
          tile.acc[key][row] = multiply_add(keys[key], query, tile.acc[key][row]);
        }
      }
    }
  }
}

/// Writes the logits [keys, kRowsStride] of Rows queries, each a key part and then a rope part.
/// `keys` begins and ends on a multiple of kGroupKeys.
template <class Loader, int Rows>
[[gnu::noinline]] void dot_qk(const DotPart key_part, const DotPart rope_part, KeyRange keys,
                              const float* queries, float* logits) {
  constexpr int kKeys = Rows == kMaxDotRows ? 3 : 4;
  constexpr int kDots = kKeys * Rows;
  static_assert(kGroupKeys % kKeys == 0 && kDots % 4 == 0);
  const std::ptrdiff_t key_width = std::ptrdiff_t{key_part.chunks} * kChunk;
  const std::ptrdiff_t depth = key_width + std::ptrdiff_t{rope_part.chunks} * kChunk;
  for (int first = keys.begin; first < keys.end; first += kKeys) {
    RegisterTile<float, kKeys, Rows> tile;
    accumulate_dots<Loader>(key_part, first, queries, depth, tile);
    if (rope_part.chunks > 0)
      accumulate_dots<Loader>(rope_part, first, queries + key_width, depth, tile);

    float dots[kDots];
    LATENTKV_UNROLL
    for (int dot = 0; dot < kDots; dot += 4) {
      F32 four[4];
      LATENTKV_UNROLL
      for (int index = 0; index < 4; ++index) {
        four[index] = tile.acc[(dot + index) / Rows][(dot + index) % Rows];
      }
      store_sums(dots + dot, four);
    }
    LATENTKV_UNROLL
    for (std::ptrdiff_t key = 0; key < kKeys; ++key) {
      std::memcpy(logits + (first + key) * kRowsStride, dots + key * Rows, Rows * sizeof(float));
    }
  }
}

/// Adds probs [keys, kRowsStride] times Chunks chunks of the values to Rows accumulators.
template <class Loader, int Rows, int Chunks>
LATENTKV_INLINE void dot_pv_tile(const DotPart& values, std::ptrdiff_t first_chunk, KeyRange keys,
                                 const float* probs, float* acc, std::ptrdiff_t acc_stride) {
  constexpr std::ptrdiff_t kChunkBytes = kChunk * Loader::kBytes;
  const std::ptrdiff_t first_byte = values.offset + first_chunk * kChunkBytes;
  constexpr int kVectors = 2 * Chunks;
  RegisterTile<float, Rows, kVectors> tile;
  std::ptrdiff_t key = keys.begin;
  do {
    F32 vectors[kVectors];
    LATENTKV_UNROLL
    for (std::ptrdiff_t chunk = 0; chunk < Chunks; ++chunk) {
      const std::ptrdiff_t offset = first_byte + chunk * kChunkBytes;
      const std::byte* const data = values.rows->current[key] + offset;
      prefetch_chunk<Loader, Rows>(data, values.rows->next[key] + offset);
      const Chunk loaded = Loader::load(data);
      vectors[2 * chunk] = loaded.low;
      vectors[2 * chunk + 1] = loaded.high;
    }
    tile.add(probs + key * kRowsStride, 1, vectors);
  } while (++key < keys.end);
  LATENTKV_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LATENTKV_UNROLL
    for (std::ptrdiff_t vector = 0; vector < kVectors; ++vector) {
      float* const target = acc + row * acc_stride + first_chunk * kChunk + vector * kLanes;
      store(target, load(target) + tile.acc[row][vector]);
    }
  }
}

/// PV for Rows rows. `keys` is not empty.
template <class Loader, int Rows>
[[gnu::noinline]] void dot_pv(const DotPart values, KeyRange keys, const float* probs, float* acc,
                              std::ptrdiff_t acc_stride) {
  // Few rows take several chunks at once, to have enough accumulators to hide the FMA latency.
  constexpr int kChunks = std::min(kMaxDotRows / Rows, kRegisters / 8);
  int chunk = 0;
  for (; chunk + kChunks <= values.chunks; chunk += kChunks) {
    dot_pv_tile<Loader, Rows, kChunks>(values, chunk, keys, probs, acc, acc_stride);
  }
  for (; kChunks > 1 && chunk < values.chunks; ++chunk) {
    dot_pv_tile<Loader, Rows, 1>(values, chunk, keys, probs, acc, acc_stride);
  }
}

/// Divides `rows` into powers of two up to Max, and calls visit(Count<size>{}, first row) for each.
template <int Max = kMaxDotRows, class Visit>
LATENTKV_INLINE void for_row_blocks(int first, int end, const Visit& visit) {
  for (; first + Max <= end; first += Max) {
    visit(Count<Max>{}, first);
  }
  if constexpr (Max > 1) for_row_blocks<Max / 2>(first, end, visit);
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
