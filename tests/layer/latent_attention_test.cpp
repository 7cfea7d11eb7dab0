// LatentAttention against the reference's plain attention over fully expanded keys and values.
#include <algorithm>
#include <numeric>

#include "harness.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::testing {
namespace {

constexpr int kHeads = 3;
constexpr int kNope = 6;
constexpr int kRope = 4;
constexpr int kValue = 5;
constexpr int kRank = 24;
constexpr int kExpandedRow = kHeads * (kNope + kValue);
constexpr int kPageSize = 4;
constexpr int kPagesEach = 12;
constexpr int kSparseWidth = 5;
constexpr int kFirstToken = 2;  // The batch's tokens do not start at 0.

struct Outputs {
  Floats output;
  Floats lse;
};

/// A ragged batch on shuffled pages, with NaN in every unused slot.
class Problem {
 public:
  Problem(const std::vector<int>& queries, std::vector<std::int32_t> lengths)
      : lengths_(std::move(lengths)), pages_(lengths_.size() * kPagesEach) {
    for (const int count : queries) {
      offsets_.push_back(offsets_.back() + count);
    }
    std::iota(pages_.begin(), pages_.end(), 0);
    std::shuffle(pages_.begin(), pages_.end(), generator_);
    queries_ = random_floats(tokens() * kHeads * (kNope + kRope), 1);
    latents_.assign(slots() * (kRank + kRope), detail::kNan);
    ranges_.resize(kFirstToken);
    tree_.resize(kFirstToken);
    sparse_.resize(std::size_t{kFirstToken} * kSparseWidth);
    for (int sequence = 0; sequence < std::ssize(lengths_); ++sequence) {
      add_latents(sequence);
      for (int query = 0; query < queries[sequence]; ++query) {
        add_masks(sequence);
      }
    }
  }

  static AttentionShape shape() {
    return must(AttentionShape::expanded(kHeads, kNope, kRope, kValue, 0.05));
  }

  static MlaOptions options(MaskKind mask, MlaForm form) {
    MlaOptions options = default_options();
    options.plan.mask = mask;
    options.plan.max_sequences = 8;
    options.form = form;
    options.chunk_keys = 7;
    return options;
  }

  WeightView kv_b_proj() const {
    return WeightView::dense(weights_.data(), DType::f32, kExpandedRow, kRank);
  }

  CacheView cache(const LatentAttention& attention) {
    return must(CacheView::packed(attention.layout(), std::as_writable_bytes(std::span(latents_)),
                                  kPageSize));
  }

  AttentionArgs args(Outputs& outputs) const {
    outputs = {Floats(tokens() * kHeads * kValue, 1), Floats(tokens() * kHeads, 1)};
    const InputView query = InputView::dense(queries_.data(), DType::f32, kHeads, kNope + kRope);
    return {.batch = {offsets_, lengths_, table()},
            .mask = {ranges_, tree_, sparse_, kSparseWidth},
            .query = query,
            .query_rope = query.from(0, 0, kNope),
            .output = OutputView::dense(outputs.output.data(), DType::f32, kHeads, kValue),
            .lse = OutputView::dense(outputs.lse.data(), DType::f32, kHeads, 1),
            .sinks = sinks_};
  }

  Outputs attend(const MlaOptions& options) {
    const LatentAttention attention =
        must(LatentAttention::create(cpu(2), shape(), kRank, options));
    std::vector<std::byte> workspace(attention.workspace_bytes(), std::byte{0xFF});
    Outputs outputs;
    must(
        attention.attend(cache(attention), kv_b_proj(), args(outputs), offsets_.back(), workspace));
    return outputs;
  }

  Outputs expected(const PlanOptions& options) {
    const BackendPtr reference = reference_backend();
    Floats expanded(slots() * kExpandedRow);
    must(reference->multiply(
        {.weights = kv_b_proj(),
         .input = InputView::dense(latents_.data(), DType::f32, 1, kRank + kRope),
         .output = OutputView::dense(expanded.data(), DType::f32, 1, kExpandedRow),
         .tokens = static_cast<int>(slots())}));
    const auto plane = [](float* data, std::int64_t row) {
      constexpr std::int64_t kBytes = sizeof(float);
      return CachePlane{data, kBytes * row * kPageSize, kBytes * row, kBytes * (kNope + kValue)};
    };
    const Plan plan = must(Plan::create(reference, shape(), options));
    const CacheView view{plan.layout(),
                         std::ssize(pages_),
                         kPageSize,
                         plane(expanded.data(), kExpandedRow),
                         plane(latents_.data() + kRank, kRank + kRope),
                         plane(expanded.data() + kNope, kExpandedRow)};
    std::vector<std::byte> workspace(plan.workspace_bytes());
    Outputs outputs;
    must(plan.attend(view, args(outputs), workspace));
    return outputs;
  }

 private:
  std::size_t tokens() const { return offsets_.back(); }
  std::size_t slots() const { return pages_.size() * kPageSize; }
  PageTableView table() const { return PageTableView::padded(pages_, kPagesEach); }
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(generator_); }

  void add_latents(int sequence) {
    for (int position = 0; position < lengths_[sequence]; ++position) {
      const std::int64_t slot = table().slot(sequence, position, kPageSize);
      const Floats row = random_floats(kRank + kRope, static_cast<unsigned>(slot));
      std::copy(row.begin(), row.end(), latents_.begin() + slot * (kRank + kRope));
    }
  }

