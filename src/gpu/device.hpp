// One GPU, over a vendor's runtime. Every call is checked here, so an `Api` only forwards.
//
// An `Api` has `Gpu` (primitives.hpp), `kName`, and static functions that return the runtime's
// error code, 0 for success; cuda/runtime.cuh is the model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "gpu/address_cache.hpp"
#include "gpu/primitives.hpp"
#include "latentkv/attention/backend.hpp"

namespace latentkv::detail::gpu {

struct DeviceProperties {
  std::string architecture;  ///< Such as "sm_90" or "gfx942".
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The max dynamic shared memory of one block.
  bool accesses_host_memory = false;
  bool uses_wgmma = false;  ///< Whether plans may take the kernels of cuda/sm90.
};

/// What the runtime knows of an address. Managed memory counts as device memory.
enum class MemoryKind { pageable, pinned, device };

/// Null for an empty array.
template <class T>
T* address_of(std::span<T> array) {
  return array.empty() ? nullptr : array.data();
}

/// An array that a call names, for `Device::check_accessible`.
struct NamedAddress {
  std::string_view name;
  const void* address;
};

template <class Api>
class Device {
 public:
  using Gpu = typename Api::Gpu;

  /// Creates no context.
  static Result<DeviceProperties> read_properties(int ordinal) {
    int count = 0;
    if (const int error = Api::count_devices(&count); error != 0) {
      return unsupported("no ", Api::kName, " device can be used: ", Api::describe(error));
    }
    if (count == 0) return unsupported("no ", Api::kName, " device was found");
    LATENTKV_TRY(check_range("device", ordinal, 0, count - 1));
    DeviceProperties chip;
    LATENTKV_TRY(checked("reading the device's properties", Api::read_properties(ordinal, &chip)));
    return chip;
  }

  static Result<Device> open(int ordinal) {
    LATENTKV_ASSIGN(DeviceProperties chip, read_properties(ordinal));
    return open(ordinal, std::move(chip));
  }

  /// `chip` is what `read_properties` returned, with the caller's choice of kernels.
  static Result<Device> open(int ordinal, DeviceProperties chip) {
    void* context = nullptr;
    LATENTKV_TRY(checked("opening the device", Api::retain_context(ordinal, &context)));
    const auto release = [ordinal](void* /*context*/) {
      static_cast<void>(Api::release_context(ordinal));
    };
    return Device(ordinal, std::move(chip), {context, release});
  }

  const DeviceProperties& chip() const { return chip_; }

  Result<Buffer> allocate(std::size_t bytes) const {
    if (bytes == 0) return Buffer{};
    void* memory = nullptr;
    const Status status = call("allocating", [&] { return Api::allocate(&memory, bytes); });
    // A deleter cannot report an error. Freeing fails only once the device is lost.
    const auto release = [device = *this, bytes](std::byte* data) {
      if (data == nullptr) return;
      device_addresses.erase(data, bytes);
      static_cast<void>(device.call("freeing", [data] { return Api::release(data); }));
    };
    const Buffer buffer{{static_cast<std::byte*>(memory), release}, bytes};
    if (!status.ok()) return status.with_context(concat("a buffer of ", bytes, " bytes"));
    LATENTKV_TRY(call("clearing memory", [&] { return Api::clear(memory, bytes); }));
    // The clear ran on the default stream, with which the caller's streams may not synchronise.
    LATENTKV_TRY(wait({}));
    return buffer;
  }

  /// Copies between host and device in either direction, and waits for `stream`.
  Status copy(void* target, const void* source, std::size_t bytes, Stream stream) const {
    if (bytes == 0) return {};
    LATENTKV_TRY(call("copying", [&] { return Api::copy(target, source, bytes, stream.handle); }));
    return wait(stream);
  }

