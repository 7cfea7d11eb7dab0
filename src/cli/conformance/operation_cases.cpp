#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "conformance/random.hpp"
#include "conformance/suite.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::conformance {
namespace {

constexpr double kF32Bound = 1e-5;

/// An array [tokens, heads, width] with NaN in the gap after each row.
class Array {
 public:
  Array(Random& random, DType type, int tokens, int heads, int width)
      : type_(type),
        heads_(heads),
        width_(width),
        stride_(width + random.between(0, 3)),
        rows_(std::int64_t{tokens} * heads),
        bytes_(rows_ * stride_ * dtype_bytes(type),
               type == DType::fp8_e4m3fnuz ? std::byte{0x80} : std::byte{0xFF}) {
    for (std::int64_t index = 0; index < rows_ * stride_; ++index) {
      if (index % stride_ < width_) store_element(type, bytes_.data(), index, random.normal());
    }
  }

  OutputView view() { return OutputView::dense(bytes_.data(), type_, heads_, stride_); }

  /// The elements, and for each gap whether it is still NaN.
  std::vector<float> values() const {
    std::vector<float> values;
    for (std::int64_t index = 0; index < rows_ * stride_; ++index) {
      const float value = load_element(type_, bytes_.data(), index);
      const float overwritten = std::isnan(value) ? 0.0F : detail::kInfinity;
      values.push_back(index % stride_ < width_ ? value : overwritten);
    }
    return values;
  }

 private:
  DType type_;
  int heads_;
  int width_;
  int stride_;
  std::int64_t rows_;
  std::vector<std::byte> bytes_;
};

Status check_close(const Array& found, const Array& expected, double bound) {
  const double error = relative_error(found.values(), expected.values());
  if (error <= bound) return {};
  return detail::invalid("the error is ", error, ", expected at most ", bound);
}

/// A product's last token, computed alone, must have the bits it has in the batch.
Status check_product_invariance(ProductArgs args, Array& found, const BackendPtr& backend) {
  const Array in_batch = found;
  args.input = args.input.from(args.tokens - 1);
  args.output = found.view().from(args.tokens - 1);
  args.tokens = 1;
  LATENTKV_TRY(backend->multiply(args));
  return check_close(found, in_batch, 0).with_context("one token alone");
}

Status check_product(Random& random, const BackendPtr& backend) {
  const DType type =
      random.pick({DType::f32, DType::f16, DType::bf16, DType::fp8_e4m3, DType::fp8_e4m3fnuz});
  const int tokens = random.pick({1, 1, 2, 3, 7, 12, 29, 150});
  const int largest = tokens > 100 ? 70 : 330;
  const int rows = random.between(3, largest);
  const int cols = random.between(3, largest);
  ProductArgs args{.tokens = tokens, .heads = random.between(1, 3)};
  args.head_row_step = rows + random.between(0, 5);
  args.transposed = random.one_in(2);
  args.batch_invariant = random.one_in(3);

  const int first_row = random.between(0, 9);
  const int first_col = random.between(0, 9);
  const int stored_rows = first_row + args.heads * args.head_row_step;
  Array stored(random, type, stored_rows, 1, first_col + cols);
  args.weights = {stored.view().data, type,     stored.view().token_stride, rows, cols,
                  first_row,          first_col};
  std::vector<float> scales;
  if (random.one_in(2)) {
    args.weights.block_rows = random.pick({1, 7, 128});
    args.weights.block_cols = random.pick({5, 32, 128});
    args.weights.scale_row_stride = detail::ceil_div(first_col + cols, args.weights.block_cols);
    scales.resize(std::int64_t{stored_rows} * args.weights.scale_row_stride);
    std::generate(scales.begin(), scales.end(), [&] { return 0.5F + random.uniform(); });
    args.weights.scales = scales.data();
  }
  std::vector<float> bias(random.one_in(2) ? args.heads * args.output_width() : 0);
  std::generate(bias.begin(), bias.end(), [&] { return random.normal(); });
  args.bias = bias;

  Array input(random, DType::f32, tokens, args.heads, args.input_width());
  Array expected(random, DType::f32, tokens, args.heads, args.output_width());
  Array found = expected;
  args.input = input.view().input();
  args.output = expected.view();
  LATENTKV_TRY(reference_backend()->multiply(args));
  args.output = found.view();
  LATENTKV_TRY(backend->multiply(args));
  LATENTKV_TRY(check_close(found, expected, kF32Bound));
  return args.batch_invariant ? check_product_invariance(args, found, backend) : Status();
}

Status check_merge(Random& random, const BackendPtr& backend) {
  MergeArgs args{.tokens = random.between(1, 9), .heads = random.between(1, 5)};
  args.width = random.pick({1, 24, 128, 512, 531});
  const int count = random.between(1, 4);
  std::vector<Array> outputs;
  std::vector<Array> lses;
  std::vector<AttentionState> states;
  outputs.reserve(count);
  lses.reserve(count);
  for (int index = 0; index < count; ++index) {
    const DType type = random.pick({DType::f32, DType::f16, DType::bf16});
    const OutputView output =
        outputs.emplace_back(random, type, args.tokens, args.heads, args.width).view();
    const OutputView lse = lses.emplace_back(random, DType::f32, args.tokens, args.heads, 1).view();
    states.push_back({output.input(), lse.input()});
    if (index == 0) continue;
    const int empty_token = random.between(0, args.tokens - 1);
    store_element(DType::f32, lse.at(empty_token), 0, -detail::kInfinity);
    store_element(type, output.at(empty_token), 0, detail::kNan);
  }
  std::vector<float> sinks(random.one_in(2) ? args.heads : 0, 0.5F);
  args.states = states;
  args.sinks = sinks;

  Array expected(random, DType::f32, args.tokens, args.heads, args.width);
  Array expected_lse = lses.front();
  Array found = expected;
  args.output = expected.view();
  args.lse = expected_lse.view();
  LATENTKV_TRY(reference_backend()->merge_states(args));
  args.output = found.view();
  args.lse = lses.front().view();  // In place.
  LATENTKV_TRY(backend->merge_states(args));
  LATENTKV_TRY(check_close(found, expected, kF32Bound));
  return check_close(lses.front(), expected_lse, kF32Bound);
}

/// Writes, copies and gathers some tokens, and returns them.
Result<std::vector<float>> round_trip(Random random, const ProblemSpec& spec,
                                      const BackendPtr& backend) {
  constexpr int kSlots = 12;
  LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(spec.shape, spec.format));
  std::vector<std::byte> memory(layout.row_bytes() * kSlots, std::byte{0xFF});
  LATENTKV_ASSIGN(CacheView cache, CacheView::packed(layout, memory, 3));
  cache.fp8_scale = 0.3F;
  const std::vector<std::int64_t> written = {7, -1, 0, 4};
  const std::vector<std::int64_t> copied = {11, 2, -1, 5};
  const std::vector<std::int64_t> read = {5, 0, -1, 11};

