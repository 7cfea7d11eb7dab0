// The tensors that make up one matrix, such as its codes, scales and zero points.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "latentkv/detail/layer/stored_array.hpp"

namespace latentkv::detail {

/// Finds the tensors "`name`.`part`", and remembers which parts were read.
class MatrixParts {
 public:
  /// `shape` is [rows, cols] or, for a matrix of each head, [heads, rows, cols]. Its rows and
  /// columns fit an int.
  MatrixParts(const TensorSource& source, std::string_view name, TensorShape shape,
              int configured_group_size)
      : source_(source),
        name_(name),
        shape_(std::move(shape)),
        configured_group_size_(configured_group_size) {}

  const TensorShape& shape() const { return shape_; }
  std::int64_t cols() const { return shape_.back(); }
  /// The rows of all heads.
  std::int64_t rows() const { return shape_.size() == 2 ? shape_[0] : shape_[0] * shape_[1]; }

  /// The matrix's shape with `extent` columns.
  TensorShape shape_with_cols(std::int64_t extent) const {
    TensorShape other = shape_;
    other.back() = extent;
    return other;
  }

  std::string full_name(std::string_view part) const { return concat(name_, ".", part); }
  bool has(std::string_view part) const { return source_.contains(full_name(part)); }
  bool was_read(std::string_view part) const {
    return std::find(read_.begin(), read_.end(), part) != read_.end();
  }

  /// `part` must outlive this object, here and in `get`.
  Result<StoredArray> stored(std::string_view part) {
    read_.push_back(part);
    LATENTKV_ASSIGN(StoredTensor tensor, source_.get_stored(full_name(part)));
    return StoredArray(full_name(part), std::move(tensor));
  }

  Result<Tensor> get(std::string_view part, const TensorShape& expected) {
    read_.push_back(part);
    return source_.get(full_name(part), expected);
  }

  /// The size of `count` groups of inputs, or 0 if it cannot be told. Shapes alone are trusted only
  /// for whole groups whose size is a power of two: 144 inputs with two scales may be 128 + 16.
  int group_size(std::int64_t count) const {
    if (count == 1) return static_cast<int>(cols());
    if (configured_group_size_ > 0 && ceil_div(cols(), configured_group_size_) == count) {
      return configured_group_size_;
    }
    if (count < 1 || cols() % count != 0) return 0;
    const auto size = static_cast<unsigned>(cols() / count);
    return std::has_single_bit(size) ? static_cast<int>(size) : 0;
  }

  /// [cols]: each input's group among the `count` of `scales`. The part `index_part` lists them
  /// where the quantiser reordered the inputs.
  Result<std::vector<int>> groups(const StoredArray& scales, std::int64_t count,
                                  std::string_view index_part = "") {
    std::vector<int> group_of(cols());
    if (!index_part.empty() && has(index_part)) {
      LATENTKV_ASSIGN(const StoredArray index, stored(index_part));
      LATENTKV_TRY(index.expect("I32", {cols()}));
      for (int col = 0; col < cols(); ++col) {
        group_of[col] = read_unaligned<std::int32_t>(index.data(), col);
        if (group_of[col] < 0 || group_of[col] >= count) {
          return index.error("groups 0 to ", count - 1, " in it and not ", group_of[col]);
        }
      }
      return group_of;
    }
    const int size = group_size(count);
    if (size == 0) {
      return scales.error("scales for ", cols(),
                          " inputs in groups of the config's group_size or a power of two");
    }
    for (int col = 0; col < cols(); ++col) {
      group_of[col] = col / size;
    }
    return group_of;
  }

 private:
  const TensorSource& source_;
  std::string name_;
  TensorShape shape_;
  int configured_group_size_;
  std::vector<std::string_view> read_;
};

}  // namespace latentkv::detail
