// The weight matmul for many tokens, which dequantises and packs each panel of weights once.
#pragma once

#include <algorithm>
#include <cstddef>

#include "latentkv/detail/cpu/matmul_slice.hpp"
#include "latentkv/detail/cpu/prefetch.hpp"
#include "latentkv/detail/cpu/register_tile.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Handles weights in either layout. A panel of kVecPairLanes output columns is packed as f32 with
/// those columns across the lanes, and the inputs are broadcast.
class PackedGemm {
 public:
  static void run(const MatmulSlice& slice, bool transposed) {
    const int depth = transposed ? slice.weights.rows : slice.weights.cols;
    alignas(kCacheLineBytes) float panel[kDepth * kVecPairLanes];
    for (int token = 0; token < slice.tokens; token += kTokens) {
      for (int first = slice.begin; first < slice.end; first += kColumns) {
        for (int inner = 0; inner < depth; inner += kDepth) {
          for (int column = first; column < std::min(first + kColumns, slice.end);
               column += kVecPairLanes) {
            const PanelExtent extent{inner, std::min(kDepth, depth - inner), column,
                                     std::min(kVecPairLanes, slice.end - column)};
            transposed ? pack_rows(slice, extent, panel) : pack_transposed(slice, extent, panel);
            multiply(slice, extent, panel, token, std::min(token + kTokens, slice.tokens));
          }
        }
      }
    }
  }

 private:
  // The panel stays in L1. The inputs [kTokens, kDepth] and the outputs [kTokens, kColumns] stay in
  // L2.
  static constexpr int kDepth = 4096 / kVecPairLanes;
  static constexpr int kTokens = 144;
  static constexpr int kColumns = 256;

  struct PanelExtent {
    int inner;
    int depth;
    int column;
    int columns;
  };

  /// Dequantises `count` weights of a stored row. May write up to one vector pair beyond them.
  static void dequantise(const MatmulSlice& slice, int row, int begin, int count, float* values) {
    with_element_loader(slice.weights.dtype, [&](auto loader) {
      for (int col = begin; col < begin + count;) {
        const int end = slice.scale_block_end(col, begin + count);
        const F32 scale = splat(slice.weights.scale_at(row, col) * loader.kLoadScale);
        for (const std::byte* data = slice.weights.at(row, col); col < end; col += kVecPairLanes) {
          store(values + (col - begin), loader.load(data, end - col) * scale);
          data += kVecPairLanes * loader.kBytes;
        }
        col = end;
      }
    });
  }

  /// Packs a panel whose output columns run along the stored rows.
  static void pack_rows(const MatmulSlice& slice, const PanelExtent& extent, float* panel) {
    float row[2 * kVecPairLanes] = {};
    for (std::ptrdiff_t inner = 0; inner < extent.depth; ++inner) {
      dequantise(slice, extent.inner + static_cast<int>(inner), extent.column, extent.columns, row);
      store(panel + inner * kVecPairLanes, load_vec_pair(row));
    }
  }

  /// Packs a panel whose output columns are the stored rows.
  static void pack_transposed(const MatmulSlice& slice, const PanelExtent& extent, float* panel) {
    alignas(kCacheLineBytes) float rows[kLanes][kDepth + kVecPairLanes];
    for (int half = 0; half < kVecPairLanes; half += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = extent.column + std::min(half + lane, extent.columns - 1);
        dequantise(slice, row, extent.inner, extent.depth, rows[lane]);
        store(rows[lane] + extent.depth, splat(0.0F));
        if (row + kVecPairLanes < slice.end) {
          prefetch_bytes(slice.weights.at(row + kVecPairLanes, extent.inner),
                         extent.depth * dtype_bytes(slice.weights.dtype));
        }
      }
      for (std::ptrdiff_t inner = 0; inner < extent.depth; inner += kLanes) {
        F32 block[kLanes];
        LATENTKV_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          block[lane] = load(rows[lane] + inner);
        }
        transpose(block);
        LATENTKV_UNROLL
        for (int offset = 0; offset < kLanes; ++offset) {
          store(panel + (inner + offset) * kVecPairLanes + half, block[offset]);
        }
      }
    }
  }

  static void multiply(const MatmulSlice& slice, const PanelExtent& extent, const float* panel,
                       int first_token, int end_token) {
    for (int token = first_token, tokens = 0; token < end_token; token += tokens) {
      tokens = next_tile_size(end_token - token, kMr);
      dispatch_count<kMr>(tokens, [&](auto count) {
        multiply_tile<decltype(count)::kValue>(slice, extent, panel, token);
      });
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void multiply_tile(const MatmulSlice& slice, const PanelExtent& extent,
                                              const float* panel, int first_token) {
    const float* const input = slice.input + first_token * slice.input_stride + extent.inner;
    RegisterTile<float, Tokens, 2> tile;
    LATENTKV_UNROLL_4
    for (std::ptrdiff_t inner = 0; inner < extent.depth; ++inner) {
      tile.add(input + inner, slice.input_stride, panel + inner * kVecPairLanes, kLanes);
    }
    float* const output = slice.output + first_token * slice.output_stride + extent.column;
    LATENTKV_UNROLL
    for (std::ptrdiff_t token = 0; token < Tokens; ++token) {
      add_floats(output + token * slice.output_stride, extent.columns,
                 {tile.acc[token][0], tile.acc[token][1]});
    }
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
