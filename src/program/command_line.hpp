// Declares and parses a program's options. This header hides CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "latentkv/cache/format.hpp"
#include "latentkv/core/status.hpp"

namespace latentkv::cli {

inline constexpr int kExitBadInput = 1;
inline constexpr int kExitBadUsage = 2;

/// A program or one of its subcommands.
///
/// A `name` is an option ("--threads") or, without dashes, a positional argument ("PATH"). Each
/// `target` must outlive `run`; its value when declared is the default, which --help shows unless
/// it is empty or outside the option's range.
class Command {
 public:
  Command(const std::string& name, const std::string& description);
  ~Command();
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;

  /// A program with subcommands needs one of them. The subcommand lives as long as its parent.
  Command& add_subcommand(const std::string& name, const std::string& description);

  void add_flag(const std::string& name, bool& target, const std::string& help);
  void add_int(const std::string& name, int& target, int min, int max, const std::string& help);
  void add_int(const std::string& name, std::int64_t& target, std::int64_t min, std::int64_t max,
               const std::string& help);
  void add_double(const std::string& name, double& target, double min, double max,
                  const std::string& help);
  /// A byte count such as 4096, 512MiB or 1.5GB.
  void add_bytes(const std::string& name, std::int64_t& target, const std::string& help);
  void add_string(const std::string& name, std::string& target, const std::string& help);
  void add_choice(const std::string& name, std::string& target,
                  const std::vector<std::string>& choices, const std::string& help);
  void add_cache_format(const std::string& name, CacheFormat& target, const std::string& help);
  void add_cache_format(const std::string& name, std::optional<CacheFormat>& target,
                        const std::string& help);
  /// Integers separated by commas: --ids 1,2,3.
  void add_int_list(const std::string& name, std::vector<int>& target, int min, int max,
                    const std::string& help);
  /// Adds "--set KEY=VALUE", which may be repeated, for `load_config`'s overrides.
  void add_overrides(std::vector<std::string>& target);
  void add_version(const std::string& version);

  // These calls take the names of options that are already declared.
  void require(const std::string& name);
  void exclude(const std::string& name, const std::string& other);
  void need(const std::string& name, const std::string& other);
  /// Whether the user gave the option. For use in the action.
  bool was_given(const std::string& name) const;

  /// What the command does once its options are parsed.
  void set_action(std::function<Status()> action);

  /// Parses, runs the chosen action, and returns the exit code. Bad usage, a failed action, an
  /// allocation that fails and output that cannot be written each print one line on standard error.
  int run(int argc, const char* const* argv);

 private:
  struct Parser;
  explicit Command(std::unique_ptr<Parser> parser);

  std::unique_ptr<Parser> parser_;
};

}  // namespace latentkv::cli
