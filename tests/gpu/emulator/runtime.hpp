// The emulator's stand-in for a vendor's runtime, with graph capture.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/gpu.hpp"
#include "gpu/device.hpp"

namespace latentkv::emulator {

/// Launches that were recorded instead of run. Its stream refuses what a captured one must not do,
/// and meanwhile nothing may be allocated or launched on another stream.
class Graph {
 public:
  /// Records what `work(stream)` launches.
  template <class Work>
  Status capture(const Work& work) {
    begin();
    Status status = work(Stream{this});
    end();
    return status;
  }

  Status replay() const;

 private:
  friend struct Runtime;

  void begin();
  static void end();

  std::vector<grid::Launch> launches_;
};

/// The runtime's devices and contexts, as the vendors' manuals describe them.
struct RuntimeState {
  int chosen_device = 0;               ///< As cudaSetDevice left it. A thread starts on device 0.
  std::vector<int> context_stack;      ///< The top one overrides `chosen_device`.
  std::set<int> devices_with_context;  ///< Any work on a device creates its context.
  std::map<int, int> retained;         ///< The references to each device's context.
  std::set<const void*> pinned;        ///< Host addresses that the engine has registered.
  int address_lookups = 0;
  int device_of_last_free = -1;  ///< The device that was current then.

  int current_device() const {
    return context_stack.empty() ? chosen_device : context_stack.back();
  }
};

RuntimeState& runtime_state();

/// The functions of an `Api` (src/gpu/device.hpp) that need no kernel's type.
struct Runtime {
  static constexpr int kOutOfMemory = 2;

  /// What `read_properties` reports from now on.
  static void install(const DeviceProperties& chip);

  static std::string describe(int error);
  static int count_devices(int* count);
  static int read_properties(int device, DeviceProperties* chip);
  static int current_device(int* device);
  static int retain_context(int device, void** context);
  static int release_context(int device);
  static int enter_device(int device, void* context);
  static int leave_device(int previous);
  static int allocate(void** address, std::size_t bytes);
  static int release(void* address);
  static int clear(void* address, std::size_t bytes);
  static int copy(void* target, const void* source, std::size_t bytes, void* stream);
  static int synchronize(void* stream);
  static int pointer_kind(const void* address, detail::gpu::MemoryKind* kind);

 protected:
  static constexpr int kNotLoaded = -1;

  static int load_kernel(int& limit);
  static int raise_limit(int bytes, int& limit);
  static int fit_blocks(int shared_bytes, int* blocks);
  static int start(grid::Launch launch, int shared_limit, void* stream);
};

struct EmulatedHopper;  // Files that run Hopper's kernels include hopper.hpp.

/// The types that only some architectures' `Api` has.
template <Arch Kind>
struct FamilyTypes {};

template <>
struct FamilyTypes<Arch::nvidia> {
  using HopperGpu = EmulatedHopper;
};

template <Arch Kind>
struct Api : Runtime, FamilyTypes<Kind> {
  using Gpu = EmulatedGpu<Kind>;
  static constexpr std::string_view kName = "emulated";

  template <class Kernel>
  static int load() {
    return load_kernel(shared_limit<Kernel>);
  }

  template <class Kernel>
  static int set_max_dynamic_shared(int bytes) {
    return raise_limit(bytes, shared_limit<Kernel>);
  }

  template <class Kernel>
  static int max_active_blocks(int shared_bytes, int* blocks) {
    return fit_blocks(shared_bytes, blocks);
  }

  template <class Kernel>
  static int launch(const Kernel& kernel, int blocks, int shared_bytes, void* stream) {
    return start({kernel, blocks, Kernel::kThreads, Gpu::kLanes, shared_bytes},
                 shared_limit<Kernel>, stream);
  }

 private:
  template <class Kernel>
  static inline int shared_limit = kNotLoaded;
};

/// Each is defined in a file of its own, which holds that architecture's kernels.
Result<BackendPtr> open_nvidia(int device);
Result<BackendPtr> open_cdna(int device);
Result<BackendPtr> open_rdna3(int device);
Result<BackendPtr> open_rdna4(int device);
Result<BackendPtr> open_generic(int device);

}  // namespace latentkv::emulator
