// Where a layer's tensors come from, and the weights that are loaded from there.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "latentkv/io/config_file.hpp"
#include "latentkv/layers.hpp"

namespace latentkv::python {

struct Source {
  std::shared_ptr<const TensorSource> tensors;
  bool is_dummy = false;
};

using AnyWeights = std::variant<MlaWeights, GqaWeights, SharedRowWeights>;

/// `choices` has the rank, the ranks and allow_unused_tensors. Needs no GIL.
AnyWeights load_weights(const ConfigFile& config, int module, const Source& source,
                        const std::optional<std::string>& prefix, const WeightOptions& choices);

void bind_sources(nanobind::module_& module);

}  // namespace latentkv::python
