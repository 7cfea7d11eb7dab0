// Microbenchmarks for the CPU's peak FMA rate and memory bandwidth, to compare a kernel with.
#pragma once

#include <cstdint>
#include <span>

namespace latentkv::benchmark {

/// Runs independent f32 FMAs on the widest vectors this CPU has, for about a millisecond on the
/// calling thread. Returns the number of floating-point operations done.
double run_fma_loop();

/// Reads all of `words` on the calling thread as fast as possible. Returns their XOR.
std::uint64_t read_memory(std::span<const std::uint64_t> words);

}  // namespace latentkv::benchmark
