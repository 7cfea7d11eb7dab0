// Attention on matrix cores: the one tile algorithm of every GPU.
//
// A row of 512 sums does not fit one warp's registers, so several warps share each query row, each
// with a *slice* of the columns. A step over a tile of keys has three parts, with barriers between:
//
//   1. Each warp multiplies its slice of the queries and keys, and leaves the products in shared
//      memory.
//   2. Four lanes for each row add the slices, mask them, and advance the row's softmax.
//   3. Each warp multiplies the weights with its slice of the values.
//
// Only parts 1 and 3 know a register layout, and they know it through Matrix alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/key_loader.hpp"
#include "gpu/attention/output_accumulator.hpp"
#include "gpu/attention/softmax.hpp"
#include "gpu/attention/thread_coords.hpp"
#include "gpu/attention/tiling.hpp"

namespace latentkv::detail::gpu {

/// `SharedBytes` puts the kernel's largest need into its symbol, where the build's checks read it.
template <class Gpu, class Tiling, DType Type, int SharedBytes = Tiling::kMostSharedBytes>
struct MatrixKernel {
  static constexpr int kThreads = Tiling::kThreads;

  Call call;
  Schedule schedule;
  /// Whether the cache's rows, and the queries, are of `Type` and start on 16 bytes.
  bool direct_keys;
  bool direct_queries;

  LATENTKV_DEVICE void operator()() const {
    for (PieceWalk<Gpu> walk(schedule, call.kv_heads); !walk.done(); walk.next()) {
      Sums sums;
      Gpu::anew(*this).attend(walk.piece(), sums);
      Gpu::anew(*this).finish(walk.piece(), sums);
    }
  }

 private:
  using Mma = Matrix<Gpu>;
  using Role = ThreadRole<Gpu, Tiling>;
  using Sums = OutputSums<Gpu, Tiling, Type>;
  using Row = TileRow<Gpu, Tiling, Type>;
  using Feed = KeyFeed<Gpu, Tiling, Type>;

  // In blocks of 16.
  static constexpr int kRowBlocks = Tiling::kWarpRows / kBlock;
  static constexpr int kKeyBlocks = Tiling::kKeys / kBlock;
  static constexpr int kDepthBlocks = Tiling::kDepth / Tiling::kSlices / kBlock;

  static constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
  // gfx90a's matrix cores take f16 subnormals as zero. So f16 weights reach 2^14, which also keeps
  // faint ones precise elsewhere, and on CDNA each query row is made as large as it can be.
  static constexpr bool kEnlargesQueries = Type == DType::f16 && Gpu::kFamily == Family::cdna;
  static constexpr float kHeadroom = Type == DType::f16 ? 14 : 0;

  using Queries = typename Mma::Fragment[kRowBlocks][kDepthBlocks];

  LATENTKV_DEVICE void attend(const Piece& piece, Sums& sums) const {
    Feed feed(call, piece, direct_keys);
    start_rows(piece.tile);
    Queries queries = {};
    load_queries(piece, Tiling::tile(feed.spare_stage()), queries);

    for (int first_key = piece.first_key; first_key < piece.end_key; first_key += Tiling::kKeys) {
      const int stage = feed.next();
      multiply_keys(queries, Tiling::tile(stage));
      Gpu::barrier();
      for_softmax_rows([&](const Role& role, int row) { weigh(role, row, first_key, stage); });
      Gpu::barrier();
      sums.decay();
      sums.add_values(Tiling::tile(stage));
    }
  }

  /// Calls visit(role, row) for this thread's rows in part 2. Whole warps have a row or none.
  template <class Visit>
  static LATENTKV_DEVICE void for_softmax_rows(const Visit& visit) {
    const Role role;
    LATENTKV_GPU_UNROLL
    for (int first = 0; first < Tiling::kRows; first += kRowsAtOnce) {
      const int row = first + role.softmax_row();
      if (Tiling::kRows % kRowsAtOnce == 0 || row < Tiling::kRows) visit(role, row);
    }
  }

  LATENTKV_DEVICE void start_rows(const RowTile& tile) const {
    auto& shared = Tiling::shared();
    for_softmax_rows([&](const Role& role, int row) {
      Gpu::store(&shared.softmaxes[row][role.row_lane()], RowSoftmax<Gpu>());
      if (role.row_lane() == 0) Gpu::store(&shared.masks[row], RowMask::of<Gpu>(call, tile, row));
    });
  }

  /// They pass through `tile`, as many rows at a time as it has.
  LATENTKV_DEVICE void load_queries(const Piece& piece, std::uint16_t* tile,
                                    Queries& queries) const {
    const Role role;
    LATENTKV_GPU_NO_UNROLL
    for (int first = 0; first < piece.tile.rows; first += Tiling::kKeys) {
      if (first > 0) Gpu::barrier();
      stage_query(piece, first + Row().index(), tile);
      if constexpr (kEnlargesQueries) {
        const Row staged;
        const float scale = staged.enlarge_f16_query(tile);
        if (staged.lane() == 0)
          Gpu::store(&Tiling::shared().query_scales[first + staged.index()], scale);
      }
      Gpu::barrier();
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        const int row = role.first_row(block) - first;
        if (row < 0 || row >= Tiling::kKeys) continue;
        LATENTKV_GPU_UNROLL
        for (int depth = 0; depth < kDepthBlocks; ++depth) {
          const int column = (role.slice() * kDepthBlocks + depth) * kBlock;
          queries[block][depth] =
              Mma::load(Tiling::block_at(tile, row, column), Tiling::kStride, role.lane());
        }
      }
    }
  }

