// An indexer's scores on a GPU. A block multiplies a tile of candidates by a tile of heads through
// shared memory, so each key is dequantised once for 64 heads. The product is in f32, or with a
// 16-bit compute type on matrix cores.
#pragma once

#include <cstdint>

#include "gpu/mma.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"
#include "latentkv/detail/cache/checked_slot.hpp"
#include "latentkv/detail/cache/row_codec.hpp"
#include "latentkv/detail/kernels/online_softmax_pool.hpp"

namespace latentkv::detail::gpu {

/// One candidate of one sequence. A key without a slot reads as zeros.
template <class Gpu>
class Candidate {
 public:
  /// A negative `index` stands for a candidate that does not exist.
  LATENTKV_DEVICE Candidate(const TopKArgs& args, int sequence, int index)
      : args_(args),
        sequence_(sequence),
        first_position_(index * args.shape.pool),
        first_row_(row_of(0)) {}

  /// With pools, the pool's keys averaged under this column's own softmax.
  LATENTKV_DEVICE float operator[](int column) const {
    const bool is_pooled = args().shape.has_pool_logits;
    OnlineSoftmaxPool average;
    float key = 0;
    float logit = 0;
    // One loop reads every value, so that the dequantisers are inlined only once.
    LATENTKV_GPU_NO_UNROLL
    for (int step = 0; step < (is_pooled ? 2 * args().shape.pool : 1); ++step) {
      const int member = step / 2;
      const int width = args().shape.head_dim;
      logit = key;
      key = value(member == 0 ? first_row_ : row_of(member),
                  is_pooled && step % 2 == 0 ? width + column : column);
      if (step % 2 == 0) continue;
      average.add(logit + args().pool_bias[std::int64_t{member} * width + column], key);
    }
    return is_pooled ? average.result() : key;
  }

 private:
  /// Reloaded at each use, as these loops would hold more than AMD's scalar registers can.
  LATENTKV_DEVICE const TopKArgs& args() const { return Gpu::reload(args_); }

  LATENTKV_DEVICE PartAddress row_of(int member) const {
    if (first_position_ < 0) return {};
    const TopKArgs& reloaded = args();
    const CacheView& keys = reloaded.keys;
    const std::int64_t slot =
        checked_slot(reloaded.batch.page_table, keys, sequence_, first_position_ + member);
    if (slot < 0) return {};
    const std::int64_t page = slot / keys.page_size;
    const std::int64_t token = slot % keys.page_size;
    const bool has_scales = has_scale_plane(keys.layout.format());
    return {keys.key.at(page, token), has_scales ? keys.scales.at(page, token) : nullptr};
  }

  LATENTKV_DEVICE float value(PartAddress row, int column) const {
    if (row.codes == nullptr) return 0;
    const CacheView& keys = args().keys;
    return dequantise_value(keys.layout.format(), keys.fp8_scale, row, keys.layout.key_dim(),
                            column);
  }

  const TopKArgs& args_;
  int sequence_;
  int first_position_;
  PartAddress first_row_;
};

/// Each thread accumulates four candidates times four heads.
template <class Gpu>
class ScoreTile {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kSize = 64;  ///< Candidates, and heads.
  static constexpr int kDepth = 32;
  static constexpr int kPerThread = 4;
  /// This many neighbouring lanes hold the heads of the same candidates.
  static constexpr int kHeadLanes = kSize / kPerThread;

  /// All rows are padded, to spread them over the banks.
  union alignas(kVecBytes) Shared {
    /// Transposed, so that a thread loads its four rows at once.
    struct {
      float keys[kDepth][kSize + kPerThread];
      float queries[kDepth][kSize + kPerThread];
    } f32;
    struct {
      std::uint16_t keys[kSize][kDepth + kVecValues];
      std::uint16_t queries[kSize][kDepth + kVecValues];
    } rounded;
    float dots[kSize][kSize + kPerThread];  ///< [head, candidate], from the matrix cores.
  };

