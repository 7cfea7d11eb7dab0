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

/// The file names of one version of control groups.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* resident;  ///< In memory.stat: what the group holds and cannot drop.
};

constexpr GroupFiles kVersion1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "total_rss "};
constexpr GroupFiles kVersion2{"/sys/fs/cgroup", "/memory.max", "anon "};

/// The least room in `group` and in the groups above it.
double room_in_group(const std::string& root, const GroupFiles& files, std::string group) {
  double room = kUnlimited;
  while (true) {
    const std::string folder = concat(root, files.mount, group);
    const double limit = read_number(folder + files.limit).value_or(kUnlimited);
    room = std::min(room, limit - read_number(folder + "/memory.stat", files.resident).value_or(0));
    const std::size_t parent_end = group.rfind('/');
    if (parent_end == std::string::npos) return room;
    group.resize(parent_end);
  }
}

double room_in_groups(const std::string& root) {
  double room = kUnlimited;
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
    if (controllers.empty()) room = std::min(room, room_in_group(root, kVersion2, path));
    if (controllers.find("memory") != std::string::npos) {
      room = std::min(room, room_in_group(root, kVersion1, path));
    }
  }
  return room;
}

double room_in_address_space(const std::string& root) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  const double used = kKibibyte * read_number(root + "/proc/self/status", "VmSize:").value_or(0);
  return static_cast<double>(limit.rlim_cur) - used;
}

}  // namespace

std::optional<double> available_memory(const std::string& root) {
  const double in_system =
      kKibibyte * read_number(root + "/proc/meminfo", "MemAvailable:").value_or(kUnlimited);
  const double room = std::min({in_system, room_in_groups(root), room_in_address_space(root)});
  if (room == kUnlimited) return std::nullopt;
  return std::max(room, 0.0);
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
