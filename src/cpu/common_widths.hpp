// The widths that the prebuilt library has specialised kernels for.
#pragma once

#include "latentkv/kernels/cpu_templates.hpp"

namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <template <class...> class Backend = SimdBackend>
BackendPtr make_backend_for_common_widths(const Executor& executor) {
#ifdef LATENTKV_RUNTIME_WIDTHS_ONLY
  return BackendPtr(new Backend<>(executor));
#else
  return BackendPtr(new Backend<KernelWidths<512, 64, 512>,  // DeepSeek, Kimi, GLM
                                KernelWidths<512, 0, 512>,   // A latent of 512 without rope
                                KernelWidths<256, 64, 256>,  // Mistral Small 4
                                KernelWidths<256, 32, 256>,  // MiniCPM3
                                KernelWidths<128, 64, 128>   // Expanded prefill
                                >(executor));
#endif
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
