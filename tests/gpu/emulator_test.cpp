// The emulator's own measures and alarms, on kernels whose answers are known.
#include <cstdint>

#include "emulator/runtime.hpp"
#include "support/testing.hpp"

namespace latentkv::emulator {
namespace {

using detail::gpu::Vec16B;
using testing::check_error;
using testing::must;
using Gpu = EmulatedGpu<Arch::nvidia>;

template <class Body>
struct OneWarp {
  static constexpr int kThreads = 32;
  Body body;

  void operator()() const { body(Gpu::thread()); }
};

auto open_device() {
  Runtime::install(small_chip(Arch::nvidia));
  return must(detail::gpu::Device<Api<Arch::nvidia>>::open(0));
}

template <class Body>
Status run_warp(const Body& body) {
  const auto device = open_device();
  LATENTKV_TRY(device.load<OneWarp<Body>>());
  return device.launch(OneWarp<Body>{body}, 1, /*shared_bytes=*/8192, {});
}

/// Of one load in which lane l reads element l * stride.
template <class T>
std::int64_t conflicts_at(int stride) {
  const ScopedSettings scoped({.counts_accesses = true});
  must(run_warp([stride](std::ptrdiff_t lane) {
    Gpu::load(reinterpret_cast<const T*>(Gpu::shared_memory()) + lane * stride);
  }));
  return counts().bank_conflicts;
}

TEST_CASE("the emulator counts bank conflicts") {
  CHECK(conflicts_at<float>(0) == 0);
  CHECK(conflicts_at<float>(1) == 0);
  CHECK(conflicts_at<float>(2) == 1);
  CHECK(conflicts_at<float>(32) == 31);
  CHECK(conflicts_at<float>(33) == 0);
  CHECK(conflicts_at<std::uint16_t>(1) == 0);
  CHECK(conflicts_at<Vec16B>(1) == 0);
  CHECK(conflicts_at<Vec16B>(8) == 28);
  CHECK(conflicts_at<Vec16B>(9) == 0);
}

TEST_CASE("the emulator counts whole sectors of global memory") {
  for (const auto& [stride, bytes] : {std::pair(0, 32), {1, 128}, {2, 256}, {16, 1024}}) {
    const ScopedSettings scoped({.counts_accesses = true});
    const Buffer memory = must(open_device().allocate(4096));
    const auto* const values = reinterpret_cast<const float*>(memory.data.get());
    must(run_warp(
        [values, step = stride](std::ptrdiff_t lane) { Gpu::load(values + lane * step); }));
    CHECK(counts().global_bytes == bytes);
  }
}

TEST_CASE("the emulator reports what hardware would trap or hang on") {
  const Buffer memory = must(open_device().allocate(64));
  const std::byte* const data = memory.data.get();
  const float on_host = 0;
  check_error(
      run_warp([data](int lane) { Gpu::load(reinterpret_cast<const float*>(data) + lane); }),
      {"outside", "emulator_test.cpp"});
  check_error(run_warp([&on_host](int) { Gpu::load(&on_host); }), {"outside"});
  check_error(run_warp([data](int) { Gpu::load(reinterpret_cast<const Vec16B*>(data + 8)); }),
              {"misaligned"});
  check_error(run_warp([](int lane) { lane == 3 ? void() : Gpu::barrier(); }), {"barrier"});
  check_error(run_warp([](int lane) { return lane == 3 ? 0 : Gpu::shuffle_xor(lane, 1); }),
              {"only some lanes"});
}

}  // namespace
}  // namespace latentkv::emulator
