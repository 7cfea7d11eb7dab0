// Runs the built command, as a user does.
#include <algorithm>
#include <string>
#include <vector>

#include "files.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "support/programs.hpp"

namespace latentkv::testing {
namespace {

Run inspect(const std::string& path, std::string_view options = "") {
  return run_program(LATENTKV_COMMAND, concat("inspect ", shell_word(path), " ", options));
}

ConfigKeys inspect_json(const std::string& path, std::string_view options = "") {
  return json_of(inspect(path, concat("--json ", options)));
}

TEST_CASE("inspect gives sizes, shapes, shards and cache memory as JSON") {
  const ScratchFolder folder;
  const ConfigKeys json = inspect_json(folder.write("a.json", mla_json()),
                                       "--tp 8 --cache fp8_block --context 1000 --memory 1MiB");
  CHECK(must(json.get_int("kv_head_dim")) == 576);
  CHECK(must(json.get_ints("tensor_shapes.q_b_proj")) == TensorShape{18432, 1536});
  CHECK(must(json.get_int("cache_bytes_per_token")) == 2624);
  CHECK(must(json.get_int("cache_bytes_per_token_by_format.bf16")) == 4608);
  CHECK(must(json.get_int("expanded_cache_bytes_per_token")) == 122880);
  CHECK(must(json.get_int("cache_bytes")) == 2624000);
  CHECK(must(json.get_int("tokens_that_fit")) == 399);
  CHECK(must(json.get_int("tensor_parallel.heads_per_rank")) == 12);
  CHECK(must(json.get_string("origins.head_size")) == "kv_lora_rank + qk_rope_head_dim");
}

TEST_CASE("inspect gives null where layers differ or a value cannot be derived") {
  const ScratchFolder folder;
  const std::string path = folder.write("a.json", mla_json(R"("sliding_window": 8,
      "sliding_window_pattern": 2, "swa_kv_lora_rank": 1024, "rope_scaling": {"type": "spiral"})"));
  const ConfigKeys json = inspect_json(path, "--set kv_source_layer_ids=[0]");
  CHECK(must(json.get_int("head_size")) == 1088);
  CHECK(must(json.get_int("qk_head_dim")) == 192);
  for (const char* key :
       {"kv_head_dim", "tensor_shapes.kv_b_proj", "softmax_scale", "cache_bytes_per_token"}) {
    CHECK(json.is_null(key));
  }
  const Run run = inspect(path);
  check_has(run.out,
            {"1088 or 576", "unknown", "0, 2  (2)  MLA, 96 heads, row 1024 + 64, window 8"});
  check_has(run.err, {"warning", "spiral"});
}

TEST_CASE("inspect prints each value with its origin, and the cache saving") {
  const ScratchFolder folder;
  check_has(inspect(folder.write("a.json", mla_json())).out,
            {"576          kv_lora_rank + qk_rope_head_dim", "4.5 KiB", "53.3 times"});
}

TEST_CASE("inspect exits with 2 on bad usage and 1 on bad input, after one line") {
  const ScratchFolder folder;
  const std::string path = folder.write("a.json", mla_json());
  check_fails(inspect(path, "--cache int3"), 2, {"--cache is 'int3'", "bf16"});
  check_fails(inspect(path, "--tp 0"), 2, {"--tp is '0'"});
  check_fails(inspect(path, "--memory lots"), 2, {"--memory", "512MiB"});
  check_fails(inspect(path, "--set heads"), 2, {"KEY=VALUE"});
  check_fails(inspect(path, "--novel"), 2, {"--novel"});
  check_fails(inspect(path, "--tp 5"), 1, {"is 5", "1, 2, 3, 4, 6, 8"});
  check_fails(inspect(path, "--cache q8_0 --set kv_lora_rank=100"), 1, {"q8_0", "100"});
  check_fails(inspect(folder.path("absent.json")), 1, {"absent.json", "No such file"});
  CHECK(inspect(path, "--help").exit_code == 0);
}

TEST_CASE("control characters from a file are escaped in the output") {
  const ScratchFolder folder;
  const std::string path =
      folder.write("a\x1b.json", mla_json(R"("model_type": "\u001b[2J\u009b\"\u007f",
      "rope_scaling": {"\u001b]0;title\u0007": 1}, "attention_gate_type": "\u001b\r")"));
  for (const char* options : {"", "--json", "--set hidden_size=0"}) {
    const Run run = inspect(path, options);
    const std::string all = run.out + run.err;
    check_has(all, {"\\x1b"});
    CHECK(all.find_first_of("\x1b\x07\x9b\x7f\r") == std::string::npos);
  }
  CHECK(must(inspect_json(path).get_string("model_type")) == R"(\x1b[2J\xc2\x9b"\x7f)");
}

/// One layer: hidden 8, 2 heads, query rank 6, latent 4, nope 3, rope 2, value 5.
void write_small_checkpoint(const ScratchFolder& folder, std::string_view left_out = "") {
  folder.write("config.json", R"({"hidden_size": 8, "num_attention_heads": 2, "rope_theta": 100,
      "num_hidden_layers": 1, "q_lora_rank": 6, "kv_lora_rank": 4, "qk_nope_head_dim": 3,
      "qk_rope_head_dim": 2, "v_head_dim": 5})");
  const std::vector<std::pair<std::string, TensorShape>> shapes = {
      {"q_a_proj", {6, 8}},    {"q_a_layernorm", {6}}, {"q_b_proj", {10, 6}},
      {"kv_a_layernorm", {4}}, {"kv_b_proj", {16, 4}}, {"kv_a_proj_with_mqa", {6, 8}},
      {"o_proj", {8, 10}}};
  const std::vector<float> zeros(100);
  std::vector<NamedTensor> tensors;
  for (const auto& [name, shape] : shapes) {
    if (name == left_out) continue;
    tensors.push_back(
        {concat("model.layers.0.self_attn.", name, ".weight"), {DType::f32, shape, zeros.data()}});
  }
  must(write_safetensors(folder.path("model.safetensors"), tensors));
}

TEST_CASE("inspect says which config values a checkpoint's tensors imply") {
  const ScratchFolder folder;
  write_small_checkpoint(folder);
  CHECK(must(inspect_json(folder.path()).get_int("checkpoint.matching")) == 7);
  const auto check_implied = [&](std::string_view overrides, std::string_view implied) {
    check_fails(inspect(folder.path(), concat("--set ", overrides)), 1,
                {"model.safetensors", implied});
  };
  check_implied("kv_lora_rank=9",
                "[6, 8], expected [11, 8]; the tensors imply kv_lora_rank 4 (the config gives 9)");
  check_implied("num_attention_heads=4", "imply num_attention_heads 2 (");
  check_implied("qk_rope_head_dim=4", "imply qk_rope_head_dim 2 (");
  check_implied("qk_nope_head_dim=7", "imply qk_nope_head_dim 3 (");
  check_implied("q_lora_rank=null", "imply q_lora_rank 6 (");
  check_implied("kv_lora_rank=null", "imply MLA with kv_lora_rank 4 (");
  check_implied("num_hidden_layers=3", "imply num_hidden_layers 1 (");
  check_implied("hidden_size=16 --set v_head_dim=1",
                "hidden_size 8 (the config gives 16) and v_head_dim 5");
}

TEST_CASE("inspect tells faulty weights from weights that were never downloaded") {
  const ScratchFolder folder;
  write_small_checkpoint(folder, "kv_b_proj");
  check_fails(inspect(folder.path()), 1, {"kv_b_proj.weight is missing, expected [16, 4]\n"});
  write_small_checkpoint(folder);
  const std::string whole = read_file(folder.path("model.safetensors"));
  folder.write("model.safetensors", whole.substr(0, whole.size() - 1));
  check_fails(inspect(folder.path()), 1, {"o_proj.weight", "truncated"});
  folder.write("model.safetensors", kLfsPointer);
  CHECK(must(inspect_json(folder.path()).get_strings("checkpoint.unchecked")).size() == 1);
}

TEST_CASE("inspect infers nothing from an incomplete module") {
  const ScratchFolder folder;
  write_small_checkpoint(folder, "kv_a_layernorm");
  const Run run = inspect(folder.path(), "--set kv_lora_rank=null --set head_dim=2");
  CHECK(run.exit_code == 1);
  CHECK(run.err.find("imply") == std::string::npos);
}

TEST_CASE("inspect checks the scales of FP8 weights") {
  const std::string source = fixture("checkpoints/v3_fp8_indivisible_hidden");
  CHECK(must(inspect_json(source).get_strings("checkpoint.unexplained")).empty());
  check_fails(inspect(source, "--set quantization_config.weight_block_size=[1,1]"), 1,
              {"weight_scale_inv has shape"});
  const ScratchFolder folder;
  folder.write("config.json", read_file(source + "/config.json"));
  std::string weights = read_file(source + "/model.safetensors");
  weights.replace(weights.find("0.self_attn.o_proj.weight_scale_inv"), 1, "9");
  folder.write("model.safetensors", weights);
  check_fails(inspect(folder.path()), 1, {"o_proj.weight_scale_inv is missing"});
}

TEST_CASE("inspect lists the tensors that the config does not explain") {
  check_has(inspect(fixture("checkpoints/v2_biases_f16_shards"), "--set attention_bias=false").out,
            {"not explained by the config: o_proj.bias"});
  check_has(inspect(fixture("checkpoints/glm_shared_selection"), "--set index_topk=null").out,
            {"not explained by the config: indexer.wk.weight"});
}

TEST_CASE("inspect checks tensors under a family's own names") {
  const std::string mistral = fixture("checkpoints/mistral_shared_latents");
  const ConfigKeys json = inspect_json(mistral);
  // Five modules have 5 tensors, three make rows with 2 more, and three have an indexer of 9.
  CHECK(must(json.get_int("checkpoint.matching")) == 58);
  CHECK(must(json.get_strings("checkpoint.unexplained")).empty());
  CHECK(must(json.get_int("layer_kinds.2.cache_source_distance")) == 2);
  check_fails(inspect(mistral, "--set v_head_dim=9"), 1, {"wkv_b.weight", "imply v_head_dim 12"});
  check_fails(
      inspect(fixture("checkpoints/ling3_head_gate"), "--set attention_gate_type=elementwise"), 1,
      {"g_proj.weight", "[48, 24]"});
}

TEST_CASE("inspect names the tensors that it cannot check, and does not fail on them") {
  const ScratchFolder folder;
  write_small_checkpoint(folder);
  const auto check_skipped = [&](std::string_view tensor, std::string_view reason) {
    const std::string header = concat(R"({"model.layers.0.self_attn.)", tensor,
                                      R"(":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})");
    folder.write("model.safetensors", safetensors_bytes(header, "0"));
    check_has(inspect(folder.path()).out, {concat("not checked: ", reason)});
  };
  check_skipped("kv_b_proj.weight", "weights packed");
  check_skipped("qkv_proj.weight", "modules whose projections are fused");
  CHECK(inspect(folder.path()).exit_code == 0);
}

TEST_CASE("inspect gives every expected value of the published configs", "[data]") {
  const ConfigKeys all = parse_json(read_file(LATENTKV_TEST_DATA "/configs.expected.json"));
  REQUIRE(all.names().size() >= 47);
  for (const std::string_view file : all.names()) {
    const ConfigKeys expected = must(all.get_object(file));
    const ConfigKeys json = inspect_json(concat(LATENTKV_TEST_DATA "/configs/", file));
    for (const std::string_view key : expected.names()) {
      INFO(file << ": " << key << " is " << json.describe(key));
      if (const Result<double> number = expected.get_double(key); number.ok()) {
        CHECK(is_close(must(json.get_double(key)), *number));
      } else {
        CHECK(json.describe(key) == expected.describe(key));
      }
    }
  }
}

TEST_CASE("every reference checkpoint's tensors match its config", "[data]") {
  int checked = 0;
  for (const auto& folder :
       std::filesystem::directory_iterator(LATENTKV_TEST_DATA "/checkpoints")) {
    if (!folder.is_directory()) continue;
    INFO(folder.path().string());
    const ConfigKeys json = inspect_json(folder.path());
    CHECK(must(json.get_int("checkpoint.matching")) >= 5);
    CHECK(must(json.get_strings("checkpoint.unchecked")).empty());
    CHECK(must(json.get_strings("checkpoint.unexplained")).empty());
    ++checked;
  }
  CHECK(checked >= 18);
}

}  // namespace
}  // namespace latentkv::testing
