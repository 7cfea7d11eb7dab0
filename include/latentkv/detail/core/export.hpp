// Marks the symbols that a compiled C++ library exports. All its other symbols are hidden.
#pragma once

#define LATENTKV_EXPORT __attribute__((visibility("default")))
