#include <algorithm>
#include <cmath>
#include <cstring>

#include "conformance/random.hpp"
#include "conformance/suite.hpp"
#include "gpu/attention/cache_codecs.hpp"
#include "gpu/attention/invariant_schedule.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::conformance {
namespace {

/// Multiply-adds in one case. Keeps the reference's time for a case to tens of milliseconds.
constexpr double kMacsPerCase = 1.2e7;

AttentionShape draw_shape(Random& random) {
  const int heads = random.pick({1, 2, 3, 4, 5, 8, 12, 16, 20, 33, 96, 128});
  const auto any_width = [&] {
    return random.one_in(2) ? 32 * random.between(1, 5) : random.between(1, 150);
  };
  const double scale = 0.05 + random.uniform();
  const int key = any_width();
  const int value = any_width();
  const int rope = random.pick({0, 2, 6, 32, 64});
  const int kv_heads = random.between(1, 3);
  const int few_heads = std::min(heads, 5);
  const int common_rope = random.pick({0, 32, 64, 64});
  switch (random.between(0, 6)) {
    case 0: return *AttentionShape::absorbed(heads, 512, common_rope, scale);
    case 1: return *AttentionShape::absorbed(heads, 256, common_rope, scale);
    case 2:
    case 3: return *AttentionShape::absorbed(heads, key, rope, scale);
    case 4: return *AttentionShape::expanded(few_heads, 128, 64, 128, scale);
    case 5: return *AttentionShape::expanded(few_heads, key, rope, value, scale);
    default:
      return *AttentionShape::grouped(kv_heads * std::min(heads, 12), kv_heads, key, value, scale);
  }
}

CacheFormat draw_format(Random& random, const AttentionShape& shape) {
  while (true) {
    const CacheFormat format = kCacheFormats[random.bits() % kCacheFormats.size()];
    if (RowLayout::create(shape, format).ok()) return format;
  }
}

void draw_memory_layout(Random& random, ProblemSpec& spec) {
  using Kind = PageTableView::Kind;
  spec.page_size = random.pick({1, 2, 4, 7, 16, 64, 256});
  spec.table = random.pick({Kind::padded, Kind::compressed, Kind::contiguous, Kind::indirect});
  spec.memory_layout =
      random.pick({MemoryLayout::packed, MemoryLayout::planar, MemoryLayout::head_major});
  spec.row_gap = random.pick({0, 0, 1, 5});
}

/// Draws a mix of decode, short chunks and prefill. Some sequences have no queries or no keys.
void draw_sequences(Random& random, ProblemSpec& spec) {
  const AttentionShape& shape = spec.shape;
  const int count = random.pick({1, 1, 2, 3, 6});
  const double macs_per_pair =
      shape.num_heads() * (shape.key_dim() + shape.rope_dim() + shape.value_dim());
  const int max_pairs = static_cast<int>(std::max(kMacsPerCase / macs_per_pair / count, 1.0));
  for (int id = 0; id < count; ++id) {
    int queries = random.pick({1, 1, 1, 2, 4, random.between(1, 64), random.between(1, 300)});
    queries = std::min(queries, static_cast<int>(std::sqrt(max_pairs)));
    const int max_length = std::min(max_pairs / queries, 3000);
    int length = random.pick(
        {queries, max_length, random.between(0, max_length), random.between(0, max_length)});
    if (count > 1 && random.one_in(8)) length = 0;
    if (count > 1 && random.one_in(8)) queries = 0;
    if (spec.mask == MaskKind::tree) queries = std::min({queries, length, kMaxDraftTokens});
    spec.sequences.push_back({queries, length, id});
    spec.sparse_width =
        std::min(random.between(1, max_length), id == 0 ? max_length : spec.sparse_width);
  }
}

/// Gives some sparse problems lengths, and a second cache.
void draw_sparse_options(Random& random, ProblemSpec& spec) {
  spec.sparse_lengths = spec.mask == MaskKind::sparse && random.one_in(2);
  spec.extra.reset();
  if (spec.mask != MaskKind::sparse || !spec.shape.values_alias_keys() || random.one_in(4)) return;
  spec.extra = {.format = random.one_in(3) ? draw_format(random, spec.shape) : spec.format,
                .width = random.between(1, spec.sparse_width),
                .page_size = random.pick({1, 2, 16, 64})};
}

bool same_bits(std::span<const float> first, std::span<const float> second) {
  return first.size() == second.size() &&
         (first.empty() || std::memcmp(first.data(), second.data(), first.size_bytes()) == 0);
}

std::vector<float> all_rounded(std::vector<float> values, DType type) {
  for (float& value : values) {
    value = rounded(value, type);
  }
  return values;
}

Status check_bounds(const Errors& errors, const Errors& bounds) {
  if (errors.output <= bounds.output && errors.lse <= bounds.lse) return {};
  return detail::invalid("the output's error is ", errors.output, " and the log-sum-exp's ",
                         errors.lse, ", expected at most ", bounds.output, " and ", bounds.lse);
}

Result<MaxErrors> check_backend(Problem& problem, const Outcome& expected,
                                const BackendPtr& backend) {
  const ProblemSpec& spec = problem.spec();
  Random random(spec.seed);
  const int workers = random.pick({0, 1, 2, 3, 7, 16});
  LATENTKV_ASSIGN(const Outcome found, problem.run(backend, workers));
  const Errors errors = compare(found, expected);
  LATENTKV_ASSIGN(const ComputeMode mode, compute_mode_of(problem, backend));
  LATENTKV_TRY(check_bounds(errors, mode.bounds).with_context(detail::concat(workers, " workers")));
  const DType output_type = random.pick({DType::f16, DType::bf16});
  LATENTKV_ASSIGN(const Outcome found_16bit, problem.run(backend, workers, output_type));
  if (!same_bits(found_16bit.output, all_rounded(found.output, output_type))) {
    return detail::invalid("the ", to_string(output_type),
                           " output is not the f32 output, rounded");
  }
  return MaxErrors{{mode.name, errors}};
}

/// Runs `spec`. Returns the output rows of `count` tokens from `first`, then their log-sum-exps.
Result<std::vector<float>> run_tokens(const ProblemSpec& spec, const BackendPtr& backend,
                                      int workers, std::ptrdiff_t first, std::ptrdiff_t count) {
  LATENTKV_ASSIGN(const auto problem, Problem::create(spec));
  LATENTKV_ASSIGN(const Outcome outcome, problem->run(backend, workers));
  const std::ptrdiff_t heads = spec.shape.num_heads();
  const std::ptrdiff_t row = heads * spec.shape.value_dim();
  std::vector<float> values(outcome.output.begin() + first * row,
                            outcome.output.begin() + (first + count) * row);
  values.insert(values.end(), outcome.lse.begin() + first * heads,
                outcome.lse.begin() + (first + count) * heads);
  return values;
}

}  // namespace