  void add_masks(int sequence) {
    const int length = lengths_[sequence];
    const int begin = draw(-3, length);
    ranges_.push_back({begin, begin + draw(-2, 20)});
    tree_.push_back(generator_());
    for (int entry = 0; entry < kSparseWidth; ++entry) {
      const int position = draw(-3, length - 1);
      const std::int64_t slot = position < 0 ? -1 : table().slot(sequence, position, kPageSize);
      sparse_.push_back(static_cast<std::int32_t>(slot));
    }
  }

  std::mt19937 generator_{7};
  std::vector<std::int32_t> offsets_{kFirstToken};
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> pages_;
  std::vector<KeyRange> ranges_;
  std::vector<std::uint64_t> tree_;
  std::vector<std::int32_t> sparse_;
  Floats queries_;
  Floats latents_;
  Floats weights_ = random_floats(std::size_t{kExpandedRow} * kRank, 2);
  Floats sinks_ = random_floats(kHeads, 3);
};

void check_agrees(Outputs found, Outputs expected) {
  CHECK(relative_error(found.output, expected.output) < kExactTolerance);
  for (std::size_t row = 0; row < expected.lse.size(); ++row) {
    if (!std::isinf(expected.lse[row])) continue;
    CHECK(found.lse[row] == expected.lse[row]);
    found.lse[row] = expected.lse[row] = 0;
  }
  CHECK(relative_error(found.lse, expected.lse) < kExactTolerance);
}

TEST_CASE("each form gives plain attention's output and log-sum-exp on a mixed batch") {
  const MaskKind mask = GENERATE(MaskKind::causal, MaskKind::none, MaskKind::ranges);
  const MlaForm form = GENERATE(MlaForm::automatic, MlaForm::absorbed, MlaForm::expanded);
  CAPTURE(to_string(mask), static_cast<int>(form));
  // The sequences are: decode, prefill, no queries, a chunk over a prefix, no keys, more queries
  // than keys, decode.
  Problem problem({1, 40, 0, 9, 2, 5, 1}, {30, 40, 6, 47, 0, 3, 1});
  const MlaOptions options = Problem::options(mask, form);
  check_agrees(problem.attend(options), problem.expected(options.plan));
}

TEST_CASE("tree and sparse masks run in the absorbed form only") {
  const MaskKind mask = GENERATE(MaskKind::tree, MaskKind::sparse);
  Problem problem({1, 40, 0, 9}, {30, 40, 6, 47});
  const MlaOptions options = Problem::options(mask, MlaForm::automatic);
  check_agrees(problem.attend(options), problem.expected(options.plan));
  check_error(LatentAttention::create(cpu(), Problem::shape(), kRank,
                                      Problem::options(mask, MlaForm::expanded)),
              {"expanded", to_string(mask)});
}

TEST_CASE("a long prefill is expanded, and a few queries over a long prefix are absorbed") {
  const int queries = GENERATE(1, 3, 48);
  Problem problem({queries}, {48});
  const auto output = [&](MlaForm form) {
    return problem.attend(Problem::options(MaskKind::causal, form)).output;
  };
  // The forms round differently, so the bits tell which one ran.
  REQUIRE(output(MlaForm::absorbed) != output(MlaForm::expanded));
  CHECK(output(MlaForm::automatic) ==
        output(queries == 48 ? MlaForm::expanded : MlaForm::absorbed));
}

TEST_CASE("the expanded form's workspace does not grow with the context") {
  const auto bytes = [](int context) {
    MlaOptions options = Problem::options(MaskKind::causal, MlaForm::expanded);
    options.plan.max_kv_length = context;
    return must(LatentAttention::create(cpu(), Problem::shape(), kRank, options)).workspace_bytes();
  };
  CHECK(bytes(1 << 10) == bytes(1 << 24));
}

TEST_CASE("LatentAttention names a bad option or argument") {
  MlaOptions options = Problem::options(MaskKind::causal, MlaForm::expanded);
  const auto create = [&](const AttentionShape& shape) {
    return LatentAttention::create(cpu(), shape, kRank, options);
  };
  const LatentAttention attention = must(create(Problem::shape()));
  check_error(create(must(AttentionShape::absorbed(kHeads, kRank, kRope, 1))), {"expanded shape"});
  options.plan.batch_invariant = true;
  check_error(create(Problem::shape()), {"batch_invariant", "absorbed"});
  options.chunk_keys = 0;
  check_error(create(Problem::shape()), {"chunk_keys is 0"});

  Problem problem({2}, {5});
  Outputs outputs;
  AttentionArgs args = problem.args(outputs);
  const CacheView cache = problem.cache(attention);
  const int tokens = args.batch.query_offsets.back();
  check_error(attention.attend(cache, problem.kv_b_proj(), args, tokens, {}),
              {"workspace has 0 bytes"});
  std::vector<std::byte> workspace(attention.workspace_bytes());
  check_error(
      attention.attend(cache, problem.kv_b_proj().row_window(0, 30), args, tokens, workspace),
      {"kv_b_proj.rows is 30", "33"});
  check_error(attention.attend(cache, problem.kv_b_proj(), args, 1, workspace), {"tokens is 1"});
  args.output.dtype = DType::bf16;
  check_error(attention.attend(cache, problem.kv_b_proj(), args, tokens, workspace),
              {"output.dtype is bf16", "f32", "absorbed"});
}

}  // namespace
}  // namespace latentkv::testing
