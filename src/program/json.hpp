// The output of --json. nlohmann_json is slow to compile, so only code that reports includes this.
#pragma once

#include <optional>

#include <nlohmann/json.hpp>

#include "program/output.hpp"

namespace latentkv::cli {

/// Objects keep their keys in insertion order.
using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// Prints indented, pure ASCII. Invalid UTF-8 becomes U+FFFD, and NaN and infinities become null.
inline void print_json(const Json& json) {
  constexpr int kIndent = 2;
  print_line(json.dump(kIndent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

}  // namespace latentkv::cli
