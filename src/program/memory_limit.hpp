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

/// The bytes that the process can still take: the least of the system's available memory, its
/// control groups' limits and its address-space limit. Nothing where none of them is known.
/// `root` stands before "/proc" and "/sys".
std::optional<double> available_memory(const std::string& root = "");

/// Fails with each need, their sum and what is available, if the sum is more than that.
Status check_memory(const std::vector<MemoryNeed>& needs);

}  // namespace latentkv::cli
