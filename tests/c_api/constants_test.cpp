// Compares the constants in the text of latentkv.h with the C++ enumerators. No compiler can notice
// that a constant is missing.
#include <cctype>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "latentkv/cache/format.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

/// The C header's enumerators that start with `prefix`, in order, each as "NAME = value".
std::vector<std::string> declared_constants(std::string_view prefix) {
  std::ifstream header(LATENTKV_C_HEADER);
  REQUIRE(header.is_open());
  std::vector<std::string> constants;
  for (std::string line; std::getline(header, line);) {
    std::istringstream words(line);
    std::string name;
    char equals = 0;
    int value = 0;
    if (words >> name >> equals >> value && name.starts_with(prefix) && equals == '=') {
      constants.push_back(detail::concat(name, " = ", value));
    }
  }
  return constants;
}

std::string upper_case(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    result += static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  return result;
}

TEST_CASE("C: every cache format has a constant, numbered from 1 in the order of kCacheFormats") {
  constexpr std::string_view kPrefix = "LATENTKV_CACHE_";
  std::vector<std::string> expected;
  expected.reserve(kCacheFormats.size());
  int value = 0;
  for (const CacheFormat format : kCacheFormats) {
    expected.push_back(detail::concat(kPrefix, upper_case(to_string(format)), " = ", ++value));
  }
  CHECK(declared_constants(kPrefix) == expected);
}

}  // namespace
}  // namespace latentkv::testing
