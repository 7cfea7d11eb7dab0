// LayerArgs lies below the layers, because a cache's CacheStep fills it in.
#pragma once

#include "latentkv/attention/layer_args.hpp"
