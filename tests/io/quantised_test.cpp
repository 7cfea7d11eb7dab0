// Quantised matrices against the values that each format's own library gives, and their configs.
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "files.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/quantisation_config.hpp"
#include "latentkv/layer/linear.hpp"
#include "support/programs.hpp"
#include "support/relative_error.hpp"

namespace latentkv::testing {
namespace {

constexpr int kRows = 32;
constexpr int kCols = 96;
constexpr ScaleBlock kBlock{24, 40};

/// The fixture's tensors, which a test may replace, add or remove.
struct Matrices final : TensorSource {
  Checkpoint file = must(Checkpoint::open(fixture("quantised/matrices.safetensors")));
  std::map<std::string, StoredTensor, std::less<>> tensors;

  Matrices() {
    for (const std::string_view name : file.names()) {
      tensors.emplace(name, must(file.stored(name)));
    }
  }

  bool contains(std::string_view name) const override { return tensors.contains(name); }
  Result<Tensor> get(std::string_view name, const TensorShape& shape) const override {
    return contains(name) ? file.get(name, shape) : get_stored(name).status();
  }
  Result<StoredTensor> get_stored(std::string_view name) const override {
    if (contains(name)) return tensors.find(name)->second;
    return Status(StatusCode::not_found, concat(name, " is missing"));
  }

  Result<Linear> load(std::string_view name, const Quantisation& quantisation = {}) const {
    return Linear::load(*this, name, kRows, kCols, false, kBlock, quantisation);
  }

