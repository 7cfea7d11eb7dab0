#include "devices.hpp"

#include <map>

#include "errors.hpp"
#include "gpus.hpp"
#include "latentkv/cpu.hpp"
#include "program/backends.hpp"

namespace latentkv::python {
namespace {

constexpr int kCuda = nb::device::cuda::value;
constexpr int kRocm = nb::device::rocm::value;

OpenBackend make_backend(const BackendFields& fields) {
  const auto& [name, ordinal, threads, instruction_set] = fields;
  const bool is_gpu = name == "cuda" || name == "hip";
  if (!is_gpu && name != "cpu" && name != "reference") {
    refuse("the back end's name is '", name, "', expected cpu, reference, cuda or hip");
  }
  if (!instruction_set.empty() && name != "cpu" && name != "cuda") {
    refuse("instruction_set is given, but the ", name, " back end has no choice of them");
  }
  check(detail::check_range("threads", threads, 0, is_gpu ? 0 : kMaxWorkers));
  if (is_gpu) {
    return {check(open_gpu(name, ordinal, instruction_set)),
            {name == "cuda" ? kCuda : kRocm, ordinal}};
  }
  check(detail::check_range("device", ordinal, 0, 0));
  if (instruction_set.empty()) return {check(cli::make_backend(name, threads))};
  return {check(cpu_backend({.threads = threads, .instruction_set = instruction_set}))};
}

}  // namespace

Device Device::from_dlpack(int type, int ordinal) {
  if (type == nb::device::cuda_managed::value) return {kCuda, ordinal};
  const bool is_host = type == nb::device::cpu::value || type == nb::device::cuda_host::value ||
                       type == nb::device::rocm_host::value;
  return is_host ? Device() : Device{type, ordinal};
}

std::string Device::name() const {
  if (is_host()) return "cpu";
  if (type == kCuda || type == kRocm) {
    return detail::concat(type == kCuda ? "cuda:" : "hip:", ordinal);
  }
  return detail::concat("a device of DLPack type ", type);
}

const OpenBackend& open_backend(const BackendFields& fields) {
  // Never destroyed, as a GPU's runtime may have shut down by then.
  static auto& opened = *new std::map<BackendFields, OpenBackend>;
  const auto entry = opened.find(fields);
  if (entry != opened.end()) return entry->second;
  return opened.emplace(fields, make_backend(fields)).first->second;
}

const OpenBackend& default_backend(Device device) {
  if (device.is_host()) return open_backend({"cpu", 0, 0, ""});
  if (device.type != kCuda && device.type != kRocm) {
    check(detail::unsupported("the arrays are on ", device.name(), ", expected cpu, cuda or hip"));
  }
  return open_backend({device.type == kCuda ? "cuda" : "hip", device.ordinal, 0, ""});
}

}  // namespace latentkv::python