  const auto draw = [&](int heads, int width) {
    const DType type = random.pick({DType::f32, DType::f16, DType::bf16});
    return Array(random, type, static_cast<int>(written.size()), heads, width);
  };
  Array key = draw(layout.num_kv_heads(), layout.key_dim());
  Array rope = draw(1, layout.rope_dim());
  Array value = draw(layout.num_kv_heads(), layout.value_dim());
  LATENTKV_TRY(backend->write_cache(
      cache, written, {key.view().input(), rope.view().input(), value.view().input()}));
  LATENTKV_TRY(backend->copy_cache(cache, written, cache, copied));
  LATENTKV_TRY(backend->gather_cache(cache, read, {key.view(), rope.view(), value.view()}));
  std::vector<float> values;
  for (const Array* part : {&key, &rope, &value}) {
    const std::vector<float> part_values = part->values();
    values.insert(values.end(), part_values.begin(), part_values.end());
  }
  return values;
}

Status check_cache(Random& random, const BackendPtr& backend) {
  const ProblemSpec spec = draw_attention_case(random.bits());
  LATENTKV_ASSIGN(const auto expected, round_trip(random, spec, reference_backend()));
  LATENTKV_ASSIGN(const auto found, round_trip(random, spec, backend));
  if (found == expected) return {};
  return detail::invalid("values differ from the reference's in format ", to_string(spec.format));
}

}  // namespace

Status check_operations(std::uint64_t seed, const BackendPtr& backend) {
  Random random = Random::at({static_cast<std::int64_t>(seed), 2});
  Status status = check_product(random, backend).with_context("multiply");
  if (status.ok()) status = check_merge(random, backend).with_context("merge_states");
  if (status.ok()) status = check_cache(random, backend).with_context("write, copy and gather");
  return status.with_context(detail::concat(backend->name(), " (seed ", seed, ")"));
}

}  // namespace latentkv::conformance
