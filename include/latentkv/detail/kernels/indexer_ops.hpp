// The two loops of an indexer's scan that a host back end supplies.
#pragma once

#include <cstddef>
#include <span>

#include "latentkv/detail/cache/part.hpp"

namespace latentkv::detail {

/// Queries are packed [head groups, head_dim, kHeadGroup], and padded with heads of zeros.
inline constexpr int kHeadGroup = 16;
/// Rows of dequantised keys are padded to this many floats, and tiles to this many candidates.
inline constexpr int kKeyRowMultiple = 32;
inline constexpr int kCandidateMultiple = 12;

/// One query against a tile of candidates.
struct ScoreArgs {
  const float* queries;       ///< Packed.
  const float* head_weights;  ///< [heads], padded with zeros as the queries are.
  int heads;
  int head_dim;
  const float* keys;  ///< [candidates, key_stride]
  std::ptrdiff_t key_stride;
  int candidates;
  float* scores;  ///< [candidates]: the sum over heads of weight * max(q . k, 0).
  /// Stored keys of `next_bytes` each, which may be prefetched meanwhile.
  std::span<const PartAddress> next;
  int next_bytes;
};

class IndexerOps {
 public:
  /// Dequantises key i into the row at `rows + i * stride`.
  virtual void load_keys(const CachePart& part, std::span<const PartAddress> keys, float* rows,
                         std::ptrdiff_t stride) const = 0;
  /// A score's bits must depend only on its query and its key. The padding of `keys` may be read,
  /// and that of `scores` written.
  virtual void score_keys(const ScoreArgs& args) const = 0;

 protected:
  ~IndexerOps() = default;
};

}  // namespace latentkv::detail
