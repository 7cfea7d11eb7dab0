// Which kernels an NVIDIA chip may run, and the user's choice among them. This is plain C++, so the
// tests' emulator makes the same choice.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/device.hpp"

namespace latentkv::detail::gpu {

/// The default comes first. `has_sm90` says whether the build holds the kernels of cuda/sm90.
inline Result<std::vector<std::string>> instruction_sets_of(const DeviceProperties& chip,
                                                            bool has_sm90) {
  constexpr int kMinComputeCapability = 80;
  const std::string& name = chip.architecture;
  if (std::atoi(name.c_str() + name.find('_') + 1) < kMinComputeCapability) {
    return unsupported("the cuda device is an ", name, ", expected sm_", kMinComputeCapability,
                       " or later");
  }
  std::vector<std::string> sets = {"mma"};
  // Later chips do not have wgmma.
  if (has_sm90 && name == "sm_90") sets.emplace_back("wgmma");
  return sets;
}

/// Returns `chip` with `uses_wgmma` set as `wanted` says or, if that is empty, LATENTKV_CUDA_ISA.
inline Result<DeviceProperties> choose_instruction_set(DeviceProperties chip, bool has_sm90,
                                                       std::string_view wanted) {
  constexpr const char* kVariable = "LATENTKV_CUDA_ISA";
  LATENTKV_ASSIGN(const std::vector<std::string> sets, instruction_sets_of(chip, has_sm90));
  std::string_view source = "instruction_set";
  if (const char* forced = std::getenv(kVariable); forced != nullptr && wanted.empty()) {
    source = kVariable;
    wanted = forced;
  }
  if (wanted.empty()) wanted = sets.front();
  chip.uses_wgmma = wanted == "wgmma";
  std::string available;
  for (const std::string& set : sets) {
    if (set == wanted) return chip;
    available += concat(available.empty() ? "" : ", ", set);
  }
  if (!chip.uses_wgmma) {
    return unsupported(source, " is '", wanted, "', expected one that this GPU runs: ", available);
  }
  if (chip.architecture != "sm_90") {
    return unsupported(source, " is 'wgmma', which needs an sm_90, but the device is an ",
                       chip.architecture);
  }
  return unsupported(source, " is 'wgmma', but this build lacks those kernels: add 90 to ",
                     "LATENTKV_CUDA_ARCHITECTURES");
}

}  // namespace latentkv::detail::gpu
