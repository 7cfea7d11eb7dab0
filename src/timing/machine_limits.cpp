#include "timing/machine_limits.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace latentkv::benchmark {
namespace {

using F32x4 = float __attribute__((vector_size(16)));
using F32x8 = float __attribute__((vector_size(32)));
using F32x16 = float __attribute__((vector_size(64)));
using U64x2 = std::uint64_t __attribute__((vector_size(16)));
using U64x4 = std::uint64_t __attribute__((vector_size(32)));

// Read and written at run time, so that the compiler can neither fold nor drop the loops.
volatile float operand = 1e-3F;
volatile float result = 0;

/// `Accumulators` must be enough to hide the FMA latency on every pipe. This file is built with
/// -ffp-contract=fast.
template <class Vector, int Accumulators>
[[gnu::always_inline]] inline double fma_loop() {
  constexpr int kIterations = 500'000;
  const Vector factor = Vector{} + operand;
  Vector accs[Accumulators];
#pragma GCC unroll 24
  for (Vector& acc : accs) {
    acc = Vector{} + operand;
  }
  for (int iteration = 0; iteration < kIterations; ++iteration) {
#pragma GCC unroll 24
    for (Vector& acc : accs) {
      acc = acc * factor + factor;
    }
  }
  Vector total{};
#pragma GCC unroll 24
  for (const Vector& acc : accs) {
    total += acc;
  }
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  for (int lane = 0; lane < kLanes; ++lane) {
    result = total[lane];
  }
  return 2.0 * kIterations * Accumulators * kLanes;
}

/// Several streams with prefetches keep more misses in flight than one plain loop does. `Vector`
/// must fit a register: a wider one goes through the stack, which is slower than memory.
template <class Vector>
[[gnu::always_inline]] inline std::uint64_t read_loop(std::span<const std::uint64_t> words) {
  constexpr std::size_t kStreams = 4;
  constexpr std::size_t kLineWords = 8;
  constexpr std::size_t kVectorWords = sizeof(Vector) / sizeof(std::uint64_t);
  constexpr std::size_t kPrefetchWords = 32 * kLineWords;
  const std::size_t stream_words = words.size() / kStreams / kLineWords * kLineWords;
  Vector acc{};
  for (std::size_t index = 0; index < stream_words; index += kLineWords) {
    const std::size_t ahead = std::min(index + kPrefetchWords, stream_words - 1);
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(&words[stream * stream_words + ahead]);
#pragma GCC unroll 4
      for (std::size_t word = 0; word < kLineWords; word += kVectorWords) {
        Vector loaded;
        std::memcpy(&loaded, &words[stream * stream_words + index + word], sizeof(loaded));
        acc ^= loaded;
      }
    }
  }
  std::uint64_t all = 0;
  for (std::size_t word = 0; word < kVectorWords; ++word) {
    all ^= acc[word];
  }
  for (const std::uint64_t word : words.subspan(kStreams * stream_words)) {
    all ^= word;
  }
  return all;
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] double fma_loop_avx512() {
  return fma_loop<F32x16, 12>();
}
[[gnu::target("avx2,fma")]] double fma_loop_avx2() {
  return fma_loop<F32x8, 12>();
}
[[gnu::target("avx2")]] std::uint64_t read_loop_avx2(std::span<const std::uint64_t> words) {
  return read_loop<U64x4>(words);
}
#endif

}  // namespace

double run_fma_loop() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return fma_loop_avx512();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return fma_loop_avx2();
  return fma_loop<F32x4, 14>();
#else
  return fma_loop<F32x4, 24>();
#endif
}

std::uint64_t read_memory(std::span<const std::uint64_t> words) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return read_loop_avx2(words);
#endif
  return read_loop<U64x2>(words);
}

}  // namespace latentkv::benchmark
