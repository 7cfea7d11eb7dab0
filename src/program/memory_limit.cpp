#include "program/memory_limit.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>
#include <string_view>

#include "program/messages.hpp"
#include "program/output.hpp"

namespace latentkv::cli {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
constexpr double kKibibyte = 1024;

/// The number after `label` on a line of the file; with an empty label, the file's first number.
std::optional<double> read_number(const std::string& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(label)) continue;
    std::istringstream rest(line.substr(label.size()));
    double number = 0;
    if (rest >> number) return number;
  }
  return std::nullopt;
}

/// The file names of one version of Linux's control groups (cgroups).
struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* resident;  ///< The key in memory.stat for memory that cannot be reclaimed.
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "total_rss "};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "/memory.max", "anon "};

/// The minimum of limit minus usage, in bytes, over `group` and its ancestors.
double available_in_cgroup(const std::string& root, const CgroupFiles& files, std::string group) {
  double available = kUnlimited;
  while (true) {
    const std::string folder = concat(root, files.mount, group);
    const double limit = read_number(folder + files.limit).value_or(kUnlimited);
    available = std::min(available,
                         limit - read_number(folder + "/memory.stat", files.resident).value_or(0));
    const std::size_t parent_end = group.rfind('/');
    if (parent_end == std::string::npos) return available;
    group.resize(parent_end);
  }
}

double available_in_cgroups(const std::string& root) {
  double available = kUnlimited;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 lists no controllers.
  for (std::string line; std::getline(groups, line);) {
    std::istringstream fields(line);
    std::string number;
    std::string controllers;
    std::string path;
    std::getline(fields, number, ':');
    std::getline(fields, controllers, ':');
    std::getline(fields, path);
    if (controllers.empty())
      available = std::min(available, available_in_cgroup(root, kVersion2, path));
    if (controllers.find("memory") != std::string::npos) {
      available = std::min(available, available_in_cgroup(root, kVersion1, path));
    }
  }
  return available;
}

double available_address_space(const std::string& root) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  const double used = kKibibyte * read_number(root + "/proc/self/status", "VmSize:").value_or(0);
  return static_cast<double>(limit.rlim_cur) - used;
}

}  // namespace

std::optional<double> available_memory(const std::string& root) {
  const double in_system =
      kKibibyte * read_number(root + "/proc/meminfo", "MemAvailable:").value_or(kUnlimited);
  const double available =
      std::min({in_system, available_in_cgroups(root), available_address_space(root)});
  if (available == kUnlimited) return std::nullopt;
  return std::max(available, 0.0);
}

Status check_memory(const std::vector<MemoryNeed>& needs) {
  double total = 0;
  std::string parts;
  for (const MemoryNeed& need : needs) {
    if (need.bytes == 0) continue;
    total += need.bytes;
    parts += concat(parts.empty() ? "" : ", ", need.purpose, " ", format_bytes(need.bytes));
  }
  const std::optional<double> available = available_memory();
  if (!available || total <= *available) return {};
  return {StatusCode::out_of_memory,
          concat("this request needs ", format_bytes(total), " of memory (", parts, "), but ",
                 format_bytes(*available), " is available")};
}

}  // namespace latentkv::cli
