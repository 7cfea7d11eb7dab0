// Catch2 2 or 3, and checks on Status and Result.
#pragma once

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#else
#define CATCH_CONFIG_DISABLE_MATCHERS
#include <catch2/catch.hpp>
#endif

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/core/status.hpp"

namespace latentkv::testing {

/// Ends the test case with the error's message unless the call succeeded.
inline void must(const Status& status) {
  INFO(status.message());
  REQUIRE(status.ok());
}

template <class T>
T must(Result<T> result) {
  must(result.status());
  return *std::move(result);
}

/// Checks that the call failed with a one-line message that contains each of `words`.
inline void check_error(const Status& status, std::initializer_list<std::string_view> words) {
  INFO("message: " << status.message());
  CHECK_FALSE(status.ok());
  CHECK(status.message().find('\n') == std::string::npos);
  for (const std::string_view word : words) {
    INFO("looking for: " << word);
    CHECK(status.message().find(word) != std::string::npos);
  }
}

template <class T>
void check_error(const Result<T>& result, std::initializer_list<std::string_view> words) {
  check_error(result.status(), words);
}

}  // namespace latentkv::testing