  /// The first of this thread's candidates in the tile.
  static LATENTKV_DEVICE int first_candidate() { return Gpu::thread() / kHeadLanes * kPerThread; }

  /// Scores `count` <= kSize candidates from `first`. The whole block calls it, and every thread
  /// gets the scores of its candidates.
  static LATENTKV_DEVICE Float4 scores(const TopKArgs& args, int token, int sequence, int first,
                                       int count, Shared& shared) {
    const int row = Gpu::thread() / kLoadLanes;
    const Candidate<Gpu> candidate(args, sequence, row < count ? first + row : -1);
    Float4 scores{};
    for (int first_head = 0; first_head < Gpu::reload(args).shape.heads; first_head += kSize) {
      Float4 dots[kPerThread] = {};
      for (int column = 0; column < Gpu::reload(args).shape.head_dim; column += kDepth) {
        Gpu::barrier();
        load_columns(args, candidate, token, first_head, column, shared);
        Gpu::barrier();
        if (!uses_mma(args)) {
          multiply(shared, dots);
        } else if constexpr (kHasMma) {
          OnMatrixCores().multiply(Gpu::reload(args).compute_type, shared, dots);
        }
      }
      if constexpr (kHasMma) {
        if (uses_mma(args)) OnMatrixCores().transpose(shared, dots);
      }
      add_heads(Gpu::reload(args), token, first_head, dots, scores);
    }
    LATENTKV_GPU_UNROLL
    for (float& score : scores.items) {
      score = warp_reduce_sum<Gpu, kHeadLanes>(score);
    }
    return scores;
  }

 private:
  /// This many neighbouring threads load one key and one head.
  static constexpr int kLoadLanes = kThreads / kSize;

  static constexpr bool kHasMma = Gpu::kArch != Arch::generic;

  static LATENTKV_DEVICE bool uses_mma(const TopKArgs& args) {
    return kHasMma && Gpu::reload(args).compute_type != DType::f32;
  }

  /// On matrix cores a warp accumulates one block of heads times some blocks of candidates. It
  /// keeps them in the registers of `dots`, in the instruction's order, until `transpose`.
  struct OnMatrixCores {
    using Mma = WarpMma<Gpu>;
    static constexpr int kBlocks = kSize / kMmaSize;  ///< Of heads, and of candidates.
    static constexpr int kKeyBlocks = kBlocks * kBlocks / (kThreads / Gpu::kLanes);
    static constexpr int kBlockValues = Mma::kLaneRows * Mma::kLaneColumns;
    static_assert(kKeyBlocks * kBlockValues == kPerThread * kPerThread);

    int thread = Gpu::reload(Gpu::thread());

    constexpr int lane() const { return thread % Gpu::kLanes; }
    constexpr int first_head() const { return thread / Gpu::kLanes % kBlocks * kMmaSize; }
    constexpr int first_key(int block) const {
      return (thread / Gpu::kLanes / kBlocks * kKeyBlocks + block) * kMmaSize;
    }
    static constexpr float& value(Float4 (&dots)[kPerThread], int block, int index) {
      const int place = block * kBlockValues + index;
      return dots[place / kPerThread][place % kPerThread];
    }

    LATENTKV_DEVICE void multiply(DType type, const Shared& shared,
                                  Float4 (&dots)[kPerThread]) const {
      constexpr int kStride = kDepth + kVecValues;
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kKeyBlocks; ++block) {
        typename Mma::Accumulator acc = {};
        LATENTKV_GPU_NO_UNROLL
        for (int inner = 0; inner < kDepth; inner += kMmaSize) {
          const auto heads =
              Mma::load(&shared.rounded.queries[first_head()][inner], kStride, lane());
          const auto keys =
              Mma::load(&shared.rounded.keys[first_key(block)][inner], kStride, lane());
          if (type == DType::f16) {
            Mma::template multiply<DType::f16>(acc, heads, keys);
          } else {
            Mma::template multiply<DType::bf16>(acc, heads, keys);
          }
        }
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < kBlockValues; ++index) {
          value(dots, block, index) += acc.at[index / Mma::kLaneColumns][index % Mma::kLaneColumns];
        }
      }
    }

