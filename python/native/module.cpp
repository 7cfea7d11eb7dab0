// latentkv._native: its errors, its back ends, and arrays for frameworks that have no allocator.
#include <algorithm>

#include "array.hpp"
#include "bindings.hpp"
#include "errors.hpp"
#include "gpus.hpp"

namespace latentkv::python {
namespace {

const char* exception_name(StatusCode code) {
  switch (code) {
    case StatusCode::invalid_argument: return "InvalidArgumentError";
    case StatusCode::unsupported: return "UnsupportedError";
    case StatusCode::out_of_memory: return "OutOfMemoryError";
    case StatusCode::not_found: return "NotFoundError";
    case StatusCode::io_error: return "FileError";
    case StatusCode::device_error: return "DeviceError";
    default: return "Error";
  }
}

void translate_error(const std::exception_ptr& thrown, void* errors_module) {
  try {
    std::rethrow_exception(thrown);
  } catch (const StatusError& error) {
    const nb::handle errors(static_cast<PyObject*>(errors_module));
    const nb::object type = errors.attr(exception_name(error.status.code()));
    // A message may quote a path or a file's bytes, which need not be UTF-8.
    const std::string& message = error.status.message();
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    PyErr_SetObject(type.ptr(), text.ptr());
  }
}

/// A zeroed array on the device of `like`, and by default of its type.
nb::ndarray<nb::array_api> allocate_like(nb::handle like, const std::vector<std::size_t>& shape,
                                         const std::optional<std::string>& type_name) {
  const Array model("an array", like, Access::read);
  const nb::dlpack::dtype type = to_dlpack_type(type_name.value_or(model.type_name()));
  std::int64_t bytes = type.bits / 8;
  for (const std::size_t size : shape) {
    const auto product = detail::checked_product({bytes, static_cast<std::int64_t>(size)});
    if (!product) refuse("a result would have more than 2^63 bytes");
    bytes = *product;
  }
  const Device device = model.device();
  auto kept = std::make_unique<Buffer>(
      check(default_backend(device).backend->allocate(std::max<std::int64_t>(bytes, 1))));
  const nb::capsule owner(kept.get(),
                          [](void* buffer) noexcept { delete static_cast<Buffer*>(buffer); });
  return {kept.release()->data.get(),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          type,
          device.type,
          device.ordinal};
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names = gpu_names();
  names.insert(names.begin(), {"cpu", "reference"});
  return names;
}

}  // namespace
}  // namespace latentkv::python

NB_MODULE(_native, module) {
  using namespace latentkv::python;
  // PyTorch's caches hold tensors, and so our objects, beyond the end of the interpreter.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error,
                                    nb::module_::import_("latentkv._errors").release().ptr());
  module.attr("version") = LATENTKV_VERSION;
  module.def("backend_names", &backend_names);
  module.def("open_backend",
             [](const BackendFields& fields) { return open_backend(fields).backend->name(); });
  module.def("allocate_like", &allocate_like, nb::arg(), nb::arg(), nb::arg().none());
  bind_attention(module);
  bind_operations(module);
  bind_config(module);
  bind_paged_cache(module);
  bind_layer(module);
}
