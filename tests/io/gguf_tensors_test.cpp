// GGUF files as a source of tensors.
#include <cstdint>
#include <string>
#include <vector>

#include "files.hpp"
#include "latentkv/io/checkpoint.hpp"

namespace latentkv::testing {
namespace {

constexpr std::uint32_t kF32 = 0;
constexpr std::uint32_t kQ8 = 8;
constexpr std::uint32_t kIq1 = 19;

std::string text(std::string_view value) {
  return concat(little_endian<std::uint64_t>(value.size()), value);
}

std::string string_key(std::string_view key, std::string_view value) {
  return text(key) + little_endian<std::uint32_t>(8) + text(value);
}

std::string number_key(std::string_view key, std::uint32_t value) {
  return text(key) + little_endian<std::uint32_t>(4) + little_endian(value);
}

/// `extents` are in the file's order, the row's length first.
std::string info(std::string_view name, const std::vector<std::uint64_t>& extents,
                 std::uint32_t type, std::uint64_t offset = 0) {
  std::string bytes = text(name) + little_endian(static_cast<std::uint32_t>(extents.size()));
  for (const std::uint64_t extent : extents) {
    bytes += little_endian(extent);
  }
  return bytes + little_endian(type) + little_endian(offset);
}

Result<Checkpoint> open_gguf(const std::vector<std::string>& keys,
                             const std::vector<std::string>& infos, std::string_view data = "",
                             std::size_t alignment = 32) {
  std::string bytes =
      concat("GGUF", little_endian<std::uint32_t>(3), little_endian<std::uint64_t>(infos.size()),
             little_endian<std::uint64_t>(keys.size()));
  for (const auto* list : {&keys, &infos}) {
    for (const std::string& entry : *list) {
      bytes += entry;
    }
  }
  bytes.resize(detail::round_up(bytes.size(), alignment));
  return Checkpoint::open(ScratchFolder().write("x.gguf", concat(bytes, data)));
}

std::string_view bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data),
          static_cast<std::size_t>(*detail::byte_count(tensor.shape, dtype_bytes(tensor.dtype)))};
}

TEST_CASE("every GGUF block type gives the values of the gguf package") {
  const Checkpoint file = must(Checkpoint::open(fixture("gguf_tensors/blocks.gguf")));
  for (const char* type : {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K",
                           "Q6_K", "IQ4_NL", "IQ4_XS"}) {
    CAPTURE(type);
    CHECK(must(file.stored(type)).dtype == type);
    const Tensor found = must(file.get(type, {2, 256}));
    const Tensor expected = must(file.get(concat(type, ".values"), {2, 256}));
    int different = 0;
    for (int index = 0; index < 512; ++index) {
      different += load_element(found.dtype, found.data, index) !=
                   load_element(expected.dtype, expected.data, index);
    }
    CHECK(different == 0);
  }
  check_error(file.get("Q4_K", {256, 2}), {"blocks.gguf", "[2, 256], expected [256, 2]"});
}

TEST_CASE("GGUF data starts at the file's own alignment") {
  const Checkpoint file =
      must(open_gguf({number_key("general.alignment", 256)}, {info("w", {1}, kF32)}, "abcd", 256));
  CHECK(bytes_of(must(file.get("w", {1}))) == "abcd");
  check_error(open_gguf({number_key("general.alignment", 0)}, {}), {"general.alignment is 0"});
}

TEST_CASE("a GGUF tensor that cannot be read fails alone, and is named with its type") {
  const Checkpoint file = must(open_gguf({},
                                         {info("a", {1}, kF32), info("b", {256}, kIq1, 32),
                                          info("c", {7}, 999), info("d", {32}, kQ8, 96)},
                                         std::string(100, 'x')));
  CHECK(file.get("a", {1}).ok());
  check_error(file.get("b", {256}), {"x.gguf", "tensor b is IQ1_S", "Q4_K"});
  check_error(file.get("c", {7}), {"tensor c is ggml type 999"});
  check_error(file.get("d", {32}), {"tensor d", "truncated 30 bytes"});
}

TEST_CASE("a damaged list of GGUF tensors is refused") {
  constexpr std::uint64_t kHuge = std::uint64_t{1} << 40;
  check_error(open_gguf({}, {info("w", {33}, kQ8)}), {"tensor w", "33", "multiple of 32"});
  check_error(open_gguf({}, {info("w", {kHuge, kHuge}, kF32)}), {"tensor w", "overflows"});
  check_error(open_gguf({}, {info("w", {1}, kF32, ~std::uint64_t{0})}), {"tensor w", "offset"});
  check_error(open_gguf({}, {info("w", {1, 1, 1, 1, 1}, kF32)}), {"tensor w", "rank is 5"});
  check_error(open_gguf({}, {info("w", {1}, kF32), info("w", {1}, kF32, 32)}), {"w", "twice"});
  check_error(open_gguf({}, {info("a", {9}, kF32), info("b", {1}, kF32, 32)}), {"a and b overlap"});
  check_error(open_gguf({}, {text("w")}, "", 1), {"truncated"});
  check_error(open_gguf({}, std::vector<std::string>(65537)), {"65537", "limit of 65536"});
}

TEST_CASE("query and key rows come back in the original order, where that is known") {
  const auto rows = [](const char* architecture, const char* name, std::uint32_t heads = 1) {
    const Checkpoint file =
        must(open_gguf({string_key("general.architecture", architecture),
                        number_key(concat(architecture, ".attention.head_count"), heads)},
                       {info(name, {1, 4}, kF32)}, "aaaabbbbccccdddd"));
    return file.get(name, {4, 1});
  };
  CHECK(bytes_of(must(rows("llama", "blk.0.attn_k.weight"))) == "aaaaccccbbbbdddd");
  CHECK(bytes_of(must(rows("llama", "blk.0.attn_v.weight"))) == "aaaabbbbccccdddd");
  CHECK(bytes_of(must(rows("qwen2", "blk.0.attn_k.weight"))) == "aaaabbbbccccdddd");
  check_error(rows("llama", "blk.0.attn_q.weight", 4), {"attn_q.weight", "4 heads"});
  check_error(rows("llama", "blk.0.attn_q.weight", 0), {"attn_q.weight", "0 heads"});
  check_error(rows("novel", "blk.0.attn_q.weight"), {"attn_q.weight", "'novel'", "not known"});
}

TEST_CASE("a split GGUF model needs its first file, its name, and all its other files") {
  const auto name = [](int number) { return concat("model-0000", number, "-of-00003.gguf"); };
  const auto bytes = [&](int number) {
    return read_file(fixture("gguf_tensors/glm_dsa_split/" + name(number)));
  };
  const ScratchFolder folder;
  const std::string first = folder.write(name(1), bytes(1));
  const std::string second = folder.write(name(2), bytes(2));
  check_error(Checkpoint::open(first), {name(3), "No such file"});
  check_error(Checkpoint::open(second), {"split.no is 1", "first file"});
  check_error(Checkpoint::open(folder.write("renamed.gguf", bytes(1))), {"-00001-of-00003.gguf"});
  folder.write(name(3), bytes(2));
  check_error(Checkpoint::open(first), {name(3), "split.no is 1, expected 2"});
  folder.write(name(3), bytes(3));
  CHECK(must(Checkpoint::open(first)).contains("blk.0.attn_k_b.weight"));
}

}  // namespace
}  // namespace latentkv::testing
