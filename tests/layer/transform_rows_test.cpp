// Norms, RoPE, gates, the fused cache write and 16-bit matmuls, against literal expected values.
// The conformance suite checks the other back ends against the reference.
#include <array>
#include <cmath>

#include "harness.hpp"
#include "support/allocations.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

constexpr double kRoundingTolerance = 1e-6;

InputView view_of(const Floats& values, int width = 0) {
  return InputView::dense(values.data(), DType::f32, 1, width);
}

/// A RoPE table of two positions and two pairs. Position 0 is the identity. Position 1 rotates the
/// first pair by 90 degrees, and the second by the angle of a 3-4-5 triangle.
Rotation rotation(RopeLayout layout, std::span<const std::int32_t> positions) {
  static const Floats table = {1, 1, 0, 0, 0, 0.6F, 1, 0.8F};
  return {layout, view_of(table, 4), 2, positions, 4};
}

/// Transforms rows of `args.width` values in place, on each back end.
void check_transform(const Floats& values, TransformArgs args, const Floats& expected) {
  for (const BackendPtr& backend : all_backends()) {
    Floats found = values;
    args.tokens = static_cast<int>(found.size()) / args.heads / args.width;
    args.output = OutputView::dense(found.data(), DType::f32, args.heads, args.width);
    args.input = args.output;
    must(backend->transform_rows(args));
    CAPTURE(backend->name(), found, expected);
    CHECK(relative_error(found, expected) < kRoundingTolerance);
  }
}

TEST_CASE("transform_rows normalises a row") {
  const Floats weight = {1, 2, 3, 4};
  const Floats bias = {10, 20, 30, 40};
  // The mean square is 9, or 16 with epsilon added.
  check_transform({1, -3, 5, 1}, {.width = 4, .norm = {NormKind::rms, view_of(weight), {}, 7}},
                  {0.25F, -1.5F, 3.75F, 1});
  // The mean is 5 and the variance 4.
  check_transform({3, 7, 7, 3},
                  {.width = 4, .norm = {NormKind::layer, view_of(weight), view_of(bias)}},
                  {9, 22, 33, 36});
}

TEST_CASE("transform_rows rotates the columns of each layout by each token's row of the table") {
  const std::array<std::int32_t, 2> positions = {1, 0};
  const Floats values = {9, 1, 2, 5, 10, 8, 9, 1, 2, 5, 10, 8};
  TransformArgs args{.width = 6, .rotation = rotation(RopeLayout::interleaved, positions)};
  args.rotation.first_column = 1;
  check_transform(values, args, {9, -2, 1, -5, 10, 8, 9, 1, 2, 5, 10, 8});
  args.rotation.layout = RopeLayout::half_split;
  check_transform(values, args, {9, -5, -6.8F, 1, 7.6F, 8, 9, 1, 2, 5, 10, 8});
  args.rotation.positions = {};
  check_transform(values, args, {9, 1, 2, 5, 10, 8, 9, -5, -6.8F, 1, 7.6F, 8});
}

TEST_CASE("transform_rows scales and gates") {
  const Floats token_scales = {1, 3};
  check_transform({1, 2, 3, 4}, {.width = 2, .scale = 2, .token_scales = token_scales},
                  {2, 4, 18, 24});
  const Floats logits = {0, std::log(3.0F), -std::log(3.0F), 0};
  check_transform({4, 4, 8, 8}, {.width = 2, .gate = view_of(logits, 2)}, {2, 3, 2, 4});
  const InputView per_head = InputView::dense(logits.data(), DType::f32, 2, 1);
  check_transform({4, 4, 8, 8}, {.heads = 2, .width = 2, .gate = per_head, .gate_per_head = true},
                  {2, 2, 6, 6});
}

