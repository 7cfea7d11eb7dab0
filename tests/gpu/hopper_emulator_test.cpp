// The results of the emulator's Hopper primitives, on kernels whose answers are known.
#include "gpu/hopper_emulator.hpp"

#include <cmath>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "emulator/lane_layouts.hpp"
#include "emulator/memory.hpp"
#include "emulator/sm90/descriptor.hpp"

namespace latentkv::emulator::tiny_kernels {
namespace {

using detail::gpu::Operand;
using detail::gpu::Vec16B;

// Small integers, whose products and sums are exact.

float a_value(int row, int k) {
  return static_cast<float>((row * 7 + k * 3 + row * k) % 67 - 33);
}

float b_value(int column, int k) {
  return static_cast<float>((column * 5 + k * 11 + column * k) % 251 - 125);
}

template <DType Type>
void store_operand(std::uint64_t descriptor, bool mn_major, int extent, float (*value)(int, int)) {
  for (int index = Gpu::thread(); index < extent * 16; index += kWarpgroup) {
    const int address = sm90::Descriptor(descriptor).address(mn_major, index / 16, index % 16);
    const std::uint32_t code = Gpu::pack<Type>(value(index / 16, index % 16), 0);
    Gpu::store(shared<std::uint16_t>(address - sm90::kSharedBase),
               static_cast<std::uint16_t>(code));
  }
}

template <DType Type>
Operand<4> a_registers(int thread) {
  Operand<4> a{};
  for (int word = 0; word < 4; ++word) {
    const Cell cell = WgmmaLayout::a(thread, 2 * word);
    a.words[word] = Gpu::pack<Type>(a_value(cell.row, cell.col), a_value(cell.row, cell.col + 1));
  }
  return a;
}

float product(Cell cell) {
  float sum = 0;
  for (int k = 0; k < 16; ++k) {
    sum += a_value(cell.row, k) * b_value(cell.col, k);
  }
  return sum;
}

/// Runs two groups at once, with A in shared memory and in registers. Returns the wrong elements.
template <DType Type, bool TransposedB, int Columns>
int count_wrong_products(std::uint64_t a, std::uint64_t b) {
  int wrong = 0;
  const std::string fault = run(kWarpgroup, [&](int thread) {
    store_operand<Type>(a, false, 64, a_value);
    store_operand<Type>(b, TransposedB, Columns, b_value);
    Gpu::fence_async_proxy();
    Gpu::barrier();
    const Operand<4> registers = a_registers<Type>(thread);
    float first[Columns / 2];
    float second[Columns / 2];
    std::fill_n(first, Columns / 2, 9.0F);
    std::fill_n(second, Columns / 2, static_cast<float>(thread));
    Gpu::wgmma_fence();
    Gpu::wgmma<Type, TransposedB>(first, a, b, false);
    Gpu::wgmma<Type, TransposedB>(first, a_registers<Type>(thread), b, true);
    Gpu::wgmma_commit();
    Gpu::wgmma_fence();
    Gpu::wgmma<Type, TransposedB>(second, registers, b, true);
    Gpu::wgmma_commit();
    wrong += !std::isnan(first[0]);
    Gpu::wgmma_wait<1>();
    for (int element = 0; element < Columns / 2; ++element) {
      wrong += first[element] != 2 * product(WgmmaLayout::c(thread, element));
      wrong += !std::isnan(second[element]);
    }
    Gpu::wgmma_wait<0>();
    for (int element = 0; element < Columns / 2; ++element) {
      wrong +=
          second[element] != static_cast<float>(thread) + product(WgmmaLayout::c(thread, element));
    }
  });
  INFO(fault);
  CHECK(fault.empty());
  return wrong;
}

TEST_CASE("an emulated wgmma gives its product at its wait") {
  constexpr std::uint64_t kUnswizzled = 0x0000'0010'0008'0040;
  constexpr std::uint64_t kKMajor = 0x4000'0040'0001'0242;
  constexpr std::uint64_t kNMajor = 0x4000'0040'0200'0240;
  CHECK(count_wrong_products<DType::bf16, false, 64>(kFirstTile, kKMajor) == 0);
  CHECK(count_wrong_products<DType::f16, false, 128>(kUnswizzled, kKMajor) == 0);
  CHECK(count_wrong_products<DType::bf16, true, 256>(kFirstTile, kNMajor) == 0);
  const ScopedSettings scoped({.swapped_lanes = std::pair(1, 6)});
  CHECK(count_wrong_products<DType::bf16, false, 64>(kFirstTile, kKMajor) > 0);
}

TEST_CASE("Hopper's emulated warp instructions give known answers") {
  int wrong = 0;
  check_passes(64, [&](int thread) {
    wrong += !detail::gpu::is_aligned(Gpu::shared_memory(), 1024);
    wrong += Gpu::shared_offset(shared<char>(48)) != 1024 + 48;
    wrong += Gpu::broadcast(thread) != thread / 32 * 32;
    wrong += Gpu::any(thread == 40) != (thread >= 32);
    wrong += Gpu::reduce_or(1U << thread % 8) != 0xFF;
    wrong += Gpu::e4m3_to_f16(0xFE38) != 0xDF00'3C00;  // -448 and 1.
    const auto own = static_cast<std::uint32_t>(thread) * 0x10001;
    const Operand<4> stored{{own, own + 100, own + 200, own + 300}};
    Gpu::stmatrix(shared<Vec16B>() + thread, stored);
    const Operand<4> loaded = Gpu::ldmatrix<false>(shared<Vec16B>() + thread);
    wrong += !std::equal(stored.words, stored.words + 4, loaded.words);
  });
  CHECK(wrong == 0);
}

/// A producer warpgroup fills two stages with tiles of ones, and doubles every other tile in place.
/// Two consumer warpgroups take turns to multiply each tile by itself.
struct Pipeline {
  static constexpr int kTiles = 4;
  static constexpr int kStageBytes = 2048;
  static constexpr std::uint64_t kFirstStage = 0x0000'0010'0008'0040;
  static constexpr std::uint32_t kOnes = 0x3F80'3F80;
  static constexpr std::uint32_t kTwos = 0x4000'4000;

