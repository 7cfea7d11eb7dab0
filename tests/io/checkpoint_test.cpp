#include "latentkv/io/checkpoint.hpp"

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "files.hpp"

namespace latentkv::testing {
namespace {

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)",
                offsets, "}");
}

/// A file with one F16 tensor of shape [2, 3].
std::string one_tensor(std::string_view name, std::string_view data = "aabbccddeeff") {
  return safetensors_bytes(concat("{", entry(name, "F16", "[2,3]", "[0,12]"), "}"), data);
}

std::string_view first_bytes(const Tensor& tensor, std::size_t count) {
  return {static_cast<const char*>(tensor.data), count};
}

TEST_CASE("tensors of every supported type are read in place, and outlive the checkpoint") {
  const ScratchFolder folder;
  const std::string header = concat(
      R"({"__metadata__":{"module":"layers.0"},)", entry("f32", "F32", "[]", "[1,5]"), ",",
      entry("fn", "F8_E4M3", "[1]", "[0,1]"), ",", entry("bf16", "BF16", "[1,1]", "[5,7]"), ",",
      entry("fnuz", "F8_E4M3FNUZ", "[1]", "[7,8]"), ",", entry("ids", "I64", "[1]", "[8,16]"), ",",
      entry("empty", "F16", "[0,4]", "[16,16]"), "}  ");
  const std::string path =
      folder.write("any.safetensors", safetensors_bytes(header, "0123456789abcdef"));
  Tensor kept;
  {
    const Checkpoint checkpoint = must(Checkpoint::open(path));
    CHECK(checkpoint.names() ==
          std::vector<std::string_view>{"bf16", "empty", "f32", "fn", "fnuz", "ids"});
    CHECK(checkpoint.metadata("module") == "layers.0");
    CHECK_FALSE(checkpoint.metadata("other").has_value());
    CHECK(must(checkpoint.get("fn", {1})).dtype == DType::fp8_e4m3);
    CHECK(must(checkpoint.get("fnuz", {1})).dtype == DType::fp8_e4m3fnuz);
    CHECK(must(checkpoint.get("bf16", {1, 1})).dtype == DType::bf16);
    CHECK(must(checkpoint.get("empty", {0, 4})).dtype == DType::f16);
    check_error(checkpoint.get("ids", {1}), {"any.safetensors", "ids is I64"});
    CHECK(std::memcmp(must(checkpoint.stored("ids")).bytes.data(), "89abcdef", 8) == 0);
    kept = must(checkpoint.get("f32", {}));
  }
  CHECK(first_bytes(kept, 4) == "1234");
}

TEST_CASE("a missing, truncated or misshapen tensor gives its file, its name and the shapes") {
  const ScratchFolder folder;
  const auto get = [&](const std::string& bytes, std::string_view name, const TensorShape& shape) {
    folder.write("model.safetensors", bytes);
    return must(Checkpoint::open(folder.path())).get(name, shape);
  };
  check_error(get(one_tensor("w"), "v", {2, 3}),
              {"model.safetensors", "tensor v is missing", "expected [2, 3]"});
  check_error(get(one_tensor("w"), "w", {3, 2}),
              {"model.safetensors", "tensor w has shape [2, 3], expected [3, 2]"});
  check_error(
      get(one_tensor("w", "aabbc"), "w", {2, 3}),
      {"model.safetensors", "tensor w has shape [2, 3], expected [2, 3]", "truncated 7 bytes"});
  const std::string too_few = concat("{", entry("w", "F32", "[2,3]", "[0,12]"), "}");
  check_error(get(safetensors_bytes(too_few, "aabbccddeeff"), "w", {2, 3}),
              {"tensor w", "span 12 bytes"});
  const std::string wraps = concat("{", entry("w", "F32", "[4294967296,4294967296]", "[0,0]"), "}");
  check_error(get(safetensors_bytes(wraps), "w", {1LL << 32, 1LL << 32}), {"span 0 bytes"});
}

