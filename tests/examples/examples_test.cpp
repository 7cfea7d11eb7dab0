// The two model examples, run as a user runs them, against outputs that transformers computed.
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "examples/model_runs.hpp"
#include "examples/recorded_modules.hpp"
#include "latentkv/cpu.hpp"
#include "latentkv/io/config_file.hpp"
#include "program/memory_limit.hpp"
#include "tiny_deepseek/sampler.hpp"

namespace latentkv::testing {
namespace {

namespace fs = std::filesystem;

void check_attention_cases(const std::string& parent, int count) {
  int found = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    if (!entry.is_directory()) continue;
    ++found;
    const std::string folder = entry.path().string();
    const bool is_sparse = must(load_config(folder)).keys.has("index_topk");
    const bool has_three_groups = entry.path().filename() == "v4_three_kinds";
    for (const char* split : {"--prefill 0", "--prefill 999 --chunk 999 --threads 3",
                              "--prefill 23 --chunk 5 --page-size 1",
                              has_three_groups ? "--tp 3 --page-size 7" : "--tp 2 --page-size 7",
                              is_sparse ? "--batch-invariant" : "--form expanded --chunk 9"}) {
      CAPTURE(folder, split);
      CHECK(attention_error(folder, concat("--cache f32 ", split)) < kAttentionTolerance);
    }
  }
  CHECK(found == count);
}

void check_whole_model(const std::string& folder) {
  for (const char* split : {"", "--prefill 0", "--prefill 23 --chunk 5 --page-size 3"}) {
    check_generation(folder, split);
  }
}

TEST_CASE("attention_layer matches transformers for every family and split") {
  check_attention_cases(own(""), 21);
}

TEST_CASE("attention_layer matches the reference checkpoints", "[data]") {
  check_attention_cases(published("checkpoints"), 18);
}

TEST_CASE("modules that share rows or selections match transformers when run in order") {
  for (const char* name : kOwnRecordedModels) {
    CAPTURE(name);
    RecordedModules(must(cpu_backend({.threads = 1})), own(name)).check(8);
  }
}

TEST_CASE("every module of the newer families matches transformers", "[data]") {
  std::size_t modules = 0;
  for (const char* name : kNewerFamilies) {
    CAPTURE(name);
    const RecordedModules model(must(cpu_backend({.threads = 1})),
                                published(concat("newer-families/", name)));
    model.check(24);
    modules += model.size();
  }
  CHECK(modules == 17);
  CHECK(attention_error(published("newer-families/dots3_note"), "--cache f32") <
        kAttentionTolerance);
}

TEST_CASE("a module that cannot run from its own input is refused by name") {
  const std::string model = own("mistral_shared_latents");
  check_fails(attention_layer(model, "--layer 3"), 1, {"layers.3.attention reads the rows"});
  check_fails(attention_layer(model, "--layer 4"), 1, {"layers.4.attention reuses the keys"});
  CHECK(attention_layer(model, "--layer 1").exit_code == 0);
  check_fails(tiny_deepseek(own("eagle3_double_input"), "--dummy-weights"), 1, {"EAGLE-3"});
}

TEST_CASE("tiny_deepseek gives transformers' logits and greedy tokens") {
  for (const char* name :
       {"v2_biases_f16_shards", "v3_fp8_indivisible_hidden", "gqa_window_head_dim_zero",
        "glm_shared_selection", "minicpm3_longrope", "mistral4_stacked_experts",
        "axk1_normed_experts", "v32_no_shared_experts"}) {
    check_whole_model(own(name));
  }
}

TEST_CASE("tiny_deepseek matches the reference checkpoints", "[data]") {
  for (const char* name : {"deepseek_v2_lite", "deepseek_v3", "real_geometry", "indivisible_hidden",
                           "fp8_block", "llama_head_dim_zero", "deepseek_v32", "glm_moe_dsa",
                           "glm4_moe_lite", "minicpm3", "youtu", "mistral4", "axk1"}) {
    check_whole_model(published(concat("checkpoints/", name)));
  }
}

void check_cache_formats(const std::string& folder) {
  for (const char* options : {"--prefill 0", "--prefill 999", "--precision exact"}) {
    CAPTURE(options);
    CHECK(attention_error(folder, concat(options, " --cache bf16")) < 6e-3);
    CHECK(attention_error(folder, concat(options, " --cache q8_0")) < 2e-2);
    for (const char* format : {"fp8", "fp8_fnuz", "fp8_block"}) {
      CAPTURE(format);
      CHECK(attention_error(folder, concat(options, " --cache ", format)) < 6e-2);
    }
  }
}

TEST_CASE("low-precision caches stay near transformers") {
  check_cache_formats(own("v3_fp8_indivisible_hidden"));
}

TEST_CASE("low-precision caches stay near transformers at DeepSeek's widths", "[data]") {
  check_cache_formats(published("checkpoints/real_geometry"));
}

TEST_CASE("regression: 96 heads on a hidden size of 7168 run and agree with the reference") {
  const ScratchFolder folder;
  const ConfigKeys report = json_of(attention_layer(
      folder.write("config.json", mla_json()), "--dummy-weights --tokens 3 --cache f32 --json"));
  CHECK(must(report.get_int("num_heads")) == 96);
  CHECK(must(report.get_string("kernel")) != "reference");
  const double error = must(report.get_double("rel_error"));
  CHECK((error > 0 && error < 1e-5));
}

TEST_CASE("every published MLA config runs a layer, or names the feature it lacks", "[data]") {
  int ran = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(published("configs"))) {
    const ModelArchConfig model = must(load_config(entry.path().string())).arch;
    if (!model.is_mla()) continue;
    // The hidden size sets most of the cost, and none of the features.
    const Run run = attention_layer(
        entry.path().string(), "--dummy-weights --tokens 2 --no-reference --set hidden_size=512");
    CAPTURE(entry.path().string(), run.err);
    const std::vector<std::string> lacking = detail::missing_features(model.attentions().front());
    CHECK(run.exit_code == (lacking.empty() ? 0 : 1));
    for (const std::string& feature : lacking) {
      check_has(run.err, {feature});
    }
    ran += run.exit_code == 0 ? 1 : 0;
  }
  CHECK(ran > 20);
}

