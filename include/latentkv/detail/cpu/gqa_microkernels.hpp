// The microkernels of memory-bound GQA decode: up to four query rows for each KV head, at the usual
// head width. Such heads are so narrow that dot_microkernels.hpp's set-up for each costs as much as
// its FMAs. These loop over the KV heads innermost, so they read four cache rows from start to end.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/cpu/dot_microkernels.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// They need 32 registers, and were tuned on a CPU that can have many prefetches in flight.
inline constexpr bool kHasGqaMicrokernels = LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI;

inline constexpr int kGqaVecPairs = 128 / kVecPairLanes;
inline constexpr int kMaxGqaRows = 4;
inline constexpr int kMinGqaKvHeads = 8;  ///< With fewer, dot_qk and dot_pv are faster.
inline constexpr int kGqaKeys = 4;        ///< In one pass over the KV heads.
static_assert(kMicroTileKeys % kGqaKeys == 0);

/// A key tile in which every key is present. Keys and values have the same head stride.
struct GqaKeyTile {
  const KeyPointers* current;
  const KeyPointers* next;  ///< As many rows, to prefetch.
  int keys;
  int kv_heads;
  std::ptrdiff_t head_stride;  ///< In bytes.
};

/// One pass over the keys or the values of kGqaKeys tokens. It prefetches into L1 what will be read
/// kStreamPrefetchBytes later, which near its end belongs to a later pass.
template <class Loader>
class GqaReader {
 public:
  LATENTKV_INLINE GqaReader(const GqaKeyTile& tile, int first_key, bool reads_values)
      : tile_(tile) {
    const int position = first_key + (reads_values ? tile.keys : 0);
    locate(position, current_);
    ahead_position_ = position + kHeadsAhead / tile.kv_heads * kGqaKeys;
    ahead_head_ = kHeadsAhead % tile.kv_heads;
    locate(ahead_position_, ahead_);
  }

  LATENTKV_INLINE void read(std::ptrdiff_t vec_pair, VecPair (&keys)[kGqaKeys]) const {
    const std::ptrdiff_t offset = vec_pair * kVecPairBytes;
    LATENTKV_UNROLL
    for (int key = 0; key < kGqaKeys; ++key) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t line = 0; line < kVecPairBytes; line += kCacheLineBytes) {
        prefetch_ahead(ahead_[key] + ahead_head_ * tile_.head_stride, offset + line);
      }
      keys[key] = Loader::load(current_[key] + head_ * tile_.head_stride + offset);
    }
  }

  LATENTKV_INLINE void next_head() {
    ++head_;
    if (++ahead_head_ < tile_.kv_heads) return;
    ahead_head_ = 0;
    locate(ahead_position_ += kGqaKeys, ahead_);
  }

 private:
  static constexpr std::ptrdiff_t kVecPairBytes = kVecPairLanes * Loader::kBytes;
  static constexpr int kHeadsAhead = kStreamPrefetchBytes / (kGqaVecPairs * kVecPairBytes);

  /// Positions count the key tile's keys, its values, and the same of the next key tile.
  LATENTKV_INLINE void locate(int position, const std::byte* (&rows)[kGqaKeys]) const {
    position = std::min(position, 4 * tile_.keys - kGqaKeys);
    const bool is_next = position >= 2 * tile_.keys;
    if (is_next) position -= 2 * tile_.keys;
    const bool is_value = position >= tile_.keys;
    if (is_value) position -= tile_.keys;
    const RowPointers part{is_next ? tile_.next : tile_.current,
                           is_value ? &KeyPointers::value : &KeyPointers::key};
    LATENTKV_UNROLL
    for (int key = 0; key < kGqaKeys; ++key) {
      rows[key] = part[position + key];
    }
  }

  GqaKeyTile tile_;
  const std::byte* current_[kGqaKeys];
  const std::byte* ahead_[kGqaKeys];
  std::ptrdiff_t head_ = 0;
  std::ptrdiff_t ahead_head_;
  int ahead_position_;
};

/// `queries` are [kv_heads, kGqaVecPairs, Rows, kVecPairLanes], and `logits` [keys,
/// kLogitsStride].
template <class Loader, int Rows>
[[gnu::noinline]] void gqa_qk(const GqaKeyTile& key_tile, int first_key, const float* queries,
                              float* logits) {
  GqaReader<Loader> reader(key_tile, first_key, /*reads_values=*/false);
  logits += first_key * kLogitsStride;
  for (int heads = key_tile.kv_heads; heads > 0; --heads, reader.next_head(), logits += Rows) {
    RegisterTile<float, kGqaKeys, Rows> tile;
    LATENTKV_UNROLL
    for (int vec_pair = 0; vec_pair < kGqaVecPairs; ++vec_pair) {
      VecPair keys[kGqaKeys];
      reader.read(vec_pair, keys);
      LATENTKV_UNROLL
      for (int row = 0; row < Rows; ++row, queries += kVecPairLanes) {
        const F32 low = keep_in_register(load(queries));
        const F32 high = keep_in_register(load(queries + kLanes));
        LATENTKV_UNROLL
        for (int key = 0; key < kGqaKeys; ++key) {
          F32& acc = tile.acc[key][row];
          acc = keep_in_register(
              multiply_add(keys[key].high, high, multiply_add(keys[key].low, low, acc)));
        }
      }
    }
    store_dots(tile, logits);
  }
}

/// `probs` are [keys, kLogitsStride], and `acc` [kv_heads * Rows, acc_stride].
template <class Loader, int Rows>
[[gnu::noinline]] void gqa_pv(const GqaKeyTile& key_tile, int first_key, const float* probs,
                              float* acc, std::ptrdiff_t acc_stride) {
  GqaReader<Loader> reader(key_tile, first_key, /*reads_values=*/true);
  probs += first_key * kLogitsStride;
  for (int heads = key_tile.kv_heads; heads > 0; --heads, reader.next_head()) {
    F32 weights[Rows][kGqaKeys];
    LATENTKV_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LATENTKV_UNROLL
      for (std::ptrdiff_t key = 0; key < kGqaKeys; ++key) {
        weights[row][key] = splat(probs[key * kLogitsStride + row]);
      }
    }
    LATENTKV_UNROLL
    for (std::ptrdiff_t vec_pair = 0; vec_pair < kGqaVecPairs; ++vec_pair) {
      VecPair values[kGqaKeys];
      reader.read(vec_pair, values);
      LATENTKV_UNROLL
      for (std::ptrdiff_t row = 0; row < Rows; ++row) {
        // The keys are summed first, so that fewer small terms are lost in the accumulator.
        VecPair sum = values[0] * weights[row][0];
        LATENTKV_UNROLL
        for (int key = 1; key < kGqaKeys; ++key) {
          sum = multiply_add(values[key], weights[row][key], sum);
        }
        float* const target = acc + row * acc_stride + vec_pair * kVecPairLanes;
        store(target, load(target) + sum.low);
        store(target + kLanes, load(target + kLanes) + sum.high);
      }
    }
    probs += Rows;
    acc += Rows * acc_stride;
  }
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
