// Paged caches, their steps, and saved sequences.
#include "latentkv/attention/paged_cache.hpp"

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "backend.hpp"
#include "boundary.hpp"
#include "config.hpp"
#include "enums.hpp"
#include "views.hpp"
#ifdef LATENTKV_HAS_IO
#include "latentkv/io/sequence_file.hpp"
#endif

using namespace latentkv;
using namespace latentkv::c_api;

namespace latentkv::c_api {

/// What one module's latentkv_layer_args point to.
struct ModuleStructs {
  latentkv_cache_view rows;
  latentkv_batch batch;
  latentkv_cache_view index_keys;
  latentkv_cache_view entries;
  latentkv_batch entry_table;
  latentkv_cache_view state;
  latentkv_batch state_table;
};

}  // namespace latentkv::c_api

struct latentkv_paged_cache {
  PagedCache cache;
  std::vector<ModuleStructs> modules;
  std::optional<CacheStep> step;
};

struct latentkv_saved_sequence {
  SavedSequence saved;
};

namespace {

Result<std::optional<CacheFormat>> to_optional_format(std::string_view name,
                                                      latentkv_cache_format format) {
  if (format == 0) return std::optional<CacheFormat>();
  LATENTKV_ASSIGN(const CacheFormat given, kFormatTable.from_c(name, format));
  return std::optional(given);
}

Result<CacheOptions> to_cache_options(const latentkv_cache_options* caller) {
  LATENTKV_ASSIGN(const latentkv_cache_options given, read_struct("options", caller));
  CacheOptions options{.budget_bytes = given.budget_bytes, .max_tokens = given.max_tokens};
  LATENTKV_ASSIGN(options.cache_format, kFormatTable.from_c("cache_format", given.cache_format));
  LATENTKV_ASSIGN(options.entry_format, to_optional_format("entry_format", given.entry_format));
  LATENTKV_ASSIGN(options.index_format, to_optional_format("index_format", given.index_format));
  options.page_size = or_default(given.page_size, options.page_size);
  options.fp8_scale = or_default(given.fp8_scale, options.fp8_scale);
  options.trim_windows = given.trim_windows != 0;
  options.max_sequences = or_default(given.max_sequences, options.max_sequences);
  options.max_step_tokens = or_default(given.max_step_tokens, options.max_step_tokens);
  options.max_rollback =
      given.max_rollback == -1 ? 0 : or_default(given.max_rollback, options.max_rollback);
  if (given.deinterleaved != 0) options.rope_layout = RopeLayout::half_split;
  return options;
}

latentkv_batch describe_batch(const LayerArgs& args, const PageTableView& table) {
  return {.struct_size = sizeof(latentkv_batch),
          .num_sequences = args.batch.num_sequences(),
          .num_tokens = static_cast<std::int32_t>(args.positions.size()),
          .query_offsets = args.batch.query_offsets.data(),
          .kv_lengths = args.batch.kv_lengths.data(),
          .paging = kPagingTable.to_c(table.kind()),
          .pages = table.pages().data(),
          .num_page_entries = table.pages().size(),
          .page_offsets = table.offsets().data()};
}

/// Fills `structs`, and returns arguments that point to them.
latentkv_layer_args describe_step(const CacheView& rows, const LayerArgs& step,
                                  ModuleStructs& structs) {
  structs.rows = describe(rows);
  structs.batch = describe_batch(step, step.batch.page_table);
  structs.batch.max_total_kv_length = step.batch.max_total_kv_length;
  latentkv_layer_args args{.cache = &structs.rows,
                           .batch = &structs.batch,
                           .positions = step.positions.data(),
                           .slots = step.slots.data()};
  args.open_step = step.ticket.open_step;
  args.step = step.ticket.step;
  if (!step.mask.drafts.empty()) args.drafts = step.mask.drafts.data();
  if (step.index_cache) {
    structs.index_keys = describe(*step.index_cache);
    args.index_cache = &structs.index_keys;
  }
  if (step.compressed) {
    structs.entries = describe(step.compressed->entries);
    structs.entry_table = describe_batch(step, step.compressed->entry_table);
    structs.state = describe(step.compressed->state);
    structs.state_table = describe_batch(step, step.compressed->state_table);
    args.entries = &structs.entries;
    args.entry_table = &structs.entry_table;
    args.state = &structs.state;
    args.state_table = &structs.state_table;
  }
  return args;
}

Status publish(Result<SequenceId> added, latentkv_sequence_id* id) {
  LATENTKV_TRY(added.status());
  *id = static_cast<latentkv_sequence_id>(*added);
  return {};
}

Status publish(Result<SavedSequence> saved, latentkv_saved_sequence** handle) {
  LATENTKV_TRY(saved.status());
  *handle = new latentkv_saved_sequence{*std::move(saved)};
  return {};
}

}  // namespace

