// What a layer derives from a step's index arrays, on a GPU: a warp for each token.
#pragma once

#include <cstdint>

#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/kernels/token_metadata.hpp"

namespace latentkv::detail::gpu {

template <class Gpu>
struct TokenMetadataKernel {
  static constexpr int kThreads = kRowThreads;

  TokenMetadataArgs setup;

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t token = warp.first_row; token < setup.tokens; token += warp.row_step) {
      set_up_token(warp, Gpu::reload(setup), static_cast<int>(token));
    }
  }
};

/// Zeroes the rows of padding tokens and clamps the query offsets. One block for each token.
template <class Gpu>
struct PaddingKernel {
  static constexpr int kThreads = kRowThreads;

  PaddingArgs args;

  constexpr int blocks() const { return args.tokens; }

  LATENTKV_DEVICE void operator()() const {
    const std::int32_t* const offsets = args.query_offsets.data();
    const auto entries = static_cast<std::int64_t>(args.query_offsets.size());
    for (std::int64_t entry = Gpu::thread(); Gpu::block() == 0 && entry < entries;
         entry += kThreads) {
      args.clamped_offsets[entry] = min(max(offsets[entry], 0), args.tokens);
    }
    for (int token = Gpu::block(); token < args.tokens; token += Gpu::blocks()) {
      if (token >= offsets[0] && token < offsets[entries - 1]) continue;
      for (std::int64_t column = Gpu::thread(); column < args.rows.token_stride;
           column += kThreads) {
        store_float<Gpu>(args.rows.dtype, args.rows.at(token, 0, column), 0, 0);
      }
    }
  }
};

template <class Api>
Status prepare_token_metadata(const Device<Api>& device, const TokenMetadataArgs& setup,
                              Stream stream) {
  return launch_warp_per_row(device, TokenMetadataKernel<typename Api::Gpu>{setup}, setup.tokens,
                             stream);
}

}  // namespace latentkv::detail::gpu
