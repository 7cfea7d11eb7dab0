// FlashAttention on warp-level matrix instructions (mma.sync, MFMA, WMMA), for every GPU.
//
// An output row of 512 accumulators does not fit one warp's registers, so several warps share each
// query row, each with a slice of the columns. The main loop has three phases for each key tile,
// with barriers between them:
//
//   1. QK. Each warp multiplies its slice of Q and K, and stores partial logits to shared memory.
//   2. Softmax. Four lanes for each row add up the slices, apply the mask and store P.
//   3. PV. Each warp multiplies P with its slice of V.
//
// Only the two GEMMs depend on a register layout, and only through WarpMma.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/invariant_tile_scheduler.hpp"
#include "gpu/attention/key_loader.hpp"
#include "gpu/attention/output_accumulator.hpp"
#include "gpu/attention/softmax.hpp"
#include "gpu/attention/thread_coords.hpp"
#include "gpu/attention/tiling.hpp"

namespace latentkv::detail::gpu {

/// `SharedBytes` puts the kernel's max shared memory into its symbol, for .ci/gpu_kernels.py.
template <class Gpu, class Tiling, DType Type, int SharedBytes = Tiling::kMaxSharedBytes>
struct MmaKernel {
  static constexpr int kThreads = Tiling::kThreads;

  AttentionParams params;
  Schedule schedule;
  /// Whether the cache's rows, and the queries, are of `Type` and aligned to 16 bytes.
  bool can_copy_keys;
  bool can_copy_queries;

  LATENTKV_DEVICE void operator()() const {
    for (InvariantTileScheduler<Gpu> work(schedule, params.kv_heads); !work.done(); work.next()) {
      LATENTKV_GPU_NO_UNROLL
      for (int first = 0; first < Tiling::kTileRows; first += Tiling::kRows) {
        if (first > 0 && first >= work.split().tile.rows) break;
        Accumulator acc;
        Gpu::reload(*this).attend(sub_tile(work.split(), first), acc);
        Gpu::reload(*this).epilogue(sub_tile(work.split(), first), acc);
      }
      work.template merge<kThreads>(Gpu::reload(params));
    }
  }

 private:
  using Mma = WarpMma<Gpu>;
  using Coords = ThreadCoords<Gpu, Tiling>;
  using Accumulator = OutputAccumulator<Gpu, Tiling, Type>;
  using Row = RowLoader<Gpu, Tiling, Type>;
  using Loader = KeyLoader<Gpu, Tiling, Type>;

  // Sizes in 16 x 16 MMA blocks.
  static constexpr int kRowBlocks = Tiling::kWarpRows / kMmaSize;
  static constexpr int kKeyBlocks = Tiling::kKeys / kMmaSize;
  static constexpr int kQkBlocks = Tiling::kQkDim / Tiling::kSlices / kMmaSize;

  static constexpr int kRowsPerIter = kThreads / kLanesPerRow;
  // gfx90a's matrix cores flush f16 subnormals to zero. So in f16, P is scaled by 2^14, which also
  // keeps small probabilities precise on other chips. On CDNA each query row is scaled up too.
  static constexpr bool kScalesQueries = Type == DType::f16 && Gpu::kArch == Arch::cdna;
  static constexpr float kMaxOffset = Type == DType::f16 ? 14 : 0;

  using Queries = typename Mma::Fragment[kRowBlocks][kQkBlocks];

  /// The part of `split` that has up to kRows rows from `first_row` on.
  LATENTKV_DEVICE KvSplit sub_tile(KvSplit split, int first_row) const {
    if constexpr (Tiling::kTileRows > Tiling::kRows) {
      QTile& tile = split.tile;
      const QueryRow first = tile.row(first_row, /*kv_head=*/0, params.group_size);
      tile.causal_end += first.token - tile.token;
      tile.token = first.token;
      tile.first_head = first.head;
      tile.rows = min(tile.rows - first_row, Tiling::kRows);
      if (split.partial_row >= 0) split.partial_row += first_row;
    }
    return split;
  }

