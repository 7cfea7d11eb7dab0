// Config file formats: text encodings, folders, malformed input, limits and GGUF.
#include <cstdint>
#include <string>
#include <vector>

#include "configs.hpp"

namespace latentkv::testing {
namespace {

std::string utf16(std::u16string_view start, std::string_view ascii, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : std::u16string(start) + std::u16string(ascii.begin(), ascii.end())) {
    const std::string pair = little_endian(unit);
    bytes += big_endian ? std::string(pair.rbegin(), pair.rend()) : pair;
  }
  return bytes;
}

TEST_CASE("BOMs, UTF-16, comments and other JSON quirks give the clean file's result") {
  const std::string clean = mla_json();
  const ModelArchConfig expected = config(clean).arch;
  for (const std::string& saved :
       {"\xEF\xBB\xBF" + clean, "```json\n" + clean + "\n```",
        mla_json(R"("rope_scaling": {"type": " Default "})"), utf16(u"\uFEFF", clean, false),
        utf16(u"\uFEFF", clean, true), utf16(u"", clean, false), replaced(clean, "\n", "\r\n"),
        "// a \"note\n" + clean + " # end", replaced(clean, "7168,", "/* was [1, */ 7168 /**/ ,"),
        mla_json(R"("a": [1, 2, ], /**/ )"),
        mla_json(R"("a": [Infinity, -Infinity, NaN], "b": True, "c": None)"),
        mla_json(R"("url": "http://x/*#,]", "path": "C:\\", "quote": "\"{")"),
        mla_json("\"latin1\": \"mod\xE8le\""), mla_json(R"("hidden_size": 7168.0)"),
        replaced(clean, "7168", "7.168e3"), replaced(clean, "7168", "\"7168\"")}) {
    CHECK(config(saved).arch == expected);
  }
  const std::string wide = utf16(u"\uFEFF{\"model_type\": \"é😀\", ", clean.substr(1), false);
  CHECK(config(wide).model_type == "é😀");
}

TEST_CASE("a folder gives its config, through a Hugging Face cache's links too") {
  const ScratchFolder cache;
  cache.write("blobs/3f9a", mla_json());
  cache.write("snapshots/main/README.md", "");
  std::filesystem::create_symlink("../../blobs/3f9a", cache.path("snapshots/main/config.json"));
  CHECK(must(load_config(cache.path("snapshots/main"))).arch.head_size() == 576);
  check_error(load_config(cache.path()), {"modèle", "no config.json", "snapshots/"});
  std::filesystem::remove(cache.path("blobs/3f9a"));
  check_error(load_config(cache.path("snapshots/main/")), {"main/config.json", "symbolic link"});
  cache.write("params.json", mla_json());
  CHECK(must(load_config(cache.path())).arch.num_layers() == 4);
  CHECK(load_config(cache.path("absent")).status().code() == StatusCode::not_found);
}

TEST_CASE("a bad value gives its key and the cause") {
  const auto with_width = [](std::string_view value) {
    return parse_config(replaced(mla_json(), "64", value));
  };
  check_error(with_width("74.67"), {"qk_rope_head_dim is 74.67", "whole number"});
  check_error(with_width("-64"), {"qk_rope_head_dim is -64", "negative"});
  check_error(with_width("4294967360"), {"qk_rope_head_dim is 4294967360", "overflows"});
  check_error(with_width("18446744073709551615"), {"qk_rope_head_dim", "overflows"});
  check_error(with_width("1e999"), {"qk_rope_head_dim", "overflows", "line 3"});
  check_error(with_width("NaN"), {"qk_rope_head_dim", "NaN"});
  check_error(with_width("true"), {"qk_rope_head_dim is true"});
  check_error(with_width("63"), {"qk_rope_head_dim is 63", "odd"});
  check_error(
      parse_config(replaced(mla_json(), R"(qk_rope_head_dim": 64)", R"(rope_head_dim": 7)")),
      {"rope_head_dim is 7"});
  check_error(parse_config(mla_json(R"("qk_head_dim": 256)")), {"qk_head_dim is 256", "128 + 64"});
  check_error(parse_config(yarn_json(R"("factor": 4)")),
              {"duplicate key rope_scaling.factor", "40 and 4"});
  check_error(parse_config(yarn_json(R"("mscale": Infinity)")), {"rope_scaling.mscale is inf"});
}

TEST_CASE("the wrong kind of file is named, and broken JSON is located") {
  check_error(parse_config(kLfsPointer), {"Git LFS pointer"});
  check_error(parse_config("\n<!DOCTYPE html>\n<html>"), {"HTML page"});
  check_error(parse_config(safetensors_bytes("{}")), {"safetensors file"});
  check_error(parse_config(" \n"), {"empty"});
  check_error(parse_config("[1]"), {"expected a JSON object"});
  check_error(parse_config("{\r\n/* é */ \"a\": NaN, \"b\": ?}"), {"line 2, column 24", "key b"});
  check_error(parse_config("{\"a\": [,]}"), {"line 1, column 8"});
  check_error(parse_config("{\"a\": 1,\n"), {"line 2, column 1", "end of input"});
  check_error(parse_config("{} /* open"), {"line 1, column 4", "comment"});
  check_error(parse_config(mla_json() + '\0' + "}"), {"broken JSON"});
}

TEST_CASE("a config is read up to each limit and refused beyond it") {
  const auto nested = [](int depth) {
    return mla_json(concat("\"a\": ", std::string(depth - 1, '['), std::string(depth - 1, ']')));
  };
  must(parse_config(nested(64)));
  check_error(parse_config(nested(65)), {"64 levels"});
  std::string padded = mla_json("/*");
  padded.resize((16 << 20) - 3, ' ');
  must(parse_config(padded + "*/}"));
  check_error(parse_config(padded + "*/} "), {"16 MiB"});
  CHECK(config(mla_json(), {"num_hidden_layers=4096"}).arch.num_layers() == 4096);
  check_error(parse_config(mla_json(), Overrides{"num_hidden_layers=4097"}), {"4097", "4096"});

  std::string counts;
  for (int heads = 1; heads <= 65; ++heads) {
    counts += concat(heads, ",");
  }
  const std::string varied = mla_json(concat(R"("num_attention_heads_per_layer": [)", counts, "]"));
  must(parse_config(varied, Overrides{"num_hidden_layers=64"}));
  check_error(parse_config(varied, Overrides{"num_hidden_layers=65"}), {"kinds", "limit of 64"});
}

TEST_CASE("GGUF files with and without the _mla keys give config.json's attention") {
  const ConfigFile file = must(load_config(fixture("gguf/deepseek2_mla.gguf")));
  const AttentionConfig module = first(file);
  const Overrides lite = {"hidden_size=2048", "num_attention_heads=16", "q_lora_rank=null"};
  CHECK(module.dims() == first(config(mla_json(), lite)).dims());
  CHECK(file.arch.num_layers() == 27);
  CHECK(is_close(module.softmax_scale(), 0.114721, 1e-5));
  CHECK(module.rope().cos_sin_scale() == 1);
  CHECK(origin(file, "qk_head_dim").origin == "deepseek2.attention.key_length_mla");
  CHECK(joined(file.warnings).empty());
  CHECK(must(load_config(fixture("gguf/deepseek2_expanded.gguf"))).arch == file.arch);
}

TEST_CASE("GGUF files of other architectures") {
  const ConfigFile sparse = must(load_config(fixture("gguf/glm_dsa.gguf")));
  CHECK(layer_letters(sparse) == "IIII");
  CHECK(mentions(sparse.warnings, "alpha"));
  const ConfigFile hybrid = must(load_config(fixture("gguf/kimi_linear.gguf")));
  CHECK(layer_letters(hybrid) == "---A");
  CHECK(first(hybrid).rope().layout == RopeLayout::none);
  const ConfigFile llama = must(load_config(fixture("gguf/llama.gguf")));
  CHECK(first(llama).shape() == must(AttentionShape::grouped(16, 4, 128, 128, 1 / std::sqrt(128))));
  CHECK(first(llama).rope().theta == 500000);
  const ConfigFile longrope = must(load_config(fixture("gguf/minicpm3.gguf")));
  CHECK(first(longrope).dims().qk_nope_head_dim == 64);
  CHECK(first(longrope).dims().v_head_dim == 128);
  CHECK(mentions(first(longrope).fields().undescribed, "factors in tensors"));
}

TEST_CASE("a damaged GGUF file is refused") {
  const std::string whole = read_file(fixture("gguf/deepseek2_mla.gguf"));
  const auto patched = [&](std::size_t offset, const std::string& bytes) {
    return parse_config(std::string(whole).replace(offset, bytes.size(), bytes));
  };
  const auto value_of = [&](std::string_view key) { return whole.find(key) + key.size() + 4; };
  const std::string huge = little_endian(std::uint64_t{1} << 62);
  check_error(patched(4, little_endian(9)), {"version is 9"});
  check_error(patched(4, little_endian(3 << 24)), {"big-endian"});
  check_error(patched(8, huge), {"tensor count", "limit"});
  check_error(patched(16, huge), {"key count", "limit"});
  check_error(patched(24, huge), {"limit"});
  check_error(patched(value_of("ggml.tokens") + 4, huge),
              {"tokenizer.ggml.tokens", "array length"});
  check_error(patched(value_of("key_length"), little_endian(512)),
              {"key_length is 512", "512 + 64"});
  check_error(patched(value_of("block_count"), little_endian(-1)),
              {"deepseek2.block_count is 4294967295"});
  for (std::size_t size = 4; size < value_of("yarn_log_multiplier") + 4; size += 7) {
    check_error(parse_config(whole.substr(0, size)), {"truncated"});
  }
}

}  // namespace
}  // namespace latentkv::testing
