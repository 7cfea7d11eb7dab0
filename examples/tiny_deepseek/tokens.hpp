// Between text and tokens. There is no tokenizer: with a vocabulary of 256, tokens are bytes.
#pragma once

#include <cctype>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "common/errors.hpp"
#include "common/options.hpp"

namespace example {

inline constexpr int kByteVocabulary = 256;

inline std::vector<int> bytes_as_ids(std::string_view text) {
  std::vector<int> ids;
  for (const char letter : text) {
    ids.push_back(static_cast<unsigned char>(letter));
  }
  return ids;
}

/// Any byte that could upset a terminal is shown as \xNN.
inline std::string byte_as_text(int id) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  if (id == '\n' || std::isprint(id) != 0) return {static_cast<char>(id)};
  return concat("\\x", kDigits[id / kDigits.size()], kDigits[id % kDigits.size()]);
}

inline Result<std::vector<int>> read_bytes_as_ids(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxTokens + 1, '\0');
  file.read(text.data(), std::ssize(text));
  text.resize(file.gcount());
  if (!file.is_open() || file.bad()) {
    return Status(latentkv::StatusCode::io_error, path + ": cannot be read");
  }
  if (text.size() < 2 || std::ssize(text) > kMaxTokens) {
    return invalid(path, " has ", text.size() < 2 ? "too few" : "too many",
                   " bytes, expected 2 to ", kMaxTokens);
  }
  return bytes_as_ids(text);
}

}  // namespace example
