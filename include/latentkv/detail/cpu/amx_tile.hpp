// The microkernel of the AMX GEMMs: a block of int16 dot products.
//
// AMX has no int16 multiply. With a = 256 * a_high + a_low, and b likewise, a dot product is
//
//   65536 * (a_high . b_high) + 256 * (a_high . b_low + a_low . b_high) + a_low . b_low
//
// So four int8 products give the same integer as the vector instructions, and the same error
// estimate holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/simd/amx.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// The three terms of kAmxRows x kLanes dot products, in memory.
struct alignas(kCacheLineBytes) AmxAccumulators {
  /// Up to this width no term can overflow int32.
  static constexpr int kMaxWidth = 1 << 15;

  std::int32_t low[kAmxWords];
  std::int32_t cross[kAmxWords];
  std::int32_t high[kAmxWords];

  /// One row of the dot products, which need not fit int32.
  LATENTKV_INLINE F32 row_f32(std::ptrdiff_t row) const {
    const F32 radix = splat(256.0F);
    const F32 upper =
        multiply_add(to_f32(load(high + row * kLanes)), radix, to_f32(load(cross + row * kLanes)));
    return multiply_add(upper, radix, to_f32(load(low + row * kLanes)));
  }

  /// One row of dot products that fit int32. The terms may wrap around on the way.
  LATENTKV_INLINE F32 row_i32(std::ptrdiff_t row) const {
    const I32 upper = shift_byte_and_add(load(high + row * kLanes), load(cross + row * kLanes));
    return to_f32(shift_byte_and_add(upper, load(low + row * kLanes)));
  }
};

/// The two tiles of an operand.
struct TilePair {
  const std::int32_t* low;
  const std::int32_t* high;
};

/// The accumulators and operands in the tile registers.
///
/// Tile registers are not renamed, and a tile multiply's latency is about three times its issue
/// interval. So each accumulator is stored just before the next block reuses it, and the multiplies
/// are ordered to keep dependent ones far apart.
class AmxMma {
 public:
  static constexpr int kMmasPerStep = 4;

  /// Adds a * b, over 64 columns, to the accumulators. With a null `a.low`, the last `a` is used
  /// again. If `finished` is not null, the accumulators first go there and start again from zero.
  /// `overlap(product)` is called after each product, for vector work to run beside it.
  template <class Overlap>
  LATENTKV_INLINE static void add(TilePair a, TilePair b, AmxAccumulators* finished,
                                  const Overlap& overlap) {
    Amx::load_nontemporal<kBHigh>(b.high);
    if (a.low != nullptr) Amx::load<kAHigh>(a.high);
    if (finished != nullptr) store_and_zero<kHigh>(finished->high);
    Amx::multiply_add<kHigh, kAHigh, kSigned, kBHigh, kSigned>();
    overlap(0);

    if (a.low != nullptr) Amx::load<kALow>(a.low);
    if (finished != nullptr) store_and_zero<kCross>(finished->cross);
    Amx::multiply_add<kCross, kALow, kUnsigned, kBHigh, kSigned>();
    overlap(1);

    Amx::load_nontemporal<kBLow>(b.low);
    Amx::multiply_add<kCross, kAHigh, kSigned, kBLow, kUnsigned>();
    overlap(2);

    if (finished != nullptr) store_and_zero<kLow>(finished->low);
    Amx::multiply_add<kLow, kALow, kUnsigned, kBLow, kUnsigned>();
    overlap(3);
  }

  /// An idle tile unit powers down after about 400 ns, and takes 300 ns to wake up. A product into
  /// the spare register prevents that.
  LATENTKV_INLINE static void keep_awake() {
    Amx::multiply_add<kSpare, kALow, kUnsigned, kBLow, kUnsigned>();
  }

  /// Stores the last block.
  LATENTKV_INLINE static void drain(AmxAccumulators& finished) {
    Amx::store<kHigh>(finished.high);
    Amx::store<kCross>(finished.cross);
    Amx::store<kLow>(finished.low);
  }

 private:
  static constexpr int kLow = 0;
  static constexpr int kCross = 1;
  static constexpr int kHigh = 2;
  static constexpr int kSpare = 3;
  static constexpr int kALow = 4;
  static constexpr int kAHigh = 5;
  static constexpr int kBLow = 6;
  static constexpr int kBHigh = 7;

  template <int Register>
  LATENTKV_INLINE static void store_and_zero(std::int32_t* words) {
    Amx::store<Register>(words);
    Amx::zero<Register>();
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
