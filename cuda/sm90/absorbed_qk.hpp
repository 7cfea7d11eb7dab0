// The absorbed kernel's QK warpgroup: logits, softmax, and P in shared memory.
#pragma once

#include <cstdint>

#include "absorbed_storage.hpp"
#include "pipeline.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, DType Type>
class AbsorbedQk {
 public:
  static constexpr int kRegisters = 184;

  /// Queues the next split, if there is one, as the block's `number`-th.
  /// One thread does this, so that the PV warpgroups need no registers for the schedule.
  static LATENTKV_DEVICE void queue_split(const KernelArgs& args, unsigned number) {
    TileScheduler<Gpu> work(args.schedule, /*kv_heads=*/1, Gpu::load(&storage().next_work));
    // Recomputed for each use, because holding the address through the divisions would spill.
    const auto queued = [number]() -> QueuedSplit& {
      return storage().queued(Gpu::reload(static_cast<int>(number)));
    };
    if (work.done()) return Gpu::store(&queued().header, {.tile = -1});
    Gpu::store(&queued().header.tile, work.tile_index());
    const KvSplit split = work.split();
    Gpu::store(&queued().header.first_key, split.first_key);
    Gpu::store(&queued().header.end_key, split.end_key);
    Gpu::store(&queued().header.partial_row, static_cast<int>(split.partial_row));
    const QueuedSplit::Header header = Gpu::load(&queued().header);
    const QTile tile = load_struct<Gpu>(args.schedule.tiles + Gpu::reload(header.tile));
    Gpu::store(&queued().lookup, args.lookup_of(header.with(tile)));
    work.next();
    Gpu::store(&storage().next_work, work.position());
  }

  LATENTKV_DEVICE explicit AbsorbedQk(const KernelArgs& args) : args_(args) {}

  /// The first two splits are already queued.
  LATENTKV_DEVICE void run() {
    for (; Gpu::broadcast(header().tile) >= 0; ++split_) {
      if (Gpu::thread() == 0) queue_split(args_, split_ + 2);
      attend();
    }
  }

 private:
  using Storage = AbsorbedStorage;
  using Coords = AccumulatorCoords<Gpu>;
  using Desc = Descriptor<Gpu>;

  static constexpr int kRows = Storage::kRows;
  static constexpr int kBarrier = 1;
  /// The K blocks of Q that stay in registers. With all 32, ptxas serialises the wgmmas.
  static constexpr int kQRegBlocks = Storage::kLatent / kMmaSize - 1;

  using Queries = Operand<4>[kQRegBlocks];
  using Logits = float[kRows / 2];

  static LATENTKV_DEVICE Storage& storage() { return Storage::get<Gpu>(); }
  LATENTKV_DEVICE QueuedSplit::Header header() const {
    return Gpu::load(&storage().queued(split_).header);
  }
  LATENTKV_DEVICE QTile q_tile() const {
    return load_struct<Gpu>(args_.schedule.tiles + header().tile);
  }

  LATENTKV_DEVICE void attend() {
    const AttentionParams& params = args_.params;
    const ThreadMask<Gpu> mask(args_, q_tile(), /*first_row=*/0);
    Queries queries;
    load_queries_to_registers(queries);
    int first_key = Gpu::broadcast(header().first_key);

    OnlineSoftmax<Gpu, Type> softmax;
    bool release_pending = false;
    while (true) {
      Logits logits;
      gemm_qk(queries, release_pending, logits);
      const KeyBits<kRows> existing = Gpu::load(&storage().valid_keys[pipe_.stage]);
      mask.apply(
          args_, [&] { return q_tile(); }, /*first_row=*/0, first_key, existing, logits);
      const Rescales rescales = softmax.advance(logits, params.logit_scale);
      store_probs(logits, rescales);
      first_key += kRows;
      // Loaded for each tile, as there is no register to keep it in.
      const int end_key = Gpu::broadcast(Gpu::load(&storage().queued(split_).header.end_key));
      if (first_key >= end_key) break;
      release_pending = true;
      pipe_.advance();
    }

    const auto scales = softmax.epilogue(params, args_.schedule, header().with(q_tile()), 0);
    const Coords coords{};
    if (coords.is_quad_leader()) {
      Gpu::store(&storage().output_scales[split_ % 2][coords.quad()], scales);
    }
    Gpu::mbarrier_arrive(&storage().qk_done[pipe_.stage]);
    pipe_.advance();
  }

