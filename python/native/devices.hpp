// Devices as DLPack numbers them, and the back ends that have been opened on them.
#pragma once

#include <nanobind/ndarray.h>

#include <string>
#include <tuple>

#include "latentkv/attention/backend.hpp"

namespace latentkv::python {

namespace nb = nanobind;

struct Device {
  int type = nb::device::cpu::value;
  int ordinal = 0;

  /// Pinned memory counts as the host's, and managed memory as its GPU's.
  static Device from_dlpack(int type, int ordinal);

  bool is_host() const { return type == nb::device::cpu::value; }
  /// Such as "cpu" or "cuda:1".
  std::string name() const;
  bool operator==(const Device&) const = default;
};

/// name, device, threads, instruction_set
using BackendFields = std::tuple<std::string, int, int, std::string>;

struct OpenBackend {
  BackendPtr backend;
  Device device;
};

/// Back ends stay open until the process ends. Both calls need the GIL.
const OpenBackend& open_backend(const BackendFields& fields);
const OpenBackend& default_backend(Device device);

}  // namespace latentkv::python
