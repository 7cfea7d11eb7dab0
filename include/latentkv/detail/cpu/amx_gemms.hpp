// The int16 QK and PV GEMMs on AMX. mainloop.hpp describes the interface.
//
// Both are software pipelines over blocks of kAmxRows x kLanes results: while the tile unit
// multiplies one block, the vector units run the epilogue of an earlier one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "latentkv/detail/cpu/amx_layout.hpp"
#include "latentkv/detail/cpu/amx_tile.hpp"
#include "latentkv/detail/cpu/int16_base.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class Widths>
class AmxGemms : public Int16GemmsBase<Widths, AmxLayout> {
 public:
  using Base = Int16GemmsBase<Widths, AmxLayout>;
  using Word = std::int32_t;
  using Scope = AmxScope;
  static constexpr std::string_view kName = "amx-int16";

  AmxGemms(const AttentionShape& shape, int max_rows, Arena& arena)
      : Base(shape, max_rows, arena),
        prob_tiles_(arena.take<Word>(max_rows / kLanes * AmxLayout::kBlockStride)) {}

  [[gnu::noinline]] void qk(const KeyTileArgs& step) const {
    Base::start_key_tile(step);
    AmxAccumulators key_products;
    AmxAccumulators rope_products[2];
    LogitBlock pending;
    int blocks = 0;
    const KeyRange keys = bounding_range(step.mask.any(), kAmxRows);
    for (int key = keys.begin; key < keys.end; key += kAmxRows) {
      Base::pack_micro_tile(step, key);
      const KeyBits micro_tile = keys_between(key, key + kAmxRows);
      for (int row = 0; row < step.tile.rows; row += kLanes) {
        if ((step.mask.any(row, kLanes) & micro_tile) == 0) continue;
        AmxAccumulators& rope = rope_products[blocks++ % 2];
        qk_block(row, key_products, rope, pending, step.prefetcher);
        pending = {&key_products, widths_.rope > 0 ? &rope : nullptr, key, row, 0};
      }
    }
    AmxMma::drain(key_products);
    write_logits(pending, kAmxRows);
  }

  [[gnu::noinline]] void pv(const KeyTileArgs& step, const SoftmaxState& state) const {
    const CompactedProbs probs = probs_->prepare_pv(key_tile_, step);
    if (probs.count == 0) return;
    const KeyRange keys = bounding_range(step.mask.any(), 2);
    float* acc_rows[kMaxTileRows];
    for (int column = 0; column < probs.count; ++column) {
      acc_rows[column] = state.acc + probs.rows[column] * state.stride;
    }
    for (int first = 0; first < probs.count; first += kAmxRows) {
      transpose_probs(probs.words + first, keys, prob_tiles(first));
    }

    const std::ptrdiff_t columns = std::ptrdiff_t{widths_.value} * kVecPairLanes;
    AmxAccumulators products[2];
    AmxAccumulators* stored = &products[0];
    AmxAccumulators* free = &products[1];
    OutputBlock in_registers;
    OutputBlock in_memory;
    for (int first = 0; first < probs.count; first += kAmxRows) {
      const int rows = std::min(probs.count - first, kAmxRows);
      TilePair prob_pair = AmxLayout::tiles_at(prob_tiles(first));
      const Word* values = key_tile_.values;
      for (std::ptrdiff_t column = 0; column < columns; column += kLanes) {
        AmxMma::add(prob_pair, AmxLayout::tiles_at(values), free, AddOutputs{in_memory, *stored});
        std::swap(stored, free);
        in_memory = in_registers;
        in_registers = {acc_rows + first, probs.scales + first, column, rows};
        prob_pair = {};
        values += AmxLayout::kBlockStride;
        step.prefetcher.advance();
      }
    }
    AmxMma::drain(*free);
    for (int part = 0; part < AmxMma::kMmasPerStep; ++part) {
      AddOutputs{in_memory, *stored}(part);
      AddOutputs{in_registers, *free}(part);
    }
  }

 private:
  using Base::depth, Base::key_depth;
  using Base::key_tile_, Base::logits_, Base::probs_, Base::queries_, Base::scales_, Base::widths_;

  /// A block of QK whose logits are still to be written.
  struct LogitBlock {
    const AmxAccumulators* key_products = nullptr;
    const AmxAccumulators* rope_products = nullptr;
    std::ptrdiff_t first_key = 0;
    std::ptrdiff_t first_row = 0;
    int keys_done = kAmxRows;
  };

  /// Where a block of PV is to be added.
  struct OutputBlock {
    float* const* acc_rows = nullptr;
    const float* scales = nullptr;
    std::ptrdiff_t column = 0;
    int rows = 0;
  };

