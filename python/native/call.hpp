// One call from Python: its named arrays, its back end and stream, and the memory that it borrows.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "array.hpp"
#include "devices.hpp"

namespace latentkv::python {

/// What a framework lends a call on a GPU: its current stream, and a function from a count of bytes
/// to an exported array whose memory is ordered on that stream. A call without one allocates its
/// own memory, runs on the default stream, and waits.
using Queue = std::optional<std::tuple<std::uintptr_t, nb::callable>>;

/// All its functions need the GIL.
class Call {
 public:
  /// `arrays` maps names to exported arrays. Without `backend`, the first array's device decides.
  Call(const nb::dict& arrays, const OpenBackend* backend, Queue queue);
  Call(const nb::dict& arrays, const std::optional<BackendFields>& backend, Queue queue);

  /// Null if the caller left it out. It lives as long as the call.
  Array* take_optional(std::string_view name, Access access = Access::read);
  Array& take(std::string_view name, Access access = Access::read);
  /// Refuses an array that has not been taken. `reason` completes "x is given, but".
  void expect_no_more(std::string_view reason) const;
  void expect_no_overlap(const Array& output) const;
  /// The weaker check for outputs that may interleave, as a cache's keys and rope keys do.
  void expect_inputs_apart_from_outputs() const;

  /// An array must have been taken, as for all that follows.
  const BackendPtr& backend() const { return backend_->backend; }
  bool is_host() const { return backend_->device.is_host(); }
  Stream stream() const;

  /// The elements of an array of one or two axes, whose type has been checked. On the host they are
  /// a copy, of at most `max_columns` of each row, so that another thread cannot change an index
  /// once it has been checked. A GPU's kernels check each index as they use it.
  template <class T>
  std::span<const T> indices(const Array& array, std::int64_t max_columns = INT64_MAX) {
    const std::span<const std::byte> bytes = index_bytes(array, max_columns);
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  /// Memory of the back end, with any contents, for the rest of the call.
  std::span<std::byte> allocate(std::size_t bytes);
  /// As `allocate`, but once in a call. On the host, each thread keeps its workspace for the next.
  std::span<std::byte> workspace(std::size_t bytes);

  /// Runs `work` without the GIL, and throws if it fails.
  void run(const std::function<Status()>& work);

 private:
  static constexpr std::size_t kStackBytes = 4096;

  struct Argument {
    std::string_view name;
    nb::handle exported;
    bool is_taken = false;
  };

  std::span<const std::byte> index_bytes(const Array& array, std::int64_t max_columns);

  const OpenBackend* backend_;
  Queue queue_;
  /// Holds the lists below and small copies of indices, so that a short call needs no malloc.
  std::byte stack_[kStackBytes];
  std::pmr::monotonic_buffer_resource memory_{stack_, kStackBytes};
  std::pmr::vector<Argument> arguments_{&memory_};
  std::pmr::list<Array> arrays_{&memory_};
  std::pmr::vector<Buffer> buffers_{&memory_};
};

}  // namespace latentkv::python
