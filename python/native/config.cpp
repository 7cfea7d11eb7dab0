// Model configs.
#include "bindings.hpp"
#include "devices.hpp"
#include "errors.hpp"
#include "latentkv/io/config_file.hpp"
#include "settings.hpp"

namespace latentkv::python {
namespace {

/// The fields of latentkv.AttentionConfig.
nb::dict describe_module(const AttentionConfig& config) {
  const AttentionFields& fields = config.fields();
  const Result<AttentionShape> expanded = config.expanded_shape();
  nb::dict values;
  values["kind"] = to_string(config.kind());
  values["shape"] = to_fields(config.shape());
  values["expanded_shape"] = expanded.ok() ? nb::cast(to_fields(*expanded)) : nb::none();
  values["input_size"] = fields.input_width();
  values["rope_layout"] = to_string(config.rope().layout);
  values["sliding_window"] = fields.sliding_window;
  values["has_sinks"] = fields.sinks;
  values["has_indexer"] = fields.indexer.has_value();
  values["shares_cache"] = fields.shares_cache;
  values["undescribed"] = nb::tuple(nb::cast(fields.undescribed));
  return values;
}

/// The fields of latentkv.ModelConfig.
nb::dict describe_model(const ConfigFile& file) {
  nb::list attentions;
  for (const AttentionConfig& config : file.arch.attentions()) {
    attentions.append(describe_module(config));
  }
  nb::dict values;
  values["model_type"] = file.model_type;
  values["num_layers"] = file.arch.num_layers();
  values["hidden_size"] = file.arch.hidden_size();
  values["head_size"] = file.arch.head_size();
  values["is_mla"] = file.arch.is_mla();
  values["attentions"] = attentions;
  values["warnings"] = nb::tuple(nb::cast(file.warnings));
  return values;
}

ConfigFile shard_model(const ConfigFile& file, int ranks) {
  ConfigFile shard = file;
  shard.arch = check(file.arch.shard(ranks));
  return shard;
}

}  // namespace

void bind_config(nb::module_& module) {
  using Overrides = std::vector<std::string>;
  nb::class_<ConfigFile>(module, "Config")
      .def("describe", &describe_model)
      .def("shard", &shard_model);
  module.def("load_config", [](const nb::bytes& path, const Overrides& overrides) {
    const std::string name(path.c_str(), path.size());
    const nb::gil_scoped_release unlocked;
    return check(load_config(name, overrides));
  });
  module.def("parse_config", [](std::string_view text, const Overrides& overrides) {
    return check(parse_config(text, overrides));
  });
}

}  // namespace latentkv::python
