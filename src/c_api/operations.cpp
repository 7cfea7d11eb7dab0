// A back end's operations around attention: cache access, state merge and weight matmuls.
#include <algorithm>
#include <array>
#include <vector>

#include "backend.hpp"
#include "boundary.hpp"
#include "enums.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "views.hpp"

using namespace latentkv;
using namespace latentkv::c_api;

namespace {

/// latentkv.h promises that this many states are merged without an allocation.
constexpr int kStatesOnStack = 64;

template <class View, class Args>
Result<TokenRows<View>> to_rows(const Args& args) {
  TokenRows<View> rows;
  LATENTKV_ASSIGN(rows.key, to_view("key", args.key));
  LATENTKV_ASSIGN(rows.rope, to_view("rope", args.rope));
  LATENTKV_ASSIGN(rows.value, to_view("value", args.value));
  return rows;
}

Result<AttentionState> to_state(const latentkv_attention_state& caller) {
  AttentionState state;
  LATENTKV_ASSIGN(state.output, to_view("output", caller.output));
  LATENTKV_ASSIGN(state.lse, to_view("lse", caller.lse));
  return state;
}

/// `states` has room for `args.num_states`.
Status merge(const Backend& backend, const latentkv_merge_args& args, AttentionState* states,
             Stream stream) {
  for (int index = 0; index < args.num_states; ++index) {
    const Result<AttentionState> state = to_state(args.states[index]);
    if (!state.ok()) return state.status().with_context(detail::concat("states[", index, "]"));
    states[index] = *state;
  }
  MergeArgs merged{.states = std::span(states, args.num_states),
                   .sinks = optional_span(args.sinks, std::max(args.heads, 0)),
                   .tokens = args.tokens,
                   .heads = args.heads,
                   .width = args.width};
  LATENTKV_ASSIGN(merged.output, to_view("output", args.output));
  LATENTKV_ASSIGN(merged.lse, to_view("lse", args.lse));
  return backend.merge_states(merged, stream);
}

Result<ProductArgs> to_product(const latentkv_product_args* caller) {
  LATENTKV_ASSIGN(const latentkv_product_args args, read_struct("args", caller));
  LATENTKV_TRY(check_reserved("args", args.reserved));
  ProductArgs product{.tokens = args.tokens,
                      .heads = or_default(args.heads, 1),
                      .head_row_step = args.head_row_step,
                      .transposed = args.transposed != 0,
                      .batch_invariant = args.batch_invariant != 0};
  LATENTKV_ASSIGN(product.weights, to_weights(args.weights));
  LATENTKV_ASSIGN(product.input, to_view("input", args.input));
  LATENTKV_ASSIGN(product.output, to_view("output", args.output));
  // Negative extents are clamped here only for the span; the back end reports them.
  const std::size_t heads = std::clamp(product.heads, 0, kMaxHeads);
  product.bias = optional_span(args.bias, heads * std::max(product.output_width(), 0));
  return product;
}

}  // namespace

latentkv_status latentkv_write_cache(const latentkv_backend* backend,
                                     const latentkv_cache_view* cache,
                                     const latentkv_write_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const CacheView view, to_cache("cache", cache));
    LATENTKV_ASSIGN(const latentkv_write_args write, read_struct("args", args));
    LATENTKV_ASSIGN(const auto slots, to_span("slots", write.slots, write.tokens));
    LATENTKV_ASSIGN(const auto rows, to_rows<InputView>(write));
    return backend->backend->write_cache(view, slots, rows, {stream});
  });
}

latentkv_status latentkv_gather_cache(const latentkv_backend* backend,
                                      const latentkv_cache_view* cache,
                                      const latentkv_gather_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const CacheView view, to_cache("cache", cache));
    LATENTKV_ASSIGN(const latentkv_gather_args gather, read_struct("args", args));
    LATENTKV_ASSIGN(const auto slots, to_span("slots", gather.slots, gather.tokens));
    LATENTKV_ASSIGN(const auto rows, to_rows<OutputView>(gather));
    return backend->backend->gather_cache(view, slots, rows, {stream});
  });
}

latentkv_status latentkv_copy_cache(const latentkv_backend* backend,
                                    const latentkv_cache_view* source, const int64_t* from,
                                    const latentkv_cache_view* target, const int64_t* to,
                                    size_t count, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const CacheView source_view, to_cache("source", source));
    LATENTKV_ASSIGN(const CacheView target_view, to_cache("target", target));
    LATENTKV_ASSIGN(const auto from_slots, to_span("from", from, count));
    LATENTKV_ASSIGN(const auto to_slots, to_span("to", to, count));
    return backend->backend->copy_cache(source_view, from_slots, target_view, to_slots, {stream});
  });
}

latentkv_status latentkv_merge_states(const latentkv_backend* backend,
                                      const latentkv_merge_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const latentkv_merge_args fields, read_struct("args", args));
    LATENTKV_TRY(detail::check_range("num_states", fields.num_states, 0, detail::kMaxCount));
    LATENTKV_TRY(to_span("states", fields.states, fields.num_states).status());
    if (fields.num_states <= kStatesOnStack) {
      std::array<AttentionState, kStatesOnStack> states;
      return merge(*backend->backend, fields, states.data(), {stream});
    }
    std::vector<AttentionState> states(fields.num_states);
    return merge(*backend->backend, fields, states.data(), {stream});
  });
}

latentkv_status latentkv_multiply(const latentkv_backend* backend,
                                  const latentkv_product_args* args, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const ProductArgs product, to_product(args));
    return backend->backend->multiply(product, {stream});
  });
}
