// Checked access to the elements of a stored tensor: scales, zero points and packed codes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/core/tensor.hpp"

namespace latentkv::detail {

inline constexpr int kWordBits = 32;

/// Lines of unsigned codes. A line is a stream of 32-bit words that fills from the lowest bit, and
/// a code may span two words.
struct PackedCodes {
  const std::byte* data;
  int bits;
  std::int64_t line_stride;  ///< In words.
  std::int64_t word_stride;  ///< In words.

  int at(std::int64_t line, std::int64_t index) const {
    const std::uint64_t bit = index * bits;
    const std::int64_t word = line * line_stride + bit / kWordBits * word_stride;
    const int shift = static_cast<int>(bit % kWordBits);
    std::uint32_t code = read_unaligned<std::uint32_t>(data, word) >> shift;
    if (shift + bits > kWordBits) {
      code |= read_unaligned<std::uint32_t>(data, word + word_stride) << (kWordBits - shift);
    }
    return static_cast<int>(code & ((1U << bits) - 1));
  }
};

/// A stored tensor with its name. Call `expect` before reading its data.
class StoredArray {
 public:
  StoredArray(std::string name, StoredTensor tensor)
      : name_(std::move(name)), tensor_(std::move(tensor)) {}

  std::string_view dtype() const { return tensor_.dtype; }
  const TensorShape& shape() const { return tensor_.shape; }
  const std::byte* data() const { return tensor_.bytes.data(); }
  /// The first and the last extent, or 0 for a scalar.
  std::int64_t rows() const { return shape().empty() ? 0 : shape().front(); }
  std::int64_t cols() const { return shape().empty() ? 0 : shape().back(); }
  bool has_one_element() const { return byte_count(shape(), 1) == 1; }

  /// An error that gives the file, name, type and shape, and then `expected`.
  template <class... Parts>
  Status error(const Parts&... expected) const {
    return invalid(tensor_.file, ": tensor ", name_, " has shape ", shape_text(shape()), " in ",
                   shown_dtype(), ", expected ", expected...);
  }

  /// Checks the type, the shape, and that the bytes are as many as those need.
  Status expect(std::string_view type, const TensorShape& wanted) const {
    if (dtype() != type || shape() != wanted) return error(shape_text(wanted), " in ", type);
    return check_size();
  }

  /// The values of a tensor of shape `wanted`. U8 holds E8M0 exponents, as in MXFP8 and MXFP4.
  Result<std::vector<float>> scales(const TensorShape& wanted) const {
    const std::optional<DType> type = to_dtype(dtype());
    if ((!type && dtype() != "F8_E8M0" && dtype() != "U8") || shape() != wanted) {
      return error(shape_text(wanted), " in a float type or E8M0");
    }
    LATENTKV_TRY(check_size());
    std::vector<float> values(*byte_count(shape(), 1));
    for (std::int64_t index = 0; index < std::ssize(values); ++index) {
      values[index] = type ? load_element(*type, data(), index)
                           : e8m0_to_float(read_unaligned<std::uint8_t>(data(), index));
    }
    return values;
  }

  /// The one width in `widths` at which `count` codes take `words` words.
  Result<int> code_bits(std::int64_t count, std::int64_t words,
                        std::initializer_list<int> widths) const {
    const auto fits = [&](int bits) { return ceil_div(count * bits, kWordBits) == words; };
    if (std::count_if(widths.begin(), widths.end(), fits) == 1) {
      return *std::find_if(widths.begin(), widths.end(), fits);
    }
    std::string list;
    for (const int bits : widths) {
      list += concat(list.empty() ? "" : " or ", bits);
    }
    return error("the words for ", count, " codes of ", list, " bits");
  }

  /// The codes of a matrix of words in which each row is a line.
  PackedCodes codes_along_rows(int bits) const { return {data(), bits, cols(), 1}; }
  /// The codes of a matrix of words in which each column is a line.
  PackedCodes codes_along_columns(int bits) const { return {data(), bits, 1, cols()}; }

 private:
  /// A file may give any text as a type.
  std::string_view shown_dtype() const {
    constexpr std::size_t kMaxLength = 16;
    const bool is_plain = std::all_of(dtype().begin(), dtype().end(),
                                      [](char letter) { return letter >= ' ' && letter <= '~'; });
    return is_plain && dtype().size() <= kMaxLength ? dtype() : "an unknown type";
  }

  Status check_size() const {
    int element_bytes = dtype() == "I32" || dtype() == "U32" ? 4 : 1;
    if (dtype() == "I64") element_bytes = 8;
    if (const std::optional<DType> type = to_dtype(dtype())) element_bytes = dtype_bytes(*type);
    if (byte_count(shape(), element_bytes) == std::ssize(tensor_.bytes)) return {};
    return error("that shape's bytes and not ", tensor_.bytes.size());
  }

  std::string name_;
  StoredTensor tensor_;
};

}  // namespace latentkv::detail
