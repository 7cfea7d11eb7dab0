// How a SavedSequence describes a cache's arrays, and the check that it suits a cache.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/cache/saved_sequence.hpp"
#include "latentkv/detail/attention/cache_spec.hpp"

namespace latentkv::detail {

/// The words of `SavedRows::description`. They are part of the stored format.
inline std::vector<std::string> description_words(const CacheTensorSpec& array, float fp8_scale) {
  const RowLayout& layout = array.layout;
  std::vector<std::string> words = {
      concat("format=", to_string(layout.format())),
      concat("kv_heads=", layout.num_kv_heads()),
      concat("key_dim=", layout.key_dim()),
      concat("rope_dim=", layout.rope_dim()),
      concat("value_dim=", layout.stored_value_dim()),
      concat("tokens_per_row=", array.tokens_per_row),
      concat("rope_layout=", array.rope_layout ? to_string(*array.rope_layout) : "unknown")};
  if (layout.format() == CacheFormat::fp8 || layout.format() == CacheFormat::fp8_fnuz) {
    words.push_back(concat("fp8_scale_bits=", std::bit_cast<std::uint32_t>(fp8_scale)));
  }
  return words;
}

inline std::string describe_rows(const CacheTensorSpec& array, float fp8_scale) {
  std::string text;
  for (const std::string& word : description_words(array, fp8_scale)) {
    text += concat(text.empty() ? "" : " ", word);
  }
  return text;
}

/// Names the first word of the description that differs.
inline Status check_description(const SavedRows& rows, const CacheTensorSpec& array,
                                float fp8_scale) {
  constexpr std::size_t kMaxShown = 40;
  std::string_view rest = rows.description;
  for (const std::string& expected : description_words(array, fp8_scale)) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word != expected) {
      return invalid("the saved array ", array.name, " has ", word.substr(0, kMaxShown),
                     ", but this cache has ", expected);
    }
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  if (rest.empty()) return {};
  return invalid("the saved array ", array.name, " also has ", rest.substr(0, kMaxShown));
}

/// Finds the saved rows of `array`, and checks that it has at least the last `needed`.
inline Result<const SavedRows*> find_rows(const SavedSequence& saved, const CacheTensorSpec& array,
                                          float fp8_scale, std::int64_t needed) {
  const auto is_named = [&](const SavedRows& rows) { return rows.name == array.name; };
  const auto rows = std::find_if(saved.arrays.begin(), saved.arrays.end(), is_named);
  if (rows == saved.arrays.end()) return invalid("the saved sequence has no array ", array.name);
  LATENTKV_TRY(check_description(*rows, array, fp8_scale));
  const std::int64_t row_bytes = array.layout.row_bytes();
  const std::int64_t count = std::ssize(rows->bytes) / row_bytes;
  if (rows->row_bytes != row_bytes || std::ssize(rows->bytes) % row_bytes != 0) {
    return invalid("the saved array ", array.name, " has ", rows->bytes.size(),
                   " bytes in rows of ", rows->row_bytes, ", expected whole rows of ", row_bytes);
  }
  LATENTKV_TRY(check_range(concat("the row count of the saved array ", array.name), count, needed,
                           saved.length / array.tokens_per_row));
  return &*rows;
}

}  // namespace latentkv::detail
