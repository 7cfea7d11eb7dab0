// What the GPU back ends ask of a vendor's runtime, and how the kernels are chosen.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cuda/instruction_sets.hpp"
#include "cuda/kernels.hpp"
#include "emulator/runtime.hpp"
#include "gpu/address_cache.hpp"
#include "gpu/problems.hpp"
#include "hip/kernels.hpp"

namespace latentkv::testing {
namespace {

using detail::gpu::choose_instruction_set;
using detail::gpu::instruction_sets_of;
using emulator::DeviceProperties;
using emulator::runtime_state;
using emulator::ScopedSettings;
using Names = std::vector<std::string>;

/// One layer's attention in a decode step.
struct DecodeCall {
  explicit DecodeCall(const BackendPtr& backend)
      : problem(must(conformance::Problem::create(bf16_problem(latents(1, 16, 16), {{1, 3}})))),
        plan(must(Plan::create(backend, problem->spec().shape, problem->plan_options()))),
        workspace(must(backend->allocate(plan.workspace_bytes()))),
        placed(must(problem->place(backend))) {}

  Status attend() const { return plan.attend(placed.cache, placed.args, workspace.span()); }

  std::unique_ptr<conformance::Problem> problem;
  Plan plan;
  Buffer workspace;
  conformance::PreparedCall placed;
};

BackendPtr open_device(int device) {
  return must(emulator::open_backend(Arch::nvidia, emulator::small_chip(Arch::nvidia), device));
}

TEST_CASE("a thread that never chose a device makes no context on device 0") {
  const ScopedSettings scoped({.devices = 3});
  runtime_state() = {};
  must(DecodeCall(open_device(2)).attend());
  CHECK(runtime_state().devices_with_context == std::set{2});
  CHECK(runtime_state().current_device() == 0);
  CHECK(runtime_state().retained[2] == 0);
}

TEST_CASE("a buffer is freed on its own device, even after its back end") {
  const ScopedSettings scoped({.devices = 3});
  runtime_state() = {};
  Buffer buffer = must(open_device(2)->allocate(64));
  runtime_state().chosen_device = 1;
  buffer = {};
  CHECK(runtime_state().device_of_last_free == 2);
  CHECK(runtime_state().current_device() == 1);
  runtime_state() = {};
}

TEST_CASE("only the first decode step looks addresses up") {
  constexpr int kLayers = 12;
  const BackendPtr backend = emulated();
  std::vector<DecodeCall> layers;
  layers.reserve(kLayers);
  for (int layer = 0; layer < kLayers; ++layer) {
    layers.emplace_back(backend);
  }
  const auto lookups_of_step = [&] {
    runtime_state().address_lookups = 0;
    for (const DecodeCall& layer : layers) {
      must(layer.attend());
    }
    return runtime_state().address_lookups;
  };
  CHECK(lookups_of_step() > kLayers);
  CHECK(lookups_of_step() == 0);
}

TEST_CASE("an address that has passed is refused once it is freed or unpinned") {
  DecodeCall call(emulated());
  must(call.attend());
  const std::span stale = call.workspace.span();
  const Buffer spare = must(emulated()->allocate(stale.size()));
  call.workspace = spare;
  check_error(call.plan.attend(call.placed.cache, call.placed.args, stale),
              {"workspace", "host memory"});

  const std::span lengths = call.placed.host_args.batch.kv_lengths;
  call.placed.args.batch.kv_lengths = lengths;
  emulator::Graph graph;  // Captured, because emulated kernels cannot read pinned memory.
  const auto attend = [&](Stream stream) {
    return call.plan.attend(call.placed.cache, call.placed.args, spare.span(), stream);
  };
  runtime_state().pinned = {lengths.data()};
  must(graph.capture(attend));
  runtime_state().pinned.clear();
  check_error(graph.capture(attend), {"kv_lengths", "host memory"});
}

TEST_CASE("the address cache holds a large model, also when it is full of old addresses") {
  constexpr std::size_t kStride = 256;
  constexpr std::size_t kInUse = 2000;
  constexpr std::size_t kOld = 50000;
  constexpr int kSteps = 12;
  const std::vector<std::byte> memory((kInUse + kOld) * kStride);
  const auto cache = std::make_unique<detail::gpu::AddressCache>();
  const auto misses = [&](std::size_t first, std::size_t count) {
    std::size_t missed = 0;
    for (std::size_t index = first; index < first + count; ++index) {
      if (cache->contains(&memory[index * kStride])) continue;
      cache->insert(&memory[index * kStride]);
      ++missed;
    }
    return missed;
  };
  CHECK(misses(kInUse, kOld) == kOld);
  for (int step = 0; step < kSteps; ++step) {
    misses(0, kInUse);
  }
  CHECK(misses(0, kInUse) == 0);
}

TEST_CASE("threads that share the address cache never find an address that none inserted") {
  const std::vector<std::byte> memory(1 << 16);
  const auto cache = std::make_unique<detail::gpu::AddressCache>();
  std::atomic<int> false_hits = 0;
  const auto work = [&] {
    for (std::size_t index = 0; index < memory.size(); index += 2) {
      cache->insert(&memory[index]);
      if (cache->contains(&memory[index + 1])) ++false_hits;
    }
    cache->erase(memory.data(), memory.size());
  };
  std::thread other(work);
  work();
  other.join();
  CHECK(false_hits == 0);
}

TEST_CASE("wgmma is offered on sm_90 alone, and only when asked for") {
  unsetenv("LATENTKV_CUDA_ISA");
  const DeviceProperties hopper{"sm_90"};
  CHECK(must(instruction_sets_of(hopper, true)) == Names{"mma", "wgmma"});
  CHECK(must(instruction_sets_of(hopper, false)) == Names{"mma"});
  for (const char* name : {"sm_80", "sm_89", "sm_100", "sm_120"}) {
    CHECK(must(instruction_sets_of({name}, true)) == Names{"mma"});
    check_error(choose_instruction_set({name}, true, "wgmma"), {"needs an sm_90", name});
  }
  check_error(choose_instruction_set({"sm_75"}, true, ""), {"sm_75", "sm_80 or later"});
  check_error(choose_instruction_set(hopper, false, "wgmma"), {"LATENTKV_CUDA_ARCHITECTURES"});
  check_error(choose_instruction_set(hopper, true, "wmma"), {"'wmma'", "mma, wgmma"});
  CHECK(!must(choose_instruction_set(hopper, true, "")).uses_wgmma);
  CHECK(must(choose_instruction_set(hopper, true, "wgmma")).uses_wgmma);

  setenv("LATENTKV_CUDA_ISA", "wgmma", 1);
  CHECK(must(choose_instruction_set(hopper, true, "")).uses_wgmma);
  CHECK(!must(choose_instruction_set(hopper, true, "mma")).uses_wgmma);
  check_error(choose_instruction_set({"sm_80"}, true, ""), {"LATENTKV_CUDA_ISA is 'wgmma'"});
  unsetenv("LATENTKV_CUDA_ISA");
}

/// Checks that each launcher is the first to support one of selftest's fixed cases, on some chip.
template <class... Launchers>
void check_each_is_reached(detail::gpu::KernelList<Launchers...> /*list*/,
                           const std::vector<DeviceProperties>& chips) {
  std::set<std::ptrdiff_t> reached;
  for (const ProblemSpec& spec : conformance::kernel_cases()) {
    const PlanOptions options = must(conformance::Problem::create(spec))->plan_options();
    for (const DeviceProperties& chip : chips) {
      const std::array supports = {Launchers::supports({chip, spec.shape, options})...};
      reached.insert(std::find(supports.begin(), supports.end(), true) - supports.begin());
    }
  }
  for (std::ptrdiff_t index = 0; index < std::ptrdiff_t{sizeof...(Launchers)}; ++index) {
    INFO("no case of kernel_cases() reaches launcher " << index << " on " << chips[0].architecture);
    CHECK(reached.contains(index));
  }
}

/// Checks that each launcher that needs wgmma gets a fixed case of `format` with f32 queries.
template <class... Launchers>
void check_fallbacks_are_reached(detail::gpu::KernelList<Launchers...> /*list*/,
                                 CacheFormat format) {
  const DeviceProperties mma = emulator::small_chip(Arch::nvidia);
  const DeviceProperties wgmma = must(choose_instruction_set(mma, true, "wgmma"));
  std::set<std::ptrdiff_t> needs_wgmma;
  std::set<std::ptrdiff_t> falls_back;
  for (const ProblemSpec& spec : conformance::kernel_cases()) {
    const PlanOptions options = must(conformance::Problem::create(spec))->plan_options();
    const auto chosen_on = [&](const DeviceProperties& chip) {
      const std::array supports = {Launchers::supports({chip, spec.shape, options})...};
      return std::find(supports.begin(), supports.end(), true) - supports.begin();
    };
    const std::ptrdiff_t launcher = chosen_on(wgmma);
    if (launcher == chosen_on(mma)) continue;
    needs_wgmma.insert(launcher);
    if (spec.format == format && spec.query_type == DType::f32) falls_back.insert(launcher);
  }
  CHECK(!needs_wgmma.empty());
  CHECK(falls_back == needs_wgmma);
}

TEST_CASE("selftest's fixed cases reach each wgmma launcher's fallback in both types") {
  const detail::gpu::CudaKernels<emulator::EmulatedGpu<Arch::nvidia>> list;
  check_fallbacks_are_reached(list, CacheFormat::bf16);
  check_fallbacks_are_reached(list, CacheFormat::f16);
}

TEST_CASE("selftest's fixed cases reach every kernel of each list") {
  using emulator::EmulatedGpu;
  using emulator::small_chip;
  const DeviceProperties hopper = small_chip(Arch::nvidia);
  check_each_is_reached(detail::gpu::CudaKernels<EmulatedGpu<Arch::nvidia>>{},
                        {hopper, must(choose_instruction_set(hopper, true, "wgmma"))});
  check_each_is_reached(detail::gpu::HipKernels<EmulatedGpu<Arch::cdna>>{},
                        {small_chip(Arch::cdna)});
  check_each_is_reached(detail::gpu::HipKernels<EmulatedGpu<Arch::rdna3>>{},
                        {small_chip(Arch::rdna3)});
}

}  // namespace
}  // namespace latentkv::testing
