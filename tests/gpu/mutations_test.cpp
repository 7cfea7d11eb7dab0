// The checks can fail: each of these faults in the attention kernels is caught.
#include <algorithm>
#include <set>
#include <vector>

#include "gpu/problems.hpp"

namespace latentkv::testing {
namespace {

using emulator::ScopedSettings;
using emulator::Site;

/// Together these reach every barrier: with direct and with converted rows, with queries in
/// several rounds, in the SIMT kernel, with several KV splits to a block, and in a batch-invariant
/// plan's merge.
std::vector<ProblemSpec> problems() {
  ProblemSpec direct = bf16_problem(latents(32, 64, 16), {{1, 100}, {1, 20, 1}});
  ProblemSpec converted = direct;
  converted.format = CacheFormat::fp8;
  ProblemSpec plain = direct;
  plain.format = CacheFormat::f32;
  ProblemSpec crowded = bf16_problem(latents(1, 8, 0), {});
  for (int id = 0; id < 70; ++id) {  // For more than one warp of the schedule.
    crowded.sequences.push_back({id % 23 == 0 ? 1 : 0, 2, id});
  }
  ProblemSpec with_empty = bf16_problem(latents(16, 72, 0), {});
  for (int id = 0; id < 14; ++id) {  // A split without keys skips the main loop's barriers.
    with_empty.sequences.push_back({1, id % 2 == 0 ? 9 : 0, id});
  }
  ProblemSpec invariant = bf16_problem(latents(16, 16, 0), {{1, 20}});
  invariant.batch_invariant = true;
  return {direct, converted, plain, crowded, with_empty, invariant};
}

/// The order of warps is shuffled again on each try, and a race needs an unlucky one.
bool is_caught(const BackendPtr& backend, const ProblemSpec& spec,
               const emulator::Settings& fault) {
  constexpr int kTries = 8;
  const ScopedSettings scoped(fault);
  for (int attempt = 0; attempt < kTries; ++attempt) {
    if (!check_on(backend, spec).ok()) return true;
  }
  return false;
}

TEST_CASE("removing any one barrier or copy wait is caught") {
  for (const Arch arch : emulator::kArchs) {
    const BackendPtr backend = emulated(arch);
    std::set<Site> all;
    std::set<Site> caught;
    std::size_t waits = 0;
    for (const ProblemSpec& spec : problems()) {
      const ScopedSettings baseline;
      must(check_on(backend, spec));
      std::set<Site> sites = emulator::counts().barriers;
      waits += emulator::counts().copy_waits.size();
      sites.merge(emulator::counts().copy_waits);
      for (const Site site : sites) {
        all.insert(site);
        if (!caught.contains(site) && is_caught(backend, spec, {.removed = site}))
          caught.insert(site);
      }
    }
    CHECK(all.size() >= 15);
    CHECK((waits > 0) == (arch == Arch::nvidia));
    for (const Site site : all) {
      INFO(backend->name() << " without " << site.text());
      CHECK(caught.contains(site));
    }
  }
}

TEST_CASE("swapping two lanes of the MMA results is caught") {
  for (const Arch arch : emulator::kArchs) {
    for (const std::pair<int, int>& lanes : {std::pair(0, 1), {2, 18}, {27, 31}}) {
      CHECK(is_caught(emulated(arch), problems().front(), {.swapped_lanes = lanes}));
    }
  }
}

}  // namespace
}  // namespace latentkv::testing