  /// Moves Q out of its stage, which frees the stage for keys.
  LATENTKV_DEVICE void load_queries_to_registers(Queries& queries) {
    Storage& shared = storage();
    Storage::Stage& stage = shared.stages[pipe_.stage];
    Gpu::mbarrier_wait(&shared.full_barriers[pipe_.stage], pipe_.parity);

    const unsigned thread = Gpu::reload(Gpu::thread());
    const unsigned vec = thread % kPanelVecs;
    LATENTKV_GPU_UNROLL
    for (unsigned first = 0; first < kRows; first += kWarpgroupThreads / kPanelVecs) {
      const unsigned row = first + thread / kPanelVecs;
      Gpu::store(&shared.query_rope.vecs[row][vec], Gpu::load(&stage.rope.vecs[row][vec]));
    }
    const unsigned atom = thread / (2 * kAtomRows);
    const unsigned half = thread / kAtomRows % 2;
    const unsigned row = thread % kAtomRows;
    Panel<kRows>& last_panel = stage.latent[Storage::kLatentPanels - 1];
    Gpu::store(&shared.query_tail.vecs[atom][half][row],
               Gpu::load(last_panel.at(atom * kAtomRows + row, kPanelVecs - 2 + half)));

    const Coords coords{};
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kQRegBlocks; ++block) {
      Panel<kRows>& panel = stage.latent[block / kPanelBlocks];
      queries[block] = Gpu::template ldmatrix<false>(
          panel.fragment(coords.warp_row(), block % kPanelBlocks, coords.lane()));
    }
    // Each warp's wgmmas read what other warps have just stored.
    Gpu::named_barrier_sync(kBarrier, kWarpgroupThreads);
    Gpu::mbarrier_arrive(&shared.qk_done[pipe_.stage]);
    pipe_.advance();
  }

  /// If `release_pending`, the previous tile's P has not been released to the PV warpgroups yet.
  /// It is released once this tile's wgmmas are issued, so that PV runs during this tile's softmax.
  /// If this tile has not been loaded yet, it is released at once.
  LATENTKV_DEVICE void gemm_qk(const Queries& queries, bool release_pending, Logits& logits) {
    Storage& shared = storage();
    std::uint64_t* const previous_done = &shared.qk_done[pipe_.previous_stage()];
    if (release_pending &&
        Gpu::any(!Gpu::mbarrier_test(&shared.full_barriers[pipe_.stage], pipe_.parity))) {
      Gpu::mbarrier_arrive(previous_done);
      release_pending = false;
    }
    Gpu::mbarrier_wait(&shared.full_barriers[pipe_.stage], pipe_.parity);
    Gpu::fence_async_proxy();

    const Desc query_rope = Desc::k_major(&shared.query_rope);
    const Desc keys = Desc::k_major(shared.stages[pipe_.stage].latent);
    const auto multiply = [&](const auto& query, int block, bool accumulate) {
      Gpu::template wgmma<Type, false>(logits, query, keys.template k_block<kRows>(block).bits(),
                                       accumulate);
    };
    Gpu::wgmma_fence();
    multiply(Desc::k_major(&shared.query_tail).bits(), kQRegBlocks, /*accumulate=*/false);
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kPanelBlocks; ++block) {
      // The rope panel follows the latent's panels.
      multiply(query_rope.template k_block<kRows>(block).bits(), kQRegBlocks + 1 + block, true);
    }
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kQRegBlocks; ++block) {
      multiply(queries[block], block, true);
    }
    Gpu::wgmma_commit();
    if (release_pending) Gpu::mbarrier_arrive(previous_done);
    Gpu::template wgmma_wait<0>();
    Gpu::warpgroup_fence_operand(logits);
  }

  LATENTKV_DEVICE void store_probs(const Logits& probs, Rescales rescales) const {
    Storage& shared = storage();
    const Coords coords{};
    if (coords.is_quad_leader()) Gpu::store(&shared.rescales[pipe_.stage][coords.quad()], rescales);
    // Every warp must have read the rope panel before P overwrites it.
    Gpu::named_barrier_sync(kBarrier, kWarpgroupThreads);
    Panel<kRows>& panel = shared.stages[pipe_.stage].rope;
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kPanelBlocks; ++block) {
      Gpu::stmatrix(panel.fragment(coords.warp_row(), block, coords.lane()),
                    to_operand<Gpu, Type>(probs, block));
    }
    Gpu::fence_async_proxy();
  }

  const KernelArgs& args_;
  PipelineState<Storage::kStages> pipe_;
  unsigned split_ = 0;  ///< The number of the current split in this block.
};

}  // namespace latentkv::detail::gpu::sm90
