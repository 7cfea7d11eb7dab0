// Replaces native/gpus.cpp with two emulated GPUs, and gives the tests their controls through
// ctypes.
#include "../../native/gpus.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>

#include "emulator/emulator.hpp"
#include "emulator/memory.hpp"
#include "emulator/runtime.hpp"

namespace latentkv::python {

std::vector<std::string> gpu_names() {
  return {"cuda"};
}

/// The chip has no matrix instructions, as its kernels compile fastest.
Result<BackendPtr> open_gpu(const std::string& name, int device,
                            const std::string& /*instruction_set*/) {
  if (name != "cuda") return detail::unsupported("this build has no ", name, " back end");
  emulator::settings().devices = 2;
  emulator::Runtime::install(emulator::small_chip(emulator::Arch::generic));
  return emulator::open_generic(device);
}

}  // namespace latentkv::python

namespace {

using namespace latentkv;

emulator::Graph graph;

void* host_address(const void* address, std::size_t bytes) {
  std::byte* const mapped = emulator::memory::find(address, bytes);
  return mapped != nullptr ? mapped : const_cast<void*>(address);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// Copies between contiguous arrays of one size, each on the host or on a GPU.
void copy_array(PyObject* target, PyObject* source) {
  using Array = nanobind::ndarray<nanobind::ro>;
  const auto to = nanobind::cast<Array>(nanobind::handle(target));
  const auto from = nanobind::cast<Array>(nanobind::handle(source));
  const std::size_t bytes = from.nbytes();
  const emulator::memory::Unlocked unlocked;
  std::memcpy(host_address(to.data(), bytes), host_address(from.data(), bytes), bytes);
}

/// Records what `work` launches on the stream that it is given.
void capture(void (*work)(void* stream)) {
  static_cast<void>(graph.capture([work](Stream stream) {
    work(stream.handle);
    return Status();
  }));
}

bool replay() {
  return graph.replay().ok();
}

int waits() {
  return emulator::counts().waits;
}

bool has_context(int device) {
  return emulator::runtime_state().devices_with_context.contains(device);
}
}
#pragma GCC visibility pop
