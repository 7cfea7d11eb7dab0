#include "latentkv/io/quantisation_config.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "text.hpp"

namespace latentkv {
namespace detail {
namespace {

constexpr int kMaxBlock = 1 << 30;

constexpr std::pair<std::string_view, QuantMethod> kMethods[] = {
    {"fp8", QuantMethod::scaled},        {"mxfp8", QuantMethod::scaled},
    {"fbgemm_fp8", QuantMethod::scaled}, {"compressed-tensors", QuantMethod::scaled},
    {"modelopt", QuantMethod::scaled},   {"awq", QuantMethod::awq},
    {"gptq", QuantMethod::gptq},
};

class QuantisationReader {
 public:
  explicit QuantisationReader(ConfigKeys keys) : keys_(std::move(keys)) {}

  Result<WeightOptions> read() {
    LATENTKV_TRY(read_method());
    // Another method may give the keys below other types.
    if (options_.quantisation.method == QuantMethod::unsupported) return options_;
    LATENTKV_ASSIGN(const std::optional<ScaleBlock> block, read_block(keys_, "weight_block_size"));
    ScaleBlock& sizes = options_.scale_block = block.value_or(ScaleBlock{});
    // Mistral's params.json.
    LATENTKV_ASSIGN(sizes.rows, keys_.get_size("block_size_out", 1, kMaxBlock, sizes.rows));
    LATENTKV_ASSIGN(sizes.cols, keys_.get_size("block_size_in", 1, kMaxBlock, sizes.cols));
    LATENTKV_ASSIGN(options_.quantisation.group_size, read_group_size(keys_));
    LATENTKV_TRY(read_config_groups());
    return options_;
  }

 private:
  std::string quote(std::string_view key) const {
    return concat(keys_.path(key), " is ", keys_.describe(key));
  }

  void set_method(QuantMethod method, const std::string& origin) {
    options_.quantisation.method = method;
    auto& text = options_.quantisation.origin;
    text = {};
    origin.copy(text.data(), text.size() - 1);
  }

  Result<std::string> word(std::string_view key, std::string_view fallback) const {
    LATENTKV_ASSIGN(const std::string text, keys_.get_string(key, fallback));
    return lower_case(text);
  }

  Status read_method() {
    if (keys_.is_object("transform_config") &&
        !keys_.get_object("transform_config")->names().empty()) {
      return unsupported(keys_.path("transform_config"),
                         " asks for rotations around the projections, which are not supported");
    }
    if (!keys_.has("quant_method")) return read_unnamed_method();
    LATENTKV_ASSIGN(const std::string name, word("quant_method", ""));
    if (name == "bitnet") {
      return unsupported(quote("quant_method"), ", which quantises weights as it runs and is not ",
                         "supported");
    }
    const auto* const known = std::find_if(std::begin(kMethods), std::end(kMethods),
                                           [&](const auto& entry) { return entry.first == name; });
    set_method(known == std::end(kMethods) ? QuantMethod::unsupported : known->second,
               quote("quant_method"));
    // GPTQModel's FP8 has DeepSeek's method and tensor names, but its scales divide.
    if (keys_.has("weight_scale_semantics")) {
      set_method(QuantMethod::unsupported, quote("weight_scale_semantics"));
    }
    if (name == "awq") return read_awq_layout();
    return name == "gptq" ? read_gptq_layout() : Status();
  }

  /// ModelOpt and MLX may write no quant_method.
  Status read_unnamed_method() {
    for (const std::string_view key : {"quant_algo", "quantization.quant_algo"}) {
      if (keys_.has(key)) set_method(QuantMethod::scaled, quote(key));
    }
    if (keys_.has("bits")) {
      set_method(QuantMethod::mlx, concat(keys_.path("quant_method"), " is missing, as in MLX"));
    }
    return {};
  }

  Status read_awq_layout() {
    for (const std::string_view key : {"version", "format", "checkpoint_format"}) {
      LATENTKV_ASSIGN(const std::string layout, word(key, "gemm"));
      if (layout != "gemm") set_method(QuantMethod::unsupported, quote(key));
    }
    return {};
  }

