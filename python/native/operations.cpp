// Cache writes and reads, and the merge of attention states.
#include "attention_args.hpp"
#include "bindings.hpp"
#include "cache_view.hpp"
#include "errors.hpp"

namespace latentkv::python {
namespace {

std::span<const std::int64_t> take_slots(Call& call) {
  const Array& slots = call.take("slots");
  slots.expect_type({"int64"});
  slots.expect_shape({kAny});
  check(detail::check_range("the size of slots", slots.size(0), 0, kMaxKvLength));
  return call.indices<std::int64_t>(slots);
}

/// Without `rope`, the `key` of a single head holds both parts.
TokenRows<OutputView> take_rows(Call& call, const RowLayout& layout, std::int64_t tokens,
                                Access access) {
  const int heads = layout.num_kv_heads();
  TokenRows<OutputView> rows;
  Array& key = call.take("key", access);
  Array* const rope = call.take_optional("rope", access);
  if (rope == nullptr && heads == 1) {
    rows.key = key.rows(tokens, 1, layout.key_dim() + layout.rope_dim());
    rows.rope = rows.key.from(0, 0, layout.key_dim());
  } else {
    if (rope == nullptr && layout.rope_dim() > 0) refuse("rope is missing");
    rows.key = key.rows(tokens, heads, layout.key_dim());
    if (rope != nullptr) rows.rope = rope->rows(tokens, 1, layout.rope_dim());
  }
  if (layout.stored_value_dim() > 0) {
    rows.value = call.take("value", access).rows(tokens, heads, layout.stored_value_dim());
  }
  call.expect_no_more("the cache stores no values");
  return rows;
}

void write_cache(const CacheFields& fields, const std::optional<BackendFields>& backend,
                 const nb::dict& arrays, Queue queue) {
  Call call(arrays, backend, std::move(queue));
  const CacheView cache = take_cache(call, "cache", fields, Access::write);
  const std::span<const std::int64_t> slots = take_slots(call);
  const TokenRows<OutputView> rows = take_rows(call, cache.layout, std::ssize(slots), Access::read);
  call.expect_inputs_apart_from_outputs();
  call.run([&] {
    return call.backend()->write_cache(cache, slots, {rows.key, rows.rope, rows.value},
                                       call.stream());
  });
}

void read_cache(const CacheFields& fields, const std::optional<BackendFields>& backend,
                const nb::dict& arrays, Queue queue) {
  Call call(arrays, backend, std::move(queue));
  const CacheView cache = take_cache(call, "cache", fields, Access::read);
  const std::span<const std::int64_t> slots = take_slots(call);
  const TokenRows<OutputView> rows =
      take_rows(call, cache.layout, std::ssize(slots), Access::write);
  call.run([&] { return call.backend()->gather_cache(cache, slots, rows, call.stream()); });
}

OutputView to_lse(const Array& array, const MergeArgs& args) {
  array.expect_type({"float32"});
  array.expect_shape({args.tokens, args.heads});
  return {array.data(), DType::f32, array.stride(0), array.stride(1)};
}

void merge_states(int count, const std::optional<BackendFields>& backend, const nb::dict& arrays,
                  Queue queue) {
  Call call(arrays, backend, std::move(queue));
  Array& output = call.take("out", Access::write);
  output.expect_shape({kAny, kAny, kAny});
  check(detail::check_range("the token count", output.size(0), 0, kMaxKvLength));
  check(detail::check_range("the head count", output.size(1), 1, kMaxHeads));
  check(detail::check_range("the width", output.size(2), 1, kMaxHeadWidth));
  MergeArgs args{.tokens = static_cast<int>(output.size(0)),
                 .heads = static_cast<int>(output.size(1)),
                 .width = static_cast<int>(output.size(2))};
  std::vector<AttentionState> states;
  for (int index = 0; index < count; ++index) {
    Array& part = call.take(detail::concat("outputs[", index, "]"));
    const Array& lse = call.take(detail::concat("lses[", index, "]"));
    states.push_back({part.rows(args.tokens, args.heads, args.width), to_lse(lse, args)});
  }
  args.states = states;
  args.sinks = take_sinks(call, args.heads);
  args.output = output.rows(args.tokens, args.heads, args.width);
  args.lse = to_lse(call.take("lse", Access::write), args);
  call.run([&] { return call.backend()->merge_states(args, call.stream()); });
}

}  // namespace

void bind_operations(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.def("write_cache", &write_cache, nb::arg(), optional, nb::arg(), optional);
  module.def("read_cache", &read_cache, nb::arg(), optional, nb::arg(), optional);
  module.def("merge_states", &merge_states, nb::arg(), optional, nb::arg(), optional);
}

}  // namespace latentkv::python
