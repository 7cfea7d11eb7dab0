// Page tables.
#include "latentkv/cache/page_table.hpp"

#include <limits>
#include <utility>
#include <vector>

#include "boundary.hpp"
#include "views.hpp"

using namespace latentkv;
using namespace latentkv::c_api;

struct latentkv_page_table {
  PageTable table;
  // The arrays that the pointers last returned to the caller point into.
  Appended changes;
  BatchPages batch;
  std::vector<std::int32_t> query_offsets;
};

namespace {

Result<std::vector<std::int32_t>> prefix_sums(std::span<const std::int32_t> query_tokens) {
  std::vector<std::int32_t> offsets = {0};
  for (const std::int32_t tokens : query_tokens) {
    const int room = std::numeric_limits<std::int32_t>::max() - offsets.back();
    LATENTKV_TRY(detail::check_range("an entry of query_tokens", tokens, 0, room));
    offsets.push_back(offsets.back() + tokens);
  }
  return offsets;
}

void publish(latentkv_page_table& handle, Appended appended, latentkv_slot_changes* changes) {
  const Appended& kept = handle.changes = std::move(appended);
  fill_struct(changes, {.num_copies = kept.copies.from.size(),
                        .copy_from = kept.copies.from.data(),
                        .copy_to = kept.copies.to.data(),
                        .num_slots = kept.slots.size(),
                        .slots = kept.slots.data()});
}

}  // namespace

latentkv_status latentkv_page_table_create(int64_t num_pages, int32_t page_size,
                                           latentkv_page_table** table) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_ASSIGN(PageTable made, PageTable::create(num_pages, page_size));
    *table = new latentkv_page_table{std::move(made)};
    return {};
  });
}

void latentkv_page_table_destroy(latentkv_page_table* table) {
  delete table;
}

latentkv_status latentkv_page_table_get_info(const latentkv_page_table* table,
                                             latentkv_page_table_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_TRY(check_struct("info", info));
    const PageTable& pages = table->table;
    fill_struct(info, {.page_size = pages.page_size(),
                       .num_pages = pages.num_pages(),
                       .free_pages = pages.free_pages(),
                       .shared_pages = pages.shared_pages(),
                       .peak_pages = pages.peak_pages(),
                       .num_sequences = pages.num_sequences(),
                       .num_tokens = pages.num_tokens()});
    return {};
  });
}

latentkv_status latentkv_page_table_add_sequence(latentkv_page_table* table,
                                                 latentkv_sequence_id* id) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_TRY(check_not_null("id", id));
    const SequenceId added = table->table.add_sequence();
    *id = static_cast<latentkv_sequence_id>(added);
    return {};
  });
}

latentkv_status latentkv_page_table_fork(latentkv_page_table* table, latentkv_sequence_id parent,
                                         latentkv_sequence_id* child) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_TRY(check_not_null("child", child));
    LATENTKV_ASSIGN(const SequenceId added, table->table.fork(SequenceId{parent}));
    *child = static_cast<latentkv_sequence_id>(added);
    return {};
  });
}

latentkv_status latentkv_page_table_release(latentkv_page_table* table, latentkv_sequence_id id) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    return table->table.release(SequenceId{id});
  });
}

latentkv_status latentkv_page_table_get_length(const latentkv_page_table* table,
                                               latentkv_sequence_id id, int32_t* length) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_TRY(check_not_null("length", length));
    LATENTKV_ASSIGN(*length, table->table.length(SequenceId{id}));
    return {};
  });
}

latentkv_status latentkv_page_table_truncate(latentkv_page_table* table, latentkv_sequence_id id,
                                             int32_t length) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    return table->table.truncate(SequenceId{id}, length);
  });
}

latentkv_status latentkv_page_table_append(latentkv_page_table* table,
                                           const latentkv_sequence_id* ids, const int32_t* tokens,
                                           size_t count, latentkv_slot_changes* changes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_ASSIGN(const auto sequences, to_ids(ids, count));
    LATENTKV_ASSIGN(const auto counts, to_span("tokens", tokens, count));
    LATENTKV_TRY(check_struct("changes", changes));
    LATENTKV_ASSIGN(Appended appended, table->table.append(sequences, counts));
    publish(*table, std::move(appended), changes);
    return {};
  });
}

latentkv_status latentkv_page_table_commit_path(latentkv_page_table* table, latentkv_sequence_id id,
                                                int32_t draft_tokens, const int32_t* accepted,
                                                size_t num_accepted,
                                                latentkv_slot_changes* changes) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_ASSIGN(const auto path, to_span("accepted", accepted, num_accepted));
    LATENTKV_TRY(check_struct("changes", changes));
    LATENTKV_ASSIGN(SlotCopies copies,
                    table->table.commit_path(SequenceId{id}, draft_tokens, path));
    publish(*table, {.copies = std::move(copies)}, changes);
    return {};
  });
}

latentkv_status latentkv_page_table_get_batch(latentkv_page_table* table,
                                              const latentkv_sequence_id* ids,
                                              const int32_t* query_tokens, size_t count,
                                              latentkv_batch* batch) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("table", table));
    LATENTKV_ASSIGN(const auto sequences, to_ids(ids, count));
    LATENTKV_ASSIGN(const auto queries, to_span("query_tokens", query_tokens, count));
    LATENTKV_TRY(check_struct("batch", batch));
    LATENTKV_ASSIGN(auto offsets, prefix_sums(queries));
    LATENTKV_ASSIGN(table->batch, table->table.batch(sequences));
    table->query_offsets = std::move(offsets);
    fill_struct(batch, {.num_sequences = static_cast<std::int32_t>(count),
                        .num_tokens = table->query_offsets.back(),
                        .query_offsets = table->query_offsets.data(),
                        .kv_lengths = table->batch.kv_lengths.data(),
                        .paging = LATENTKV_PAGING_COMPRESSED,
                        .pages = table->batch.pages.data(),
                        .num_page_entries = table->batch.pages.size(),
                        .page_offsets = table->batch.offsets.data()});
    return {};
  });
}
