// Backend::transform_rows on a GPU: a warp for each row.
#pragma once

#include <cstdint>

#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/attention/check_operations.hpp"
#include "latentkv/detail/kernels/transformed_row.hpp"

namespace latentkv::detail::gpu {

template <class Gpu>
struct TransformKernel {
  static constexpr int kThreads = kRowThreads;

  TransformArgs args;

  constexpr std::int64_t rows() const { return std::int64_t{args.tokens} * args.heads; }

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    for (std::int64_t row = warp.first_row; row < rows(); row += warp.row_step) {
      const std::int64_t token = row / args.heads;
      const auto head = static_cast<int>(row % args.heads);
      if (cos_sin_row(args.rotation, token) < 0) continue;
      const TransformedRow values(warp, args, token, head);
      values.store(warp, args.output.dtype, args.output.at(token, head));
    }
  }
};

template <class Api>
Status check_accessible(const Device<Api>& device, const RowNorm& norm, const Rotation& rotation) {
  return device.check_accessible({{"norm.weight", norm.weight.data},
                                  {"norm.bias", norm.bias.data},
                                  {"rotation.cos_sin", rotation.cos_sin.data},
                                  {"rotation.positions", address_of(rotation.positions)}});
}

template <class Api>
Status transform_rows(const Device<Api>& device, const TransformArgs& args, Stream stream) {
  LATENTKV_TRY(check_transform(args));
  if (args.tokens == 0) return {};
  LATENTKV_TRY(check_accessible(device, args.norm, args.rotation));
  LATENTKV_TRY(device.check_accessible({{"input", args.input.data},
                                        {"output", args.output.data},
                                        {"token_scales", address_of(args.token_scales)},
                                        {"gate", args.gate.data}}));
  const TransformKernel<typename Api::Gpu> kernel{args};
  return launch_warp_per_row(device, kernel, kernel.rows(), stream);
}

}  // namespace latentkv::detail::gpu
