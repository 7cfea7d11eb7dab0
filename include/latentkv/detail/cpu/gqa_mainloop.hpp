// The mainloop of memory-bound GQA decode, for keys that no mask hides: 1, 2, 4 or 8 query rows for
// each KV head, at the usual head width. Its key tile is one pass of key_streams.hpp, so QK, the
// softmax and PV alternate quickly, and the prefetches never pause for long.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/cpu/dot_microkernels.hpp"
#include "latentkv/detail/cpu/key_streams.hpp"
#include "latentkv/detail/cpu/softmax.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The loop needs cheap conversions, and was tuned on CPUs that can have many prefetches in flight.
inline constexpr bool kHasGqaMainloop = kLanes >= 8 && !kHasFewFillBuffers;

inline constexpr int kGqaVecPairs = 128 / kVecPairLanes;

/// `Rows` is the number of query rows for each KV head.
template <class Loader, int Rows>
class GqaMainloop {
 public:
  /// `queries` are [kv_heads, kGqaVecPairs, Rows, kVecPairLanes], and `logits` is scratch of
  /// [kStreams, kLogitsStride].
  GqaMainloop(int kv_heads, std::ptrdiff_t head_stride, const float* queries, float* logits,
              const SoftmaxState& state)
      : kv_heads_(kv_heads),
        head_stride_(head_stride),
        parts_ahead_(kHeadsAhead / kv_heads),
        heads_ahead_(kHeadsAhead % kv_heads),
        queries_(queries),
        logits_(logits),
        state_(state) {}

  /// Adds all the streams' keys to the state.
  [[gnu::noinline]] void attend(KeyStreams& streams) const {
    const int rows = kv_heads_ * Rows;
    while (const int passes = streams.next_block()) {
      const StreamRows* parts = streams.parts();
      for (int pass = 0; pass < passes; ++pass, parts += 2) {
        qk(parts);
        for (int row = 0; row < rows; row += kLanes) {
          update_softmax(logits_, {0, kStreams}, state_, row, rows - row, kGqaVecPairs);
        }
        pv(parts + 1);
      }
    }
  }

 private:
  /// The rows of one register tile.
  static constexpr int kBlockRows = std::min(Rows, 4);
  static constexpr int kBlocks = Rows / kBlockRows;
  /// Whether a register for each stream and row leaves enough for the other operands. If not, QK
  /// takes half of the streams at a time, and PV broadcasts the probabilities for each vector pair.
  static constexpr bool kFitsRegisters = kStreams * kBlockRows <= kRegisters / 2;
  static constexpr int kQkStreams = kFitsRegisters ? kStreams : kStreams / 2;
  static constexpr int kPvVectors = kFitsRegisters ? 1 : 2;
  static constexpr int kVectors = 2 * kGqaVecPairs;
  static constexpr std::ptrdiff_t kVectorBytes = kLanes * Loader::kBytes;
  static constexpr int kRowLines = kVectors * kVectorBytes / kCacheLineBytes;
  static constexpr int kHeadsAhead = kStreamPrefetchBytes / (kVectors * kVectorBytes);
  static_assert(kHeadsAhead <= 2 * KeyStreams::kPassesAhead);
  static constexpr std::ptrdiff_t kAccStride = accumulator_stride(kGqaVecPairs);

  /// Steps through the KV heads of one part of a pass, and prefetches into L1 what is read
  /// kHeadsAhead heads later.
  class Reader {
   public:
    LATENTKV_INLINE Reader(const GqaMainloop& loop, const StreamRows* part)
        : head_stride_(loop.head_stride_),
          heads_left_(loop.kv_heads_),
          heads_ahead_(loop.heads_ahead_),
          part_ahead_(part + loop.parts_ahead_) {
      point_at(current_, *part, 0);
      point_at(ahead_, *part_ahead_, heads_ahead_ * head_stride_);
    }

    /// Returns false after the last head.
    LATENTKV_INLINE bool next_head() {
      if (--heads_left_ == 0) return false;
      point_at(current_, current_, head_stride_);
      if (heads_left_ == heads_ahead_) [[unlikely]] {
        point_at(ahead_, part_ahead_[1], 0);
      } else {
        point_at(ahead_, ahead_, head_stride_);
      }
      return true;
    }

    LATENTKV_INLINE F32 load_vector(int stream, std::ptrdiff_t vector) const {
      const VecPair vec_pair = Loader::load(current_[stream] + vector / 2 * 2 * kVectorBytes);
      return vector % 2 == 0 ? vec_pair.low : vec_pair.high;
    }

    /// Issues the prefetches that are due at `step` of the head's `steps`. A burst would stall.
    LATENTKV_INLINE void prefetch(int step, int steps) const {
      constexpr int kLines = kStreams * kRowLines;
      const int end = ceil_div((step + 1) * kLines, steps);
      LATENTKV_UNROLL
      for (int line = ceil_div(step * kLines, steps); line < end; ++line) {
        prefetch_ahead(ahead_[line % kStreams], line / kStreams * kCacheLineBytes);
      }
    }

