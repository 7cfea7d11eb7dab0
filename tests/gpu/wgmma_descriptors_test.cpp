// The emulator reads wgmma descriptors as CuTe writes them: see fixtures/make_wgmma_descriptors.py.
#include <cstdint>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "emulator/sm90/descriptor.hpp"
#include "support/testing.hpp"

namespace latentkv::emulator::sm90 {
namespace {

std::vector<int> read_numbers(std::istream& line) {
  return {std::istream_iterator<int>(line), std::istream_iterator<int>()};
}

std::vector<int> read_samples(std::istream& file, const std::string& name) {
  std::string line;
  REQUIRE(std::getline(file, line));
  REQUIRE(line.starts_with(name));
  std::istringstream numbers(line.substr(name.size()));
  return read_numbers(numbers);
}

TEST_CASE("the emulator's wgmma descriptors follow CuTe") {
  std::ifstream file(LATENTKV_FIXTURES "/wgmma_descriptors.txt");
  const std::vector<int> mn_samples = read_samples(file, "mn");
  const std::vector<int> k_samples = read_samples(file, "k");
  int descriptors = 0;
  for (std::string line; std::getline(file, line); ++descriptors) {
    std::istringstream fields(line);
    std::string major;
    int extent = 0;
    std::uint64_t bits = 0;
    fields >> major >> extent >> std::hex >> bits >> std::dec;
    const Descriptor descriptor(bits);
    std::vector<int> addresses;
    for (const int mn : mn_samples) {
      for (const int k : k_samples) {
        if (mn < extent) addresses.push_back(descriptor.address(major == "MN", mn, k));
      }
    }
    INFO("descriptor " << descriptors);
    CHECK(descriptor.is_supported());
    CHECK(addresses == read_numbers(fields));
  }
  CHECK(descriptors == 32);
}

}  // namespace
}  // namespace latentkv::emulator::sm90
