// The SIMT kernel as an entry of a kernel list. It supports everything, so it comes last.
#pragma once

#include "gpu/attention/kernel_list.hpp"
#include "gpu/attention/simt_kernel.hpp"

namespace latentkv::detail::gpu {

struct SimtLauncher {
  static bool supports(const KernelRequest& /*request*/) { return true; }

  template <class Api>
  static Result<MainKernel> make(const Device<Api>& device, const KernelRequest& /*request*/) {
    using Kernel = SimtKernel<typename Api::Gpu>;
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    LATENTKV_ASSIGN(const int blocks, device.template prepare<Kernel>(kBytes, kBytes));
    return MainKernel{
        "plain-f32", blocks, Kernel::kRows, Kernel::kKeys,
        [device](const AttentionParams& params, const Schedule& schedule, Stream stream) {
          return device.launch(Kernel{params, schedule}, schedule.blocks, kBytes, stream);
        }};
  }
};

}  // namespace latentkv::detail::gpu