latentkv_status latentkv_paged_cache_create(const latentkv_backend* backend,
                                            const latentkv_config* config,
                                            const latentkv_cache_options* options,
                                            latentkv_paged_cache** cache) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_TRY(check_not_null("config", config));
    LATENTKV_ASSIGN(const CacheOptions choices, to_cache_options(options));
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(PagedCache made, PagedCache::create(backend->backend, config->arch, choices));
    *cache = new latentkv_paged_cache{std::move(made),
                                      std::vector<ModuleStructs>(config->arch.num_attentions())};
    return {};
  });
}

void latentkv_paged_cache_destroy(latentkv_paged_cache* cache) {
  delete cache;
}

latentkv_status latentkv_paged_cache_get_info(const latentkv_paged_cache* cache,
                                              latentkv_paged_cache_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(check_struct("info", info));
    const CacheStats stats = cache->cache.stats();
    fill_struct(info, {.tokens_per_page = stats.tokens_per_page,
                       .num_pages = stats.num_pages,
                       .available_pages = cache->cache.available_pages(),
                       .cached_pages = stats.cached_pages,
                       .shared_pages = stats.shared_pages,
                       .num_sequences = stats.num_sequences,
                       .num_tokens = stats.num_tokens,
                       .capacity_bytes = stats.capacity_bytes,
                       .used_bytes = stats.used_bytes});
    return {};
  });
}

latentkv_status latentkv_paged_cache_add_sequence(latentkv_paged_cache* cache,
                                                  const int32_t* prompt, size_t num_tokens,
                                                  uint64_t salt, latentkv_sequence_id* id) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(const auto tokens, to_span("prompt", prompt, num_tokens));
    LATENTKV_TRY(check_not_null("id", id));
    return publish(cache->cache.add_from_prefix(tokens, salt), id);
  });
}

latentkv_status latentkv_paged_cache_cache_prefix(latentkv_paged_cache* cache,
                                                  latentkv_sequence_id id, const int32_t* tokens,
                                                  size_t num_tokens, uint64_t salt) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(const auto prefix, to_span("tokens", tokens, num_tokens));
    return cache->cache.cache_prefix(SequenceId{id}, prefix, salt);
  });
}

latentkv_status latentkv_paged_cache_clear_prefixes(latentkv_paged_cache* cache) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    cache->cache.clear_prefixes();
    return {};
  });
}

latentkv_status latentkv_paged_cache_fork(latentkv_paged_cache* cache, latentkv_sequence_id parent,
                                          latentkv_sequence_id* child) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(check_not_null("child", child));
    return publish(cache->cache.fork(SequenceId{parent}), child);
  });
}

latentkv_status latentkv_paged_cache_release(latentkv_paged_cache* cache, latentkv_sequence_id id) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    return cache->cache.release(SequenceId{id});
  });
}

latentkv_status latentkv_paged_cache_get_length(const latentkv_paged_cache* cache,
                                                latentkv_sequence_id id, int32_t* length) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(check_not_null("length", length));
    LATENTKV_ASSIGN(*length, cache->cache.length(SequenceId{id}));
    return {};
  });
}

latentkv_status latentkv_paged_cache_truncate(latentkv_paged_cache* cache, latentkv_sequence_id id,
                                              int32_t length) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    return cache->cache.truncate(SequenceId{id}, length);
  });
}

latentkv_status latentkv_paged_cache_commit_path(latentkv_paged_cache* cache,
                                                 latentkv_sequence_id id, int32_t draft_tokens,
                                                 const int32_t* accepted, size_t num_accepted,
                                                 void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(const auto path, to_span("accepted", accepted, num_accepted));
    return cache->cache.commit_path(SequenceId{id}, draft_tokens, path, {stream});
  });
}

latentkv_status latentkv_paged_cache_get_pages_needed(const latentkv_paged_cache* cache,
                                                      const latentkv_sequence_id* ids,
                                                      const int32_t* tokens, size_t count,
                                                      int64_t* pages) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(const auto sequences, to_ids(ids, count));
    LATENTKV_ASSIGN(const auto counts, to_span("tokens", tokens, count));
    LATENTKV_TRY(check_not_null("pages", pages));
    LATENTKV_ASSIGN(*pages, cache->cache.pages_needed(sequences, counts));
    return {};
  });
}

