// Page tables through the C interface.
#include <array>

#include "c_api/harness.hpp"
#include "support/allocations.hpp"

namespace latentkv::testing {
namespace {

using Slots = std::vector<std::int64_t>;

template <class T>
std::vector<T> copy_of(const T* data, std::size_t count) {
  return {data, data + count};
}

latentkv_page_table_info usage(const latentkv_page_table* table) {
  auto info = sized<latentkv_page_table_info>();
  ok(latentkv_page_table_get_info(table, &info));
  return info;
}

/// Three pages of four tokens, and one sequence of six.
struct SixTokens {
  Handle<latentkv_page_table> owner = c_page_table(3, 4);
  latentkv_page_table* table = owner.get();
  latentkv_sequence_id id = -1;
  latentkv_slot_changes changes = sized<latentkv_slot_changes>();

  SixTokens() {
    ok(latentkv_page_table_add_sequence(table, &id));
    ok(append(id, 6));
  }

  latentkv_status append(latentkv_sequence_id sequence, std::int32_t tokens) {
    return latentkv_page_table_append(table, &sequence, &tokens, 1, &changes);
  }

  std::int32_t length() const {
    std::int32_t tokens = -1;
    ok(latentkv_page_table_get_length(table, id, &tokens));
    return tokens;
  }
};

TEST_CASE_METHOD(SixTokens, "C: a fork copies its shared last page when it grows") {
  CHECK(copy_of(changes.slots, changes.num_slots) == Slots{0, 1, 2, 3, 4, 5});
  latentkv_sequence_id child = -1;
  ok(latentkv_page_table_fork(table, id, &child));
  ok(append(child, 1));
  const latentkv_page_table_info info = usage(table);
  CHECK(std::vector{info.page_size, info.num_pages, info.free_pages, info.shared_pages,
                    info.peak_pages, info.num_sequences} == std::vector{4, 3, 0, 1, 3, 2});
  CHECK(info.num_tokens == 13);

  const std::array ids = {child, id};
  const std::array<std::int32_t, 2> queries = {2, 1};
  auto batch = sized<latentkv_batch>();
  ok(latentkv_page_table_get_batch(table, ids.data(), queries.data(), 2, &batch));
  // Neither a failed call nor a call to another function invalidates the returned arrays.
  refused(append(id, 3), "out of pages", LATENTKV_ERROR_OUT_OF_MEMORY);
  ok(latentkv_page_table_release(table, child));
  refused(latentkv_page_table_get_batch(table, ids.data(), queries.data(), 2, &batch), "released");

  CHECK(copy_of(changes.copy_from, changes.num_copies) == Slots{4, 5});
  CHECK(copy_of(changes.copy_to, changes.num_copies) == Slots{8, 9});
  CHECK(copy_of(changes.slots, changes.num_slots) == Slots{10});
  CHECK(batch.paging == LATENTKV_PAGING_COMPRESSED);
  CHECK(batch.num_tokens == 3);
  CHECK(copy_of(batch.query_offsets, 3) == std::vector{0, 2, 3});
  CHECK(copy_of(batch.kv_lengths, batch.num_sequences) == std::vector{7, 6});
  CHECK(copy_of(batch.pages, batch.num_page_entries) == std::vector{0, 2, 0, 1});
  CHECK(copy_of(batch.page_offsets, 3) == std::vector{0, 2, 4});
}

TEST_CASE_METHOD(SixTokens, "C: drafts are committed and rolled back") {
  const std::array<std::int32_t, 2> accepted = {0, 3};
  ok(latentkv_page_table_commit_path(table, id, 4, accepted.data(), 2, &changes));
  CHECK(copy_of(changes.copy_from, changes.num_copies) == Slots{5});
  CHECK(copy_of(changes.copy_to, changes.num_copies) == Slots{3});
  CHECK(changes.num_slots == 0);
  CHECK(length() == 4);
  ok(latentkv_page_table_truncate(table, id, 1));
  CHECK(length() == 1);
}

TEST_CASE_METHOD(SixTokens, "C: a bad argument leaves the page table as it was") {
  const std::int32_t negative = -1;
  auto batch = sized<latentkv_batch>();
  refused(latentkv_page_table_get_batch(table, &id, &negative, 1, &batch), "query_tokens is -1");
  refused(latentkv_page_table_append(table, &id, nullptr, 1, &changes), "tokens is null");
  refused(latentkv_page_table_fork(table, id, nullptr), "child is null");
  refused(latentkv_page_table_add_sequence(table, nullptr), "id is null");
  changes.struct_size = 0;
  refused(append(id, 1), "changes.struct_size is 0");
  refused(latentkv_page_table_commit_path(table, id, 2, nullptr, 0, &changes), "struct_size");
  CHECK(length() == 6);
  CHECK(usage(table).num_sequences == 1);
}

TEST_CASE("C: a page table is unchanged when the heap runs out") {
  int failures = 0;
  for (;; ++failures) {
    SixTokens fixture;
    fail_allocation_after(failures);
    const latentkv_status status = fixture.append(fixture.id, 5);
    fail_allocation_after(-1);
    if (status == LATENTKV_OK) break;
    refused(status, "heap", LATENTKV_ERROR_OUT_OF_MEMORY);
    std::int32_t length = -1;
    ok(latentkv_page_table_get_length(fixture.table, fixture.id, &length));
    CHECK(length == 6);
    ok(fixture.append(fixture.id, 5));
  }
  CHECK(failures > 0);
}

}  // namespace
}  // namespace latentkv::testing