  /// Refuses pageable host memory: a kernel that touched it would corrupt the engine's context.
  /// Null addresses pass. Device addresses are remembered, so one would wrongly pass if the engine
  /// freed its own allocation and the system then mapped host memory at exactly that address.
  Status check_accessible(std::initializer_list<NamedAddress> arrays) const {
    if (chip_.accesses_host_memory) return {};
    for (const NamedAddress& array : arrays) {
      if (array.address == nullptr || device_addresses.contains(array.address)) continue;
      MemoryKind kind = MemoryKind::pageable;
      LATENTKV_TRY(
          call("looking up an address", [&] { return Api::pointer_kind(array.address, &kind); }));
      if (kind == MemoryKind::pageable) {
        return invalid(array.name, " is in host memory, expected memory of ", Api::kName,
                       " device ", ordinal_);
      }
      // Pinned memory is not remembered, because unpinning it keeps its address.
      if (kind == MemoryKind::device) device_addresses.insert(array.address);
    }
    return {};
  }

  /// Loads kernels that need at most 48 KiB of shared memory. The runtime would otherwise load each
  /// at its first launch, which may allocate and synchronise.
  template <class... Kernels>
  Status load() const {
    const Status status = call("loading a kernel", [] {
      int error = 0;
      ((error = error != 0 ? error : Api::template load<Kernels>()), ...);
      return error;
    });
    return status.with_context(chip_.architecture);
  }

  /// Loads `Kernel`, lets it have up to `max_shared_bytes`, and returns how many of its blocks the
  /// whole chip runs at once with `shared_bytes` each.
  template <class Kernel>
  Result<int> prepare(int max_shared_bytes, int shared_bytes) const {
    int blocks = 0;
    const Status status = call("preparing a kernel", [&] {
      int error = Api::template load<Kernel>();
      if (error == 0) error = Api::template set_max_dynamic_shared<Kernel>(max_shared_bytes);
      return error != 0 ? error : Api::template max_active_blocks<Kernel>(shared_bytes, &blocks);
    });
    if (!status.ok()) return status.with_context(chip_.architecture);
    if (blocks == 0) return unsupported("a kernel's block does not fit ", chip_.architecture);
    return blocks * chip_.multiprocessors;
  }

  /// Launches `blocks` blocks of `Kernel::kThreads` threads. Does nothing if `blocks` is 0.
  template <class Kernel>
  Status launch(const Kernel& kernel, int blocks, int shared_bytes, Stream stream) const {
    static_assert(std::is_trivially_copyable_v<Kernel> && Kernel::kThreads % Gpu::kLanes == 0);
    if (blocks == 0) return {};
    return call("launching a kernel",
                [&] { return Api::launch(kernel, blocks, shared_bytes, stream.handle); });
  }

  /// The grid size for a grid-stride loop over `jobs`: enough blocks to fill the chip.
  int grid_size_for(std::int64_t jobs) const {
    constexpr std::int64_t kBlocksPerMultiprocessor = 16;
    return static_cast<int>(min(jobs, chip_.multiprocessors * kBlocksPerMultiprocessor));
  }

 private:
  Device(int ordinal, DeviceProperties chip, std::shared_ptr<void> context)
      : ordinal_(ordinal), chip_(std::move(chip)), context_(std::move(context)) {}

  static Status checked(std::string_view action, int error) {
    if (error == 0) return {};
    const StatusCode code =
        error == Api::kOutOfMemory ? StatusCode::out_of_memory : StatusCode::device_error;
    return Status(code, concat(Api::kName, " failed in ", action, ": ", Api::describe(error)));
  }

  Status wait(Stream stream) const {
    return call("waiting for a stream", [&] { return Api::synchronize(stream.handle); });
  }

  /// Runs `work` on this device, and leaves the thread's current device as it was. No other device
  /// gets a context.
  template <class Work>
  Status call(std::string_view action, const Work& work) const {
    int current = 0;
    LATENTKV_TRY(checked("reading the current device", Api::current_device(&current)));
    if (current == ordinal_) return checked(action, work());
    LATENTKV_TRY(checked("choosing the device", Api::enter_device(ordinal_, context_.get())));
    Status status = checked(action, work());
    Status restored = checked("restoring the current device", Api::leave_device(current));
    return status.ok() ? restored : status;
  }

  /// One for all of a vendor's devices, since they share an address space.
  static inline AddressCache device_addresses;

  int ordinal_;
  DeviceProperties chip_;
  std::shared_ptr<void> context_;  ///< Retained while a back end, plan or buffer lives.
};

}  // namespace latentkv::detail::gpu