  const Vec16B* ones;
  int* wrong;

  static std::uint64_t* full(int stage) { return shared<std::uint64_t>(2 * kStageBytes) + stage; }
  static std::uint64_t* empty(int stage) { return full(2 + stage); }

  void produce(int thread) const {
    Gpu::warpgroup_reg_dealloc<40>();
    for (int tile = 0; tile < kTiles; ++tile) {
      const int stage = tile % 2;
      Vec16B* const own = shared<Vec16B>(stage * kStageBytes) + thread;
      Gpu::mbarrier_wait(empty(stage), (tile / 2 + 1) % 2);
      Gpu::copy_async(own, ones, true);
      if (stage == 0) {
        Gpu::cp_async_mbarrier_arrive(full(stage));
      } else {
        Gpu::cp_async_commit();
        Gpu::cp_async_wait<0>();
        if (Gpu::load(own)[0] == kOnes) Gpu::store(own, {{kTwos, kTwos, kTwos, kTwos}});
      }
      Gpu::mbarrier_arrive(full(stage));
    }
  }

  void consume(int consumer) const {
    Gpu::warpgroup_reg_alloc<232>();
    float acc[32] = {};
    if (consumer == 1) Gpu::named_barrier_arrive(1, 2 * kWarpgroup);
    for (int tile = 0; tile < kTiles; ++tile) {
      const int stage = tile % 2;
      const std::uint64_t descriptor = kFirstStage + stage * kStageBytes / 16;
      Gpu::mbarrier_wait(full(stage), tile / 2);
      Gpu::fence_async_proxy();
      Gpu::named_barrier_sync(1 + consumer, 2 * kWarpgroup);
      Gpu::wgmma_fence();
      Gpu::wgmma<DType::bf16, false>(acc, descriptor, descriptor, true);
      Gpu::wgmma_commit();
      if (consumer == 0 || tile + 1 < kTiles)
        Gpu::named_barrier_arrive(2 - consumer, 2 * kWarpgroup);
      Gpu::wgmma_wait<0>();
      Gpu::mbarrier_arrive(empty(stage));
    }
    *wrong += std::count(acc, acc + 32, 2 * 16 * (1 + 4.0F)) != 32;
  }

