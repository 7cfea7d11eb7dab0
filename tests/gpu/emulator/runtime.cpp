#include "emulator/runtime.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "emulator/memory.hpp"

namespace latentkv::emulator {
namespace {

constexpr int kFailure = 1;
constexpr int kMaxThreads = 1024;

DeviceProperties installed_chip;
Graph* capturing = nullptr;
std::string last_error;

int fail(std::string message) {
  last_error = std::move(message);
  return kFailure;
}

/// Counts a call, and fails it if the settings say so.
int enter() {
  return counts().runtime_calls++ == settings().failing_call ? fail("an injected fault") : 0;
}

/// As `enter`, for a call that needs a context on the current device.
int enter_context() {
  runtime_state().devices_with_context.insert(runtime_state().current_device());
  return enter();
}

int enter_outside_capture() {
  return capturing != nullptr ? fail("not permitted while a stream is captured") : enter_context();
}

int run_now(const grid::Launch& launch) {
  ++counts().launches;
  ++counts().kernels[launch.kernel.target_type().name()];
  const std::string fault = grid::run(launch);
  return fault.empty() ? 0 : fail(fault);
}

}  // namespace

std::string Site::text() const {
  const std::string_view path = file;
  return detail::concat(path.substr(path.rfind('/') + 1), ":", line);
}

Settings& settings() {
  static Settings chosen;
  return chosen;
}

Counts& counts() {
  static Counts counted;
  return counted;
}

RuntimeState& runtime_state() {
  static auto* const state = new RuntimeState;  // Outlives every Buffer.
  return *state;
}

DeviceProperties small_chip(Arch arch) {
  if (arch == Arch::nvidia) return {"sm_90", 4, 227 << 10};
  if (arch == Arch::rdna4) return {"gfx1201", 4, 64 << 10};
  if (arch == Arch::generic) return {"gfx1030", 4, 64 << 10};
  return {arch == Arch::cdna ? "gfx90a" : "gfx1100", 4, 64 << 10};
}

Result<BackendPtr> open_backend(Arch arch, const DeviceProperties& chip, int device) {
  Runtime::install(chip);
  if (arch == Arch::nvidia) return open_nvidia(device);
  if (arch == Arch::rdna4) return open_rdna4(device);
  if (arch == Arch::generic) return open_generic(device);
  return arch == Arch::cdna ? open_cdna(device) : open_rdna3(device);
}

void Graph::begin() {
  launches_.clear();
  capturing = this;
}

void Graph::end() {
  capturing = nullptr;
}

Status Graph::replay() const {
  for (const grid::Launch& launch : launches_) {
    if (run_now(launch) != 0) return Status(StatusCode::device_error, last_error);
  }
  return {};
}

void Runtime::install(const DeviceProperties& chip) {
  installed_chip = chip;
}

std::string Runtime::describe(int error) {
  return error == kOutOfMemory ? "out of memory" : last_error;
}

int Runtime::count_devices(int* count) {
  *count = settings().devices;
  return enter();
}

int Runtime::read_properties(int /*device*/, DeviceProperties* chip) {
  *chip = installed_chip;
  return enter();
}

int Runtime::current_device(int* device) {
  *device = runtime_state().current_device();
  return enter();
}

int Runtime::retain_context(int device, void** context) {
  if (const int error = enter(); error != 0) return error;
  runtime_state().devices_with_context.insert(device);
  *context = &++runtime_state().retained[device];
  return 0;
}

int Runtime::release_context(int device) {
  --runtime_state().retained[device];
  return 0;
}

int Runtime::enter_device(int device, void* context) {
  if (const int error = enter(); error != 0) return error;
  int& references = runtime_state().retained[device];
  if (context != &references || references == 0) return fail("the context is not retained");
  runtime_state().context_stack.push_back(device);
  return 0;
}

int Runtime::leave_device(int /*previous*/) {
  runtime_state().context_stack.pop_back();
  return enter();
}

int Runtime::allocate(void** address, std::size_t bytes) {
  if (const int error = enter_outside_capture(); error != 0) return error;
  ++counts().allocations;
  *address = memory::allocate(bytes);
  return *address == nullptr ? kOutOfMemory : 0;
}

int Runtime::release(void* address) {
  RuntimeState& state = runtime_state();
  state.device_of_last_free = state.current_device();
  state.devices_with_context.insert(state.device_of_last_free);
  memory::release(address);
  return 0;
}

int Runtime::clear(void* address, std::size_t bytes) {
  if (const int error = enter_outside_capture(); error != 0) return error;
  memory::clear(address, bytes);
  return 0;
}

int Runtime::copy(void* target, const void* source, std::size_t bytes, void* /*stream*/) {
  if (const int error = enter_outside_capture(); error != 0) return error;
  std::byte* const device_target = memory::find(target, bytes);
  const std::byte* const device_source = memory::find(source, bytes);
  if (device_target == nullptr && device_source == nullptr) {
    return fail("neither side of a copy lies within one allocation");
  }
  const memory::Unlocked unlocked;
  std::memcpy(device_target != nullptr ? device_target : target,
              device_source != nullptr ? device_source : source, bytes);
  return 0;
}

int Runtime::synchronize(void* /*stream*/) {
  ++counts().waits;
  return enter_outside_capture();
}

int Runtime::pointer_kind(const void* address, detail::gpu::MemoryKind* kind) {
  using detail::gpu::MemoryKind;
  ++runtime_state().address_lookups;
  *kind = runtime_state().pinned.contains(address) ? MemoryKind::pinned : MemoryKind::pageable;
  if (memory::find(address, 0) != nullptr) *kind = MemoryKind::device;
  return enter_context();
}

int Runtime::load_kernel(int& limit) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (limit == kNotLoaded) limit = kDefaultSharedBytes;
  return enter_outside_capture();
}

int Runtime::raise_limit(int bytes, int& limit) {
  if (bytes > installed_chip.shared_bytes) return fail("more shared memory than the chip has");
  limit = bytes;
  return enter();
}

/// Shared memory is the only limit that is modelled, with a few blocks at most.
int Runtime::fit_blocks(int shared_bytes, int* blocks) {
  constexpr int kMaxBlocks = 3;
  *blocks = std::min(installed_chip.shared_bytes / std::max(shared_bytes, 1), kMaxBlocks);
  return enter();
}

int Runtime::start(grid::Launch launch, int shared_limit, void* stream) {
  if (const int error = enter_context(); error != 0) return error;
  if (shared_limit == kNotLoaded) return fail("a kernel would be loaded at its first launch");
  if (launch.blocks < 1 || launch.threads > kMaxThreads || launch.shared_bytes > shared_limit) {
    return fail("an invalid launch geometry");
  }
  if (capturing == nullptr) return run_now(launch);
  if (stream != capturing) return fail("a launch on another stream than the captured one");
  capturing->launches_.push_back(std::move(launch));
  return 0;
}

}  // namespace latentkv::emulator
