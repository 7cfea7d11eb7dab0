// A sequence's cached rows in host memory, apart from any cache. docs/serving.md specifies them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace latentkv {

/// One module's rows of one kind.
struct SavedRows {
  std::string name;  ///< The module's number and the kind, such as "3.entries".
  /// Words of the form key=value: the format, widths, scale and order of the rotated columns.
  std::string description;
  std::int64_t row_bytes = 0;
  /// [rows, row_bytes]: the sequence's last rows, each as a page of one token would hold it.
  std::vector<std::byte> bytes;
};

struct SavedSequence {
  int length = 0;
  int min_length = 0;  ///< The windows reach back far enough for a truncation to this length.
  std::vector<SavedRows> arrays;
};

}  // namespace latentkv
