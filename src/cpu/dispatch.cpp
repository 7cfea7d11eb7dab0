// Choosing an instruction set and a thread pool at run time.
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef LATENTKV_BUILD_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "instruction_sets.hpp"
#include "latentkv/cpu.hpp"
#ifdef _OPENMP
#include "openmp_executor.hpp"
#endif

namespace latentkv {
namespace {

constexpr const char* kInstructionSetVariable = "LATENTKV_CPU_ISA";

struct InstructionSet {
  std::string_view name;
  BackendPtr (*make_backend)(const Executor&);
};

#ifdef __x86_64__
/// Not every compiler's __builtin_cpu_supports knows F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// The builtins also check that the operating system saves the wide registers.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

[[maybe_unused]] bool has_avx512vnni() {
  return has_avx512() && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef LATENTKV_BUILD_AMX
/// The number of the tile registers' part of a thread's saved state.
constexpr int kTileDataComponent = 18;

bool has_amx() {
  constexpr unsigned kAmxBits = 1U << 22 | 1U << 24 | 1U << 25;  // BF16, TILE and INT8.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (!has_avx512vnni() || __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0 ||
      (edx & kAmxBits) != kAmxBits) {
    return false;
  }
  // XCR0 lists the components that the operating system saves.
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return ((eax >> kTileDataComponent) & 1) != 0;
}
#endif

/// The sets that this build has and this CPU runs, fastest first.
std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef LATENTKV_BUILD_AMX
  if (has_amx()) sets.push_back({"amx", detail::make_amx_backend});
#endif
#ifdef LATENTKV_BUILD_AVX512VNNI
  if (has_avx512vnni()) sets.push_back({"avx512vnni", detail::make_avx512vnni_backend});
#endif
#ifdef LATENTKV_BUILD_AVX512
  if (has_avx512()) sets.push_back({"avx512", detail::make_avx512_backend});
#endif
#ifdef LATENTKV_BUILD_AVX2
  if (has_avx2()) {
    sets.push_back({"avx2", detail::make_avx2_backend});
    // AMD's family 17h, Zen to Zen 2, runs `vpmaddwd` on one pipe and FMAs on two.
    const bool has_slow_int16 = __builtin_cpu_is("amdfam17h");
    sets.insert(has_slow_int16 ? sets.end() - 1 : sets.end(),
                {"avx2f32", detail::make_avx2f32_backend});
  }
#endif
#ifdef LATENTKV_BUILD_NEON
  sets.push_back({"neon", detail::make_neon_backend});
#endif
#ifdef LATENTKV_BUILD_PORTABLE
  sets.push_back({"portable", detail::make_portable_backend});
#endif
  return sets;
}

Result<Executor> choose_executor(const CpuOptions& options) {
  if (options.executor.run != nullptr) {
    LATENTKV_TRY(detail::check_range("executor.workers", options.executor.workers, 1, kMaxWorkers));
    return options.executor;
  }
  LATENTKV_TRY(detail::check_range("threads", options.threads, 0, kMaxWorkers));
#ifdef _OPENMP
  return detail::openmp_executor(options.threads);
#else
  if (options.threads <= 1) return Executor{};
  return detail::unsupported("threads is ", options.threads,
                             ", expected 0 or 1: this build has no ",
                             "OpenMP; pass an executor to use more");
#endif
}

}  // namespace

#ifdef LATENTKV_BUILD_AMX
bool detail::request_amx_permission() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  return syscall(SYS_arch_prctl, kRequestPermission, long{kTileDataComponent}) == 0;
}
#endif

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : detect_instruction_sets()) {
    names.emplace_back(set.name);
  }
  return names;
}

Result<BackendPtr> cpu_backend(const CpuOptions& options) {
  LATENTKV_ASSIGN(const Executor executor, choose_executor(options));
  std::string_view source = "instruction_set";
  std::string_view wanted = options.instruction_set;
  if (const char* forced = std::getenv(kInstructionSetVariable);
      forced != nullptr && wanted.empty()) {
    source = kInstructionSetVariable;
    wanted = forced;
  }
  std::string available;
  for (const InstructionSet& set : detect_instruction_sets()) {
    if (wanted.empty() || wanted == set.name) return set.make_backend(executor);
    available += detail::concat(available.empty() ? "" : ", ", set.name);
  }
  if (available.empty()) {
    return detail::unsupported("this CPU runs none of the kernels in this build: configure it ",
                               "without LATENTKV_NATIVE_ISA_ONLY");
  }
  return detail::unsupported(source, " is '", wanted,
                             "', expected one that this CPU runs: ", available);
}

}  // namespace latentkv