  LATENTKV_DEVICE void attend(const KvSplit& split, Accumulator& acc) const {
    Loader loader(params, split, can_copy_keys);
    start_rows(split.tile);
    Queries queries = {};
    load_queries(split, Tiling::tile(loader.free_stage()), queries);

    // A schedule with larger key tiles may end a split whole tiles past the last key.
    const int end_key = min(split.end_key, split.tile.keys.end);
    for (int first_key = split.first_key; first_key < end_key; first_key += Tiling::kKeys) {
      const int stage = loader.next();
      gemm_qk(queries, Tiling::tile(stage));
      Gpu::barrier();
      for_softmax_rows(
          [&](const Coords& coords, int row) { softmax_step(coords, row, first_key, stage); });
      Gpu::barrier();
      acc.rescale();
      acc.gemm_pv(Tiling::tile(stage));
    }
  }

  /// Calls visit(coords, row) for each of this thread's softmax rows. The branch is warp-uniform.
  template <class Visit>
  static LATENTKV_DEVICE void for_softmax_rows(const Visit& visit) {
    const Coords coords{};
    LATENTKV_GPU_UNROLL
    for (int first = 0; first < Tiling::kRows; first += kRowsPerIter) {
      const int row = first + coords.softmax_row();
      if (Tiling::kRows % kRowsPerIter == 0 || row < Tiling::kRows) visit(coords, row);
    }
  }

  LATENTKV_DEVICE void start_rows(const QTile& tile) const {
    auto& shared = Tiling::shared();
    for_softmax_rows([&](const Coords& coords, int row) {
      Gpu::store(&shared.softmaxes[row][coords.row_lane()], RowSoftmax<Gpu>());
      if (coords.row_lane() == 0)
        Gpu::store(&shared.masks[row], RowMask::of<Gpu>(params, tile, row));
    });
  }

  /// Loads Q into registers through the free key tile `tile`, kKeys rows at a time.
  LATENTKV_DEVICE void load_queries(const KvSplit& split, std::uint16_t* tile,
                                    Queries& queries) const {
    const Coords coords{};
    LATENTKV_GPU_NO_UNROLL
    for (int first = 0; first < split.tile.rows; first += Tiling::kKeys) {
      if (first > 0) Gpu::barrier();
      stage_query(split, first + Row().index(), tile);
      if constexpr (kScalesQueries) {
        const Row staged;
        const float scale = staged.scale_up_f16_query(tile);
        if (staged.lane() == 0)
          Gpu::store(&Tiling::shared().query_scales[first + staged.index()], scale);
      }
      Gpu::barrier();
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        const int row = coords.first_row(block) - first;
        if (row < 0 || row >= Tiling::kKeys) continue;
        LATENTKV_GPU_UNROLL
        for (int k_block = 0; k_block < kQkBlocks; ++k_block) {
          const int column = (coords.slice() * kQkBlocks + k_block) * kMmaSize;
          queries[block][k_block] =
              Mma::load(Tiling::block_at(tile, row, column), Tiling::kStride, coords.lane());
        }
      }
    }
  }

  LATENTKV_DEVICE void stage_query(const KvSplit& split, int row, std::uint16_t* tile) const {
    const bool exists = row < split.tile.rows;
    const QueryRow query = split.tile.row(exists ? row : 0, split.kv_head, params.group_size);
    const auto source = [&](const InputView& view) {
      return static_cast<const std::byte*>(view.at(query.token, query.head));
    };
    const typename Row::Sources sources{{source(params.query), source(params.query_rope), nullptr},
                                        exists};
    if (can_copy_queries) {
      typename Row::Vecs vecs;
      Row().template load<2>(params, sources, vecs);
      return Row().template store<2>(vecs, tile);
    }
    LATENTKV_GPU_NO_UNROLL
    for (int part = key_part; part <= rope_part; ++part) {
      const bool is_key = part == key_part;
      Row().convert_query(is_key ? params.query.dtype : params.query_rope.dtype,
                          is_key ? sources.rows[key_part] : sources.rows[rope_part], part,
                          exists ? params.part(part).width : 0, tile);
    }
  }

