#include <algorithm>

#include "conformance/cache_cases.hpp"
#include "conformance/random_norm_rope.hpp"
#include "conformance/suite.hpp"
#include "latentkv/kernels/reference.hpp"

namespace latentkv::conformance {
namespace {

/// The last token of a matmul must have the same bits alone as in its batch.
Status check_matmul_invariance(ProductArgs args, const DeviceMirror& mirror,
                               const RandomArray& found, const BackendPtr& backend) {
  const std::vector<float> in_batch = found.values();
  args.input = args.input.from(args.tokens - 1);
  args.output = args.output.from(args.tokens - 1);
  args.tokens = 1;
  LATENTKV_TRY(backend->multiply(args));
  LATENTKV_TRY(mirror.fetch());
  if (found.values() == in_batch) return {};
  return detail::invalid("a token alone differs from the same token in its batch");
}

/// Draws a block size for `weights`, and returns random block scales.
std::vector<float> draw_scales(Random& random, int stored_rows, WeightView& weights) {
  weights.block_rows = random.pick({1, 7, 128});
  weights.block_cols = random.pick({5, 32, 128});
  weights.scale_row_stride = detail::ceil_div(weights.first_col + weights.cols, weights.block_cols);
  std::vector<float> scales(std::int64_t{stored_rows} * weights.scale_row_stride);
  std::generate(scales.begin(), scales.end(), [&] { return 0.5F + random.uniform(); });
  return scales;
}

Status check_matmul(Random& random, const BackendPtr& backend) {
  // The MMA kernel needs weights and inputs of the same 16-bit type, without scales.
  const bool mma_eligible = random.one_in(3);
  const DType type = mma_eligible ? random.pick({DType::f16, DType::bf16})
                                  : random.pick({DType::f32, DType::f16, DType::bf16,
                                                 DType::fp8_e4m3, DType::fp8_e4m3fnuz});
  const DTypeSampler draw_type(random);
  const int tokens = random.pick({1, 1, 2, 3, 7, 12, 29, 150});
  const int max_dim = tokens > 100 ? 70 : (tokens == 2 ? 700 : 330);
  const int rows = random.between(3, max_dim);
  const int cols = random.between(3, max_dim);
  ProductArgs args{.tokens = tokens, .heads = random.between(1, tokens == 2 ? 1 : 3)};
  args.head_row_step = rows + random.between(0, 5);
  args.transposed = random.one_in(2);
  args.batch_invariant = random.one_in(3);

  const int first_row = random.between(0, 9);
  const int first_col = random.one_in(2) ? 0 : random.between(1, 9);
  const int stored_rows = first_row + args.heads * args.head_row_step;
  RandomArray stored(random, type, stored_rows, 1, first_col + cols);
  args.weights = {stored.view().data, type,     stored.view().token_stride, rows, cols,
                  first_row,          first_col};
  std::vector<float> scales;
  if (!mma_eligible && random.one_in(2)) {
    scales = draw_scales(random, stored_rows, args.weights);
    args.weights.scales = scales.data();
  }
  std::vector<float> bias(random.one_in(2) ? args.heads * args.output_width() : 0);
  std::generate(bias.begin(), bias.end(), [&] { return random.normal(); });
  args.bias = bias;

  RandomArray input(random, mma_eligible ? type : draw_type(), tokens, args.heads,
                    args.input_width());
  RandomArray found(random, draw_type(), tokens, args.heads, args.output_width());
  RandomArray expected = found.to_f32();
  args.input = input.input();
  args.output = expected.view();
  LATENTKV_TRY(reference_backend()->multiply(args));

  DeviceMirror mirror(backend);
  LATENTKV_TRY(add_all(mirror, stored.bytes(), std::span(scales), std::span(bias), input.bytes(),
                       found.bytes()));
  args.weights.data = mirror(stored.view().data);
  if (!scales.empty()) args.weights.scales = mirror(scales.data());
  args.bias = mirror(std::span(bias));
  args.input = mirror(args.input);
  args.output = mirror(found.view());
  LATENTKV_TRY(backend->multiply(args));
  LATENTKV_TRY(mirror.fetch());
  LATENTKV_TRY(check_close(found, expected, found.bound()));
  return args.batch_invariant ? check_matmul_invariance(args, mirror, found, backend) : Status();
}

Status check_merge(Random& random, const BackendPtr& backend) {
  MergeArgs args{.tokens = random.between(1, 9), .heads = random.between(1, 5)};
  const int count = random.one_in(10) ? 100 : random.between(1, 4);
  args.width = count > 4 ? 24 : random.pick({1, 24, 128, 512, 531});
  std::vector<RandomArray> outputs;
  std::vector<RandomArray> lses;
  std::vector<AttentionState> states;
  outputs.reserve(count);
  lses.reserve(count);
  for (int index = 0; index < count; ++index) {
    const DType type = draw_activation_type(random);
    const OutputView output =
        outputs.emplace_back(random, type, args.tokens, args.heads, args.width).view();
    const OutputView lse = lses.emplace_back(random, DType::f32, args.tokens, args.heads, 1).view();
    states.push_back({output, lse});
    if (index == count - 1) continue;
    const int empty_token = random.between(0, args.tokens - 1);
    store_element(DType::f32, lse.at(empty_token), 0,
                  random.pick({-1.0F, 1.0F}) * detail::kInfinity);
    store_element(type, output.at(empty_token), 0, detail::kNan);
  }
  std::vector<float> sinks(random.one_in(2) ? args.heads : 0, 0.5F);
  args.states = states;
  args.sinks = sinks;

  RandomArray expected(random, DType::f32, args.tokens, args.heads, args.width);
  RandomArray expected_lse = lses.back();
  RandomArray found = expected;
  args.output = expected.view();
  args.lse = expected_lse.view();
  LATENTKV_TRY(reference_backend()->merge_states(args));

  DeviceMirror mirror(backend);
  LATENTKV_TRY(add_all(mirror, found.bytes(), std::span(sinks)));
  for (int index = 0; index < count; ++index) {
    LATENTKV_TRY(add_all(mirror, outputs[index].bytes(), lses[index].bytes()));
    states[index] = {mirror(states[index].output), mirror(states[index].lse)};
  }
  args.sinks = mirror(std::span(sinks));
  args.output = mirror(found.view());
  args.lse = mirror(lses.back().view());  // In place.
  LATENTKV_TRY(backend->merge_states(args));
  LATENTKV_TRY(mirror.fetch());
  LATENTKV_TRY(check_close(found, expected, kOperationTolerance));
  return check_close(lses.back(), expected_lse, kOperationTolerance);
}

Status check_transform(Random& random, const BackendPtr& backend) {
  TransformArgs args{.tokens = random.between(1, 9), .heads = random.between(1, 5)};
  args.width = random.pick({7, 64, 192, 531});
  args.scale = random.pick({1.0F, 0.3F});
  args.gate_per_head = random.one_in(2);
  const DTypeSampler draw_type(random);
  const auto draw = [&](int tokens, int width) {
    return RandomArray(random, draw_type(), tokens, args.heads, width);
  };
  RandomArray input = draw(args.tokens, args.width);
  RandomArray separate_output = draw(args.tokens, args.width);
  RandomArray gate = draw(random.one_in(2) ? args.tokens : 0, args.gate_per_head ? 1 : args.width);
  RandomNormRope norm_rope(random, draw_type, args.tokens, args.width, args.width);
  std::vector<float> token_scales(random.one_in(2) ? args.tokens : 0);
  std::generate(token_scales.begin(), token_scales.end(), [&] { return 1 + random.uniform(); });

  const auto run = [&](const BackendPtr& runner, RandomArray& output) {
    DeviceMirror mirror(runner);
    LATENTKV_TRY(add_all(mirror, input.bytes(), gate.bytes(), std::span(token_scales)));
    if (&output != &input) LATENTKV_TRY(mirror.add(output.bytes()));
    LATENTKV_TRY(norm_rope.add_to(mirror));
    args.input = mirror(input.input());
    args.output = mirror(output.view());
    args.norm = norm_rope.norm(mirror);
    args.rotation = norm_rope.rotation(mirror);
    args.token_scales = mirror(std::span(token_scales));
    args.gate = mirror(gate.input());
    LATENTKV_TRY(runner->transform_rows(args));
    return mirror.fetch();
  };
  RandomArray& found = random.one_in(2) ? input : separate_output;
  RandomArray expected = found.to_f32();
  LATENTKV_TRY(run(reference_backend(), expected));
  LATENTKV_TRY(run(backend, found));
  return check_close(found, expected, found.bound());
}

}  // namespace

Status check_operations(std::uint64_t seed, const BackendPtr& backend) {
  Random random = Random::at({static_cast<std::int64_t>(seed), 2});
  Status status = check_matmul(random, backend).with_context("multiply");
  if (status.ok()) status = check_merge(random, backend).with_context("merge_states");
  if (status.ok()) status = check_transform(random, backend).with_context("transform_rows");
  if (status.ok()) status = check_latent_write(random, backend).with_context("write_latents");
  if (status.ok())
    status = check_round_trip(random, backend).with_context("write, copy and gather");
  return status.with_context(detail::concat(backend->name(), " (seed ", seed, ")"));
}

}  // namespace latentkv::conformance