TEST_CASE("with no argument tiny_deepseek prints text, speeds, its kernel and its cache") {
  const Run run = run_program(TINY_DEEPSEEK, "");
  CHECK(run.exit_code == 0);
  CHECK(run.err.empty());
  check_has(run.out, {"And it came to pass, when they had", "tokens/s", "kernel", "expanded"});

  const ConfigKeys report = json_of(run_program(TINY_DEEPSEEK, "--prompt abc --new 7 --json"));
  CHECK(must(report.get_ints("generated_ids")).size() == 7);
  CHECK(must(report.get_double("prefill_tokens_per_s")) > 0);
  CHECK(must(report.get_double("decode_tokens_per_s")) > 0);
  CHECK(must(report.get_string("precision")) == "fast");
  // Tokens * layers * values per row * bytes per value.
  CHECK(must(report.get_int("cache_bytes")) == std::int64_t{10} * 4 * 96 * 2);
  CHECK(must(report.get_int("expanded_cache_bytes")) == std::int64_t{10} * 4 * 512 * 2);
}

TEST_CASE("the byte model's perplexity is the one that transformers gives") {
  constexpr double kPerplexityOf600Bytes = 3.08815;
  const ScratchFolder folder;
  const std::string text = folder.write("text", read_file(BYTE_MODEL "/unseen.txt").substr(0, 600));
  const ConfigKeys report =
      json_of(tiny_deepseek(BYTE_MODEL, "--json --cache f32 --perplexity " + shell_word(text)));
  CHECK(is_close(must(report.get_double("perplexity")), kPerplexityOf600Bytes, 1e-4));
}

