// Every wait, barrier and fence of Hopper's kernels is needed, and the emulator notices its
// removal.
#include <set>
#include <string_view>
#include <vector>

#include "gpu/hopper_problems.hpp"

namespace latentkv::testing {
namespace {

using emulator::ScopedSettings;
using emulator::Site;

/// One block takes two splits, the first long enough to go round the pipeline.
std::vector<ProblemSpec> hopper_problems() {
  const ProblemSpec absorbed = bf16_problem(latents(2), {{1, 260}, {1, 70, 1}});
  ProblemSpec fp8 = absorbed;
  fp8.format = CacheFormat::fp8_block;
  return {absorbed, fp8, bf16_problem(expanded_heads(1), {{66, 400}, {2, 130, 1}})};
}

/// The order of warps is shuffled again on each try.
bool is_caught(const ProblemSpec& spec, Site site) {
  constexpr int kTries = 8;
  const BackendPtr backend = hopper(1);
  const ScopedSettings scoped({.removed = site});
  for (int attempt = 0; attempt < kTries; ++attempt) {
    if (!check_on(backend, spec).ok()) return true;
  }
  return false;
}

TEST_CASE("removing any one wait, barrier or fence of the wgmma kernels is caught") {
  std::set<Site> all;
  std::set<Site> caught;
  std::set<std::string_view> primitives;
  for (const ProblemSpec& spec : hopper_problems()) {
    const ScopedSettings baseline;
    must(check_on(hopper(1), spec));
    const auto sites = emulator::counts().hopper_sites;
    for (const auto& [site, primitive] : sites) {
      all.insert(site);
      primitives.insert(primitive);
      if (!caught.contains(site) && is_caught(spec, site)) caught.insert(site);
    }
  }
  CHECK(all.size() >= 30);
  CHECK(primitives.size() == 10);
  for (const Site site : all) {
    INFO("without " << site.text());
    CHECK(caught.contains(site));
  }
}

}  // namespace
}  // namespace latentkv::testing
