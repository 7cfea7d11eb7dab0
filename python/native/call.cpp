#include "call.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "errors.hpp"
#include "latentkv/detail/core/arena.hpp"

namespace latentkv::python {
namespace {

/// A larger workspace serves a call so long that allocating it again costs little.
constexpr std::size_t kMaxKeptWorkspaceBytes = std::size_t{64} << 20;

}  // namespace

Call::Call(const nb::dict& arrays, const OpenBackend* backend, Queue queue)
    : backend_(backend), queue_(std::move(queue)) {
  arguments_.reserve(arrays.size());
  for (const auto [name, exported] : arrays) {
    arguments_.push_back({nb::cast<std::string_view>(name), exported});
  }
}

Call::Call(const nb::dict& arrays, const std::optional<BackendFields>& backend, Queue queue)
    : Call(arrays, backend ? &open_backend(*backend) : nullptr, std::move(queue)) {}

Array* Call::take_optional(std::string_view name, Access access) {
  const auto argument = std::ranges::find(arguments_, name, &Argument::name);
  if (argument == arguments_.end()) return nullptr;
  argument->is_taken = true;
  Array& array = arrays_.emplace_back(std::string(name), argument->exported, access);
  if (backend_ == nullptr) backend_ = &default_backend(array.device());
  if (array.device() != backend_->device) {
    refuse(name, " is on ", array.device().name(), ", expected ", backend_->device.name());
  }
  return &array;
}

Array& Call::take(std::string_view name, Access access) {
  Array* const array = take_optional(name, access);
  if (array == nullptr) refuse(name, " is missing");
  return *array;
}

void Call::expect_no_more(std::string_view reason) const {
  for (const Argument& argument : arguments_) {
    if (!argument.is_taken) refuse(argument.name, " is given, but ", reason);
  }
}

void Call::expect_no_overlap(const Array& output) const {
  for (const Array& other : arrays_) {
    if (&other != &output && output.overlaps(other)) {
      refuse(output.name(), " overlaps the memory of ", other.name());
    }
  }
}

void Call::expect_inputs_apart_from_outputs() const {
  for (const Array& output : arrays_) {
    if (output.access() != Access::write) continue;
    for (const Array& input : arrays_) {
      if (input.access() == Access::read && input.overlaps(output)) {
        refuse(input.name(), " overlaps the memory of ", output.name(), ", expected a copy");
      }
    }
  }
}

Stream Call::stream() const {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds a stream's handle as an integer.
  return {queue_ ? reinterpret_cast<void*>(std::get<0>(*queue_)) : nullptr};
}

std::span<const std::byte> Call::index_bytes(const Array& array, std::int64_t max_columns) {
  const std::size_t element = array.element_bytes();
  if (!is_host()) {
    array.expect_contiguous();
    array.expect_aligned();
    return {array.data(), array.elements() * element};
  }
  const int last = array.ndim() - 1;
  const std::int64_t rows = last == 0 ? 1 : array.size(0);
  const std::int64_t columns = std::min(array.size(last), max_columns);
  if (rows * columns == 0) return {};
  check_range_of("element count", array.name(), rows * columns, 0,
                 INT64_MAX / sizeof(std::int64_t));
  const std::span<std::byte> copy = allocate(rows * columns * element);
  const std::int64_t run = array.stride(last) == 1 ? columns : 1;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; column += run) {
      const std::int64_t source = row * array.stride(0) + column * array.stride(last);
      std::memcpy(copy.data() + (row * columns + column) * element, array.data() + source * element,
                  run * element);
    }
  }
  return copy;
}

std::span<std::byte> Call::allocate(std::size_t bytes) {
  if (is_host() && bytes < kStackBytes) {
    return {static_cast<std::byte*>(memory_.allocate(bytes, detail::kCacheLineBytes)), bytes};
  }
  if (is_host() || !queue_) return buffers_.emplace_back(check(backend()->allocate(bytes))).span();
  const nb::object exported = std::get<1>(*queue_)(bytes);
  const Array& memory = arrays_.emplace_back("the workspace", exported, Access::write);
  memory.expect_type({"uint8"});
  memory.expect_shape({static_cast<std::int64_t>(bytes)});
  memory.expect_contiguous();
  return {memory.data(), bytes};
}

std::span<std::byte> Call::workspace(std::size_t bytes) {
  if (!is_host() || bytes > kMaxKeptWorkspaceBytes) return allocate(bytes);
  thread_local Buffer kept;
  if (kept.size < bytes) kept = check(backend()->allocate(bytes));
  return buffers_.emplace_back(kept).span();
}

void Call::run(const std::function<Status()>& work) {
  if (is_host() || queue_) {
    const nb::gil_scoped_release unlocked;
    return check(work());
  }
  // A download waits for the stream. Even a failed call may have queued work on the arrays.
  const std::span<std::byte> marker = allocate(1);
  const nb::gil_scoped_release unlocked;
  const Status status = work();
  std::byte unused{};
  const Status waited = backend()->download(marker, {&unused, 1}, stream());
  check(status);
  check(waited);
}

}  // namespace latentkv::python
