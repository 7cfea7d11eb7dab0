// A consumer warpgroup of the prefill kernel: QK, softmax and PV for 64 query rows.
#pragma once

#include <cstdint>

#include "pipeline.hpp"
#include "prefill_storage.hpp"
#include "softmax.hpp"

namespace latentkv::detail::gpu::sm90 {

template <class Gpu, class Tiling, DType Type>
class PrefillConsumer {
 public:
  static constexpr int kRegisters = 224;

  /// `index` is 0 or 1.
  LATENTKV_DEVICE PrefillConsumer(const KernelArgs& args, int index) : args_(args), index_(index) {}

  LATENTKV_DEVICE void run() {
    // Consumer 0 has the first turn, and takes one more at the end to leave the barriers balanced.
    if (index_ == 1) scheduler_barrier_arrive();
    for (;; query_pipe_.advance()) {
      Gpu::mbarrier_wait(&storage().query_barriers.full, query_pipe_.parity);
      if (Gpu::broadcast(split().tile.rows) == 0) break;
      attend();
    }
    if (index_ == 0) scheduler_barrier_sync();
  }

 private:
  using Desc = Descriptor<Gpu>;

  static constexpr int kKeys = Tiling::kKeys;
  static constexpr int kKeyBlocks = kKeys / kMmaSize;
  static constexpr int kFirstSchedulerBarrier = 1;
  static constexpr int kConsumerThreads = Tiling::kConsumers * kWarpgroupThreads;

  using Queries = Operand<4>[max(Tiling::kQRegBlocks, 1)];
  using Logits = float[kKeys / 2];
  using Probs = Operand<4>[kKeyBlocks];
  using Accumulator = float[Tiling::kValue / 2];

  /// Where this warpgroup is in a KV split.
  struct MainloopState {
    ThreadMask<Gpu> mask;
    int first_key;  ///< Of the next tile to go through the softmax.
    int end_key;
    OnlineSoftmax<Gpu, Type> softmax{};

    constexpr bool is_done() const { return first_key >= end_key; }
  };

  static LATENTKV_DEVICE auto& storage() { return Tiling::template storage<Gpu>(); }
  LATENTKV_DEVICE int first_row() const { return index_ * kWarpgroupRows; }

  // The ping-pong schedule: the consumers take turns to issue their wgmmas.
  LATENTKV_DEVICE void scheduler_barrier_sync() const {
    Gpu::named_barrier_sync(kFirstSchedulerBarrier + index_, kConsumerThreads);
  }
  LATENTKV_DEVICE void scheduler_barrier_arrive() const {
    Gpu::named_barrier_arrive(kFirstSchedulerBarrier + 1 - index_, kConsumerThreads);
  }

  LATENTKV_DEVICE KvSplit split() const {
    return load_struct<Gpu>(&storage().splits[query_pipe_.parity]).split;
  }

  LATENTKV_DEVICE MainloopState begin() const {
    const KvSplit own = split();
    return {ThreadMask<Gpu>(args_, own.tile, first_row()), Gpu::broadcast(own.first_key),
            Gpu::broadcast(own.end_key)};
  }

  /// Each tile's PV is issued with the next tile's QK, and runs during that tile's softmax.
  LATENTKV_DEVICE void attend() {
    MainloopState progress = begin();
    Queries queries;
    load_queries(queries);
    Logits logits;
    Probs probs;
    Accumulator acc = {};

    start_gemm_qk(queries, logits);
    scheduler_barrier_arrive();
    Gpu::template wgmma_wait<0>();
    softmax_step(progress, logits);
    round_probs(logits, probs);
    while (!progress.is_done()) {
      Gpu::warpgroup_fence_operand(acc);
      start_gemm_qk(queries, logits);
      start_gemm_pv(probs, acc);
      scheduler_barrier_arrive();
      Gpu::template wgmma_wait<1>();
      const Rescales rescales = softmax_step(progress, logits);
      Gpu::end_basic_block(&storage().value_barriers[value_pipe_.stage].full, value_pipe_.parity);
      finish_gemm_pv(acc);
      round_probs(logits, probs);
      rescale_rows<Gpu>(acc, rescales);
    }
    Gpu::warpgroup_fence_operand(acc);
    start_gemm_pv(probs, acc);
    finish_gemm_pv(acc);
    epilogue(split(), progress.softmax, acc);
  }

