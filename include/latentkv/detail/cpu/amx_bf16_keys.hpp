// A key tile as bf16 rows, for AmxBf16Gemms. Rows of a bf16 cache are read in place where they
// allow it. All others are copied, and converted without rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "latentkv/detail/cpu/mainloop.hpp"
#include "latentkv/detail/simd/amx.hpp"
#include "latentkv/detail/simd/bf16_words.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Whether bf16 holds every value of the format, apart from a scale for the whole cache.
constexpr bool is_exact_in_bf16(CacheFormat format) {
  const BlockScaling scaling = block_scaling(format);
  if (scaling.scales != ScaleType::e8m0 && scaling.scales != ScaleType::e4m3) {
    return format == CacheFormat::bf16 || has_cache_scale(format);
  }
  constexpr int kBf16SignificandBits = 8;
  // An E8M0 scale is a power of two, and adds no bit to a code.
  const int scale_bits = scaling.scales == ScaleType::e4m3 ? significand_bits(CodeType::e4m3) : 0;
  return significand_bits(scaling.codes) + scale_bits <= kBf16SignificandBits;
}

/// kAmxRows rows of bf16 values, padded with zeros to whole vector pairs.
struct Bf16Rows {
  const std::byte* data;
  std::ptrdiff_t stride;  ///< Bytes.
};

/// Lives in a worker's scratch memory. A key that no row sees reads as zeros.
class AmxBf16Keys {
 public:
  static constexpr int kKeys = kKeyBitsWidth;
  static constexpr int kBlocks = kKeys / kAmxRows;
  /// The keys that one tile multiply of PV reduces over.
  static constexpr int kStepKeys = 2 * kAmxRows;
  static constexpr int kSteps = kKeys / kStepKeys;

  /// The stride of copied rows, which hold a key, its rope part and any separate value.
  static std::ptrdiff_t copy_stride(const AttentionShape& shape) {
    const RuntimeWidths widths(shape);
    const int vec_pairs = widths.key + widths.rope + (shape.values_alias_keys() ? 0 : widths.value);
    return (vec_pairs | 1) * kAmxRowBytes;  // An odd number of lines spreads over all cache sets.
  }

  /// `copies` has room for kKeys rows of `stride` bytes.
  void locate(const KeyTileArgs& step, std::byte* copies, std::ptrdiff_t stride) {
    has_value_norms_ = false;
    value_vec_pairs_ = ceil_div(value_width(step.cache.layout), kVecPairLanes);
    const KeyRange keys = bounding_range(step.mask.any(), kStepKeys);
    for (int first = keys.begin; first < keys.end; first += kAmxRows) {
      if (can_read_in_place(step, first)) {
        point_to_block(step, first);
      } else {
        copy_block(step, first, copies + first * stride, stride);
      }
    }
  }

  const Bf16Rows* key_blocks() const { return key_blocks_; }
  const Bf16Rows* rope_blocks() const { return rope_blocks_; }

  /// Writes one vector pair of the values' columns as PV's operand tiles:
  /// [2 halves of the columns, kSteps, kAmxWords]. `keys` is a multiple of kStepKeys.
  LATENTKV_INLINE void pack_values(std::ptrdiff_t vec_pair, KeyRange keys,
                                   std::int32_t* tiles) const {
    const std::ptrdiff_t offset = vec_pair * kAmxRowBytes;
    LATENTKV_UNROLL_4
    for (std::ptrdiff_t key = keys.begin; key < keys.end; key += 2) {
      std::int32_t* const words = tiles + key / 2 * kLanes;
      interleave_16_bit(values_[key] + offset, values_[key + 1] + offset, words,
                        words + kSteps * kAmxWords);
    }
  }

  /// The L2 norms [kKeys] of the values of `keys`, which must be the same for each call.
  const float* value_norms(KeyRange keys) {
    constexpr int kAtOnce = 4;
    for (int first = keys.begin; !has_value_norms_ && first < keys.end; first += kLanes) {
      for (int key = first; key < first + kLanes; key += kAtOnce) {
        const F32 squares[kAtOnce] = {sum_squares(key), sum_squares(key + 1), sum_squares(key + 2),
                                      sum_squares(key + 3)};
        reduce_add4(value_norms_ + key, squares);
      }
      store(value_norms_ + first, square_root(load(value_norms_ + first)));
    }
    has_value_norms_ = true;
    return value_norms_;
  }

 private:
  struct Bf16Writer {
    std::byte* next;

    LATENTKV_INLINE void write(const VecPair& values) {
      _mm512_storeu_si512(next, truncate_to_bf16(values));
      next += kAmxRowBytes;
    }
  };

  static int value_width(const RowLayout& layout) {
    return layout.stored_value_dim() > 0 ? layout.stored_value_dim() : layout.key_dim();
  }

