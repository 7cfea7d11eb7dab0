// The model examples on quantised checkpoints and GGUF files, against transformers' outputs.
#include <string>
#include <vector>

#include "examples/model_runs.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/layer/module_prefix.hpp"

namespace latentkv::testing {
namespace {

void check_cases(const std::string& parent, std::size_t count) {
  const std::vector<std::string> folders = folders_in(parent);
  CHECK(folders.size() == count);
  for (const std::string& folder : folders) {
    for (const char* split : {"--prefill 0", "--tp 2 --prefill 7 --chunk 5", "--prefill 99"}) {
      CAPTURE(folder, split);
      CHECK(attention_error(folder, concat("--cache f32 ", split)) < kAttentionTolerance);
    }
  }
}

TEST_CASE("attention_layer matches transformers on quantised weights") {
  check_cases(fixture("quantised"), 6);
}

TEST_CASE("attention_layer matches transformers on what llama.cpp's converter wrote") {
  check_cases(fixture("gguf_tensors"), 6);
  const std::string model = model_in(fixture("gguf_tensors/llama_f16"));
  CHECK(must(json_of(attention_layer(model, "--json")).get_string("module")) == "blk.0");
  check_fails(tiny_deepseek(model, ""), 1, {"GGUF", "attention_layer"});
}

TEST_CASE("both examples match the quantised reference checkpoints", "[data]") {
  check_cases(published("quantised"), 6);
  for (const std::string& folder : folders_in(published("quantised"))) {
    check_generation(folder, "");
  }
}

void check_prefixes(const std::string& parent) {
  for (const std::string& folder : folders_in(parent)) {
    CAPTURE(folder);
    const ModelArchConfig model = must(load_config(folder)).arch;
    const Checkpoint checkpoint = must(Checkpoint::open(folder));
    const Checkpoint expected = must(Checkpoint::open(folder + "/expected.safetensors"));
    int matches = 0;
    for (std::size_t index = 0; index < model.attentions().size(); ++index) {
      matches += must(module_prefix(checkpoint, model, index)) == expected.metadata("attn_module");
    }
    CHECK(matches == 1);
  }
}

TEST_CASE("module_prefix finds the module that transformers ran") {
  check_prefixes(own(""));
}

TEST_CASE("module_prefix finds the modules of the reference checkpoints", "[data]") {
  check_prefixes(published("checkpoints"));
}

TEST_CASE("unquantised attention loads whatever quantised the rest of the model") {
  for (const char* method : {"mxfp4", "compressed-tensors", "bitsandbytes", "gptq"}) {
    CHECK(attention_error(own("minicpm3_longrope"),
                          concat("--cache f32 --set quantization_config.quant_method=", method)) <
          kAttentionTolerance);
  }
}

TEST_CASE("a tensor that attention would leave out stops the run, unless that is allowed") {
  const std::string model = model_in(fixture("gguf_tensors/glm_dsa_split"));
  const std::string dense = "--set model_type=deepseek_v3 --set index_topk=null";
  check_fails(attention_layer(model, dense), 1, {"blk.0.indexer.attn_k.weight", "and 1 more"});
  CHECK(attention_layer(model, dense + " --allow-unused-tensors").exit_code == 0);
}

}  // namespace
}  // namespace latentkv::testing
