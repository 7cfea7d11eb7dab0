// The options that choose a back end and a precision, shared by the command and the examples.
#pragma once

#include <string>

#include "latentkv/attention/backend.hpp"
#include "program/command_line.hpp"

namespace latentkv::cli {

/// `name` is reference, cpu, cuda or hip. `threads` 0 means all.
Result<BackendPtr> make_backend(const std::string& name, int threads);

/// `fast`, except on an f32 cache, which users choose for its accuracy.
constexpr Precision default_precision(CacheFormat format) {
  return format == CacheFormat::f32 ? Precision::exact : Precision::fast;
}

/// --backend, --threads, --cache and --precision.
struct BackendOptions {
  std::string backend = "cpu";
  int threads = 0;
  CacheFormat cache = CacheFormat::bf16;
  std::string precision_name;  ///< Empty: the default for `cache`.

  /// Declares --backend alone.
  void declare_backend(Command& command);
  /// Declares all four options.
  void declare(Command& command);

  Result<BackendPtr> make() const { return make_backend(backend, threads); }
  Precision precision() const;
};

}  // namespace latentkv::cli
