// Random weights for any config, so that a model can be run and timed without its checkpoint.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numbers>
#include <optional>
#include <string_view>

#include "latentkv/core/tensor.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {
namespace detail {

/// SplitMix64's output number `counter` of the stream `key`. Needs no earlier output.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

/// The uniform distribution over [centre - half_width, centre + half_width].
struct UniformValues {
  DType dtype;
  double centre;
  double half_width;
};

/// Each byte of a hash picks one of 256 levels, which are converted once, so one hash gives eight
/// weights. `Code` is the unsigned integer of the element's size.
template <class Code>
void draw_values(const UniformValues& values, std::uint64_t key, std::int64_t count, void* data) {
  constexpr int kLevels = 256;
  constexpr int kPerHash = sizeof(std::uint64_t);
  std::array<Code, kLevels> levels{};
  for (int level = 0; level < kLevels; ++level) {
    const double offset = (2 * level + 1.0) / kLevels - 1;
    store_element(values.dtype, levels.data(), level,
                  static_cast<float>(values.centre + values.half_width * offset));
  }
  const auto draw_run = [&](std::int64_t first, std::int64_t length) {
    std::uint64_t bits = random_bits(key, first / kPerHash);
    for (std::int64_t index = 0; index < length; ++index, bits /= kLevels) {
      static_cast<Code*>(data)[first + index] = levels[bits % kLevels];
    }
  };
  const std::int64_t tail = count % kPerHash;
  for (std::int64_t first = 0; first < count - tail; first += kPerHash) {
    draw_run(first, kPerHash);
  }
  draw_run(count - tail, tail);
}

}  // namespace detail

/// Generates whatever tensor it is asked for. The values depend only on the seed, the name and the
/// shape. Matrices have variance about 1 / inputs and norms' weights are near 1, so activations
/// keep their magnitude through any number of layers.
class DummyWeights final : public TensorSource {
 public:
  /// `matrix_type` is the type of matrices; vectors are f32. With an FP8 type, each matrix is to be
  /// multiplied by the block scales drawn for its `weight_scale_inv`.
  explicit DummyWeights(DType matrix_type = DType::bf16, std::uint64_t seed = 0)
      : matrix_type_(matrix_type), seed_(seed) {}

  /// Always false, so that loaders leave out optional tensors.
  bool contains(std::string_view /*name*/) const override { return false; }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    const detail::UniformValues values = values_for(name, expected);
    const int element_bytes = dtype_bytes(values.dtype);
    const std::optional<std::int64_t> bytes = detail::byte_count(expected, element_bytes);
    if (!bytes || *bytes == 0) {
      return detail::invalid("dummy tensor '", name, "' has shape ", detail::shape_text(expected),
                             ", expected 1 to 2^63 bytes");
    }
    const std::shared_ptr<void> memory(std::malloc(*bytes), [](void* block) { std::free(block); });
    if (memory == nullptr) {
      return Status(StatusCode::out_of_memory, detail::concat("could not allocate ", *bytes,
                                                              " bytes for tensor '", name, "'"));
    }

    std::uint64_t key = seed_;
    for (const char letter : name) {
      key = detail::random_bits(key, static_cast<unsigned char>(letter));
    }
    const std::int64_t count = *bytes / element_bytes;
    if (element_bytes == 1) detail::draw_values<std::uint8_t>(values, key, count, memory.get());
    if (element_bytes == 2) detail::draw_values<std::uint16_t>(values, key, count, memory.get());
    if (element_bytes == 4) detail::draw_values<std::uint32_t>(values, key, count, memory.get());
    return Tensor{values.dtype, expected, memory.get(), memory};
  }

 private:
  detail::UniformValues values_for(std::string_view name, const TensorShape& shape) const {
    // FP8 codes are this many times the weights, which keeps them clear of the subnormals.
    constexpr double kFp8Gain = 128;
    constexpr double kVectorHalfWidth = 0.25;
    if (name.ends_with(".weight_scale_inv")) return {DType::f32, 1 / kFp8Gain, 0.5 / kFp8Gain};
    if (!name.ends_with(".weight")) return {DType::f32, 0, kVectorHalfWidth};
    if (shape.size() < 2) return {DType::f32, 1, kVectorHalfWidth};
    const double gain = dtype_bytes(matrix_type_) == 1 ? kFp8Gain : 1;
    const double stddev = 1 / std::sqrt(static_cast<double>(shape.back()));
    return {matrix_type_, 0, gain * std::numbers::sqrt3 * stddev};
  }

  DType matrix_type_;
  std::uint64_t seed_;
};

}  // namespace latentkv