TEST_CASE("sampling follows the temperature, top-p and the seed") {
  const auto frequency_of = [](int token, double temperature, double top_p) {
    constexpr int kDraws = 4000;
    const std::vector<float> logits = {std::log(0.1F), std::log(0.6F), std::log(0.3F)};
    example::Sampler sampler(temperature, top_p, 1);
    double hits = 0;
    for (int draw = 0; draw < kDraws; ++draw) {
      hits += sampler.next(logits) == token ? 1 : 0;
    }
    return hits / kDraws;
  };
  CHECK(frequency_of(1, 0, 1) == 1);
  CHECK(is_close(frequency_of(2, 1, 1), 0.3, 0.1));
  CHECK(is_close(frequency_of(2, 0.5, 1), 0.09 / 0.46, 0.1));
  CHECK(frequency_of(0, 1, 0.8) == 0);
  CHECK(is_close(frequency_of(1, 1, 0.8), 0.6 / 0.9, 0.05));

  const auto text = [](int seed) {
    const std::string options = concat("--json --new 30 --temperature 1 --seed ", seed);
    return must(json_of(tiny_deepseek(BYTE_MODEL, options)).get_string("text"));
  };
  const std::string first = text(1);
  CHECK(first == text(1));
  CHECK(first != text(2));
}

TEST_CASE("a whole model runs on dummy weights of each type") {
  for (const char* type : {"f32", "f16", "bf16", "fp8", "fp8_fnuz"}) {
    const ConfigKeys report =
        json_of(tiny_deepseek(own("glm_shared_selection/config.json"),
                              concat("--json --dummy-weights --dummy-type ", type)));
    CHECK(must(report.get_ints("generated_ids")).size() == 16);
  }
}

TEST_CASE("a missing, truncated or misshapen tensor is named with its file and shapes") {
  const ScratchFolder folder;
  const std::string source = own("minicpm3_longrope");
  const std::string weights = read_file(source + "/model.safetensors");
  folder.write("config.json", read_file(source + "/config.json"));
  const auto check_both = [&](std::string_view options,
                              std::initializer_list<std::string_view> words) {
    check_fails(attention_layer(folder.path(), options), 1, words);
    check_fails(tiny_deepseek(folder.path(), options), 1, words);
  };
  check_both("", {"--dummy-weights"});

  folder.write("model.safetensors", weights);
  check_both("--set v_head_dim=13",
             {"model.safetensors", "kv_b_proj.weight", "[88, 16]", "[92, 16]"});

  std::string renamed = weights;
  renamed.replace(renamed.find("0.self_attn.o_proj"), 1, "9");
  folder.write("model.safetensors", renamed);
  check_both("", {"model.safetensors", "layers.0.self_attn.o_proj.weight", "[24, 48]"});

  folder.write("model.safetensors", weights.substr(0, weights.size() - 2));
  check_fails(tiny_deepseek(folder.path(), ""), 1,
              {"model.safetensors", "model.norm.weight", "[24]"});
}

TEST_CASE("a model with a part that is not implemented is refused by that part's name") {
  check_fails(tiny_deepseek(own("hy_gate_and_sinks"), ""), 1, {"hyper-connections"});
  check_fails(tiny_deepseek(own("kimi_no_rope"), ""), 1, {"linear attention"});
  check_fails(tiny_deepseek(own("longcat_scaled_latents"), ""), 1, {"identity experts"});
  check_fails(tiny_deepseek(BYTE_MODEL, "--set hidden_act=gelu"), 1, {"gelu"});
  check_fails(tiny_deepseek(own("axk1_normed_experts"), "--set model_type=deepseek_v3"), 1,
              {"post_mlp_layernorm"});
  check_fails(attention_layer(own("hy_gate_and_sinks"), "--set model_type=glm_moe_dsa"), 1,
              {"learnable_sink_param"});
  check_fails(attention_layer(BYTE_MODEL, "--set attn_logit_softcapping=30"), 1, {"soft-capping"});
  check_fails(attention_layer(own("glm_shared_selection"), "--layer 1"), 1, {"earlier layer"});
  check_fails(attention_layer(own("v3_fp8_indivisible_hidden"),
                              "--set quantization_config.quant_method=awq"),
              1, {"awq"});
}

TEST_CASE("mlp_bias is ignored in the families whose MLPs never have biases") {
  const std::string folder = own("gqa_window_head_dim_zero");
  CHECK(tiny_deepseek(folder, "--set mlp_bias=true --set model_type=mistral").exit_code == 0);
  CHECK(tiny_deepseek(folder, "--set mlp_bias=true --set model_type=llama").exit_code == 1);
}

