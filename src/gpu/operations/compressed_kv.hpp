// DeepSeek-V4's lists of slots and its compressor, on a GPU.
#pragma once

#include <cstdint>

#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/kernels/compressed_kv.hpp"

namespace latentkv::detail::gpu {

/// A warp for each token.
template <class Gpu>
struct WindowIndicesKernel {
  static constexpr int kThreads = kRowThreads;

  WindowIndicesArgs args;

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t token = warp.first_row; token < args.tokens; token += warp.row_step) {
      list_token_slots(warp, Gpu::reload(args), static_cast<int>(token));
    }
  }
};

/// A thread for each column of each token's entries, so that one token has many warps.
template <class Gpu>
struct CompressKernel {
  static constexpr int kThreads = kRowThreads;

  CompressArgs args;

  constexpr int warps_of(int compressor) const {
    return ceil_div(args.compressors[compressor].width, Gpu::kLanes);
  }
  constexpr int warps_per_token() const { return warps_of(0) + warps_of(1); }
  constexpr std::int64_t rows() const { return std::int64_t{args.tokens} * warps_per_token(); }

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t row = warp.first_row; row < rows(); row += warp.row_step) {
      Gpu::reload(*this).compress(row, warp.lane);
    }
  }

 private:
  LATENTKV_DEVICE void compress(std::int64_t row, int lane) const {
    const TokenCompressor token(args, static_cast<int>(row / warps_per_token()));
    const auto warp = static_cast<int>(row % warps_per_token());
    if (warp == 0 && lane == 0) token.write_slots();
    const bool is_second = warp >= warps_of(0);
    const CompressorColumns& compressor = args.compressors[is_second ? 1 : 0];
    const int column = (is_second ? warp - warps_of(0) : warp) * Gpu::kLanes + lane;
    if (column < compressor.width) token.pool<1>(compressor, column);
  }
};

template <class Api>
Status build_window_indices(const Device<Api>& device, const WindowIndicesArgs& args,
                            Stream stream) {
  return launch_warp_per_row(device, WindowIndicesKernel<typename Api::Gpu>{args}, args.tokens,
                             stream);
}

template <class Api>
Status compress(const Device<Api>& device, const CompressArgs& args, Stream stream) {
  const CompressKernel<typename Api::Gpu> kernel{args};
  return launch_warp_per_row(device, kernel, kernel.rows(), stream);
}

}  // namespace latentkv::detail::gpu
