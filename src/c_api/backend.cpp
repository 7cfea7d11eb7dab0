// Back ends and their memory.
#include "backend.hpp"

#include <utility>

#include "boundary.hpp"
#include "latentkv/cpu.hpp"
#include "latentkv/kernels/reference.hpp"
#include "views.hpp"
#ifdef LATENTKV_HAS_CUDA
#include "latentkv/cuda.hpp"
#endif
#ifdef LATENTKV_HAS_HIP
#include "latentkv/hip.hpp"
#endif

using namespace latentkv;
using namespace latentkv::c_api;

namespace {

template <class Factory>
latentkv_status create_backend(const char* function, latentkv_backend** handle,
                               const Factory& factory) {
  return guarded(function, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", handle));
    LATENTKV_ASSIGN(const BackendPtr backend, Result<BackendPtr>(factory()));
    *handle = new latentkv_backend{backend, std::string(backend->name())};
    return {};
  });
}

Result<BackendPtr> make_cpu_backend(const latentkv_cpu_options* caller) {
  if (caller == nullptr) return cpu_backend();
  LATENTKV_ASSIGN(const latentkv_cpu_options options, read_struct("options", caller));
  LATENTKV_TRY(check_reserved("options", options.reserved));
  if (options.executor != nullptr) {
    LATENTKV_TRY(detail::check_range("with an executor, threads", options.threads, 1, kMaxWorkers));
  }
  return cpu_backend(
      {.threads = options.threads,
       .executor = {.workers = options.threads, .run = options.executor, .pool = options.pool},
       .instruction_set = options.instruction_set != nullptr ? options.instruction_set : ""});
}

Result<BackendPtr> make_cuda_backend(const latentkv_cuda_options* caller) {
  latentkv_cuda_options options{};
  if (caller != nullptr) {
    LATENTKV_ASSIGN(options, read_struct("options", caller));
  }
  LATENTKV_TRY(check_reserved("options", options.reserved));
#ifdef LATENTKV_HAS_CUDA
  return cuda_backend(
      {.device = options.device,
       .instruction_set = options.instruction_set != nullptr ? options.instruction_set : ""});
#else
  return detail::unsupported("this build of latentkv has no CUDA back end");
#endif
}

}  // namespace

latentkv_status latentkv_backend_create_cpu(const latentkv_cpu_options* options,
                                            latentkv_backend** backend) {
  return create_backend(__func__, backend, [&] { return make_cpu_backend(options); });
}

latentkv_status latentkv_backend_create_reference(latentkv_backend** backend) {
  return create_backend(__func__, backend, [] { return reference_backend(); });
}

latentkv_status latentkv_backend_create_cuda(int32_t device, latentkv_backend** backend) {
  const latentkv_cuda_options options{.struct_size = sizeof(options), .device = device};
  return create_backend(__func__, backend, [&] { return make_cuda_backend(&options); });
}

latentkv_status latentkv_backend_create_cuda_with_options(const latentkv_cuda_options* options,
                                                          latentkv_backend** backend) {
  return create_backend(__func__, backend, [&] { return make_cuda_backend(options); });
}

latentkv_status latentkv_backend_create_hip([[maybe_unused]] int32_t device,
                                            latentkv_backend** backend) {
  return create_backend(__func__, backend, [&] {
#ifdef LATENTKV_HAS_HIP
    return hip_backend(device);
#else
    return detail::unsupported("this build of latentkv has no HIP back end");
#endif
  });
}

void latentkv_backend_destroy(latentkv_backend* backend) {
  delete backend;
}

latentkv_status latentkv_backend_get_info(const latentkv_backend* backend,
                                          latentkv_backend_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_TRY(check_struct("info", info));
    fill_struct(info, {.name = backend->name.c_str(),
                       .threads = backend->backend->threads(),
                       .is_device = backend->backend->is_device()});
    return {};
  });
}

latentkv_status latentkv_buffer_create(const latentkv_backend* backend, size_t bytes,
                                       latentkv_buffer** buffer) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_TRY(check_not_null("buffer", buffer));
    LATENTKV_ASSIGN(Buffer memory, backend->backend->allocate(bytes));
    *buffer = new latentkv_buffer{backend->backend, std::move(memory)};
    return {};
  });
}

void* latentkv_buffer_data(const latentkv_buffer* buffer) {
  return buffer == nullptr ? nullptr : buffer->memory.data.get();
}

void latentkv_buffer_destroy(latentkv_buffer* buffer) {
  delete buffer;
}

latentkv_status latentkv_upload(const latentkv_backend* backend, const void* host, void* target,
                                size_t bytes, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const auto from, to_span("host", static_cast<const std::byte*>(host), bytes));
    LATENTKV_ASSIGN(const auto to, to_bytes("target", target, bytes));
    return backend->backend->upload(from, to, {stream});
  });
}

latentkv_status latentkv_download(const latentkv_backend* backend, const void* source, void* host,
                                  size_t bytes, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const auto from,
                    to_span("source", static_cast<const std::byte*>(source), bytes));
    LATENTKV_ASSIGN(const auto to, to_bytes("host", host, bytes));
    return backend->backend->download(from, to, {stream});
  });
}
