// The AMX instructions of detail/simd/amx.hpp in software, after Intel's instruction set reference.
// As on a CPU, using a register that is not configured ends the program.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>

class EmulatedAmx {
 public:
  template <class Config>
  static void configure(const Config& config) {
    config_ = std::bit_cast<ConfigBytes>(config);
    registers_ = {};
  }

  template <class Config>
  static void read_config(Config& config) {
    config = std::bit_cast<Config>(config_);
  }

  template <int Register>
  static void zero() {
    tile(Register) = {};
  }

  template <int Register>
  static void load(const void* rows, std::ptrdiff_t stride = sizeof(Row)) {
    for (int row = 0; row < kRows; ++row) {
      std::memcpy(&tile(Register)[row], static_cast<const char*>(rows) + row * stride, sizeof(Row));
    }
  }

  template <int Register>
  static void load_nontemporal(const void* rows, std::ptrdiff_t stride = sizeof(Row)) {
    load<Register>(rows, stride);
  }

  template <int Register>
  static void store(void* rows, std::ptrdiff_t stride = sizeof(Row)) {
    for (int row = 0; row < kRows; ++row) {
      std::memcpy(static_cast<char*>(rows) + row * stride, &tile(Register)[row], sizeof(Row));
    }
  }

  /// The even and the odd products have a sum each, and subnormal numbers count as zero.
  template <int Acc, int A, int B>
  static void multiply_add_bf16() {
    static_assert(Acc != A && Acc != B && A != B);
    Tile& acc = tile(Acc);
    const Tile& a = tile(A);
    const Tile& b = tile(B);
    for (int row = 0; row < kRows; ++row) {
      std::array<float, kRowWords> even{};
      std::array<float, kRowWords> odd{};
      for (int word = 0; word < kRowWords; ++word) {
        for (int column = 0; column < kRowWords; ++column) {
          even[column] = add_product(even[column], a[row][word] << 16, b[word][column] << 16);
          odd[column] = add_product(odd[column], a[row][word], b[word][column]);
        }
      }
      for (int column = 0; column < kRowWords; ++column) {
        const float before = flushed(std::bit_cast<float>(acc[row][column]));
        const float after = flushed(before + flushed(even[column] + odd[column]));
        acc[row][column] = std::bit_cast<std::uint32_t>(after);
      }
    }
  }

  template <int Acc, int A, bool SignedA, int B, bool SignedB>
  static void multiply_add() {
    static_assert(Acc != A && Acc != B && A != B);
    Tile& acc = tile(Acc);
    const Tile a = tile(A);
    const Tile b = tile(B);
    for (int row = 0; row < kRows; ++row) {
      for (int word = 0; word < kRowWords; ++word) {
        for (int column = 0; column < kRowWords; ++column) {
          acc[row][column] += dot<SignedA, SignedB>(a[row][word], b[word][column]);
        }
      }
    }
  }

 private:
  static constexpr int kRows = 16;
  static constexpr int kRowWords = 16;
  using Row = std::array<std::uint32_t, kRowWords>;
  using Tile = std::array<Row, kRows>;
  using ConfigBytes = std::array<std::uint8_t, 64>;

  static float flushed(float value) {
    return std::abs(value) < std::numeric_limits<float>::min() ? 0.0F : value;
  }

  /// The factors are the bf16 values in the upper halves of `a` and `b`.
  static float add_product(float sum, std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t kUpperHalf = 0xFFFF0000;
    return flushed(std::fma(flushed(std::bit_cast<float>(a & kUpperHalf)),
                            flushed(std::bit_cast<float>(b & kUpperHalf)), sum));
  }

  template <bool Signed>
  static int byte_of(std::uint32_t word, int index) {
    const auto byte = static_cast<std::uint8_t>(word >> (8 * index));
    return Signed ? static_cast<std::int8_t>(byte) : byte;
  }

  template <bool SignedA, bool SignedB>
  static std::uint32_t dot(std::uint32_t a, std::uint32_t b) {
    int sum = 0;
    for (int index = 0; index < 4; ++index) {
      sum += byte_of<SignedA>(a, index) * byte_of<SignedB>(b, index);
    }
    return static_cast<std::uint32_t>(sum);
  }

  static Tile& tile(int index) {
    constexpr int kRowBytesOffset = 16;
    constexpr int kRowsOffset = 48;
    const bool configured = config_[0] == 1 && config_[kRowsOffset + index] == kRows &&
                            config_[kRowBytesOffset + 2 * index] == 4 * kRowWords;
    if (!configured) std::abort();
    return registers_[index];
  }

  static inline thread_local ConfigBytes config_{};
  static inline thread_local std::array<Tile, 8> registers_{};
};
