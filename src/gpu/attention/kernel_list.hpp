// How a plan chooses its main attention kernel: the first in its vendor's list that supports it.
//
// The lists are in cuda/kernels.hpp and hip/kernels.hpp. Each entry is a launcher, a class with
//
//   static bool supports(const KernelRequest&);
//   template <class Api>
//   static Result<MainKernel> make(const Device<Api>&, const KernelRequest&);
#pragma once

#include <functional>
#include <string>

#include "gpu/attention/schedule.hpp"
#include "gpu/device.hpp"

namespace latentkv::detail::gpu {

/// All that the choice of a kernel may depend on.
struct KernelRequest {
  const DeviceProperties& chip;
  const AttentionShape& shape;
  const PlanOptions& options;
};

/// The main attention kernel of a plan, prepared for one chip.
struct MainKernel {
  std::string name;
  int blocks;     ///< The grid size: as many blocks as the chip runs at once.
  int tile_rows;  ///< Query rows in a Q tile.
  int tile_keys;  ///< Keys in a key tile.
  std::function<Status(const AttentionParams&, const Schedule&, Stream)> launch;
  /// The query tokens that a block group may span. Under a causal mask a group's first blocks idle
  /// while its last ones finish their longer key ranges.
  int max_group_tokens = 64;
  DType query_type = DType::f32;  ///< To which it rounds f32 queries.
};

/// Launchers in order of preference.
template <class... Launchers>
struct KernelList {};

template <class Api, class First, class... Others>
Result<MainKernel> make_main_kernel(const Device<Api>& device, const KernelRequest& request,
                                    KernelList<First, Others...> /*list*/) {
  if (First::supports(request)) return First::make(device, request);
  if constexpr (sizeof...(Others) > 0) {
    return make_main_kernel(device, request, KernelList<Others...>{});
  } else {
    return unsupported("no kernel for ", request.chip.architecture, " supports this plan");
  }
}

}  // namespace latentkv::detail::gpu