void Errors::update_max(const Errors& other) {
  output = std::max(output, other.output);
  lse = std::max(lse, other.lse);
}

Errors compare(const Outcome& found, const Outcome& expected) {
  Errors errors{.output = relative_error(found.output, expected.output)};
  for (std::size_t row = 0; row < expected.lse.size(); ++row) {
    if (found.lse[row] == expected.lse[row]) continue;
    const double difference = std::abs(found.lse[row] - expected.lse[row]);
    errors.lse = std::isnan(difference) ? detail::kInfinity : std::max(errors.lse, difference);
  }
  return errors;
}

Errors error_bounds(Precision precision, InputProfile profile) {
  if (precision == Precision::exact) return {.output = 1e-5, .lse = 1e-4};
  const bool uneven = profile != InputProfile::gaussian && profile != InputProfile::dominant_key;
  return uneven ? Errors{.output = 6e-3, .lse = 6e-2} : Errors{.output = 2e-3, .lse = 2e-2};
}

Result<ComputeMode> compute_mode_of(const Problem& problem, const BackendPtr& backend) {
  const ProblemSpec& spec = problem.spec();
  if (!backend->is_device()) {
    return ComputeMode{to_string(spec.precision), error_bounds(spec.precision, spec.profile)};
  }
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, spec.shape, problem.plan_options()));
  if (plan.kernel_name().starts_with("plain")) {
    return ComputeMode{to_string(Precision::exact), error_bounds(Precision::exact, spec.profile)};
  }
  const DType type = detail::gpu::compute_type(spec.format, spec.query_type);
  return ComputeMode{to_string(type), {.output = type == DType::f16 ? 2e-3 : 1e-2, .lse = 2e-3}};
}

ProblemSpec with_mma_queries(ProblemSpec spec) {
  if (spec.format != CacheFormat::f32) {
    spec.query_rounding = detail::gpu::compute_type(spec.format, spec.query_type);
  }
  return spec;
}

