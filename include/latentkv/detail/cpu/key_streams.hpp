// The order in which memory-bound decode reads a paged cache. Independent of the instruction set.
//
// A core reads memory fastest in a few long ascending streams. So a range of keys is cut into
// kStreams equal streams, and each *pass* takes one token from every stream. A pass has two
// *parts*: first the keys, KV head by KV head, and then the values.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "latentkv/attention/backend.hpp"
#include "latentkv/detail/cpu/key_tile.hpp"
#include "latentkv/detail/cpu/tiles.hpp"

namespace latentkv::detail {

inline constexpr int kStreams = 4;

/// The keys of one pass, or its values, for the tile's first KV head.
using StreamRows = std::array<const std::byte*, kStreams>;

/// Locates the streams' rows, a block of passes at a time.
class KeyStreams {
 public:
  /// How many passes beyond a block `parts` also gives, to prefetch.
  static constexpr int kPassesAhead = 4;

  /// Every key of `keys` must have memory, and their number must be a multiple of kStreams. Keys
  /// and values must have the same head stride.
  KeyStreams(const AttentionCall& call, MaskKind mask, const QTile& tile, KeyRange keys)
      : call_(call),
        tile_(tile),
        mask_(mask),
        keys_(keys),
        passes_((keys.end - keys.begin) / kStreams) {}

  /// Moves on to the next block, and returns the number of its passes: 0 after the last block.
  [[gnu::noinline]] int next_block() {
    const int located = std::min(passes_ - done_, kMaxLocated);
    if (located == 0) return 0;
    // If a page is stored head by head, only neighbouring tokens lie together.
    const bool is_head_major = call_.cache.key.head_stride > call_.cache.key.token_stride;
    KeyTile run;
    for (int run_index = 0; run_index < kStreams; ++run_index) {
      const int first =
          is_head_major ? done_ * kStreams + run_index * located : run_index * passes_ + done_;
      run.locate(call_, mask_, tile_, keys_.begin + first, located, keys_);
      for (int key = 0; key < located; ++key) {
        const std::size_t index =
            is_head_major ? run_index * located + key : key * kStreams + run_index;
        parts_[index / kStreams * 2][index % kStreams] = run.keys[key].key;
        parts_[index / kStreams * 2 + 1][index % kStreams] = run.keys[key].value;
      }
    }
    const int passes = std::min(located, kMaxLocated - kPassesAhead);
    // The last block prefetches its own last part again.
    for (int part = 2 * located; part < 2 * (passes + kPassesAhead); ++part) {
      parts_[part] = parts_[part - 1];
    }
    done_ += passes;
    return passes;
  }

  /// The keys of the block's first pass, then its values, then the same of each later pass.
  const StreamRows* parts() const { return parts_.data(); }

 private:
  static constexpr int kMaxLocated = kKeyBitsWidth;

  const AttentionCall& call_;
  const QTile& tile_;
  MaskKind mask_;
  KeyRange keys_;
  int passes_;
  int done_ = 0;
  std::array<StreamRows, std::size_t{2} * kMaxLocated> parts_;
};

}  // namespace latentkv::detail
