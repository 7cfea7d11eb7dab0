// Keeps the sanitizers out of a function. For inner loops over the emulator's own arrays, and for
// looking at a kernel's variables, which a faulty kernel may have let go out of scope.
#pragma once

#define LATENTKV_UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined")))