  /// PV's epilogue, in one part for each product.
  struct AddOutputs {
    const OutputBlock& block;
    const AmxAccumulators& products;

    LATENTKV_INLINE void operator()(int part) const {
      constexpr int kRows = kAmxRows / AmxMma::kMmasPerStep;
      LATENTKV_UNROLL
      for (int index = 0; index < kRows; ++index) {
        const int row = part * kRows + index;
        if (row >= block.rows) return;
        float* const acc = block.acc_rows[row] + block.column;
        store(acc, multiply_add(products.row_i32(row), splat(block.scales[row]), load(acc)));
      }
    }
  };

  struct NoOverlap {
    void operator()(int /*part*/) const {}
  };

  Word* prob_tiles(int first_column) const {
    return prob_tiles_ + first_column / kAmxRows * AmxLayout::kBlockStride;
  }

  /// QK's epilogue for the next `count` keys of the block.
  LATENTKV_INLINE void write_logits(LogitBlock& block, int count) const {
    const F32 query_scale = load(scales_->query + block.first_row);
    const F32 rope_scale = load(scales_->query_rope + block.first_row);
    const KeyScales& key_scales = *key_tile_.scales;
    float* const logits = logits_ + block.first_row;
    const int end = std::min(block.keys_done + count, kAmxRows);
    for (std::ptrdiff_t index = block.keys_done; index < end; ++index) {
      const std::ptrdiff_t key = block.first_key + index;
      F32 logit =
          block.key_products->row_f32(index) * (splat(key_scales.key.scale[key]) * query_scale);
      if (block.rope_products != nullptr) {
        const F32 scale = splat(key_scales.rope.scale[key]) * rope_scale;
        logit = multiply_add(block.rope_products->row_i32(index), scale, logit);
      }
      store(logits + key * kLogitsStride, logit);
    }
    block.keys_done = end;
  }

  /// Multiplies the micro-tile's keys by kLanes rows: the rope part into `rope_products`, and then
  /// the key part, which stays in the registers. Meanwhile the `previous` block's key part goes
  /// from the registers to `key_products`, and its logits are written.
  LATENTKV_INLINE void qk_block(std::ptrdiff_t first_row, AmxAccumulators& key_products,
                                AmxAccumulators& rope_products, LogitBlock& previous,
                                Prefetcher& prefetcher) const {
    const Word* const queries = queries_ + first_row * depth();
    const auto key_steps = static_cast<int>(key_depth() / kVecPairLanes);
    const auto steps = static_cast<int>(depth() / kVecPairLanes);
    const int keys_per_step = ceil_div(kAmxRows, key_steps);
    AmxAccumulators* finished = &key_products;
    for (int step = key_steps; step < steps; ++step) {
      qk_step(queries, step, std::exchange(finished, nullptr));
    }
    if (steps > key_steps) finished = &rope_products;
    for (int step = 0; step < key_steps; ++step) {
      qk_step(queries, step, std::exchange(finished, nullptr));
      write_logits(previous, keys_per_step);
      prefetcher.advance();
    }
  }

  LATENTKV_INLINE void qk_step(const Word* queries, std::ptrdiff_t step,
                               AmxAccumulators* finished) const {
    const Word* const query_tiles = queries + step * 2 * kAmxWords;
    AmxMma::add(AmxLayout::tiles_at(key_tile_.keys + step * AmxLayout::kBlockStride),
                {query_tiles, query_tiles + kAmxWords}, finished, NoOverlap{});
  }

  /// Turns kLanes columns of probabilities into the rows of a pair of tiles.
  static void transpose_probs(const Word* words, KeyRange keys, Word* tiles) {
    const auto pair_at = [&](int key) {
      return key >= keys.begin && key < keys.end ? load(words + key / 2 * kLogitsStride) : splat(0);
    };
    F32 low[kLanes];
    F32 high[kLanes];
    LATENTKV_UNROLL
    for (int word = 0; word < kLanes; ++word) {
      const int key = word * AmxLayout::kVnniKeys;
      const BytePlanes planes = split_bytes(pair_at(key), pair_at(key + 2));
      low[word] = _mm512_castsi512_ps(planes.low);
      high[word] = _mm512_castsi512_ps(planes.high);
    }
    transpose(low);
    transpose(high);
    LATENTKV_UNROLL
    for (std::ptrdiff_t row = 0; row < kAmxRows; ++row) {
      AmxLayout::store_planes(tiles + row * kLanes,
                              {_mm512_castps_si512(low[row]), _mm512_castps_si512(high[row])});
    }
  }

  Word* prob_tiles_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
