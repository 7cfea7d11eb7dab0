// The model examples' own code, linked with the emulator, against transformers' outputs.
#include <cstdlib>
#include <filesystem>

#include "emulated.hpp"
#include "examples/model_runs.hpp"
#include "examples/recorded_modules.hpp"

namespace latentkv::testing {
namespace {

constexpr double kBf16Tolerance = 1e-2;

/// Makes the programs that start from now on emulate `arch`, and returns their option for it.
std::string choose(Arch arch) {
  if (arch == Arch::rdna3 || arch == Arch::rdna4) {
    setenv("EMULATE_AMD_CHIP", arch == Arch::rdna3 ? "gfx1100" : "gfx1201", /*overwrite=*/1);
  } else {
    unsetenv("EMULATE_AMD_CHIP");
  }
  return arch == Arch::nvidia ? "--backend cuda " : "--backend hip ";
}

TEST_CASE("under the emulator attention_layer matches transformers for every family of models") {
  std::size_t found = 0;
  for (const auto& entry : std::filesystem::directory_iterator(own(""))) {
    const std::string folder = entry.path().string();
    const std::string name = entry.path().filename().string();
    const Arch arch = emulator::kArchs[name.size() % emulator::kArchs.size()];
    // The long cases decode only their last tokens.
    const bool is_long = name == "glm5_pools" || name == "v32_long_selection";
    const char* split = is_long ? "--prefill 277 --chunk 200" : "--tp 2 --prefill 24 --chunk 9";
    if (name == "v4_three_kinds") split = "--tp 3 --prefill 40 --chunk 9";
    CAPTURE(name, arch);
    CHECK(attention_error(folder, concat(choose(arch), "--cache f32 --page-size 7 ", split)) <
          kAttentionTolerance);
    ++found;
  }
  CHECK(found == 21);
}

/// Two shards, so that the second uploads a window in the middle of its matrices' scale blocks.
void check_weight_formats(const std::string& parent, std::size_t count, std::string_view split) {
  const std::vector<std::string> folders = folders_in(parent);
  CHECK(folders.size() == count);
  for (std::size_t index = 0; index < folders.size(); ++index) {
    const Arch arch = emulator::kArchs[index % emulator::kArchs.size()];
    CAPTURE(folders[index], arch);
    CHECK(attention_error(folders[index], concat(choose(arch), "--cache f32 --tp 2 ", split)) <
          kAttentionTolerance);
  }
}

TEST_CASE("under the emulator attention_layer matches transformers on quantised and GGUF weights") {
  check_weight_formats(fixture("quantised"), 6, "--prefill 9");
  check_weight_formats(fixture("gguf_tensors"), 6, "--prefill 11");
}

TEST_CASE("under the emulator attention_layer matches the quantised reference checkpoints",
          "[data]") {
  check_weight_formats(published("quantised"), 6, "--prefill 46");
}

TEST_CASE("under the emulator tiny_deepseek gives transformers' logits and greedy tokens") {
  check_generation(own("v3_fp8_indivisible_hidden"), choose(Arch::nvidia));
  check_generation(own("glm_shared_selection"), choose(Arch::cdna));
}

TEST_CASE("under the emulator modules that share rows or selections match transformers") {
  RecordedModules(emulated(Arch::nvidia), own(kOwnRecordedModels[0])).check(2);
  RecordedModules(emulated(Arch::cdna), own(kOwnRecordedModels[1])).check(2);
}

TEST_CASE("under the emulator every module of the newer families matches transformers", "[data]") {
  std::size_t index = 0;
  for (const char* name : kNewerFamilies) {
    const Arch arch = emulator::kArchs[index++ % emulator::kArchs.size()];
    CAPTURE(name, arch);
    RecordedModules(emulated(arch), published(concat("newer-families/", name))).check(2);
  }
}

TEST_CASE("under the emulator DeepSeek-V4's three kinds of layer match transformers") {
  for (const Arch arch : emulator::kArchs) {
    CAPTURE(arch);
    RecordedModules(emulated(arch), own("v4_three_kinds")).check(2);
  }
}

TEST_CASE("under the emulator every module of both DeepSeek-V4 checkpoints matches transformers",
          "[data]") {
  RecordedModules(emulated(Arch::cdna), published("deepseek-v4/deepseek_v4")).check(3);
  RecordedModules(emulated(Arch::nvidia), published("deepseek-v4/deepseek_v4_published")).check(2);
}

TEST_CASE("on a GPU the examples compare with the reference, in both forms") {
  const std::string folder = own("v3_fp8_indivisible_hidden");
  for (const char* form : {"auto", "expanded"}) {
    const std::string options =
        concat(choose(Arch::nvidia), "--json --activations bf16 --form ", form);
    const double error = must(json_of(attention_layer(folder, options)).get_double("rel_error"));
    CHECK((error > 0 && error < kBf16Tolerance));
  }
}

TEST_CASE("on a GPU the examples keep f32 activations unless they are told otherwise") {
  const auto error_with = [](std::string_view options) {
    const std::string all = concat(choose(Arch::nvidia), "--json ", options);
    return must(json_of(attention_layer(own("glm_shared_selection"), all)).get_double("rel_error"));
  };
  const double by_default = error_with("");
  CHECK(by_default < kBf16Tolerance);
  CHECK(by_default < error_with("--activations bf16"));
}

TEST_CASE(
    "under the emulator the real_geometry checkpoint's attention matches transformers within 1e-2 "
    "in bf16",
    "[data]") {
  for (const Arch arch : emulator::kArchs) {
    CAPTURE(arch);
    CHECK(attention_error(
              published("checkpoints/real_geometry"),
              choose(arch) +
                  "--cache bf16 --activations bf16 --prefill 40 --chunk 24 --page-size 16") <
          kBf16Tolerance);
  }
}

}  // namespace
}  // namespace latentkv::testing