TEST_CASE("a damaged header is refused") {
  const ScratchFolder folder;
  const auto open = [&](std::string_view bytes) {
    return Checkpoint::open(folder.write("x.safetensors", bytes));
  };
  const auto with = [&](const std::string& entries) {
    return open(safetensors_bytes(concat("{", entries, "}"), "01234567"));
  };
  const std::string fine = entry("a", "U8", "[4]", "[0,4]");
  check_error(open(""), {"x.safetensors", "truncated"});
  check_error(open(one_tensor("w").substr(0, 20)), {"truncated", "20 bytes"});
  check_error(open(little_endian<std::uint64_t>(100'000'001)), {"limit of 100000000"});
  check_error(open(kLfsPointer), {"Git LFS pointer"});
  check_error(open(safetensors_bytes("{\"a\":")), {"not a JSON object"});
  check_error(with(entry("a", "U8", "[-4]", "[0,4]")), {"tensor a", "shape"});
  check_error(with(entry("a", "U8", "[4]", "[4,0]")), {"tensor a", "data_offsets is [4, 0]"});
  check_error(with(concat(fine, ",", entry("b", "U8", "[4]", "[3,7]"))), {"a and b overlap"});
  check_error(with(concat(fine, ",", fine)), {"tensor a", "twice"});
  check_error(with(R"("\u001b[2J\n":1)"), {"tensor \\x1b[2J\\x0a"});
}

TEST_CASE("a folder's model is its shards, and a missing shard fails only its own tensors") {
  const ScratchFolder folder;
  folder.write("expected.safetensors", one_tensor("logits"));
  CHECK(Checkpoint::open(folder.path()).status().code() == StatusCode::not_found);

  folder.write("one.safetensors", one_tensor("a", "AAAAAAAAAAAA"));
  folder.write("blobs/77c1", one_tensor("b", "BBBBBBBBBBBB"));
  std::filesystem::create_symlink("blobs/77c1", folder.path("two.safetensors"));
  folder.write("model.safetensors.index.json", R"({"weight_map": {"a": "one.safetensors",
      "b": "two.safetensors", "c": "three.safetensors", "d": "one.safetensors"}})");
  const Checkpoint checkpoint = must(Checkpoint::open(folder.path()));
  CHECK_FALSE(checkpoint.contains("logits"));
  CHECK(first_bytes(must(checkpoint.get("a", {2, 3})), 2) == "AA");
  CHECK(first_bytes(must(checkpoint.get("b", {2, 3})), 2) == "BB");
  check_error(checkpoint.get("c", {5}),
              {"three.safetensors", "tensor c", "expected [5]", "No such file"});
  check_error(checkpoint.get("d", {5}), {"one.safetensors", "tensor d is missing", "index"});

  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"a": "x/../../one.safetensors"}})");
  check_error(Checkpoint::open(folder.path()), {"index.json", "tensor a", "inside"});
}

TEST_CASE("a shard is opened once, however many spellings and links lead to it") {
  const ScratchFolder folder;
  const std::vector<std::string> files = {"s", "./s", "././s", "sub/.//hard", "soft"};
  std::string header;
  std::string index;
  for (std::size_t i = 0; i < files.size(); ++i) {
    header +=
        concat(i == 0 ? "" : ",", entry(concat(i), "U8", "[1]", concat("[", i, ",", i + 1, "]")));
    index += concat(i == 0 ? "\"" : ",\"", i, "\":\"", files[i], '"');
  }
  folder.write("s", safetensors_bytes(concat("{", header, "}"), "01234"));
  std::filesystem::create_directory(folder.path("sub"));
  std::filesystem::create_hard_link(folder.path("s"), folder.path("sub/hard"));
  std::filesystem::create_symlink("s", folder.path("soft"));
  const Checkpoint checkpoint =
      must(Checkpoint::open(folder.write("i.json", concat(R"({"weight_map": {)", index, "}}"))));
  // Adjacent bytes are in one mapping.
  const std::byte* const first = must(checkpoint.stored("0")).bytes.data();
  for (std::size_t i = 1; i < files.size(); ++i) {
    CHECK(must(checkpoint.stored(concat(i))).bytes.data() == first + i);
  }
}

TEST_CASE("an index whose file names are too long in all is refused") {
  std::string index = R"({"weight_map": {"last": "s")";
  for (int i = 0; i < 1100; ++i) {
    index += concat(",\"", i, "\":\"", std::string(4000, 's'), i, '"');
  }
  check_error(Checkpoint::open(ScratchFolder().write("i.json", index + "}}")),
              {"limit of 4194304"});
}

TEST_CASE("the writer follows the format, and a failed write leaves the old file") {
  const ScratchFolder folder;
  const std::string path = folder.path("out.safetensors");
  const NamedTensor tensor = {"w", {DType::f16, {2, 3}, "aabbccddeeff"}};
  must(write_safetensors(path, {&tensor, 1}));
  const std::string expected = safetensors_bytes(
      R"({"w":{"dtype":"F16","shape":[2, 3],"data_offsets":[0,12]}}      )", "aabbccddeeff");
  CHECK(read_file(path) == expected);

  check_error(write_safetensors(path, std::vector{tensor, tensor}),
              {"out.safetensors", "'w'", "unique"});
  check_error(write_safetensors(path, std::vector<NamedTensor>{{"w", {DType::f32, {1}}}}),
              {"no data"});
  check_error(write_safetensors(folder.path("absent/out"), {&tensor, 1}),
              {"absent/out", "cannot write"});
  CHECK(read_file(path) == expected);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
}

}  // namespace
}  // namespace latentkv::testing