  void operator()(int thread) const {
    if (thread < 2) {
      Gpu::mbarrier_init(full(thread), kWarpgroup);
      Gpu::mbarrier_init(empty(thread), 2 * kWarpgroup);
    }
    Gpu::barrier();
    if (thread < kWarpgroup) return produce(thread);
    consume(thread / kWarpgroup - 1);
  }
};

TEST_CASE("an emulated pipeline passes, and faults without any one of its synchronisations") {
  const std::unique_ptr<void, void (*)(void*)> ones(memory::allocate(sizeof(Vec16B)),
                                                    memory::release);
  {
    const memory::Unlocked unlocked;
    std::fill_n(static_cast<std::uint32_t*>(ones.get()), 4, Pipeline::kOnes);
  }
  int wrong = 0;
  const Pipeline pipeline{static_cast<const Vec16B*>(ones.get()), &wrong};
  const ScopedSettings intact;
  check_passes(3 * kWarpgroup, pipeline);
  CHECK(wrong == 0);
  const std::map<Site, std::string_view> sites = counts().hopper_sites;
  CHECK(sites.size() == 13);
  for (const auto& [site, primitive] : sites) {
    INFO(primitive << " at " << site.text());
    const ScopedSettings scoped({.removed = site});
    check_fault(3 * kWarpgroup, " at ", pipeline);
  }
}

TEST_CASE("emulated lanes may test, wait and arrive apart, between the wgmmas of a batch") {
  int wrong = 0;
  check_passes(2 * kWarpgroup, [&](int thread) {
    auto* const barrier = shared<std::uint64_t>(8192);
    if (thread == 0) Gpu::mbarrier_init(barrier, 1);
    Gpu::barrier();
    wrong += !Gpu::mbarrier_test(barrier, 1) && thread == 255;
    if (thread == 255) {
      Gpu::store(shared<int>(8200), 7);
      Gpu::mbarrier_arrive(barrier);
    }
    if (thread >= kWarpgroup) return;
    float acc[32];
    Gpu::wgmma_fence();
    Gpu::wgmma<DType::f16, false>(acc, kFirstTile, kFirstTile, false);
    if (thread % 2 == 0) Gpu::mbarrier_wait(barrier, 0);
    while (!Gpu::mbarrier_test(barrier, 0)) {
    }
    wrong += Gpu::load(shared<int>(8200)) != 7;
    Gpu::wgmma<DType::f16, false>(acc, kFirstTile, kFirstTile, true);
    Gpu::wgmma_commit();
    Gpu::wgmma_wait<0>();
  });
  CHECK(wrong == 0);
}

TEST_CASE("each emulated warpgroup sometimes gets as far ahead as it can") {
  constexpr int kArrivals = 10;
  std::set<int> leaders;
  for (int attempt = 0; attempt < 200 && leaders.size() < 3; ++attempt) {
    std::vector<int> order;
    const std::string fault = run(3 * kWarpgroup, [&](int thread) {
      if (thread == 0) Gpu::mbarrier_init(shared<std::uint64_t>(), 1000);
      Gpu::barrier();
      for (int arrival = 0; arrival < kArrivals && thread % 32 == 0; ++arrival) {
        Gpu::mbarrier_arrive(shared<std::uint64_t>());
        order.push_back(thread / kWarpgroup);
      }
    });
    REQUIRE(fault.empty());
    const auto end = order.begin() + std::ssize(order) / 3;
    if (std::equal(order.begin() + 1, end, order.begin())) leaders.insert(order.front());
  }
  CHECK(leaders.size() == 3);
}

}  // namespace
}  // namespace latentkv::emulator::tiny_kernels
