// The prefill kernel's producer warpgroup, which loads Q, K and V.
#pragma once

#include <cstdint>

#include "pipeline.hpp"
#include "prefill_storage.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, class Tiling>
class PrefillProducer {
 public:
  static constexpr int kRegisters = 56;

  LATENTKV_DEVICE explicit PrefillProducer(const KernelArgs& args) : args_(args) {}

  LATENTKV_DEVICE void run() {
    for (TileScheduler<Gpu> work(args_.schedule, args_.params.kv_heads); !work.done();
         work.next()) {
      const KvSplit split = work.split();
      load_queries(split);
      load_key_tiles(split);
    }
    publish_split(KvSplit{});
    Gpu::mbarrier_arrive(&storage().query_barriers.full);
    // A thread must not exit with copies in flight.
    Gpu::cp_async_commit();
    Gpu::template cp_async_wait<0>();
  }

 private:
  using QueryCopy = TileCopy<Gpu, Tiling::kRows, kWarpgroupThreads>;
  using KeyCopy = TileCopy<Gpu, Tiling::kKeys, kWarpgroupThreads>;

  /// The last panel comes from the rope part if there is one, and else from the key.
  static constexpr int kLastPanel = Tiling::kQkPanels - 1;
  static constexpr int kLastColumn = kLastPanel * kPanelColumns;

  static LATENTKV_DEVICE auto& storage() { return Tiling::template storage<Gpu>(); }
  /// Only absorbed shapes can have an extra cache.
  LATENTKV_DEVICE const KvCacheParams& cache() const { return args_.params.caches[0]; }
  LATENTKV_DEVICE bool has_rope() const { return args_.params.part(rope_part).width > 0; }

  /// Waits until the consumers have released the queries, and stores the next split's record.
  LATENTKV_DEVICE void publish_split(const KvSplit& split) const {
    auto& shared = storage();
    Gpu::mbarrier_wait(&shared.query_barriers.empty, query_pipe_.parity ^ 1);
    // The last thread does it. With thread 0, ptxas reuses the `thread == 0` predicate from the
    // kernel's entry, and spills it.
    if (Gpu::thread() == kWarpgroupThreads - 1) {
      store_struct<Gpu>(&shared.splits[query_pipe_.parity], {split});
    }
  }

  LATENTKV_DEVICE void load_queries(const KvSplit& split) {
    const AttentionParams& params = args_.params;
    auto& shared = storage();
    publish_split(split);
    const QueryCopy own(0);
    LATENTKV_GPU_NO_UNROLL
    for (int pass = 0; pass < QueryCopy::kPasses; ++pass) {
      const bool exists = own.row(pass) < split.tile.rows;
      const QueryRow query = args_.query_of(split.tile, own.row(pass), split.kv_head);
      const std::uint16_t* const row = query_address(params.query, query);
      const std::uint16_t* const last =
          has_rope() ? query_address(params.query_rope, query) : row + kLastColumn;
      own.template copy<kLastPanel>(shared.queries, pass, row, exists);
      own.template copy<1>(&shared.queries[kLastPanel], pass, last, exists);
    }
    arrive_after_copies<Gpu>(&shared.query_barriers.full);
    query_pipe_.advance();
  }

  /// Each lane locates one key of a tile, and shares its addresses with the lanes that copy it. A
  /// split without keys still has one key tile.
  LATENTKV_DEVICE void load_key_tiles(const KvSplit& split) {
    const AttentionParams& params = args_.params;
    const KeyLookup lookup = args_.lookup_of(split);
    const KeyCopy own(0);
    const int own_pass = static_cast<int>(own.vec() % KeyCopy::kPasses);
    int first_key = split.first_key;
    do {
      const int position = first_key + own.row(own_pass);
      const KeyLocation key =
          KeyLocation::of(params, cache(), lookup.entry<Gpu>(params, cache(), position), position);
      const std::uint32_t key_bits = Gpu::reduce_or(key.exists() ? own.key_bit(own_pass) : 0);
      load_keys(key, key_bits, split.kv_head);
      load_values(key, key_bits, split.kv_head);
      key_pipe_.advance();
      first_key += Tiling::kKeys;
    } while (first_key < split.end_key);
  }

  LATENTKV_DEVICE void load_keys(KeyLocation key, std::uint32_t key_bits, int kv_head) const {
    const std::byte* const row = key.address(cache(), key_part, kv_head);
    const std::byte* const last = has_rope() ? key.address(cache(), rope_part, kv_head)
                                             : row + sizeof(std::uint16_t) * kLastColumn;
    auto& shared = storage();
    auto* const panels = shared.keys[key_pipe_.stage];
    Gpu::mbarrier_wait(&shared.key_barriers[key_pipe_.stage].empty, key_pipe_.parity ^ 1);
    copy_rows<kLastPanel>(panels, row, key_bits);
    copy_rows<1>(&panels[kLastPanel], last, key_bits);
    KeyCopy(0).store_key_bits(&shared.valid_keys[key_pipe_.stage], key_bits);
    arrive_after_copies<Gpu>(&shared.key_barriers[key_pipe_.stage].full);
  }

  LATENTKV_DEVICE void load_values(KeyLocation key, std::uint32_t key_bits, int kv_head) const {
    const std::byte* const row = key.address(cache(), value_part, kv_head);
    auto& shared = storage();
    Gpu::mbarrier_wait(&shared.value_barriers[key_pipe_.stage].empty, key_pipe_.parity ^ 1);
    copy_rows<Tiling::kValuePanels>(shared.values[key_pipe_.stage], row, key_bits);
    arrive_after_copies<Gpu>(&shared.value_barriers[key_pipe_.stage].full);
  }

  /// `own_row` is the address of the key that this lane has located.
  template <int Panels>
  static LATENTKV_DEVICE void copy_rows(Panel<Tiling::kKeys>* panels, const std::byte* own_row,
                                        std::uint32_t key_bits) {
    const KeyCopy own(0);
    LATENTKV_GPU_UNROLL
    for (int pass = 0; pass < KeyCopy::kPasses; ++pass) {
      const bool exists = own.has_key_bit(key_bits, pass);
      own.template copy<Panels>(panels, pass, own.address_from(pass, own_row), exists);
    }
  }

  const KernelArgs& args_;
  PipelineState<1> query_pipe_;
  PipelineState<Tiling::kStages> key_pipe_;  ///< For the values too.
};

}  // namespace latentkv::detail::gpu::sm90
