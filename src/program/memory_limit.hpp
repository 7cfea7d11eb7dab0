// Refuses a request that would exhaust memory, before any of that memory is touched.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "latentkv/core/status.hpp"

namespace latentkv::cli {

struct MemoryNeed {
  std::string purpose;
  double bytes;
};

/// The bytes that the process can still allocate: the minimum that the system's available memory,
/// the cgroups' limits and the address-space limit allow. Returns nothing if none of them is known.
/// `root` is prepended to "/proc" and "/sys", for tests.
std::optional<double> available_memory(const std::string& root = "");

/// Fails if the needs add up to more than is available. The message lists each of them.
Status check_memory(const std::vector<MemoryNeed>& needs);

}  // namespace latentkv::cli
