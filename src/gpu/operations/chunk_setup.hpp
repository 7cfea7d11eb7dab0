// A ChunkSetup on a GPU: which cached keys one iteration of MLA's expanded form takes, and which of
// them each query sees.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"
#include "latentkv/detail/cache/checked_slot.hpp"

namespace latentkv::detail::gpu {

/// Several warps share each sequence, so that one long prompt is not left to a single warp.
/// Sequences are numbered as in the batch: -1 and `num_sequences()` are the two that hold padding.
template <class Gpu>
struct ChunkSetupKernel {
  static constexpr int kThreads = kRowThreads;
  static constexpr int kWarpsPerSequence = 4;

  ChunkSetup setup;

  constexpr int sequences() const { return static_cast<int>(setup.batch.query_offsets.size()) - 1; }
  constexpr std::int64_t rows() const {
    return (std::int64_t{sequences()} + ChunkSetup::kPaddingSequences) * kWarpsPerSequence;
  }

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t row = warp.first_row; row < rows(); row += warp.row_step) {
      const int sequence = static_cast<int>(row / kWarpsPerSequence) - 1;
      const int rank = static_cast<int>(row % kWarpsPerSequence) * Gpu::kLanes + warp.lane;
      const Piece piece = Gpu::reload(*this).find_piece(warp, sequence);
      Gpu::reload(*this).write_slots(sequence, piece, rank);
      Gpu::reload(*this).write_batch(sequence, piece, rank);
    }
  }

  template <class T>
  static constexpr T clamp(T value, T high) {
    return min(max(value, T{0}), high);
  }

  LATENTKV_DEVICE int first_token(int sequence) const {
    if (sequence < 0) return 0;
    if (sequence > sequences()) return setup.tokens;
    return clamp(setup.batch.query_offsets.data()[sequence], setup.tokens);
  }

  /// The positions that the sequence's queries may see.
  LATENTKV_DEVICE KeyRange keys_of(int sequence) const {
    if (sequence < 0 || sequence == sequences()) return {};
    const int queries = first_token(sequence + 1) - first_token(sequence);
    if (queries <= 0) return {};
    const int length = clamp(setup.batch.kv_lengths.data()[sequence], setup.max_kv_length);
    if (setup.sliding_window == 0) return {0, length};
    return {max(max(length - queries, 0) - (setup.sliding_window - 1), 0), length};
  }

  /// The keys of the sequences before this one. The whole warp calls it.
  LATENTKV_DEVICE std::int64_t keys_before(const Warp<Gpu>& warp, int sequence) const {
    double earlier_keys = 0;
    for (int earlier = warp.rank(); earlier < sequence; earlier += warp.size()) {
      const KeyRange keys = keys_of(earlier);
      earlier_keys += keys.end - keys.begin;
    }
    return static_cast<std::int64_t>(warp.sum(earlier_keys));
  }

 private:
  static constexpr int kThreadsPerSequence = kWarpsPerSequence * Gpu::kLanes;

  /// The keys that one sequence has in the chunk.
  struct Piece {
    int first_row;       ///< In the chunk.
    int rows;            ///< The last padding sequence has all that no other has.
    int first_position;  ///< In the sequence.
    bool is_visible;     ///< False for padding, and if the iterations end before the sequence does.
  };

  LATENTKV_DEVICE Piece find_piece(const Warp<Gpu>& warp, int sequence) const {
    const std::int64_t begin = keys_before(warp, sequence);
    const KeyRange keys = keys_of(sequence);
    const std::int64_t end = begin + (keys.end - keys.begin);
    const auto row_of = [&](std::int64_t key) {
      return static_cast<int>(clamp<std::int64_t>(key - setup.first_key, setup.keys));
    };
    const int end_row = sequence == sequences() ? setup.keys : row_of(end);
    const auto skipped = static_cast<int>(clamp(setup.first_key - begin, end - begin));
    return {row_of(begin), end_row - row_of(begin), keys.begin + skipped,
            begin < end && end <= setup.total_keys};
  }

  LATENTKV_DEVICE void write_slots(int sequence, const Piece& piece, int rank) const {
    for (int row = rank; row < piece.rows; row += kThreadsPerSequence) {
      const ChunkSetup& args = Gpu::reload(setup);
      args.slots[piece.first_row + row] = piece.is_visible
                                              ? checked_slot(args.batch.page_table, args.cache,
                                                             sequence, piece.first_position + row)
                                              : -1;
    }
  }

  LATENTKV_DEVICE void write_batch(int sequence, const Piece& piece, int rank) const {
    const int begin = first_token(sequence);
    const int end = first_token(sequence + 1);
    if (rank == 0) {
      if (sequence < 0) setup.query_offsets[0] = 0;
      setup.query_offsets[sequence + 2] = end;
      setup.kv_lengths[sequence + 1] = piece.is_visible ? piece.rows : 0;
      setup.first_slots[sequence + 1] = piece.first_row;
    }
    const int length = keys_of(sequence).end;
    for (int token = begin + rank; token < end; token += kThreadsPerSequence) {
      KeyRange visible{0, length};
      if (setup.mask == MaskKind::ranges) visible = setup.ranges[token];
      if (setup.mask == MaskKind::causal) visible.end = length - (end - 1 - token);
      setup.chunk_ranges[token] = {clamp(visible.begin, length) - piece.first_position,
                                   clamp(visible.end, length) - piece.first_position};
    }
  }
};

/// A warp for each sequence. It writes only after an engine's mistake, so its speed is no concern.
template <class Gpu>
struct ChunkOverflowKernel {
  static constexpr int kThreads = kRowThreads;

  ChunkSetupKernel<Gpu> chunk;
  OutputView output;
  OutputView lse;
  int heads;
  int width;

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t row = warp.first_row; row < chunk.sequences(); row += warp.row_step) {
      const auto sequence = static_cast<int>(row);
      const std::int64_t end = Gpu::reload(chunk).keys_before(warp, sequence + 1);
      if (end > chunk.setup.total_keys) Gpu::reload(*this).write_nan(warp, sequence);
    }
  }

 private:
  LATENTKV_DEVICE void write_nan(const Warp<Gpu>& warp, int sequence) const {
    const int end = chunk.first_token(sequence + 1);
    for (int token = chunk.first_token(sequence); token < end; ++token) {
      for (int head = warp.rank(); head < heads; head += warp.size()) {
        if (lse.data != nullptr) store_float<Gpu>(lse.dtype, lse.at(token, head), 0, NAN);
        LATENTKV_GPU_NO_UNROLL
        for (int column = 0; column < width; ++column) {
          store_float<Gpu>(output.dtype, output.at(token, head), column, NAN);
        }
      }
    }
  }
};

template <class Api>
Status mark_overflow(const Device<Api>& device, const ChunkOverflow& args, Stream stream) {
  const ChunkOverflowKernel<typename Api::Gpu> kernel{
      {args.setup}, args.output, args.lse, args.heads, args.width};
  return launch_warp_per_row(device, kernel, kernel.chunk.sequences(), stream);
}

template <class Api>
Status set_up_chunk(const Device<Api>& device, const ChunkSetup& setup, Stream stream) {
  const ChunkSetupKernel<typename Api::Gpu> kernel{setup};
  return launch_warp_per_row(device, kernel, kernel.rows(), stream);
}

}  // namespace latentkv::detail::gpu
