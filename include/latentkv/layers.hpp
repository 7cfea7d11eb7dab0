// The main header, and with it the layers: whole attention modules and their weights.
#pragma once

#include "latentkv/latentkv.hpp"
#include "latentkv/layer/dummy_weights.hpp"
#include "latentkv/layer/gqa_layer.hpp"
#include "latentkv/layer/mla_layer.hpp"
#include "latentkv/layer/shared_row_layer.hpp"
#include "latentkv/layer/step_schedule.hpp"
#include "latentkv/layer/tensor_map.hpp"