    /// Gives each thread the dot products that it would have accumulated in f32. The whole block
    /// calls it.
    LATENTKV_DEVICE void transpose(Shared& shared, Float4 (&dots)[kPerThread]) const {
      Gpu::barrier();
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kKeyBlocks; ++block) {
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < kBlockValues; ++index) {
          const int head = first_head() + Mma::row(lane(), index / Mma::kLaneColumns);
          const int position = Mma::first_position(lane()) + index % Mma::kLaneColumns;
          shared.dots[head][first_key(block) + Mma::column_at(position)] =
              value(dots, block, index);
        }
      }
      Gpu::barrier();
      LATENTKV_GPU_UNROLL
      for (int index = 0; index < kPerThread; ++index) {
        const int head = thread % kHeadLanes * kPerThread + index;
        dots[index] = *reinterpret_cast<const Float4*>(&shared.dots[head][first_candidate()]);
      }
    }
  };

  static LATENTKV_DEVICE void load_columns(const TopKArgs& args, const Candidate<Gpu>& candidate,
                                           int token, int first_head, int first_column,
                                           Shared& shared) {
    const int row = Gpu::thread() / kLoadLanes;
    LATENTKV_GPU_NO_UNROLL
    for (int offset = Gpu::thread() % kLoadLanes; offset < kDepth; offset += kLoadLanes) {
      const int column = first_column + offset;
      const bool exists = column < Gpu::reload(args).shape.head_dim;
      const float key = exists ? candidate[column] : 0;
      const TopKArgs& reloaded = Gpu::reload(args);
      const std::int64_t head = std::int64_t{token} * reloaded.shape.heads + first_head + row;
      const float query = exists && first_head + row < reloaded.shape.heads
                              ? reloaded.queries[head * reloaded.shape.head_dim + column]
                              : 0;
      if (uses_mma(args)) {
        const std::uint32_t pair = pack_as<Gpu>(reloaded.compute_type, key, query);
        shared.rounded.keys[row][offset] = static_cast<std::uint16_t>(pair);
        shared.rounded.queries[row][offset] = static_cast<std::uint16_t>(pair >> 16);
      } else {
        shared.f32.keys[offset][row] = key;
        shared.f32.queries[offset][row] = query;
      }
    }
  }

  static LATENTKV_DEVICE void multiply(const Shared& shared, Float4 (&dots)[kPerThread]) {
    const int first_key = first_candidate();
    const int first_head = Gpu::thread() % kHeadLanes * kPerThread;
    for (int column = 0; column < kDepth; ++column) {
      const Float4 keys = *reinterpret_cast<const Float4*>(&shared.f32.keys[column][first_key]);
      const Float4 heads =
          *reinterpret_cast<const Float4*>(&shared.f32.queries[column][first_head]);
      LATENTKV_GPU_UNROLL
      for (int head = 0; head < kPerThread; ++head) {
        LATENTKV_GPU_UNROLL
        for (int key = 0; key < kPerThread; ++key) {
          dots[head][key] += heads[head] * keys[key];
        }
      }
    }
  }

  static LATENTKV_DEVICE void add_heads(const TopKArgs& args, int token, int first_head,
                                        const Float4 (&dots)[kPerThread], Float4& scores) {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kPerThread; ++index) {
      const int head = first_head + Gpu::thread() % kHeadLanes * kPerThread + index;
      if (head >= args.shape.heads) continue;
      const float weight = args.head_weights[std::int64_t{token} * args.shape.heads + head];
      LATENTKV_GPU_UNROLL
      for (int key = 0; key < kPerThread; ++key) {
        scores[key] += weight * max(dots[index][key], 0.0F);
      }
    }
  }
};

}  // namespace latentkv::detail::gpu
