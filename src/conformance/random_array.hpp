// Random input and output arrays for the checks of `check_operations`.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "conformance/mirror.hpp"
#include "conformance/random.hpp"
#include "conformance/relative_error.hpp"

namespace latentkv::conformance {

/// The relative error allowed for an operation that computes in f32.
inline constexpr double kOperationTolerance = 1e-5;

inline DType draw_activation_type(Random& random) {
  return random.pick({DType::f32, DType::f16, DType::bf16});
}

/// Draws the types of a case's arrays. In half the cases all are f32, as in the layers.
class DTypeSampler {
 public:
  explicit DTypeSampler(Random& random) : random_(random), all_f32_(random.one_in(2)) {}

  DType operator()() const { return all_f32_ ? DType::f32 : draw_activation_type(random_); }

 private:
  Random& random_;
  bool all_f32_;
};

/// An array [tokens, heads, width] with NaN in the gap after each row.
class RandomArray {
 public:
  RandomArray(Random& random, DType type, int tokens, int heads, int width)
      : type_(type),
        heads_(heads),
        width_(width),
        stride_(draw_stride(random, width)),
        rows_(std::int64_t{tokens} * heads),
        bytes_(rows_ * stride_ * dtype_bytes(type),
               type == DType::fp8_e4m3fnuz ? std::byte{0x80} : std::byte{0xFF}) {
    for (std::int64_t index = 0; index < rows_ * stride_; ++index) {
      if (index % stride_ < width_) store_element(type, bytes_.data(), index, random.normal());
    }
  }

  /// Returns a copy in f32, with the same values and gaps.
  RandomArray to_f32() const {
    RandomArray wide = *this;
    wide.type_ = DType::f32;
    wide.bytes_.resize(rows_ * stride_ * sizeof(float));
    for (std::int64_t index = 0; index < rows_ * stride_; ++index) {
      store_element(DType::f32, wide.bytes_.data(), index,
                    load_element(type_, bytes_.data(), index));
    }
    return wide;
  }

  OutputView view() { return OutputView::dense(bytes_.data(), type_, heads_, stride_); }
  InputView input() { return view(); }
  std::span<std::byte> bytes() { return bytes_; }

  /// Returns the elements, with 0 for each gap element that is still NaN and infinity for one that
  /// was overwritten.
  std::vector<float> values() const {
    std::vector<float> values;
    for (std::int64_t index = 0; index < rows_ * stride_; ++index) {
      const float value = load_element(type_, bytes_.data(), index);
      const float overwritten = std::isnan(value) ? 0.0F : detail::kInfinity;
      values.push_back(index % stride_ < width_ ? value : overwritten);
    }
    return values;
  }

  /// The allowed relative error: kOperationTolerance, plus one rounding for a 16-bit type.
  double bound() const {
    if (type_ == DType::f32) return kOperationTolerance;
    return kOperationTolerance + (type_ == DType::f16 ? 0x1p-11 : 0x1p-8);
  }

 private:
  /// A third of the arrays get aligned rows, to exercise the kernels' widest loads.
  static int draw_stride(Random& random, int width) {
    return random.one_in(3) ? detail::round_up(width, 16) : width + random.between(0, 3);
  }

  DType type_;
  int heads_;
  int width_;
  int stride_;
  std::int64_t rows_;
  std::vector<std::byte> bytes_;
};

inline Status check_close(const RandomArray& found, const RandomArray& expected, double bound) {
  const double error = relative_error(found.values(), expected.values());
  if (error <= bound) return {};
  return detail::invalid("the error is ", error, ", expected at most ", bound);
}

}  // namespace latentkv::conformance