  static bool has_whole_bf16_vectors(const RowView& row) {
    return row.format == CacheFormat::bf16 && row.width % kVecPairLanes == 0;
  }

  /// A tile load needs rows at one stride, and reads all of them.
  static bool can_read_in_place(const KeyTileArgs& step, int first) {
    const RowViews parts = RowViews::of_key(step.cache, {});
    const KeyBits block = keys_between(first, first + kAmxRows);
    if ((step.mask.any() & block) != block || !has_whole_bf16_vectors(parts.key) ||
        !has_whole_bf16_vectors(parts.rope) || !has_whole_bf16_vectors(parts.value)) {
      return false;
    }
    const KeyPointers* const keys = &step.key_tile.keys[first];
    // Rows that straddle cache lines take twice as long to load, and separate keys lie a whole
    // token apart, which maps them to a few cache sets. A copy pays if several blocks of rows read
    // it.
    const auto offsets = reinterpret_cast<std::uintptr_t>(keys[0].key) |
                         reinterpret_cast<std::uintptr_t>(keys[1].key);
    const bool is_slow = offsets % kCacheLineBytes != 0 || parts.value.width > 0;
    if (is_slow && step.tile.rows > kAmxRows) return false;
    for (int key = 2; key < kAmxRows; ++key) {
      if (keys[key].key - keys[key - 1].key != keys[1].key - keys[0].key ||
          keys[key].rope - keys[key - 1].rope != keys[1].rope - keys[0].rope) {
        return false;
      }
    }
    return true;
  }

  void point_to_block(const KeyTileArgs& step, int first) {
    const KeyPointers* const keys = &step.key_tile.keys[first];
    key_blocks_[first / kAmxRows] = {keys[0].key, keys[1].key - keys[0].key};
    rope_blocks_[first / kAmxRows] = {keys[0].rope, keys[1].rope - keys[0].rope};
    for (int key = 0; key < kAmxRows; ++key) {
      values_[first + key] = keys[key].value != nullptr ? keys[key].value : keys[key].key;
    }
  }

  /// Returns the end of the copy.
  LATENTKV_INLINE static std::byte* copy_part(RowView part, std::byte* target) {
    if (part.data != nullptr && has_whole_bf16_vectors(part)) {
      const std::ptrdiff_t bytes = part.width / kVecPairLanes * kAmxRowBytes;
      for (std::ptrdiff_t offset = 0; offset < bytes; offset += kAmxRowBytes) {
        // The barrier keeps this short loop from becoming a call of memcpy.
        const F32 words =
            keep_in_register(_mm512_castsi512_ps(_mm512_loadu_si512(part.data + offset)));
        _mm512_storeu_si512(target + offset, _mm512_castps_si512(words));
      }
      return target + bytes;
    }
    part.fp8_scale = 1;  // It is applied to the logits and the probabilities.
    Bf16Writer writer{target};
    dequantise_row(part, writer);
    return writer.next;
  }

  [[gnu::noinline]] void copy_block(const KeyTileArgs& step, int first, std::byte* rows,
                                    std::ptrdiff_t stride) {
    const std::ptrdiff_t key_bytes =
        ceil_div(step.cache.layout.key_dim(), kVecPairLanes) * kAmxRowBytes;
    key_blocks_[first / kAmxRows] = {rows, stride};
    rope_blocks_[first / kAmxRows] = {rows + key_bytes, stride};
    for (int key = first; key < first + kAmxRows; ++key, rows += stride) {
      const bool is_visible = has_key(step.mask.any(), key);
      const RowViews parts =
          RowViews::of_key(step.cache, is_visible ? step.key_tile.keys[key] : KeyPointers{});
      const bool is_value_in_place = is_visible && has_whole_bf16_vectors(parts.value);
      std::byte* end = rows;
      for (const RowView* part : {&parts.key, &parts.rope, &parts.value}) {
        if (part == &parts.value) {
          values_[key] = part->width == 0 ? rows : is_value_in_place ? part->data : end;
          if (is_value_in_place) break;
        }
        end = copy_part(*part, end);
      }
      if (key % 4 == 0) step.prefetcher.advance();
    }
  }

  LATENTKV_INLINE F32 sum_squares(int key) const {
    VecPair squares{splat(0.0F), splat(0.0F)};
    for (std::ptrdiff_t vec_pair = 0; vec_pair < value_vec_pairs_; ++vec_pair) {
      squares = add_squares(load_bf16_unordered(values_[key] + vec_pair * kAmxRowBytes), squares);
    }
    return squares.low + squares.high;
  }

  Bf16Rows key_blocks_[kBlocks];
  Bf16Rows rope_blocks_[kBlocks];
  const std::byte* values_[kKeys];
  float value_norms_[kKeys];
  int value_vec_pairs_;
  bool has_value_norms_;
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