  LATENTKV_DEVICE void load_queries(Queries& queries) const {
    auto& shared = storage();
    const AccumulatorCoords<Gpu> coords{};
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < Tiling::kQRegBlocks; ++block) {
      queries[block] = Gpu::template ldmatrix<false>(shared.queries[block / kPanelBlocks].fragment(
          first_row() + coords.warp_row(), block % kPanelBlocks, coords.lane()));
    }
  }

  LATENTKV_DEVICE void start_gemm_qk(const Queries& queries, Logits& logits) const {
    auto& shared = storage();
    Gpu::mbarrier_wait(&shared.key_barriers[key_pipe_.stage].full, key_pipe_.parity);
    Gpu::fence_async_proxy();
    const Desc stored_queries = Desc::k_major(shared.queries).from_row(first_row());
    const Desc keys = Desc::k_major(shared.keys[key_pipe_.stage]);
    const auto multiply = [&](const auto& query, int block) {
      Gpu::template wgmma<Type, false>(logits, query, keys.template k_block<kKeys>(block).bits(),
                                       /*accumulate=*/block > 0);
    };
    scheduler_barrier_sync();
    Gpu::wgmma_fence();
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < Tiling::kQRegBlocks; ++block) {
      multiply(queries[block], block);
    }
    LATENTKV_GPU_UNROLL
    for (int block = Tiling::kQRegBlocks; block < Tiling::kQkDim / kMmaSize; ++block) {
      multiply(stored_queries.template k_block<Tiling::kRows>(block).bits(), block);
    }
    Gpu::wgmma_commit();
  }

  /// Releases the key tile whose QK has finished, and after the last one the queries.
  LATENTKV_DEVICE Rescales softmax_step(MainloopState& progress, Logits& logits) {
    auto& shared = storage();
    Gpu::warpgroup_fence_operand(logits);
    const KeyBits<kKeys> existing = Gpu::load(&shared.valid_keys[key_pipe_.stage]);
    Gpu::mbarrier_arrive(&shared.key_barriers[key_pipe_.stage].empty);
    key_pipe_.advance();
    const int first_key = progress.first_key;
    progress.first_key += kKeys;
    if (progress.is_done()) Gpu::mbarrier_arrive(&shared.query_barriers.empty);

    const auto load_tile = [&] { return split().tile; };
    progress.mask.apply(args_, load_tile, first_row(), first_key, existing, logits);
    return progress.softmax.advance(logits, args_.params.logit_scale);
  }

  static LATENTKV_DEVICE void round_probs(const Logits& logits, Probs& probs) {
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kKeyBlocks; ++block) {
      probs[block] = to_operand<Gpu, Type>(logits, block);
    }
  }

  LATENTKV_DEVICE void start_gemm_pv(const Probs& probs, Accumulator& acc) const {
    auto& shared = storage();
    Gpu::mbarrier_wait(&shared.value_barriers[value_pipe_.stage].full, value_pipe_.parity);
    Gpu::fence_async_proxy();
    const Desc values = Desc::n_major(shared.values[value_pipe_.stage]);
    Gpu::wgmma_fence();
    LATENTKV_GPU_UNROLL
    for (int block = 0; block < kKeyBlocks; ++block) {
      Gpu::template wgmma<Type, true>(acc, probs[block], values.from_row(block * kMmaSize).bits(),
                                      /*accumulate=*/true);
    }
    Gpu::wgmma_commit();
  }

  LATENTKV_DEVICE void finish_gemm_pv(Accumulator& acc) {
    Gpu::template wgmma_wait<0>();
    Gpu::warpgroup_fence_operand(acc);
    Gpu::mbarrier_arrive(&storage().value_barriers[value_pipe_.stage].empty);
    value_pipe_.advance();
  }

  LATENTKV_DEVICE void epilogue(const KvSplit& split, const OnlineSoftmax<Gpu, Type>& softmax,
                                const Accumulator& acc) const {
    const auto scales = softmax.epilogue(args_.params, args_.schedule, split, first_row());
    LATENTKV_GPU_UNROLL
    for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
      const int row = first_row() + AccumulatorCoords<Gpu>().row(thread_row);
      if (row >= split.tile.rows) continue;
      const OutputRow output = output_row(args_.params, args_.schedule, split, row);
      store_row<Gpu>(acc, thread_row, scales[thread_row], output, /*first_column=*/0);
    }
  }

  const KernelArgs& args_;
  int index_;
  PipelineState<1> query_pipe_;
  PipelineState<Tiling::kStages> key_pipe_;
  PipelineState<Tiling::kStages> value_pipe_;
};

}  // namespace latentkv::detail::gpu::sm90
