#include <latentkv/io/config_file.hpp>

#include "decode_step.hpp"

latentkv::Status run(const char* config_path) {
  LATENTKV_ASSIGN(const auto file, latentkv::load_config(config_path));
  LATENTKV_ASSIGN(const auto backend, latentkv::cpu_backend());
  return decode_step(backend, file.arch.attentions()[0].shape());
}

int main(int argc, char** argv) {
  return argc == 2 ? exit_code(run(argv[1])) : 2;
}
