// The handle of a config, which weights and caches are made from.
#pragma once

#include <string>
#include <vector>

#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/latentkv.h"
#include "latentkv/layer/weight_options.hpp"

struct latentkv_config {
  latentkv::ModelArchConfig arch;
  std::string warnings;
  std::vector<std::string> undescribed;  ///< One text for each attention module.
  /// How the model's checkpoint is quantised. An error here fails only the loading of weights.
  latentkv::Result<latentkv::WeightOptions> weight_options;
};