ProblemSpec draw_attention_case(std::uint64_t seed) {
  Random random = Random::at({static_cast<std::int64_t>(seed)});
  ProblemSpec spec{.shape = draw_shape(random), .seed = seed};
  spec.format = draw_format(random, spec.shape);
  spec.mask = random.pick({MaskKind::causal, MaskKind::causal, MaskKind::none, MaskKind::ranges,
                           MaskKind::tree, MaskKind::sparse});
  spec.precision = random.pick({Precision::exact, Precision::fast});
  spec.batch_invariant = random.one_in(4);
  spec.query_type = random.pick({DType::f32, DType::f16, DType::bf16});
  spec.sinks = random.one_in(3);
  spec.profile = random.pick({InputProfile::gaussian, InputProfile::gaussian,
                              InputProfile::gaussian, InputProfile::spread_norms,
                              InputProfile::outlier_keys, InputProfile::outlier_both,
                              InputProfile::large_rope, InputProfile::dominant_key});
  spec.logit_stddev = random.pick({0.1F, 1.0F, 3.0F, 10.0F});
  draw_memory_layout(random, spec);
  draw_sequences(random, spec);
  draw_sparse_options(random, spec);
  spec.drafts = detail::accepts_draft_mask(spec.mask) && random.one_in(3);
  return spec;
}

Result<std::vector<MaxErrors>> check_attention(const ProblemSpec& spec,
                                               std::span<const BackendPtr> backends) {
  const bool has_gpu = std::any_of(backends.begin(), backends.end(),
                                   [](const BackendPtr& backend) { return backend->is_device(); });
  LATENTKV_ASSIGN(const auto problem, Problem::create(has_gpu ? with_mma_queries(spec) : spec));
  LATENTKV_ASSIGN(const Outcome expected, problem->run(reference_backend()));
  std::vector<MaxErrors> all;
  for (const BackendPtr& backend : backends) {
    const Result<MaxErrors> errors = check_backend(*problem, expected, backend);
    if (!errors.ok()) {
      return errors.status().with_context(detail::concat(backend->name(), " (", spec.text(), ")"));
    }
    all.push_back(*errors);
  }
  return all;
}

Status check_invariance(std::uint64_t seed, const BackendPtr& backend) {
  ProblemSpec alone = draw_attention_case(seed);
  Random random = Random::at({static_cast<std::int64_t>(seed), 1});
  alone.batch_invariant = true;
  alone.drafts = false;  // Draft bits would name other keys in another chunking.
  alone.mask =
      random.pick({MaskKind::causal, MaskKind::causal, MaskKind::ranges, MaskKind::sparse});
  alone.sparse_width = random.between(1, 1500);
  // Long enough for several KV splits. Small rows are cheap, so they get lengths at which the split
  // size starts to grow.
  const bool small_rows = alone.shape.num_heads() * alone.shape.value_dim() < 512;
  const int length = random.between(1, small_rows ? 12000 : 1500);
  const int queries = random.between(1, 3);
  alone.sequences = {{queries, length + queries, 0}};
  draw_sparse_options(random, alone);
  LATENTKV_ASSIGN(const auto expected, run_tokens(alone, backend, 1, 0, queries));

  // Run the same tokens in the middle of a longer chunk, between other sequences, on other pages.
  ProblemSpec batched = alone;
  draw_memory_layout(random, batched);
  const int before = random.between(0, std::min(length, 4));
  const int after = random.between(0, 4);
  const SequenceSpec earlier{random.between(0, 2), random.between(0, 600), 1};
  batched.sequences = {
      earlier, {before + queries + after, length + queries + after, 0}, {1, 100, 2}};
  const int workers = random.pick({0, 2, 3, 7, 16});
  LATENTKV_ASSIGN(const auto found,
                  run_tokens(batched, backend, workers, earlier.queries + before, queries));
  if (same_bits(found, expected)) return {};
  return detail::invalid(backend->name(), " (", alone.text(), "): the bits changed with ", workers,
                         " workers in (", batched.text(), ")");
}

std::array<int, 2> merge_order_batches(std::size_t workspace_bytes) {
  // Nearly all of the workspace is buffers, whose rows hold the values, a log-sum-exp and a sum.
  constexpr int kBuffers = detail::gpu::kBlockBuffers + detail::gpu::kPoolBuffersPerBlock;
  const std::size_t grid_rows = workspace_bytes / (sizeof(float) * kBuffers * (kMergeLatent + 2));
  const auto tokens = static_cast<int>(grid_rows / kMergeHeads);
  return {tokens / 2, tokens};
}

