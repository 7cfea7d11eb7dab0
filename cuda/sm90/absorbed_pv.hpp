// The absorbed kernel's two PV warpgroups. Each accumulates half of the output's columns.
#pragma once

#include "absorbed_loader.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, CacheFormat Format, DType Type>
class AbsorbedPv {
 public:
  static constexpr int kRegisters = 160;

  /// `half` is 0 or 1, and says which columns.
  LATENTKV_DEVICE AbsorbedPv(const KernelArgs& args, int half) : args_(args), half_(half) {}

  LATENTKV_DEVICE void run() {
    LATENTKV_GPU_NO_UNROLL
    for (int stage = 0; stage < Storage::kStages; ++stage) {
      loader_.finish(args_.params, max(stage - 1, 0));
      loader_.start(args_, stage);
    }
    for (; Gpu::broadcast(header().tile) >= 0; ++split_) {
      attend();
    }
  }

 private:
  using Storage = AbsorbedStorage;
  using Desc = Descriptor<Gpu>;

  static constexpr int kRows = Storage::kRows;
  static constexpr int kColumns = Storage::kLatent / 2;
  static constexpr int kBarrier = 2;

  using Accumulator = float[kColumns / 2];

  static LATENTKV_DEVICE Storage& storage() { return Storage::get<Gpu>(); }
  LATENTKV_DEVICE QueuedSplit::Header header() const {
    return Gpu::load(&storage().queued(split_).header);
  }

  LATENTKV_DEVICE void attend() {
    // The split's first stage holds its queries, which only QK reads.
    loader_.finish(args_.params, pipe_.previous_stage());
    Gpu::mbarrier_wait(&storage().qk_done[pipe_.stage], pipe_.parity);
    refill_stage();

    Accumulator acc = {};
    int keys_left = Gpu::broadcast(header().end_key - header().first_key);
    do {
      Gpu::mbarrier_wait(&storage().qk_done[pipe_.stage], pipe_.parity);
      const unsigned quad = AccumulatorCoords<Gpu>().quad();
      rescale_rows<Gpu>(acc, Gpu::load(&storage().rescales[pipe_.stage][quad]));
      start_gemm_pv(acc);
      loader_.finish(args_.params, pipe_.previous_stage());
      Gpu::template wgmma_wait<0>();
      Gpu::warpgroup_fence_operand(acc);
      // Both warpgroups must have read the stage before either overwrites it.
      Gpu::named_barrier_sync(kBarrier, Storage::kPvThreads);
      refill_stage();
      keys_left -= kRows;
    } while (keys_left > 0);
    epilogue(acc);
  }

  LATENTKV_DEVICE void refill_stage() {
    loader_.start(args_, pipe_.stage);
    pipe_.advance();
  }

  LATENTKV_DEVICE void start_gemm_pv(Accumulator& acc) const {
    const Storage::Stage& stage = storage().stages[pipe_.stage];
    const Desc probs = Desc::k_major(&stage.rope);
    const Desc values = Desc::n_major(&stage.latent[half_ * kColumns / kPanelColumns]);
    Gpu::warpgroup_fence_operand(acc);
    Gpu::wgmma_fence();
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kRows / kMmaSize; ++block) {
      Gpu::template wgmma<Type, true>(acc, probs.template k_block<kRows>(block).bits(),
                                      values.from_row(block * kMmaSize).bits(), true);
    }
    Gpu::wgmma_commit();
  }

  LATENTKV_DEVICE void epilogue(const Accumulator& acc) const {
    const AccumulatorCoords<Gpu> coords{};
    const QueuedSplit::Header queued = header();
    const KvSplit split = queued.with(load_struct<Gpu>(args_.schedule.tiles + queued.tile));
    const auto scales = Gpu::load(&storage().output_scales[split_ % 2][coords.quad()]);
    LATENTKV_GPU_UNROLL
    for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
      if (coords.row(thread_row) >= split.tile.rows) continue;
      const OutputRow output =
          output_row(args_.params, args_.schedule, split, coords.row(thread_row));
      store_row<Gpu>(acc, thread_row, scales[thread_row], output, half_ * kColumns);
    }
  }

  const KernelArgs& args_;
  int half_;
  AbsorbedLoader<Gpu, Format, Type> loader_;
  PipelineState<Storage::kStages> pipe_;
  unsigned split_ = 0;  ///< The number of the current split in this block.
};

}  // namespace latentkv::detail::gpu::sm90