latentkv_status latentkv_paged_cache_begin_step(latentkv_paged_cache* cache,
                                                const latentkv_sequence_id* ids,
                                                const int32_t* tokens, size_t count,
                                                const uint64_t* drafts, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_ASSIGN(const auto sequences, to_ids(ids, count));
    LATENTKV_ASSIGN(const auto counts, to_span("tokens", tokens, count));
    // A negative count is clamped here only for the span; the cache reports it.
    const std::int64_t total =
        std::max<std::int64_t>(std::accumulate(counts.begin(), counts.end(), std::int64_t{0}), 0);
    cache->step.reset();
    LATENTKV_ASSIGN(cache->step, cache->cache.begin_step(sequences, counts,
                                                         optional_span(drafts, total), {stream}));
    return {};
  });
}

latentkv_status latentkv_paged_cache_get_step(latentkv_paged_cache* cache, int32_t attention,
                                              latentkv_layer_args* args) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    if (!cache->step) return detail::invalid("no step is open");
    LATENTKV_TRY(detail::check_range("attention", attention, 0, std::ssize(cache->modules) - 1));
    LATENTKV_TRY(check_struct("args", args));
    fill_struct(args, describe_step(cache->cache.views()[attention], cache->step->args(attention),
                                    cache->modules[attention]));
    return {};
  });
}

latentkv_status latentkv_paged_cache_abandon_step(latentkv_paged_cache* cache) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(cache->cache.abandon_step());
    cache->step.reset();
    return {};
  });
}

latentkv_status latentkv_paged_cache_export(latentkv_paged_cache* cache, latentkv_sequence_id id,
                                            void* stream, latentkv_saved_sequence** saved) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(check_not_null("saved", saved));
    return publish(cache->cache.export_sequence(SequenceId{id}, {stream}), saved);
  });
}

latentkv_status latentkv_paged_cache_import(latentkv_paged_cache* cache,
                                            const latentkv_saved_sequence* saved,
                                            const int32_t* tokens, size_t num_tokens, uint64_t salt,
                                            void* stream, latentkv_sequence_id* id) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("cache", cache));
    LATENTKV_TRY(check_not_null("saved", saved));
    LATENTKV_ASSIGN(const auto prefix, to_span("tokens", tokens, num_tokens));
    LATENTKV_TRY(check_not_null("id", id));
    return publish(cache->cache.import_sequence(saved->saved, prefix, salt, {stream}), id);
  });
}

void latentkv_saved_sequence_destroy(latentkv_saved_sequence* saved) {
  delete saved;
}

latentkv_status latentkv_saved_sequence_write(const latentkv_saved_sequence* saved,
                                              const char* path) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("saved", saved));
    LATENTKV_TRY(check_not_null("path", path));
#ifdef LATENTKV_HAS_IO
    return write_sequence(path, saved->saved);
#else
    return no_readers();
#endif
  });
}

latentkv_status latentkv_saved_sequence_read(const char* path, latentkv_saved_sequence** saved) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("path", path));
    LATENTKV_TRY(check_not_null("saved", saved));
#ifdef LATENTKV_HAS_IO
    return publish(read_sequence(path), saved);
#else
    return no_readers();
#endif
  });
}

latentkv_status latentkv_saved_sequence_encode(const latentkv_saved_sequence* saved,
                                               latentkv_buffer** buffer, size_t* bytes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("saved", saved));
    LATENTKV_TRY(check_not_null("buffer", buffer));
    LATENTKV_TRY(check_not_null("bytes", bytes));
#ifdef LATENTKV_HAS_IO
    LATENTKV_ASSIGN(std::vector<std::byte> encoded, encode_sequence(saved->saved));
    const auto owner = std::make_shared<std::vector<std::byte>>(std::move(encoded));
    *buffer = new latentkv_buffer{
        nullptr, {std::shared_ptr<std::byte>(owner, owner->data()), owner->size()}};
    *bytes = owner->size();
    return {};
#else
    return no_readers();
#endif
  });
}

latentkv_status latentkv_saved_sequence_decode(const void* data, size_t bytes,
                                               latentkv_saved_sequence** saved) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_array("data", data, bytes, 1));
    LATENTKV_TRY(check_not_null("saved", saved));
#ifdef LATENTKV_HAS_IO
    return publish(decode_sequence({static_cast<const std::byte*>(data), bytes}), saved);
#else
    return no_readers();
#endif
  });
}
