// Runs a built program, as a user does.
#pragma once

#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "io/files.hpp"

namespace latentkv::testing {

struct Run {
  int exit_code;
  std::string out;
  std::string err;
};

/// `path` as one word of a shell command.
inline std::string shell_word(std::string_view path) {
  return concat("'", path, "'");
}

/// `arguments` is read by the shell.
inline Run run_program(std::string_view program, std::string_view arguments) {
  const ScratchFolder streams;
  const std::string command =
      concat(shell_word(program), " ", arguments, " >", shell_word(streams.path("out")), " 2>",
             shell_word(streams.path("err")));
  const int status = std::system(command.c_str());
  REQUIRE(WIFEXITED(status));
  return {WEXITSTATUS(status), read_file(streams.path("out")), read_file(streams.path("err"))};
}

/// The JSON object that a successful run printed.
inline ConfigKeys json_of(const Run& run) {
  INFO(run.err);
  REQUIRE(run.exit_code == 0);
  return parse_json(run.out);
}

inline void check_has(const std::string& text, std::initializer_list<std::string_view> words) {
  for (const std::string_view word : words) {
    INFO("looking for '" << word << "' in:\n" << text);
    CHECK(text.find(word) != std::string::npos);
  }
}

/// Checks for an exit code and for one line on standard error that holds each of `words`.
inline void check_fails(const Run& run, int exit_code,
                        std::initializer_list<std::string_view> words) {
  CHECK(run.exit_code == exit_code);
  CHECK(std::count(run.err.begin(), run.err.end(), '\n') == 1);
  check_has(run.err, words);
}

}  // namespace latentkv::testing