   private:
    LATENTKV_INLINE static void point_at(StreamRows& rows, const StreamRows& from,
                                         std::ptrdiff_t offset) {
      LATENTKV_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const std::byte* row = from[stream] + offset;
        // GCC would add all four in a vector register, where they would queue behind the FMAs.
        asm("" : "+r"(row));
        rows[stream] = row;
      }
    }

    StreamRows current_;
    StreamRows ahead_;
    std::ptrdiff_t head_stride_;
    int heads_left_;
    int heads_ahead_;
    const StreamRows* part_ahead_;
  };

  LATENTKV_INLINE void qk(const StreamRows* keys) const {
    Reader reader(*this, keys);
    const float* queries = queries_;
    float* logits = logits_;
    do {
      LATENTKV_UNROLL
      for (int block = 0; block < kBlocks; ++block, logits += kBlockRows) {
        LATENTKV_UNROLL
        for (int stream = 0; stream < kStreams; stream += kQkStreams) {
          qk_tile(reader, block, stream,
                  queries + std::ptrdiff_t{block} * kBlockRows * kVecPairLanes, logits);
        }
      }
      queries += std::ptrdiff_t{Rows} * kVectors * kLanes;
    } while (reader.next_head());
  }

  LATENTKV_INLINE static void qk_tile(const Reader& reader, int block, int first_stream,
                                      const float* queries, float* logits) {
    constexpr int kTilesPerBlock = kStreams / kQkStreams;
    constexpr int kTileSteps = kVectors * kBlockRows;
    const int first_step = (block * kTilesPerBlock + first_stream / kQkStreams) * kTileSteps;
    RegisterTile<float, kQkStreams, kBlockRows> tile;
    // Otherwise GCC keeps the last tile's queries, on the stack.
    if constexpr (!kFitsRegisters) asm volatile("" ::: "memory");
    LATENTKV_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      F32 keys[kQkStreams];
      LATENTKV_UNROLL
      for (int key = 0; key < kQkStreams; ++key) {
        keys[key] = reader.load_vector(first_stream + key, vector);
      }
      const int offset = vector / 2 * Rows * kVecPairLanes + vector % 2 * kLanes;
      LATENTKV_UNROLL
      for (int row = 0; row < kBlockRows; ++row) {
        reader.prefetch(first_step + vector * kBlockRows + row,
                        kBlocks * kTilesPerBlock * kTileSteps);
        const F32 query = keep_in_register(load(queries + (offset + row * kVecPairLanes)));
        LATENTKV_UNROLL
        for (int key = 0; key < kQkStreams; ++key) {
          accumulate(tile.acc[key][row], keys[key], query, /*is_first=*/vector == 0);
        }
      }
    }
    store_dots(tile, logits + first_stream * kLogitsStride);
  }

  LATENTKV_INLINE void pv(const StreamRows* values) const {
    Reader reader(*this, values);
    const float* probs = logits_;
    float* acc = state_.acc;
    do {
      LATENTKV_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        pv_block(reader, block, probs, acc);
        probs += kBlockRows;
        acc += kBlockRows * kAccStride;
      }
    } while (reader.next_head());
  }

  LATENTKV_INLINE static void pv_block(const Reader& reader, int block, const float* probs,
                                       float* acc) {
    F32 weights[kStreams][kBlockRows];
    LATENTKV_UNROLL
    for (int vector = 0; vector < kVectors; vector += kPvVectors) {
      // The keys are summed first, so that fewer small terms are lost in the accumulator.
      RegisterTile<float, kBlockRows, kPvVectors> sums;
      LATENTKV_UNROLL
      for (int key = 0; key < kStreams; ++key) {
        reader.prefetch((block * kVectors + vector) / kPvVectors * kStreams + key,
                        kBlocks * kVectors / kPvVectors * kStreams);
        F32 values[kPvVectors];
        LATENTKV_UNROLL
        for (int index = 0; index < kPvVectors; ++index) {
          values[index] = reader.load_vector(key, vector + index);
        }
        LATENTKV_UNROLL
        for (int row = 0; row < kBlockRows; ++row) {
          F32& weight = weights[key][row];
          if (vector == 0 || !kFitsRegisters) weight = splat(probs[key * kLogitsStride + row]);
          LATENTKV_UNROLL
          for (int index = 0; index < kPvVectors; ++index) {
            accumulate(sums.acc[row][index], values[index], weight, /*is_first=*/key == 0);
          }
        }
      }
      sums.add_to(acc + std::ptrdiff_t{vector} * kLanes, kAccStride);
    }
  }

  LATENTKV_INLINE static void accumulate(F32& acc, F32 a, F32 b, bool is_first) {
    acc = keep_in_register(is_first ? a * b : multiply_add(a, b, acc));
  }

  int kv_heads_;
  std::ptrdiff_t head_stride_;  ///< In bytes, of keys and of values.
  int parts_ahead_;             ///< With `heads_ahead_`, makes kHeadsAhead.
  int heads_ahead_;
  const float* queries_;
  float* logits_;
  const SoftmaxState& state_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
