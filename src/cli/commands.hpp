// The subcommands of `latentkv`. Each has its own source file.
#pragma once

#include "program/command_line.hpp"

namespace latentkv::cli {

void add_inspect_command(Command& program);
void add_bench_command(Command& program);
void add_selftest_command(Command& program);

}  // namespace latentkv::cli