  LATENTKV_DEVICE void stage_query(const Piece& piece, int row, std::uint16_t* tile) const {
    const bool exists = row < piece.tile.rows;
    const QueryRow query = piece.tile.row(exists ? row : 0, piece.kv_head, call.group);
    const auto source = [&](const InputView& view) {
      return static_cast<const std::byte*>(view.at(query.token, query.head));
    };
    const typename Row::Sources sources{{source(call.query), source(call.query_rope), nullptr},
                                        exists};
    if (direct_queries) {
      typename Row::Units units;
      Row().template load<2>(call, sources, units);
      return Row().template store<2>(units, tile);
    }
    LATENTKV_GPU_NO_UNROLL
    for (int part = key_part; part <= rope_part; ++part) {
      const bool is_key = part == key_part;
      Row().convert_query(is_key ? call.query.dtype : call.query_rope.dtype,
                          is_key ? sources.rows[key_part] : sources.rows[rope_part], part,
                          exists ? call.parts[part].width : 0, tile);
    }
  }

  LATENTKV_DEVICE void multiply_keys(const Queries& queries, const std::uint16_t* tile) const {
    const Role role;
    const int key_tiles = has_remainder(call.parts[key_part].format) ? 2 : 1;
    LATENTKV_GPU_UNROLL
    for (int key_block = 0; key_block < kKeyBlocks; ++key_block) {
      typename Mma::Sums products[kRowBlocks] = {};
      LATENTKV_GPU_NO_UNROLL
      for (int key_tile = 0; key_tile < key_tiles; ++key_tile) {
        const int row = key_tile * Tiling::kKeys + key_block * kBlock;
        LATENTKV_GPU_UNROLL
        for (int depth = 0; depth < kDepthBlocks; ++depth) {
          const int column = (role.slice() * kDepthBlocks + depth) * kBlock;
          const auto keys =
              Mma::load(Tiling::block_at(tile, row, column), Tiling::kStride, role.lane());
          LATENTKV_GPU_UNROLL
          for (int block = 0; block < kRowBlocks; ++block) {
            Mma::template multiply<Type>(products[block], queries[block][depth], keys);
          }
        }
      }
      LATENTKV_GPU_UNROLL
      for (int block = 0; block < kRowBlocks; ++block) {
        store_products(role, products[block], key_block, block);
      }
    }
  }

  static LATENTKV_DEVICE void store_products(const Role& role, const typename Mma::Sums& products,
                                             int key_block, int block) {
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < Mma::kLaneRows; ++index) {
      const int row = role.sum_row(block, index);
      float* const positions =
          &Tiling::shared()
               .products[role.slice()][key_block][row][Mma::first_position(role.lane())];
      LATENTKV_GPU_UNROLL
      for (int first = 0; first < Mma::kLaneColumns; first += 4) {
        const float* const four = &products.at[index][first];
        Gpu::store(reinterpret_cast<Float4*>(positions + first),
                   Float4{{four[0], four[1], four[2], four[3]}});
      }
    }
  }

  LATENTKV_DEVICE void weigh(const Role& role, int row, int first_key, int stage) const {
    constexpr int kLaneKeys = Tiling::kKeys / kLanesPerRow;
    auto& shared = Tiling::shared();
    float logits[kLaneKeys] = {};
    LATENTKV_GPU_UNROLL
    for (int key_block = 0; key_block < kKeyBlocks; ++key_block) {
      LATENTKV_GPU_UNROLL
      for (const auto& of_slice : shared.products) {
        const auto* const fours = reinterpret_cast<const Float4*>(of_slice[key_block][row]);
        const Float4 four = Gpu::load(fours + role.row_lane());
        LATENTKV_GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          logits[key_block * 4 + index] += four[index];
        }
      }
    }

    float scale = call.logit_scale;
    if constexpr (kEnlargesQueries) scale *= Gpu::load(&shared.query_scales[row]);
    const std::uint32_t visible = Gpu::load(&shared.masks[row]).visible_keys(first_key);
    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; ++index) {
      const std::uint32_t exists = Gpu::load(&shared.key_exists[stage][role.key_of(index)]);
      const bool is_seen = (visible >> role.key_of(index) & exists) != 0;
      logits[index] = is_seen ? logits[index] * scale : -kInfinity;
    }
    RowSoftmax<Gpu> softmax = Gpu::load(&shared.softmaxes[row][role.row_lane()]);
    const float factor = softmax.advance(logits, kHeadroom);
    Gpu::store(&shared.softmaxes[row][role.row_lane()], softmax);
    if (role.row_lane() == 0) Gpu::store(&shared.decays[row], factor);

    LATENTKV_GPU_UNROLL
    for (int index = 0; index < kLaneKeys; index += Mma::kRun) {
      store_run<Gpu>(Type, &shared.weights[row][0], role.key_of(index), &logits[index]);
    }
  }

  LATENTKV_DEVICE void finish(const Piece& piece, const Sums& sums) const {
    auto& shared = Tiling::shared();
    for_softmax_rows([&](const Role& role, int row) {
      const RowSoftmax<Gpu> softmax = Gpu::load(&shared.softmaxes[row][role.row_lane()]);
      const float factor = softmax.finish(call, schedule, piece, row);
      if (role.row_lane() == 0) Gpu::store(&shared.factors[row], factor);
    });
    Gpu::barrier();
    sums.store(call, schedule, piece);
  }
};

}  // namespace latentkv::detail::gpu
