// Plan.attend. Python's plans have no capacities, so the library's are made as calls need them.
#include <algorithm>
#include <cstring>
#include <map>
#include <variant>

#include "attention_args.hpp"
#include "bindings.hpp"
#include "errors.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"
#include "settings.hpp"

namespace latentkv::python {
namespace {

constexpr std::size_t kMaxKeptPlans = 1024;

/// The latent's width is 0 for a Plan, which reads the cache in its own shape.
using PlanKey = std::tuple<const Backend*, int, int, CacheFormat, std::optional<CacheFormat>, DType,
                           int, ShapeFields, OptionFields>;
using AnyPlan = std::variant<Plan, LatentAttention>;

/// Needs the GIL. The result is shared, so it outlives its place in the table.
std::shared_ptr<const AnyPlan> find_plan(const BackendPtr& backend, const ShapeFields& shape,
                                         const OptionFields& fields, const MlaOptions& options,
                                         int latent_width) {
  // Never destroyed, as a GPU's runtime may have shut down by then.
  static auto& plans = *new std::map<PlanKey, std::shared_ptr<const AnyPlan>>;
  const PlanOptions& plan = options.plan;
  PlanKey key{backend.get(),
              plan.max_sequences,
              plan.max_query_tokens,
              plan.cache_format,
              plan.extra_cache_format,
              plan.activation_type,
              latent_width,
              shape,
              fields};
  if (const auto entry = plans.find(key); entry != plans.end()) return entry->second;
  AnyPlan made = latent_width == 0 ? AnyPlan(check(Plan::create(backend, to_shape(shape), plan)))
                                   : AnyPlan(check(LatentAttention::create(backend, to_shape(shape),
                                                                           latent_width, options)));
  if (plans.size() == kMaxKeptPlans) plans.clear();
  return plans[std::move(key)] = std::make_shared<const AnyPlan>(std::move(made));
}

/// Returns the number of tokens. Without `query_rope`, `query` holds both parts. It and the results
/// may have FlashMLA's shapes for one query in each sequence, which saves making views of them.
int take_queries(Call& call, Array& query, const AttentionShape& shape, AttentionArgs& args) {
  const int heads = shape.num_heads();
  Array* const rope = call.take_optional("query_rope");
  const int width = shape.key_dim() + (rope == nullptr ? shape.rope_dim() : 0);
  query.squeeze(1, 3);
  args.query = query.rows(kAny, heads, width);
  const std::int64_t tokens = query.size(0);
  check(detail::check_range("the query's token count", tokens, 0, kMaxKvLength));
  args.query_rope = rope == nullptr ? args.query.from(0, 0, shape.key_dim())
                                    : InputView(rope->rows(tokens, heads, shape.rope_dim()));
  return static_cast<int>(tokens);
}

/// Must be the last arrays taken, so that they are compared with all the others.
void take_results(Call& call, const AttentionShape& shape, int tokens, AttentionArgs& args) {
  const int heads = shape.num_heads();
  Array& output = call.take("out", Access::write);
  output.squeeze(1, 3);
  args.output = output.rows(tokens, heads, shape.value_dim());
  output.expect_contiguous();
  call.expect_no_overlap(output);
  if (Array* const lse = call.take_optional("lse", Access::write)) {
    lse->squeeze(2, 2);
    lse->expect_type({"float32"});
    lse->expect_shape({tokens, heads});
    lse->expect_contiguous();
    call.expect_no_overlap(*lse);
    args.lse = OutputView::dense(lse->data(), DType::f32, heads, 1);
  }
}

WeightView to_kv_b_proj(const Array& array, const AttentionShape& shape, const CacheView& cache) {
  if (cache.layout.stored_value_dim() > 0 || shape.values_alias_keys()) {
    refuse("kv_b_proj is given, expected a plan with an expanded shape and a cache with an ",
           "absorbed one");
  }
  const int rows = shape.num_heads() * (shape.key_dim() + shape.value_dim());
  array.expect_type({"float32", "bfloat16", "float16"});
  array.expect_shape({rows, cache.layout.key_dim()});
  array.expect_contiguous_rows();
  return {array.data(), *array.float_type(), array.stride(0), rows, cache.layout.key_dim()};
}

/// Zeroes the rows of a contiguous result in host memory that lie beyond the batch.
void zero_padding(const OutputView& rows, const Batch& batch, int tokens) {
  const int end = batch.query_offsets.back();
  if (rows.data == nullptr || end == tokens) return;
  std::memset(rows.at(end), 0, (tokens - end) * rows.token_stride * dtype_bytes(rows.dtype));
}

/// Zeroes those rows on a device. Returns the offsets clamped to the arrays' rows, since the plan's
/// capacity, which is all that its kernels check, may be greater.
Result<std::span<const std::int32_t>> pad_on_device(const Backend& backend,
                                                    const AttentionArgs& args, int tokens,
                                                    std::span<std::byte> memory, Stream stream) {
  auto* const clamped = reinterpret_cast<std::int32_t*>(memory.data());
  const auto& device = static_cast<const detail::DeviceLayerBackend&>(backend);
  LATENTKV_TRY(device.check_address("query_offsets", args.batch.query_offsets.data()));
  for (const OutputView& rows : {args.output, args.lse}) {
    if (rows.data == nullptr) continue;
    LATENTKV_TRY(device.check_address("the result", rows.data));
    detail::FusedOps ops;
    ops.padding = {args.batch.query_offsets, clamped, tokens, rows};
    LATENTKV_TRY(device.run_fused(ops, stream));
  }
  return std::span<const std::int32_t>(clamped, args.batch.query_offsets.size());
}

/// The expanded form accumulates in its output, so a 16-bit result is rounded from a copy in f32.
Status attend_through_f32(const Backend& backend, const AttentionShape& shape, AttentionArgs args,
                          const std::function<Status(const AttentionArgs&)>& attend) {
  const int tokens = args.batch.query_offsets.back();
  const int heads = shape.num_heads();
  const int width = shape.value_dim();
  LATENTKV_ASSIGN(const Buffer memory, backend.allocate(sizeof(float) * tokens * heads * width));
  const OutputView wide = OutputView::dense(memory.data.get(), DType::f32, heads, width);
  const OutputView narrow = std::exchange(args.output, wide);
  LATENTKV_TRY(attend(args));
  return backend.transform_rows(
      {.input = wide, .output = narrow, .tokens = tokens, .heads = heads, .width = width});
}

void run_attention(Call& call, const AnyPlan& any_plan, const AttentionShape& shape,
                   const CacheView& cache, const WeightView& kv_b_proj, AttentionArgs args,
                   int tokens) {
  const std::span<std::byte> workspace =
      call.workspace(std::visit([](const auto& plan) { return plan.workspace_bytes(); }, any_plan));
  const Stream stream = call.stream();
  const Backend& backend = *call.backend();
  const auto* const latent = std::get_if<LatentAttention>(&any_plan);
  const auto attend = [&](const AttentionArgs& final_args) {
    if (latent != nullptr) {
      return latent->attend(cache, kv_b_proj, final_args, tokens, workspace, stream);
    }
    return std::get<Plan>(any_plan).attend(cache, final_args, workspace, stream);
  };

  if (!call.is_host()) {
    const std::span<std::byte> offsets = call.allocate(args.batch.query_offsets.size_bytes());
    return call.run([&]() -> Status {
      if (tokens == 0) return {};
      LATENTKV_ASSIGN(args.batch.query_offsets,
                      pad_on_device(backend, args, tokens, offsets, stream));
      return attend(args);
    });
  }
  call.run([&]() -> Status {
    const bool rounds = latent != nullptr && args.output.dtype != DType::f32;
    LATENTKV_TRY(rounds ? attend_through_f32(backend, shape, args, attend) : attend(args));
    zero_padding(args.output, args.batch, tokens);
    zero_padding(args.lse, args.batch, tokens);
    return {};
  });
}

/// Returns whether the log-sum-exp may hold -infinity, which only the host's memory can rule out.
bool attend(const ShapeFields& shape_fields, const OptionFields& option_fields,
            const std::optional<BackendFields>& backend, const CacheFields& cache_fields,
            const std::optional<CacheFields>& extra_fields, const nb::dict& arrays, Queue queue) {
  const AttentionShape shape = to_shape(shape_fields);
  MlaOptions options = to_options(option_fields);
  const MaskKind mask = options.plan.mask;

  Call call(arrays, backend, std::move(queue));
  AttentionArgs args;
  const int tokens = take_queries(call, call.take("query"), shape, args);
  const CacheView cache = take_cache(call, "cache", cache_fields, Access::read);
  args.batch = take_batch(call, mask, tokens, cache);
  args.mask = take_mask(call, mask, tokens);
  args.sinks = take_sinks(call, shape.num_heads());
  if (extra_fields) args.extra = take_extra_keys(call, *extra_fields, tokens);
  WeightView kv_b_proj;
  if (const Array* const given = call.take_optional("kv_b_proj")) {
    kv_b_proj = to_kv_b_proj(*given, shape, cache);
    if (!call.is_host()) {
      options.plan.activation_type = args.query.dtype;
      args.batch.max_total_kv_length = std::ssize(args.batch.page_table.pages()) * cache.page_size;
    }
  } else if (options.form != MlaForm::automatic) {
    refuse("the plan has a form, but kv_b_proj is missing");
  }
  take_results(call, shape, tokens, args);
  call.expect_no_more("this call does not read it: it belongs to another mask, or to extra_cache");

  options.plan.cache_format = cache.layout.format();
  if (args.extra) options.plan.extra_cache_format = args.extra->cache.layout.format();
  options.plan.max_sequences = capacity_for("the sequence count", args.batch.num_sequences());
  options.plan.max_query_tokens = capacity_for("the query's token count", tokens);
  options.plan.max_kv_length = kMaxKvLength / 2;  // The most that a plan with an extra cache takes.
  const auto plan = find_plan(call.backend(), shape_fields, option_fields, options, kv_b_proj.cols);
  run_attention(call, *plan, shape, cache, kv_b_proj, args, tokens);
  if (!call.is_host() || args.lse.data == nullptr) return true;
  const std::span lse(static_cast<const float*>(args.lse.data), tokens * args.lse.token_stride);
  return std::ranges::find(lse, -detail::kInfinity) != lse.end();
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attend", &attend, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg().none());
  module.def("check_shape", [](const ShapeFields& shape) { to_shape(shape); });
  module.def("check_options", [](const OptionFields& options) { to_options(options); });
  module.def("row_bytes", [](const ShapeFields& shape, std::string_view format) {
    return check(RowLayout::create(to_shape(shape), to_format(format))).row_bytes();
  });
}

}  // namespace latentkv::python
