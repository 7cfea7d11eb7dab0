// The attention kernels of NVIDIA GPUs, in order of preference. Each is compiled by a file in
// instantiations/. `Gpu` is a parameter so that the tests' emulator runs this same list.
#pragma once

#include "gpu/attention/mma_launcher.hpp"
#include "gpu/attention/simt_launcher.hpp"
#include "sm90/launchers.hpp"

namespace latentkv::detail::gpu {

/// Each tiling costs compile time for two types and every architecture.
template <class Gpu>
struct CudaTilings {
  // clang-format off
  //                                            rows  warp rows  slices  keys  stages
  using Latent256Rows32 = Tiling<Gpu, Latent256,  32,        32,      4,   16,      4>;
  using Latent512Rows16 = Tiling<Gpu, Latent512,  16,        16,      4,   16,      4>;
  using Latent512Rows32 = Tiling<Gpu, Latent512,  32,        32,      4,   16,      4>;
  using Latent512Rows64 = Tiling<Gpu, Latent512,  64,        32,      4,   32,      3>;
  using HeadDim128Rows16  = Tiling<Gpu, HeadDim128,   16,        16,      4,   16,      4>;
  using HeadDim128Rows128 = Tiling<Gpu, HeadDim128,  128,        32,      2,   32,      2>;
  using HeadDim256Rows32  = Tiling<Gpu, HeadDim256,   32,        32,      4,   16,      4>;
  // clang-format on

  // The fallbacks of Hopper's kernels, on those kernels' Q tiles.
  using Latent512Rows16Of64 = SubTiled<Latent512Rows16, 64>;
  using Latent512Rows32Of64 = SubTiled<Latent512Rows32, 64>;
  using HeadDim256Rows32Of128 = SubTiled<HeadDim256Rows32, 128>;
};

/// The kernels of every chip from sm_80 on, after `First`. Narrow widths come before wide ones, and
/// within a width many rows before few. Latent512Rows64 does not fit chips with 99 KiB.
template <class Tilings, class... First>
using Sm80KernelsAfter =
    KernelList<First..., MmaLauncher<typename Tilings::Latent256Rows32>,
               MmaLauncher<typename Tilings::Latent512Rows64, /*AboveRows=*/32>,
               MmaLauncher<typename Tilings::Latent512Rows32, /*AboveRows=*/16>,
               MmaLauncher<typename Tilings::Latent512Rows16>,
               MmaLauncher<typename Tilings::HeadDim128Rows128, /*AboveRows=*/16>,
               MmaLauncher<typename Tilings::HeadDim128Rows16>,
               MmaLauncher<typename Tilings::HeadDim256Rows32>, SimtLauncher>;

/// The list of a build without sm90/.
template <class Gpu>
using Sm80Kernels = Sm80KernelsAfter<CudaTilings<Gpu>>;

/// The whole list. Hopper's kernels take only plans on a chip that `uses_wgmma`. One appears
/// once for each fallback, which is the MMA kernel that the plan would otherwise get.
template <class Gpu, class Tilings = CudaTilings<Gpu>>
using CudaKernels = Sm80KernelsAfter<
    Tilings,
    sm90::AbsorbedLauncher<MmaLauncher<typename Tilings::Latent512Rows64, /*AboveRows=*/32>>,
    sm90::AbsorbedLauncher<MmaLauncher<typename Tilings::Latent512Rows32Of64, /*AboveRows=*/16>>,
    sm90::AbsorbedLauncher<MmaLauncher<typename Tilings::Latent512Rows16Of64>>,
    sm90::PrefillLauncher<sm90::Prefill128, MmaLauncher<typename Tilings::HeadDim128Rows128>>,
    sm90::PrefillLauncher<sm90::Prefill192, MmaLauncher<typename Tilings::HeadDim128Rows128>>,
    sm90::PrefillLauncher<sm90::Prefill192, MmaLauncher<typename Tilings::HeadDim256Rows32Of128>>,
    sm90::PrefillLauncher<sm90::Prefill256, MmaLauncher<typename Tilings::HeadDim256Rows32Of128>>>;

}  // namespace latentkv::detail::gpu
