// The tensors of one safetensors or GGUF file, as its header lists them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/core/status.hpp"
#include "latentkv/core/tensor.hpp"
#include "text.hpp"

namespace latentkv::detail {

template <class Value>
using NameMap = std::map<std::string, Value, std::less<>>;

struct TensorEntry {
  std::string dtype;
  TensorShape shape;
  /// Offsets into `TensorFile::data`. begin <= end; `tensor_bytes` checks the size and the bounds.
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

struct TensorFile {
  NameMap<TensorEntry> tensors;  ///< No two overlap.
  NameMap<std::string> metadata;
  std::string_view data;  ///< What follows the header, in the bytes that were parsed.
};

inline Status check_no_overlap(const NameMap<TensorEntry>& tensors) {
  std::vector<const NameMap<TensorEntry>::value_type*> in_file_order;
  for (const auto& tensor : tensors) {
    if (tensor.second.end > tensor.second.begin) in_file_order.push_back(&tensor);
  }
  std::stable_sort(in_file_order.begin(), in_file_order.end(),
                   [](const auto* a, const auto* b) { return a->second.begin < b->second.begin; });
  for (std::size_t i = 1; i < in_file_order.size(); ++i) {
    const auto& [name, entry] = *in_file_order[i];
    const auto& [earlier_name, earlier] = *in_file_order[i - 1];
    if (entry.begin < earlier.end) {
      return invalid("the data of tensors ", printable(earlier_name), " and ", printable(name),
                     " overlap");
    }
  }
  return {};
}

}  // namespace latentkv::detail