  Status read_gptq_layout() {
    const std::string_view key = keys_.has("checkpoint_format") ? "checkpoint_format" : "format";
    LATENTKV_ASSIGN(const std::string layout, word(key, "gptq"));
    if (layout == "gptq") return {};
    set_method(layout == "gptq_v2" ? QuantMethod::gptq_v2 : QuantMethod::unsupported, quote(key));
    return {};
  }

  /// A list, or text such as "128x128", which compressed-tensors also takes.
  static Result<std::vector<std::int64_t>> read_sizes(const ConfigKeys& keys,
                                                      std::string_view key) {
    const Result<std::string> text = keys.get_string(key);
    const std::size_t cross = text.ok() ? text->find('x') : std::string::npos;
    if (cross == std::string::npos) return keys.get_ints(key);
    return std::vector{parse_number<std::int64_t>(text->substr(0, cross)).value_or(0),
                       parse_number<std::int64_t>(text->substr(cross + 1)).value_or(0)};
  }

  static Result<std::optional<ScaleBlock>> read_block(const ConfigKeys& keys,
                                                      std::string_view key) {
    if (!keys.has(key)) return std::optional<ScaleBlock>();
    LATENTKV_ASSIGN(const std::vector<std::int64_t> block, read_sizes(keys, key));
    if (block.size() != 2 || std::min(block[0], block[1]) < 1 ||
        std::max(block[0], block[1]) > kMaxBlock) {
      return invalid(keys.path(key), " is ", keys.describe(key), ", expected two sizes");
    }
    return std::optional(ScaleBlock{static_cast<int>(block[0]), static_cast<int>(block[1])});
  }

  /// -1 means one group, which the scales' shape shows.
  static Result<int> read_group_size(const ConfigKeys& keys) {
    LATENTKV_ASSIGN(const int size, keys.get_size("group_size", -1, kMaxBlock, 0));
    return std::max(size, 0);
  }

  /// compressed-tensors gives sizes for each group of modules. Which group a matrix is in is not
  /// worked out, so a size counts only if the groups agree on it.
  Status read_config_groups() {
    if (!keys_.is_object("config_groups")) return {};
    LATENTKV_ASSIGN(const ConfigKeys groups, keys_.get_object("config_groups"));
    std::optional<ScaleBlock> common_block;
    std::optional<int> common_size;
    for (const std::string_view name : groups.names()) {
      const Result<ConfigKeys> group = groups.get_object(name);
      if (!group.ok() || !group->is_object("weights")) continue;
      LATENTKV_ASSIGN(const ConfigKeys weights, group->get_object("weights"));
      LATENTKV_ASSIGN(const int size, read_group_size(weights));
      if (size > 0) common_size = common_size.value_or(size) == size ? size : 0;
      LATENTKV_ASSIGN(const std::optional<ScaleBlock> block,
                      read_block(weights, "block_structure"));
      if (!block) continue;
      if (common_block &&
          (common_block->rows != block->rows || common_block->cols != block->cols)) {
        set_method(QuantMethod::unsupported,
                   concat(keys_.path("config_groups"), " has more than one block_structure"));
      }
      common_block = block;
    }
    if (common_block) options_.scale_block = *common_block;
    if (common_size) options_.quantisation.group_size = *common_size;
    return {};
  }

  ConfigKeys keys_;
  WeightOptions options_;
};

}  // namespace
}  // namespace detail

Result<WeightOptions> read_weight_options(const ConfigKeys& keys) {
  // MLX and Mistral write `quantization`, and early compressed-tensors `compression_config`.
  for (const std::string_view key : {"quantization_config", "quantization", "compression_config"}) {
    if (!keys.is_object(key)) continue;
    LATENTKV_ASSIGN(ConfigKeys block, keys.get_object(key));
    return detail::QuantisationReader(std::move(block)).read();
  }
  return WeightOptions{};
}

}  // namespace latentkv