TEST_CASE("attention_layer fails on an output that is not finite, and writes nothing") {
  const ScratchFolder folder;
  const int hidden = must(load_config(BYTE_MODEL)).arch.hidden_size();
  const std::vector<float> values(hidden, std::numeric_limits<float>::quiet_NaN());
  const NamedTensor input{"attn_input", {DType::f32, {1, hidden}, values.data()}};
  must(write_safetensors(folder.path("in"), {&input, 1}));
  check_fails(attention_layer(BYTE_MODEL, concat("--input ", shell_word(folder.path("in")),
                                                 " --output ", shell_word(folder.path("out")))),
              1, {"token 0", "not finite"});
  CHECK_FALSE(fs::exists(folder.path("out")));
}

/// Runs `program` on the byte model's config with `keys` added, and without its weights.
Run run_with_keys(std::string_view program, std::string_view keys) {
  const ScratchFolder folder;
  folder.write("config.json",
               concat("{", keys, ",", read_file(BYTE_MODEL "/config.json").substr(1)));
  return run_program(program, "--model " + shell_word(folder.path()));
}

TEST_CASE("a refusal names each missing part once, and advises only what works") {
  check_fails(run_with_keys(TINY_DEEPSEEK, R"("hc_mult": 4)"), 1, {"attention_layer runs"});
  const Run refused = run_with_keys(TINY_DEEPSEEK, R"("moe_layer_freq": [0, 1], "clip_qkv": 8)");
  check_fails(refused, 1, {"experts placed by a list", "clipping"});
  CHECK(refused.err.find("attention_layer") == std::string::npos);

  const Run ungrouped = attention_layer(
      BYTE_MODEL, "--set kv_lora_rank=0 --set head_dim=128 --set compress_ratios=[8,8,8,8]");
  check_has(ungrouped.err, {"without o_groups"});
  CHECK(ungrouped.err.find("o_groups") == ungrouped.err.rfind("o_groups"));
}

TEST_CASE("bad usage exits with 2 and bad input with 1") {
  check_fails(run_program(ATTENTION_LAYER, ""), 2, {"--model"});
  check_fails(tiny_deepseek(BYTE_MODEL, "--prompt a --ids 1"), 2, {"--ids"});
  check_fails(tiny_deepseek(BYTE_MODEL, "--ids 1,256"), 1, {"256", "0 to 255"});
  check_fails(tiny_deepseek(BYTE_MODEL, "--layers 5"), 1, {"--layers is 5", "1 to 4"});
  check_fails(tiny_deepseek(own("minicpm3_longrope"), "--prompt a"), 1, {"tokenizer"});
  check_fails(tiny_deepseek(own("minicpm3_longrope"), "--cache q8_0"), 1, {"q8_0", "32"});
  check_fails(attention_layer(own("kimi_no_rope"), "--layer 0"), 1, {"no KV cache"});
}

TEST_CASE("a request that cannot fit in memory is refused with the size it needs") {
  // Two tables of 2^24 x 2^20 weights take 64 TiB.
  check_fails(tiny_deepseek(BYTE_MODEL,
                            "--dummy-weights --set hidden_size=1048576 --set vocab_size=16777216"),
              1, {"needs 64", "TiB", "available"});
  check_fails(
      attention_layer(BYTE_MODEL, "--dummy-weights --set hidden_size=1048576 --tokens 16777216"), 1,
      {"needs 256 TiB"});
}

TEST_CASE("available memory is the minimum that the system and the cgroups allow") {
  const ScratchFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n");
  CHECK(cli::available_memory(root.path()).value() == 8192000);

  root.write("proc/self/cgroup", "0::/jobs/mine\n");
  root.write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  root.write("sys/fs/cgroup/jobs/memory.max", "5000000\n");
  root.write("sys/fs/cgroup/jobs/memory.stat", "anon_thp 7\nanon 1000000\nfile 3000000\n");
  CHECK(cli::available_memory(root.path()).value() == 4000000);

  root.write("proc/self/cgroup", "5:cpu:/other\n4:memory:/not/mounted\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000000\n");
  CHECK(cli::available_memory(root.path()).value() == 3000000);
}

}  // namespace
}  // namespace latentkv::testing