  double error(std::string_view name, const Quantisation& quantisation) const {
    const Linear linear = must(load(name, quantisation));
    const WeightView& view = linear.view();
    const std::vector<float> input = must(load_floats(file, "input", {kCols}));
    std::vector<float> product;
    for (int row = 0; row < kRows; ++row) {
      double sum = 0;
      for (int col = 0; col < kCols; ++col) {
        sum += double{load_element(view.dtype, view.at(row, col), 0)} * view.scale_at(row, col) *
               input[col];
      }
      product.push_back(static_cast<float>(sum));
    }
    return relative_error(product, must(load_floats(file, concat(name, "_product"), {kRows})));
  }
};

Quantisation quantisation_of(std::string_view name) {
  if (name == "gptq_v2") return {QuantMethod::gptq_v2};
  if (name.starts_with("gptq")) return {QuantMethod::gptq};
  return {.group_size = name == "w4a16_group48" ? 48 : 0};
}

Result<WeightOptions> options_of(std::string_view keys) {
  return read_weight_options(parse_json(concat(R"({"quantization_config": {)", keys, "}}")));
}

TEST_CASE("every quantised format gives the values of its own library") {
  const Matrices matrices;
  int formats = 0;
  for (std::string_view name : matrices.file.names()) {
    if (!name.ends_with("_product")) continue;
    name = name.substr(0, name.rfind('_'));
    CAPTURE(name);
    CHECK(matrices.error(name, quantisation_of(name)) < 1e-6);
    ++formats;
  }
  CHECK(formats == 30);
}

TEST_CASE("FP8 stays in the file's memory, whatever its scales") {
  const Matrices matrices;
  for (const char* name : {"fp8_block", "fp8_scalar", "fp8_channel", "fp8_e8m0", "mxfp8"}) {
    CHECK(must(matrices.load(name)).view().data ==
          matrices.tensors.at(concat(name, ".weight")).bytes.data());
  }
}

TEST_CASE("a matrix whose values depend on a config that was not given is refused") {
  const Matrices matrices;
  check_error(matrices.load("gptq_4bit"), {"gptq_4bit.qweight", "GPTQ", "checkpoint_format"});
  check_error(matrices.load("w4a16_group48"), {"weight_scale", "[32, 2]", "group_size"});
  check_error(Linear::load(matrices, "fp8_block", kRows, kCols),
              {"fp8_block.weight_scale has shape [2, 3]", "[1, 1] for blocks of 128 x 128"});
}

TEST_CASE("a matrix of another size, or with a part missing or cut short, is refused") {
  const Matrices whole;
  for (const auto& [tensor, stored] : whole.tensors) {
    const std::size_t dot = tensor.find('.');
    if (dot == std::string::npos) continue;
    const std::string name = tensor.substr(0, dot);
    const Quantisation quantisation = quantisation_of(name);
    CAPTURE(tensor);
    check_error(Linear::load(whole, name, 2 * kRows, kCols, false, kBlock, quantisation), {name});
    check_error(Linear::load(whole, name, kRows, kCols + 32, false, kBlock, quantisation), {name});

    Matrices damaged = whole;
    // FP8 codes come through `get`, from the file.
    if (stored.dtype != "F8_E4M3" || !tensor.ends_with(".weight")) {
      damaged.tensors[tensor].bytes = stored.bytes.first(stored.bytes.size() - 1);
      check_error(damaged.load(name, quantisation), {tensor});
    }
    const bool is_optional = tensor.ends_with("g_idx") || tensor.ends_with("weight_shape") ||
                             tensor.ends_with("weight_zero_point");
    damaged.tensors.erase(tensor);
    if (!is_optional) check_error(damaged.load(name, quantisation), {name});
  }
}

TEST_CASE("weight_g_idx gives the groups that shapes cannot tell") {
  Matrices matrices;
  std::vector<std::int32_t> groups(kCols / 2, 0);
  groups.resize(kCols, 1);
  matrices.tensors["w4a16_group48.weight_g_idx"] = {
      "I32", {kCols}, std::as_bytes(std::span(groups))};
  CHECK(matrices.error("w4a16_group48", {}) < 1e-6);
}

TEST_CASE("a group index outside the scales is refused") {
  Matrices matrices;
  std::vector<std::int32_t> groups(kCols);
  groups.back() = GENERATE(-1, 3);
  matrices.tensors["gptq_4bit.g_idx"].bytes = std::as_bytes(std::span(groups));
  check_error(matrices.load("gptq_4bit", {QuantMethod::gptq}), {"g_idx", "groups 0 to 2"});
}

TEST_CASE("a format that is not supported is refused by name") {
  const auto with_part = [](const char* name, const char* part) {
    Matrices matrices;
    matrices.tensors[concat(name, ".", part)] = matrices.tensors["input"];
    return matrices.load(name);
  };
  check_error(with_part("int8_channel", "SCB"), {"int8_channel.SCB", "bitsandbytes"});
  check_error(with_part("nvfp4_modelopt", "pre_quant_scale"), {"pre_quant_scale", "SmoothQuant"});
  check_error(with_part("fp8_channel", "weight_zero_point"), {"fp8_channel.weight_zero_point"});
  check_error(with_part("fp8_scalar", "weight_scale"), {"fp8_scalar.weight_scale'"});
  check_error(with_part("awq", "g_idx"), {"awq.g_idx"});
  Matrices matrices;
  matrices.tensors.erase("mlx_4bit.biases");
  check_error(matrices.load("mlx_4bit"), {"MLX", "affine"});
}

TEST_CASE("a config's method decides which quantised matrices are read") {
  const Matrices matrices;
  const auto load = [&](const char* name, std::string_view keys) {
    return matrices.load(name, must(options_of(keys)).quantisation);
  };
  const auto error = [&](const char* name, std::string_view keys) {
    return matrices.error(name, must(options_of(keys)).quantisation);
  };
  CHECK(error("gptq_4bit", R"("quant_method": "gptq")") < 1e-6);
  CHECK(error("gptq_v2", R"("quant_method": "gptq", "format": "gptq_v2")") < 1e-6);
  CHECK(error("nvfp4_modelopt", R"("quant_algo": "NVFP4")") < 1e-6);
  CHECK(error("fp8_scalar", R"("quant_method": "fp8", "weight_block_size": null)") < 1e-6);
  CHECK(error("w4a16_group48", R"("quant_method": "compressed-tensors",
      "config_groups": {"a": {"weights": {"group_size": 48}}, "b": {"weights": null}})") < 1e-6);

  check_error(load("fp8_block", R"("quant_method": "quark")"),
              {"fp8_block.weight", "quant_method is \"quark\"", "not supported"});
  check_error(load("awq", R"("quant_method": "awq", "version": "gemv")"), {"gemv"});
  check_error(load("awq", R"("quant_method": "gptq")"), {"GPTQ matrix", "awq.qweight"});
  check_error(load("gptq_3bit", R"("quant_method": "gptq", "checkpoint_format": "gptq_p")"),
              {"gptq_p"});
  check_error(load("fp8_scalar", R"("quant_method": "fp8", "weight_scale_semantics": "inverse")"),
              {"weight_scale_semantics"});
  check_error(
      load("fp8_block", R"("config_groups": {"a": {"weights": {"block_structure": [24, 40]}},
      "b": {"weights": {"block_structure": [16, 32]}}})"),
      {"more than one block_structure"});
}

TEST_CASE("the size of a scale block is read under each tool's keys") {
  for (const char* json :
       {R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 40]}})",
        R"({"quantization": {"block_size_out": 24, "block_size_in": 40}})",
        R"({"quantization_config": {"config_groups": {
            "a": {"weights": {"block_structure": "24x40"}}}}})",
        R"({"compression_config": {"config_groups": {
            "a": {"weights": {"block_structure": [24, 40]}}}}})"}) {
    const ScaleBlock block = must(read_weight_options(parse_json(json))).scale_block;
    CHECK(std::pair(block.rows, block.cols) == std::pair(24, 40));
  }
}

TEST_CASE("inspect finds no fault in a checkpoint that loads") {
  for (const char* name : {"awq", "fp8_scales", "gptq", "mlx_split", "packed"}) {
    CAPTURE(name);
    const ConfigKeys json = json_of(run_program(
        LATENTKV_COMMAND, "inspect --json " + shell_word(fixture(concat("quantised/", name)))));
    CHECK(must(json.get_strings("checkpoint.unexplained")).empty());
    CHECK(must(json.get_strings("checkpoint.unchecked")).empty() ==
          (std::string_view(name) == "fp8_scales"));
  }
}

TEST_CASE("a config that is malformed, or changes unquantised matrices too, is refused") {
  check_error(options_of(R"("weight_block_size": [128])"), {"weight_block_size", "two sizes"});
  check_error(options_of(R"("quant_method": 4)"), {"quant_method", "string"});
  check_error(options_of(R"("quant_method": "bitnet")"), {"bitnet"});
  check_error(options_of(R"("transform_config": {"config_groups": {}})"), {"transform_config"});
  CHECK(options_of(R"("transform_config": {})").ok());
  CHECK(options_of(R"("quant_method": "other", "group_size": [1, 32])").ok());
}

}  // namespace
}  // namespace latentkv::testing
