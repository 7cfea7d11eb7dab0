// The attention kernels of AMD GPUs, in order of preference. Each is compiled by a file in
// instantiations/. `Gpu` is a parameter so that the tests' emulator runs this same list.
#pragma once

#include "gpu/attention/mma_launcher.hpp"
#include "gpu/attention/simt_launcher.hpp"

namespace latentkv::detail::gpu {

/// Each tiling costs compile time for two types and every architecture.
template <class Gpu, Arch = Gpu::kArch>
struct HipTilings;

// clang-format off
template <class Gpu>
struct HipTilings<Gpu, Arch::cdna> {
  //                                              rows  warp rows  slices  keys  stages
  using Latent256AnyRows  = Tiling<Gpu, Latent256,  32,        32,      4,   16,      1>;
  using Latent512FewRows  = Tiling<Gpu, Latent512,  16,        16,      4,   16,      1>;
  using Latent512ManyRows = Tiling<Gpu, Latent512,  64,        32,      4,   16,      1>;
  using HeadDim128FewRows   = Tiling<Gpu, HeadDim128,   16,        16,      4,   16,      1>;
  using HeadDim128ManyRows  = Tiling<Gpu, HeadDim128,  128,        64,      2,   16,      1>;
  using HeadDim256AnyRows   = Tiling<Gpu, HeadDim256,   32,        32,      4,   16,      1>;
};

/// RDNA3's operands take twice the registers, so a warp has 16 rows.
template <class Gpu>
struct HipTilings<Gpu, Arch::rdna3> {
  using Latent256AnyRows  = Tiling<Gpu, Latent256,  32,        16,      4,   16,      1>;
  using Latent512FewRows  = Tiling<Gpu, Latent512,  16,        16,      4,   16,      1>;
  using Latent512ManyRows = Tiling<Gpu, Latent512,  32,        16,      4,   16,      1>;
  using HeadDim128FewRows   = Tiling<Gpu, HeadDim128,   16,        16,      4,   16,      1>;
  using HeadDim128ManyRows  = Tiling<Gpu, HeadDim128,   64,        16,      2,   16,      1>;
  using HeadDim256AnyRows   = Tiling<Gpu, HeadDim256,   32,        16,      4,   16,      1>;
};
// clang-format on

/// RDNA4 has RDNA3's warp size and accumulators.
template <class Gpu>
struct HipTilings<Gpu, Arch::rdna4> : HipTilings<Gpu, Arch::rdna3> {};

/// Narrow widths come before wide ones, and within a width many rows before few.
template <class Gpu, Arch = Gpu::kArch>
struct HipKernelList {
  using Tilings = HipTilings<Gpu>;
  using Type = KernelList<MmaLauncher<typename Tilings::Latent256AnyRows>,
                          MmaLauncher<typename Tilings::Latent512ManyRows, /*AboveRows=*/16>,
                          MmaLauncher<typename Tilings::Latent512FewRows>,
                          MmaLauncher<typename Tilings::HeadDim128ManyRows, /*AboveRows=*/16>,
                          MmaLauncher<typename Tilings::HeadDim128FewRows>,
                          MmaLauncher<typename Tilings::HeadDim256AnyRows>, SimtLauncher>;
};

template <class Gpu>
struct HipKernelList<Gpu, Arch::generic> {
  using Type = KernelList<SimtLauncher>;
};

template <class Gpu>
using HipKernels = typename HipKernelList<Gpu>::Type;

}  // namespace latentkv::detail::gpu
