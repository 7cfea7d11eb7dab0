#include <cmath>
#include <cstdint>

#include "latentkv/core/dtype.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/math.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

Result<int> half_of(int value) {
  if (value % 2 != 0) return detail::invalid("value is ", value, ", expected an even number");
  return value / 2;
}

Result<int> quarter_of(int value) {
  LATENTKV_ASSIGN(const int half, half_of(value));
  return half_of(half);
}

TEST_CASE("a result carries its value or the first error") {
  CHECK(must(quarter_of(12)) == 3);
  check_error(quarter_of(7), {"value is 7"});
  CHECK(quarter_of(6).status().with_context("quarter").message() ==
        "quarter: value is 3, expected an even number");
  CHECK_FALSE(Result<int>(Status()).status().ok());
}

TEST_CASE("size products report overflow") {
  CHECK(detail::checked_product({1 << 20, 1 << 20, 3}) == 3LL << 40);
  CHECK_FALSE(detail::checked_product({1LL << 32, 1LL << 31}).has_value());
  CHECK_FALSE(detail::checked_product({4, -1}).has_value());
}

TEST_CASE("f16, bf16 and FP8 codes convert to the values that their formats define") {
  CHECK(detail::f16_to_float(0x3C00) == 1.0F);
  CHECK(detail::f16_to_float(0xFBFF) == -65504.0F);
  CHECK(detail::f16_to_float(0x0001) == std::ldexp(1.0F, -24));
  CHECK(std::isinf(detail::f16_to_float(0x7C00)));
  CHECK(detail::bf16_to_float(0xC040) == -3.0F);
  CHECK(detail::e4m3_to_float(0x7E) == 448.0F);
  CHECK(detail::e4m3_to_float(0x01) == std::ldexp(1.0F, -9));
  CHECK(std::isnan(detail::e4m3_to_float(0xFF)));
  CHECK(detail::e4m3fnuz_to_float(0x7F) == 240.0F);
  CHECK(std::isnan(detail::e4m3fnuz_to_float(0x80)));
}

TEST_CASE("conversion to f16, bf16 and FP8 rounds to nearest, ties to even") {
  struct Type {
    DType dtype;
    std::uint16_t max_code;
  };
  for (const Type type : {Type{DType::f16, 0x7BFF}, Type{DType::bf16, 0x7F7F},
                          Type{DType::fp8_e4m3, 0x7E}, Type{DType::fp8_e4m3fnuz, 0x7F}}) {
    const auto quantise = [&](float value) {
      std::uint16_t code = 0;
      store_element(type.dtype, &code, 0, value);
      return code;
    };
    int wrong = 0;
    for (std::uint16_t code = 0; code < type.max_code; ++code) {
      const std::uint16_t next = code + 1;
      const float low = load_element(type.dtype, &code, 0);
      const float high = load_element(type.dtype, &next, 0);
      const float middle = low + (high - low) / 2;
      const bool correct = quantise(low) == code && quantise(std::nextafter(middle, low)) == code &&
                           quantise(middle) == (code % 2 == 0 ? code : next) &&
                           quantise(std::nextafter(middle, high)) == next;
      wrong += correct ? 0 : 1;
    }
    INFO(to_string(type.dtype));
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace latentkv::testing