  LATENTKV_DEVICE void gemm_qk(const Queries& queries, const std::uint16_t* tile) const {
    const Coords coords{};
    const int key_tiles = has_residual(params.part(key_part).format) ? 2 : 1;
    LATENTKV_GPU_UNROLL
    for (int key_block = 0; key_block < kKeyBlocks; ++key_block) {
      typename Mma::Accumulator logits[kRowBlocks] = {};
      LATENTKV_GPU_NO_UNROLL
      for (int key_tile = 0; key_tile < key_tiles; ++key_tile) {
        const int row = key_tile * Tiling::kKeys + key_block * kMmaSize;
        LATENTKV_GPU_UNROLL
        for (int k_block = 0; k_block < kQkBlocks; ++k_block) {
          const int column = (coords.slice() * kQkBlocks + k_block) * kMmaSize;
          const auto keys =
              Mma::load(Tiling::block_at(tile, row, column), Tiling::kStride, coords.lane());
          LATENTKV_GPU_UNROLL
          for (int block = 0; block < kRowBlocks; ++block) {
            Mma::template multiply<Type>(logits[block], queries[block][k_block], keys);
          }
        }
      }
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        store_logits(coords, logits[block], key_block, block);
      }
    }
  }

  static LATENTKV_DEVICE void store_logits(const Coords& coords,
                                           const typename Mma::Accumulator& logits, int key_block,
                                           int block) {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Mma::kLaneRows; ++index) {
      const int row = coords.acc_row(block, index);
      float* const positions =
          &Tiling::shared()
               .logits[coords.slice()][key_block][row][Mma::first_position(coords.lane())];
      LATENTKV_GPU_UNROLL
      for (int first = 0; first < Mma::kLaneColumns; first += 4) {
        const float* const vec4 = &logits.at[index][first];
        Gpu::store(reinterpret_cast<Float4*>(positions + first),
                   Float4{{vec4[0], vec4[1], vec4[2], vec4[3]}});
      }
    }
  }

  LATENTKV_DEVICE void softmax_step(const Coords& coords, int row, int first_key, int stage) const {
    constexpr int kLaneKeys = Tiling::kKeys / kLanesPerRow;
    auto& shared = Tiling::shared();
    float logits[kLaneKeys] = {};
    LATENTKV_GPU_UNROLL
    for (int key_block = 0; key_block < kKeyBlocks; ++key_block) {
      LATENTKV_GPU_UNROLL
      for (const auto& slice_logits : shared.logits) {
        const auto* const vec4s = reinterpret_cast<const Float4*>(slice_logits[key_block][row]);
        const Float4 vec4 = Gpu::load(vec4s + coords.row_lane());
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          logits[key_block * 4 + index] += vec4[index];
        }
      }
    }

    float scale = params.logit_scale;
    if constexpr (kScalesQueries) scale *= Gpu::load(&shared.query_scales[row]);
    const std::uint32_t visible = Gpu::load(&shared.masks[row]).visible_keys(first_key);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      const std::uint32_t exists = Gpu::load(&shared.key_valid[stage][coords.key_of(index)]);
      const bool is_visible = (visible >> coords.key_of(index) & exists) != 0;
      logits[index] = is_visible ? logits[index] * scale : -kInfinity;
    }
    RowSoftmax<Gpu> softmax = Gpu::load(&shared.softmaxes[row][coords.row_lane()]);
    const float factor = softmax.advance(logits, kMaxOffset);
    Gpu::store(&shared.softmaxes[row][coords.row_lane()], softmax);
    if (coords.row_lane() == 0) Gpu::store(&shared.rescales[row], factor);

    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; index += Mma::kAdjacentColumns) {
      store_adjacent<Gpu>(Type, &shared.probs[row][0], coords.key_of(index), &logits[index]);
    }
  }

  LATENTKV_DEVICE void epilogue(const KvSplit& split, const Accumulator& acc) const {
    auto& shared = Tiling::shared();
    for_softmax_rows([&](const Coords& coords, int row) {
      const RowSoftmax<Gpu> softmax = Gpu::load(&shared.softmaxes[row][coords.row_lane()]);
      const float factor = softmax.epilogue(params, schedule, split, row);
      if (coords.row_lane() == 0) Gpu::store(&shared.output_scales[row], factor);
    });
    Gpu::barrier();
    acc.store(params, schedule, split);
  }
};

}  // namespace latentkv::detail::gpu
