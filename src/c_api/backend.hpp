// The handles of a back end and of its memory.
#pragma once

#include <string>

#include "latentkv/attention/backend.hpp"
#include "latentkv/latentkv.h"

struct latentkv_backend {
  latentkv::BackendPtr backend;
  std::string name;  ///< A null-terminated copy of `backend->name()`.
};

struct latentkv_buffer {
  latentkv::BackendPtr backend;  ///< Outlives the memory, whichever handle is destroyed first.
  latentkv::Buffer memory;
};
