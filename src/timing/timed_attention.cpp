#include "timing/timed_attention.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <utility>

#include "conformance/random.hpp"
#include "conformance/suite.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::benchmark {
namespace {

constexpr int kNopeDim = 128;
constexpr int kValueDim = 128;

Result<AttentionShape> shape_of(const Workload& workload) {
  if (workload.kv_heads > 0) {
    return AttentionShape::grouped(workload.heads, workload.kv_heads, kNopeDim, kValueDim,
                                   1 / std::sqrt(kNopeDim));
  }
  const double scale = 1 / std::sqrt(kNopeDim + workload.rope);
  if (workload.prefill > 0) {
    return AttentionShape::expanded(workload.heads, kNopeDim, workload.rope, kValueDim, scale);
  }
  return AttentionShape::absorbed(workload.heads, workload.latent, workload.rope, scale);
}

}  // namespace

Result<conformance::ProblemSpec> describe(const Workload& workload) {
  const bool is_prefill = workload.prefill > 0;
  LATENTKV_ASSIGN(const AttentionShape shape, shape_of(workload));
  const int max_length = is_prefill ? workload.prefill : workload.context;
  const int min_length = workload.min_context > 0 ? workload.min_context : max_length;
  const int queries = is_prefill ? max_length : workload.queries;
  LATENTKV_TRY(detail::check_range("the shortest context", min_length, 1, max_length));
  LATENTKV_TRY(detail::check_range("the query count (a sequence's length bounds it)", queries, 1,
                                   min_length));
  LATENTKV_TRY(detail::check_range("the batch's token count",
                                   std::int64_t{max_length} * workload.batch, 1, kMaxKvLength));

  conformance::ProblemSpec spec{.shape = shape,
                                .format = workload.format,
                                .mask = workload.sparse > 0 ? MaskKind::sparse : MaskKind::causal,
                                .precision = workload.precision,
                                .batch_invariant = workload.batch_invariant,
                                .sparse_width = workload.sparse,
                                .sparse_gaps = false,
                                .page_size = workload.page_size};
  if (workload.bf16_queries) spec.query_type = DType::bf16;
  if (workload.extra > 0) {
    spec.extra = {workload.extra_format.value_or(workload.format), workload.extra,
                  workload.page_size};
  }
  if (workload.sink_lead > 0) {
    spec.profile = conformance::InputProfile::peaked;
    spec.sink_lead = static_cast<float>(workload.sink_lead);
  }
  for (int id = 0; id < workload.batch; ++id) {
    const std::int64_t reduction =
        std::int64_t{max_length - min_length} * id / std::max(workload.batch - 1, 1);
    spec.sequences.push_back({queries, max_length - static_cast<int>(reduction), id});
  }
  conformance::Random(0).shuffle(spec.sequences);
  return spec;
}

TimedAttention::TimedAttention(std::unique_ptr<conformance::Problem> problem, Plan plan,
                               conformance::PreparedCall call, Buffer workspace)
    : problem_(std::move(problem)),
      plan_(std::move(plan)),
      call_(std::move(call)),
      workspace_(std::move(workspace)) {}

Result<TimedAttention> TimedAttention::create(conformance::ProblemSpec spec,
                                              const BackendPtr& backend) {
  if (backend->is_device()) spec.query_type = conformance::with_mma_queries(spec).query_rounding;
  LATENTKV_ASSIGN(auto problem, conformance::Problem::create(spec));
  LATENTKV_ASSIGN(Plan plan, Plan::create(backend, spec.shape, problem->plan_options()));
  const DType output_type = backend->is_device() ? spec.query_type : DType::f32;
  LATENTKV_ASSIGN(conformance::PreparedCall call, problem->place(backend, output_type));
  LATENTKV_ASSIGN(Buffer workspace, backend->allocate(plan.workspace_bytes()));
  return TimedAttention(std::move(problem), std::move(plan), std::move(call), std::move(workspace));
}

double TimedAttention::operations() const {
  const conformance::ProblemSpec& spec = problem_->spec();
  const AttentionShape& shape = spec.shape;
  double pairs = 0;
  for (const conformance::SequenceSpec& sequence : spec.sequences) {
    // Decode counts every key for every query; prefill counts the causal triangle.
    const bool is_prefill = !shape.values_alias_keys() && sequence.queries == sequence.length;
    const double dense_keys = is_prefill ? (sequence.length + 1) / 2.0 : sequence.length;
    const int sparse_keys = spec.sparse_width + (spec.extra ? spec.extra->width : 0);
    pairs += sequence.queries * (spec.mask == MaskKind::sparse ? sparse_keys : dense_keys);
  }
  return 2 * pairs * shape.num_heads() * (shape.key_dim() + shape.rope_dim() + shape.value_dim());
}

double TimedAttention::cache_bytes() const {
  const conformance::ProblemSpec& spec = problem_->spec();
  double keys = 0;
  for (const conformance::SequenceSpec& sequence : spec.sequences) {
    const double sparse_keys = static_cast<double>(sequence.queries) * spec.sparse_width;
    keys += spec.mask == MaskKind::sparse ? sparse_keys : sequence.length;
  }
  double bytes = keys * static_cast<double>(cache().layout.row_bytes());
  if (const std::optional<ExtraKeys>& extra = args().extra) {
    bytes +=
        static_cast<double>(extra->cache.layout.row_bytes()) * extra->width * problem_->tokens();
  }
  return bytes;
}

Result<double> TimedAttention::sampled_error() {
  constexpr int kSampledHeads = 16;
  constexpr int kSampledTokens = 8;
  LATENTKV_TRY(call_.mirror.fetch());
  const AttentionArgs& on_host = call_.host_args;
  AttentionShape shape = plan_.shape();
  if (shape.values_alias_keys()) {
    LATENTKV_ASSIGN(
        shape, AttentionShape::absorbed(std::min(shape.num_heads(), kSampledHeads), shape.key_dim(),
                                        shape.rope_dim(), shape.softmax_scale()));
  }
  LATENTKV_ASSIGN(const Plan reference,
                  Plan::create(reference_backend(), shape, problem_->plan_options()));
  std::vector<std::byte> workspace(reference.workspace_bytes());
  const std::ptrdiff_t values = std::ptrdiff_t{shape.num_heads()} * shape.value_dim();
  const int samples = std::min(problem_->tokens(), kSampledTokens);
  std::vector<float> found;
  std::vector<float> expected(samples * values);

  const std::span offsets = on_host.batch.query_offsets;
  for (int sample = 0; sample < samples; ++sample) {
    const int token =
        static_cast<int>(std::int64_t{problem_->tokens()} * (sample + 1) / samples - 1);
    const auto sequence = static_cast<int>(std::upper_bound(offsets.begin(), offsets.end(), token) -
                                           offsets.begin() - 1);
    const std::array<std::int32_t, 2> one_token = {token, token + 1};
    const std::array<std::int32_t, 1> length = {on_host.batch.kv_lengths[sequence] -
                                                (offsets[sequence + 1] - token - 1)};
    AttentionArgs args = on_host;
    args.batch = {one_token, length, detail::slice_table(on_host.batch.page_table, sequence)};
    args.output = {&expected[sample * values], DType::f32, 0, shape.value_dim()};
    args.lse = {};
    LATENTKV_TRY(reference.attend(problem_->cache(), args, workspace));
    for (std::ptrdiff_t index = 0; index < values; ++index) {
      found.push_back(load_element(on_host.output.dtype, on_host.output.at(token), index));
    }
  }
  return conformance::relative_error(found, expected);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace latentkv::benchmark
