// The handle of a back end, which plans and operations are given.
#pragma once

#include <string>

#include "latentkv/attention/backend.hpp"
#include "latentkv/latentkv.h"

struct latentkv_backend {
  latentkv::BackendPtr backend;
  std::string name;  ///< A null-terminated copy of `backend->name()`.
};
