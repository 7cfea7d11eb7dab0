#include "attention_args.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "errors.hpp"

namespace latentkv::python {
namespace {

std::span<const std::int32_t> int32_vector(Call& call, const Array* array, std::int64_t size) {
  if (array == nullptr) return {};
  array->expect_type({"int32"});
  array->expect_shape({size});
  return call.indices<std::int32_t>(*array);
}

std::span<const std::uint64_t> bit_masks(Call& call, const Array* array, std::int64_t tokens) {
  if (array == nullptr) return {};
  array->expect_type({"uint64", "int64"});
  array->expect_shape({tokens});
  return call.indices<std::uint64_t>(*array);
}

/// Checks an int32 matrix of `rows` rows, and returns its width.
int int32_columns(const Array& array, std::int64_t rows, std::int64_t columns = kAny) {
  array.expect_type({"int32"});
  array.expect_shape({rows, columns});
  check_range_of("width", array.name(), array.size(1), 0, INT32_MAX);
  return static_cast<int>(array.size(1));
}

std::span<const std::int32_t> one_token_each(Call& call, std::int64_t tokens) {
  std::vector<std::int32_t> offsets(tokens + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  const std::span<std::byte> placed = call.allocate(offsets.size() * sizeof(std::int32_t));
  check(call.backend()->upload(std::as_bytes(std::span(offsets)), placed, call.stream()));
  return {reinterpret_cast<const std::int32_t*>(placed.data()), offsets.size()};
}

std::span<const std::int32_t> take_query_offsets(Call& call, std::int64_t tokens) {
  const Array* const given = call.take_optional("query_offsets");
  if (given == nullptr) return one_token_each(call, tokens);
  const std::span<const std::int32_t> offsets = int32_vector(call, given, kAny);
  check(detail::check_range("the size of query_offsets", std::ssize(offsets), tokens > 0 ? 2 : 1,
                            kMaxKvLength));
  if (call.is_host()) {
    check(detail::check_range("query_offsets[0]", offsets.front(), 0, 0));
    check(detail::check_range("the last of query_offsets (the query's token count bounds it)",
                              offsets.back(), 0, tokens));
  }
  return offsets;
}

PageTableView take_page_table(Call& call, const Batch& batch, int page_size) {
  const Array& table = call.take("block_table");
  const int sequences = batch.num_sequences();
  if (const Array* const offsets = call.take_optional("page_offsets")) {
    return PageTableView::compressed(int32_vector(call, &table, kAny),
                                     int32_vector(call, offsets, sequences + 1));
  }
  int columns = int32_columns(table, sequences);
  if (call.is_host() && sequences > 0) {
    // A table is usually padded for the longest context, so only the columns in use are copied.
    const std::int64_t longest = std::max(std::ranges::max(batch.kv_lengths), 0);
    columns =
        static_cast<int>(std::min<std::int64_t>(columns, (longest + page_size - 1) / page_size));
  }
  return PageTableView::padded(call.indices<std::int32_t>(table, columns), columns);
}

}  // namespace

Batch take_batch(Call& call, MaskKind mask, std::int64_t tokens, const CacheView& cache) {
  Batch batch{.query_offsets = take_query_offsets(call, tokens)};
  if (mask == MaskKind::sparse) return batch;
  batch.kv_lengths = int32_vector(call, &call.take("kv_lengths"), batch.num_sequences());
  batch.page_table = take_page_table(call, batch, cache.page_size);
  return batch;
}

MaskData take_mask(Call& call, MaskKind mask, std::int64_t tokens) {
  MaskData data;
  if (mask == MaskKind::causal || mask == MaskKind::ranges) {
    data.drafts = bit_masks(call, call.take_optional("drafts"), tokens);
  }
  if (mask == MaskKind::tree) data.tree = bit_masks(call, &call.take("tree"), tokens);
  if (mask == MaskKind::ranges) {
    const Array& ranges = call.take("ranges");
    int32_columns(ranges, tokens, 2);
    data.ranges = call.indices<KeyRange>(ranges);
  }
  if (mask == MaskKind::sparse) {
    const Array& slots = call.take("sparse_slots");
    data.sparse_width = int32_columns(slots, tokens);
    data.sparse_slots = call.indices<std::int32_t>(slots);
    data.sparse_lengths = int32_vector(call, call.take_optional("sparse_lengths"), tokens);
  }
  return data;
}

ExtraKeys take_extra_keys(Call& call, const CacheFields& fields, std::int64_t tokens) {
  ExtraKeys extra{.cache = take_cache(call, "extra_cache", fields, Access::read)};
  const Array& slots = call.take("extra_slots");
  extra.width = int32_columns(slots, tokens);
  extra.slots = call.indices<std::int32_t>(slots);
  extra.lengths = int32_vector(call, call.take_optional("extra_lengths"), tokens);
  return extra;
}

std::span<const float> take_sinks(Call& call, int heads) {
  const Array* const sinks = call.take_optional("sinks");
  if (sinks == nullptr) return {};
  sinks->expect_type({"float32"});
  sinks->expect_shape({heads});
  return call.indices<float>(*sinks);
}

}  // namespace latentkv::python
