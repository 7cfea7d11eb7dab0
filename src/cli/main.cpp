#include "commands.hpp"
#include "program/command_line.hpp"

int main(int argc, char** argv) {
  latentkv::cli::Command program("latentkv", "Tools for Multi-head Latent Attention");
  program.add_version("latentkv " LATENTKV_VERSION);
  latentkv::cli::add_inspect_command(program);
  latentkv::cli::add_bench_command(program);
  latentkv::cli::add_selftest_command(program);
  return program.run(argc, argv);
}