Status check_merge_order(CacheFormat format, const BackendPtr& backend) {
  const ProblemSpec alone{.shape = *AttentionShape::absorbed(kMergeHeads, kMergeLatent, 0, 0.25),
                          .sequences = {{1, kMergeLength, 0}},
                          .format = format,
                          .mask = MaskKind::none,
                          .batch_invariant = true,
                          .sinks = true,
                          .logit_stddev = 3};
  LATENTKV_ASSIGN(const auto problem, Problem::create(alone));
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, alone.shape, problem->plan_options()));
  LATENTKV_TRY(check_attention(alone, {&backend, 1}).status());
  LATENTKV_ASSIGN(const auto expected, run_tokens(alone, backend, 0, 0, 1));

  // One sequence with many query tokens makes many work items, and needs little memory.
  for (const int tokens : merge_order_batches(plan.workspace_bytes())) {
    ProblemSpec batched = alone;
    batched.sequences.push_back({tokens, kMergeLength, 1});
    LATENTKV_ASSIGN(const auto found, run_tokens(batched, backend, 0, 0, 1));
    if (!same_bits(found, expected)) {
      return detail::invalid(backend->name(), " (", alone.text(), "): the bits changed beside ",
                             tokens, " other query tokens");
    }
  }
  return {};
}

Status check_replay(std::uint64_t seed, const BackendPtr& backend, GraphRunner& graph_runner) {
  return check_replay(draw_attention_case(seed), backend, graph_runner);
}

Status check_replay(ProblemSpec spec, const BackendPtr& backend, GraphRunner& graph_runner) {
  spec = with_mma_queries(spec);
  LATENTKV_ASSIGN(const auto problem, Problem::create(spec));
  if (problem->tokens() == 0) return {};
  LATENTKV_ASSIGN(const ComputeMode mode, compute_mode_of(*problem, backend));
  LATENTKV_ASSIGN(const Plan plan, Plan::create(backend, spec.shape, problem->plan_options()));
  LATENTKV_ASSIGN(const Buffer workspace, backend->allocate(plan.workspace_bytes()));
  LATENTKV_ASSIGN(const PreparedCall call, problem->place(backend));
  LATENTKV_TRY(graph_runner.capture(
      [&](Stream stream) { return plan.attend(call.cache, call.args, workspace.span(), stream); }));

  Random random = Random::at({static_cast<std::int64_t>(spec.seed), 3});
  for (const char* const lengths : {"the captured lengths", "other lengths"}) {
    LATENTKV_ASSIGN(const Outcome expected, problem->run(reference_backend()));
    problem->prepare();
    LATENTKV_TRY(call.mirror.refresh());
    LATENTKV_TRY(graph_runner.replay(2));
    LATENTKV_TRY(call.mirror.fetch());
    LATENTKV_ASSIGN(const Outcome found, problem->outcome());
    LATENTKV_TRY(
        check_bounds(compare(found, expected), mode.bounds)
            .with_context(detail::concat("a replay with ", lengths, " (", spec.text(), ")")));
    std::vector<int> shorter;
    for (const SequenceSpec& sequence : spec.sequences) {
      shorter.push_back(
          random.between(std::min(sequence.queries, sequence.length), sequence.length));
    }
    problem->truncate(shorter);
  }
  return {};
}

Result<std::vector<MaxErrors>> run_suite(std::uint64_t first_seed, int cases,
                                         std::span<const BackendPtr> backends) {
  // The operation and invariance checks cost more and have fewer variants, so most seeds skip them.
  constexpr int kOperationsEvery = 2;
  constexpr int kInvarianceEvery = 8;
  std::vector<MaxErrors> max_errors(backends.size());
  for (std::uint64_t seed = first_seed; seed < first_seed + cases; ++seed) {
    const ProblemSpec spec = draw_attention_case(seed);
    LATENTKV_ASSIGN(const std::vector<MaxErrors> errors, check_attention(spec, backends));
    for (std::size_t index = 0; index < backends.size(); ++index) {
      for (const auto& [mode, found] : errors[index]) {
        max_errors[index][mode].update_max(found);
      }
      if (seed % kOperationsEvery == 0) LATENTKV_TRY(check_operations(seed, backends[index]));
      if (seed % kInvarianceEvery == 0) LATENTKV_TRY(check_invariance(seed, backends[index]));
    }
  }
  return max_errors;
}

}  // namespace latentkv::conformance
