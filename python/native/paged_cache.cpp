#include "paged_cache.hpp"

#include <algorithm>

#include "array.hpp"
#include "bindings.hpp"
#include "errors.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/io/sequence_file.hpp"
#include "settings.hpp"

namespace latentkv::python {
namespace {

using Ids = std::vector<std::int64_t>;
using Ints = std::vector<std::int32_t>;
using Name = std::optional<std::string>;
using CachePtr = std::shared_ptr<SharedCache>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// format, page_size, budget_bytes, max_tokens, fp8_scale, entry_format, index_format,
/// trim_windows, max_sequences, max_step_tokens, max_rollback, rope_layout
using CacheOptionFields = std::tuple<std::string, int, std::int64_t, std::int64_t, float, Name,
                                     Name, bool, int, int, int, Name>;

CacheOptions to_cache_options(const CacheOptionFields& fields) {
  CacheOptions options;
  std::string format;
  Name entry_format;
  Name index_format;
  Name rope_layout;
  std::tie(format, options.page_size, options.budget_bytes, options.max_tokens, options.fp8_scale,
           entry_format, index_format, options.trim_windows, options.max_sequences,
           options.max_step_tokens, options.max_rollback, rope_layout) = fields;
  options.cache_format = to_format(format);
  if (entry_format) options.entry_format = to_format(*entry_format);
  if (index_format) options.index_format = to_format(*index_format);
  if (rope_layout) options.rope_layout = to_rope_layout(*rope_layout);
  return options;
}

/// `model` is what PagedCache::create takes between the back end and the options.
template <class... Model>
CachePtr create_cache(const BackendFields& fields, const CacheOptionFields& options,
                      const Model&... model) {
  const OpenBackend& open = open_backend(fields);
  return std::make_shared<SharedCache>(
      open, check(PagedCache::create(open.backend, model..., to_cache_options(options))));
}

std::vector<SequenceId> to_sequences(const Ids& ids) {
  std::vector<SequenceId> sequences;
  for (const std::int64_t id : ids) {
    sequences.push_back(SequenceId{id});
  }
  return sequences;
}

std::int64_t number_of(SequenceId id) {
  return static_cast<std::int64_t>(id);
}

Stream to_stream(std::uintptr_t handle) {
  return {reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values,
                                   std::initializer_list<std::size_t> shape) {
  auto kept = std::make_unique<std::vector<T>>(std::move(values));
  kept->reserve(1);  // NumPy takes a null pointer as a request to allocate.
  const nb::capsule owner(
      kept.get(), [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); });
  return {kept.release()->data(), shape, owner};
}

/// Runs `work(cache)` under the cache's lock, for a caller that holds the GIL.
template <class Work>
auto without_gil(SharedCache& shared, const Work& work) {
  const nb::gil_scoped_release unlocked;
  return check(shared.locked(work));
}

/// One module's rows as bytes [pages, page_size, row], their format and their FP8 scale.
nb::tuple export_rows(const CachePtr& shared, std::int64_t module) {
  check(detail::check_range("module", module, 0, std::ssize(shared->views()) - 1));
  const CacheView& view = shared->views()[module];
  const Device device = shared->backend().device;
  const auto shape = {std::size_t(view.num_pages), std::size_t(view.page_size),
                      std::size_t(view.layout.row_bytes())};
  const nb::ndarray<nb::array_api> rows(view.key.data, shape, nb::cast(shared), {},
                                        to_dlpack_type("uint8"), device.type, device.ordinal);
  return nb::make_tuple(rows, to_string(view.layout.format()), view.fp8_scale);
}

auto append_tokens(SharedCache& shared, const Ids& ids, const Ints& tokens, std::uintptr_t stream) {
  std::vector<std::int64_t> slots = without_gil(shared, [&](PagedCache& cache) {
    return cache.append(to_sequences(ids), tokens, to_stream(stream));
  });
  const std::size_t count = slots.size();
  return to_numpy(std::move(slots), {count});
}

/// The lengths, and a block table that is padded with -1.
nb::tuple describe_batch(SharedCache& shared, const Ids& ids) {
  BatchPages batch =
      without_gil(shared, [&](PagedCache& cache) { return cache.batch(to_sequences(ids)); });
  std::size_t columns = 0;
  for (std::size_t row = 0; row < ids.size(); ++row) {
    columns = std::max<std::size_t>(columns, batch.offsets[row + 1] - batch.offsets[row]);
  }
  Ints table(ids.size() * columns, -1);
  for (std::size_t row = 0; row < ids.size(); ++row) {
    std::copy(batch.pages.data() + batch.offsets[row], batch.pages.data() + batch.offsets[row + 1],
              table.data() + row * columns);
  }
  return nb::make_tuple(to_numpy(std::move(batch.kv_lengths), {ids.size()}),
                        to_numpy(std::move(table), {ids.size(), columns}));
}

OpenStep begin_step(const CachePtr& shared, const Ids& ids, const Ints& tokens,
                    const std::vector<std::uint64_t>& drafts,
                    const std::optional<Ints>& prompt_lengths, std::uintptr_t stream) {
  Buffer placed_lengths;
  if (prompt_lengths) {
    check(detail::check_range("the size of prompt_lengths", std::ssize(*prompt_lengths),
                              std::ssize(ids), std::ssize(ids)));
    const Backend& backend = *shared->backend().backend;
    const std::span<const std::byte> bytes = std::as_bytes(std::span(*prompt_lengths));
    placed_lengths = check(backend.allocate(bytes.size()));
    check(backend.upload(bytes, placed_lengths.span(), to_stream(stream)));
  }
  const std::vector<SequenceId> sequences = to_sequences(ids);
  return shared->locked([&](PagedCache& cache) {
    OpenStep open{shared, check(cache.begin_step(sequences, tokens, drafts, to_stream(stream))),
                  static_cast<int>(ids.size()), 0, placed_lengths};
    for (const SequenceId id : sequences) {
      open.longest = std::max(open.longest, check(cache.length(id)));
    }
    return open;
  });
}

nb::bytes export_sequence(SharedCache& shared, std::int64_t id, std::uintptr_t stream) {
  const std::vector<std::byte> bytes = without_gil(shared, [&](PagedCache& cache) {
    return encode_sequence(check(cache.export_sequence(SequenceId{id}, to_stream(stream))));
  });
  return nb::bytes(bytes.data(), bytes.size());
}

std::int64_t import_sequence(SharedCache& shared, const nb::bytes& saved, const Ints& tokens,
                             std::uint64_t salt, std::uintptr_t stream) {
  const std::span bytes(static_cast<const std::byte*>(saved.data()), saved.size());
  return number_of(without_gil(shared, [&](PagedCache& cache) {
    return cache.import_sequence(check(decode_sequence(bytes)), tokens, salt, to_stream(stream));
  }));
}

/// The fields of latentkv.CacheStats.
nb::dict describe_stats(SharedCache& shared) {
  const auto [stats, available] = without_gil(shared, [](PagedCache& cache) {
    return Result(std::pair(cache.stats(), cache.available_pages()));
  });
  nb::dict values;
  values["num_pages"] = stats.num_pages;
  values["available_pages"] = available;
  values["used_pages"] = stats.used_pages;
  values["shared_pages"] = stats.shared_pages;
  values["cached_pages"] = stats.cached_pages;
  values["peak_pages"] = stats.peak_pages;
  values["tokens_per_page"] = stats.tokens_per_page;
  values["num_sequences"] = stats.num_sequences;
  values["num_tokens"] = stats.num_tokens;
  values["bytes_per_token"] = stats.bytes_per_token;
  values["capacity_bytes"] = stats.capacity_bytes;
  values["used_bytes"] = stats.used_bytes;
  values["window_bytes"] = stats.window_bytes;
  return values;
}

/// Binds `work(cache, arguments...)` as a method that runs under the lock and without the GIL.
template <class Value, class... Arguments>
void bind_locked(nb::class_<SharedCache>& type, const char* name,
                 Value (*work)(PagedCache&, Arguments...)) {
  const auto method = [work](SharedCache& shared, Arguments... arguments) {
    return shared.locked([&](PagedCache& cache) { return work(cache, arguments...); });
  };
  type.def(name, method, Unlocked());
}

void bind_bookkeeping(nb::class_<SharedCache>& type) {
  using Id = std::int64_t;
  const auto bind = [&](const char* name, auto work) { bind_locked(type, name, +work); };
  bind("add_sequence", [](PagedCache& cache) { return number_of(cache.add_sequence()); });
  bind("fork",
       [](PagedCache& cache, Id id) { return number_of(check(cache.fork(SequenceId{id}))); });
  bind("length", [](PagedCache& cache, Id id) { return check(cache.length(SequenceId{id})); });
  bind("release", [](PagedCache& cache, Id id) { check(cache.release(SequenceId{id})); });
  bind("truncate",
       [](PagedCache& cache, Id id, int length) { check(cache.truncate(SequenceId{id}, length)); });
  bind("commit_path",
       [](PagedCache& cache, Id id, int drafts, const Ints& accepted, std::uintptr_t stream) {
         check(cache.commit_path(SequenceId{id}, drafts, accepted, to_stream(stream)));
       });
  bind("abandon_step", [](PagedCache& cache) { check(cache.abandon_step()); });
  bind("pages_needed", [](PagedCache& cache, const Ids& ids, const Ints& tokens) {
    return check(cache.pages_needed(to_sequences(ids), tokens));
  });
  bind("add_from_prefix", [](PagedCache& cache, const Ints& prompt, std::uint64_t salt) {
    return number_of(cache.add_from_prefix(prompt, salt));
  });
  bind("cache_prefix", [](PagedCache& cache, Id id, const Ints& tokens, std::uint64_t salt) {
    check(cache.cache_prefix(SequenceId{id}, tokens, salt));
  });
  bind("clear_prefixes", [](PagedCache& cache) { cache.clear_prefixes(); });
}

}  // namespace

void bind_paged_cache(nb::module_& module) {
  nb::class_<OpenStep>(module, "Step").def("tokens", [](const OpenStep& open) {
    return open.step.tokens();
  });
  nb::class_<SharedCache> type(module, "Cache");
  bind_bookkeeping(type);
  type.def("rows", &export_rows)
      .def("append", &append_tokens)
      .def("batch", &describe_batch)
      .def("begin_step", &begin_step, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           Unlocked())
      .def("export_sequence", &export_sequence)
      .def("import_sequence", &import_sequence)
      .def("stats", &describe_stats);
  module.def("cache_for_config",
             [](const BackendFields& backend, const CacheOptionFields& options,
                const ConfigFile& config) { return create_cache(backend, options, config.arch); });
  module.def("cache_for_shape", [](const BackendFields& backend, const CacheOptionFields& options,
                                   const ShapeFields& shape, int num_layers) {
    return create_cache(backend, options, to_shape(shape), num_layers);
  });
}

}  // namespace latentkv::python