TEST_CASE("write_latents normalises the latent, rotates the rope key and skips slot -1") {
  const AttentionShape shape = must(AttentionShape::absorbed(1, 4, 4, 1));
  const RowLayout layout = must(RowLayout::create(shape, CacheFormat::bf16));
  std::vector<std::uint16_t> memory(16);
  const CacheView cache =
      must(CacheView::packed(layout, std::as_writable_bytes(std::span(memory)), 1));
  const Floats projected = {7, 7, 7, 7, 7, 7, 7, 7, 1, -3, 5, 1, 1, 2, 5, 10};
  const Floats weight = {1, 2, 3, 4};
  std::array<std::int32_t, 2> positions = {999, 1};
  const std::array<std::int64_t, 2> slots = {-1, 1};
  const LatentRows rows{.latent = view_of(projected, 8),
                        .rope = view_of(projected, 8).from(0, 0, 4),
                        .norm = {NormKind::rms, view_of(weight), {}, 7},
                        .rotation = rotation(RopeLayout::interleaved, positions),
                        .scale = 2};
  const BackendPtr backend = GENERATE(false, true) ? cpu() : reference_backend();

  positions[1] = 2;
  check_error(backend->write_latents(cache, slots, rows), {"positions[1] is 2", "0 to 1"});
  CHECK(memory == std::vector<std::uint16_t>(16));

  positions[1] = 1;
  const std::int64_t before = allocation_count();
  const Status status = backend->write_latents(cache, slots, rows);
  const std::int64_t allocated = allocation_count() - before;
  must(status);
  CHECK(allocated == 0);
  // 0.5, -3, 7.5, 2 and -2, 1, -5, 10.
  CHECK(memory == std::vector<std::uint16_t>{0, 0, 0, 0, 0, 0, 0, 0, 0x3F00, 0xC040, 0x40F0, 0x4000,
                                             0xC000, 0x3F80, 0xC0A0, 0x4120});

  const RowLayout grouped =
      must(RowLayout::create(must(AttentionShape::grouped(1, 1, 4, 4, 1)), CacheFormat::bf16));
  check_error(backend->write_latents(
                  must(CacheView::packed(grouped, std::as_writable_bytes(std::span(memory)), 1)),
                  slots, rows),
              {"expected a latent cache"});
}

TEST_CASE("transform_rows names a bad argument and writes nothing") {
  Floats values = {1, 2, 3, 4, 5, 6, 7, 8};
  const Floats before = values;
  const std::array<std::int32_t, 3> positions = {1, 1, -1};
  const OutputView view = OutputView::dense(values.data(), DType::f32, 1, 4);
  const auto check_refused = [&](std::string_view words, const auto& corrupt) {
    TransformArgs args{view, view, 2, 1, 4};
    args.rotation = rotation(RopeLayout::half_split, positions);
    corrupt(args);
    check_error(cpu()->transform_rows(args), {words});
    CHECK(values == before);
  };
  using Args = TransformArgs;
  check_refused("positions[1] is -1",
                [&](Args& args) { args.rotation.positions = std::span(positions).last(2); });
  check_refused("positions has 1",
                [&](Args& args) { args.rotation.positions = std::span(positions).first(1); });
  check_refused("rotation.width is 3", [](Args& args) { args.rotation.width = 3; });
  check_refused("first_column is 1", [](Args& args) { args.rotation.first_column = 1; });
  check_refused("table_rows is 0", [](Args& args) { args.rotation.table_rows = 0; });
  check_refused("token_stride is 0", [](Args& args) { args.rotation.cos_sin.token_stride = 0; });
  check_refused("layout is none", [](Args& args) { args.rotation.layout = RopeLayout::none; });
  check_refused("norm.weight.data is null", [](Args& args) { args.norm.kind = NormKind::rms; });
  check_refused("norm.kind is none", [](Args& args) { args.norm.weight = args.input; });
  check_refused("token_scales has 1", [&](Args& args) { args.token_scales = {before.data(), 1}; });
}

TEST_CASE("multiply reads and writes 16-bit activations") {
  const Floats weights = {1, 2, 3, 4, 5, 6};
  const Floats bias = {0.5F, -1};
  const std::array<std::uint16_t, 3> input = {0x3C00, 0x4000, 0xBC00};  // 1, 2 and -1 in f16.
  for (const BackendPtr& backend : all_backends()) {
    std::array<std::uint16_t, 2> output{};
    must(backend->multiply({.weights = WeightView::dense(weights.data(), DType::f32, 2, 3),
                            .input = {input.data(), DType::f16},
                            .output = {output.data(), DType::bf16},
                            .tokens = 1,
                            .bias = bias}));
    CHECK(output == std::array<std::uint16_t, 2>{0x4020, 0x40E0});  // 2.5 and 7 in bf16.
  }
}

}  // namespace
}  // namespace latentkv::testing
