#include <latentkv/kernels/cpu_templates.hpp>

#include "decode_step.hpp"

latentkv::Status run() {
  using namespace latentkv;
  LATENTKV_ASSIGN(const auto shape, AttentionShape::absorbed(12, 40, 8, 0.2));
  return decode_step(instantiate_cpu_backend<KernelWidths<40, 8, 40>>(), shape);
}

int main() {
  return exit_code(run());
}
