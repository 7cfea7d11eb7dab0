// Owning handles and checks for the tests of the C interface.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "latentkv/latentkv.h"
#include "support/relative_error.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

/// The error bound of `exact` precision.
inline constexpr double kExactTolerance = 1e-5;

inline void ok(latentkv_status status) {
  INFO(latentkv_last_error());
  REQUIRE(status == LATENTKV_OK);
}

/// Checks that the call failed with `code`, and with a message that contains `words`.
inline void refused(latentkv_status status, std::string_view words,
                    latentkv_status code = LATENTKV_ERROR_INVALID_ARGUMENT) {
  const std::string message = latentkv_last_error();
  INFO("message: " << message << "\nlooking for: " << words);
  CHECK(status == code);
  CHECK(message.find(words) != std::string::npos);
}

/// Returns `fields` with `struct_size` set.
template <class T>
T sized(T fields = {}) {
  fields.struct_size = sizeof(T);
  return fields;
}

inline Handle<latentkv_backend> c_cpu_backend(const latentkv_cpu_options* options = nullptr) {
  latentkv_backend* backend = nullptr;
  ok(latentkv_backend_create_cpu(options, &backend));
  return {backend, latentkv_backend_destroy};
}

inline Handle<latentkv_config> c_config(const latentkv_config_fields& fields) {
  latentkv_config* config = nullptr;
  ok(latentkv_config_create(&fields, &config));
  return {config, latentkv_config_destroy};
}

inline Handle<latentkv_page_table> c_page_table(int num_pages, int page_size) {
  latentkv_page_table* table = nullptr;
  ok(latentkv_page_table_create(num_pages, page_size, &table));
  return {table, latentkv_page_table_destroy};
}

/// Seeded values in [-1, 1).
inline std::vector<float> draw_values(std::size_t count, std::uint32_t seed) {
  std::vector<float> values(count);
  for (float& value : values) {
    seed = seed * 1664525U + 1013904223U;
    value = static_cast<float>(seed >> 8) / (1 << 23) - 1;
  }
  return values;
}

inline latentkv_input_view c_input(const std::vector<float>& values, int heads, int width) {
  return latentkv_dense_input(values.data(), LATENTKV_DTYPE_F32, heads, width);
}

inline latentkv_output_view c_output(std::vector<float>& values, int heads, int width) {
  return latentkv_dense_output(values.data(), LATENTKV_DTYPE_F32, heads, width);
}

}  // namespace latentkv::testing
