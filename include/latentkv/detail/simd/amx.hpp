// The AMX instructions on int8 and bf16. They are inline assembly, so they need no compiler flag;
// a caller must check the CPU, and have the operating system's permission.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latentkv/detail/simd/simd.hpp"

#if LATENTKV_TARGET == LATENTKV_TARGET_AVX512_VNNI

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

/// Every one of the eight tile registers holds this many rows of kLanes 32-bit words.
inline constexpr int kAmxRows = 16;
inline constexpr std::ptrdiff_t kAmxRowBytes = kLanes * sizeof(std::int32_t);
inline constexpr std::ptrdiff_t kAmxWords = std::ptrdiff_t{kAmxRows} * kLanes;

/// Whether a tile's bytes are signed. An int16 has an unsigned low byte and a signed high one.
inline constexpr bool kUnsigned = false;
inline constexpr bool kSigned = true;

/// The operand of ldtilecfg.
struct alignas(64) AmxConfig {
  std::uint8_t palette = 0;  ///< 0 means that the tile registers are not in use.
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};

#ifdef LATENTKV_EMULATED_INTRINSICS
using Amx = EmulatedAmx;
#else
// Follows each tile instruction. While the core's other hardware thread is busy, tile instructions
// that come back to back run a third slower than with these between them, as measured on Emerald
// Rapids. On a core of its own they cost nothing.
#define LATENTKV_AMX_PADDING "\n.rept 12\nnop\n.endr"

struct Amx {
  static void configure(const AmxConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
  static void read_config(AmxConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }

  template <int Register>
  LATENTKV_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Register));
  }

  /// Loads kAmxRows rows of kAmxRowBytes, which start `stride` bytes apart.
  template <int Register>
  LATENTKV_INLINE static void load(const void* rows, std::ptrdiff_t stride = kAmxRowBytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" LATENTKV_AMX_PADDING
                 :
                 : "r"(rows), "r"(stride), "i"(Register)
                 : "memory");
  }

  /// Like `load`, for rows that should not displace others from L1.
  template <int Register>
  LATENTKV_INLINE static void load_nontemporal(const void* rows,
                                               std::ptrdiff_t stride = kAmxRowBytes) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" LATENTKV_AMX_PADDING
                 :
                 : "r"(rows), "r"(stride), "i"(Register)
                 : "memory");
  }

  template <int Register>
  LATENTKV_INLINE static void store(void* rows, std::ptrdiff_t stride = kAmxRowBytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" LATENTKV_AMX_PADDING
                 :
                 : "r"(rows), "r"(stride), "i"(Register)
                 : "memory");
  }

  /// In f32, acc[m][n] += the sum over k of the dot product of the two bf16 of a[m][k] and b[k][n].
  /// Subnormal inputs and results count as zero.
  template <int Acc, int A, int B>
  LATENTKV_INLINE static void multiply_add_bf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" LATENTKV_AMX_PADDING
                 :
                 : "i"(Acc), "i"(A), "i"(B));
  }

  /// acc[m][n] += the sum over k of the dot product of the four bytes of a[m][k] and b[k][n].
  template <int Acc, int A, bool SignedA, int B, bool SignedB>
  LATENTKV_INLINE static void multiply_add() {
    if constexpr (SignedA && SignedB) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" LATENTKV_AMX_PADDING
                   :
                   : "i"(Acc), "i"(A), "i"(B));
    } else if constexpr (SignedA) {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" LATENTKV_AMX_PADDING
                   :
                   : "i"(Acc), "i"(A), "i"(B));
    } else if constexpr (SignedB) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" LATENTKV_AMX_PADDING
                   :
                   : "i"(Acc), "i"(A), "i"(B));
    } else {
      asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" LATENTKV_AMX_PADDING
                   :
                   : "i"(Acc), "i"(A), "i"(B));
    }
  }
};
#undef LATENTKV_AMX_PADDING
#endif

/// Configures the calling thread's tile registers, and puts the engine's configuration back when it
/// goes out of scope: some engines load theirs only once for each thread.
class AmxScope {
 public:
  AmxScope() {
    Amx::read_config(saved_);
    Amx::configure(kConfig);
  }
  ~AmxScope() { Amx::configure(saved_); }
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;

 private:
  static constexpr AmxConfig kConfig{.palette = 1,
                                     .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                     .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  AmxConfig saved_;
};

/// 256 * upper + lower, modulo 2^32.
LATENTKV_INLINE I32 shift_byte_and_add(I32 upper, I32 lower) {
  return _mm512_add_epi32(_mm512_slli_epi32(upper, 8), lower);
}

/// The two bytes of four int16 codes in each lane: code = 256 * high + low.
struct BytePlanes {
  I32 low;
  I32 high;
};

/// Splits the pairs (a, b) and (c, d) of each lane into their bytes, in the order a, c, b, d.
LATENTKV_INLINE BytePlanes split_bytes(I32 first, I32 second) {
  constexpr __mmask64 kOddBytes = 0xAAAAAAAAAAAAAAAA;
  const I32 swapped = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
  return {_mm512_mask_shuffle_epi8(first, kOddBytes, second, swapped),
          _mm512_mask_shuffle_epi8(second, ~kOddBytes, first, swapped)};
}

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET

#endif
