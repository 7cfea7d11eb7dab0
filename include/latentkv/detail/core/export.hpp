// Marks what a compiled C++ library offers to programs. All its other symbols are hidden.
#pragma once

#define LATENTKV_EXPORT __attribute__((visibility("default")))
