// Memory, cache access, state merges, matmuls and row transforms through the C interface.
#include <array>
#include <stdexcept>

#include "c_api/harness.hpp"
#include "latentkv/kernels/reference.hpp"
#include "support/allocations.hpp"

namespace latentkv::testing {
namespace {

InputView cpp_input(const std::vector<float>& values, int heads, int width) {
  return InputView::dense(values.data(), DType::f32, heads, width);
}

OutputView cpp_output(std::vector<float>& values, int heads, int width) {
  return OutputView::dense(values.data(), DType::f32, heads, width);
}

TEST_CASE("C: a buffer is zeroed and aligned, and outlives its back end's handle") {
  auto backend = c_cpu_backend();
  latentkv_buffer* created = nullptr;
  ok(latentkv_buffer_create(backend.get(), 6, &created));
  const Handle<latentkv_buffer> buffer(created, latentkv_buffer_destroy);
  char* const data = static_cast<char*>(latentkv_buffer_data(created));
  CHECK(reinterpret_cast<std::uintptr_t>(data) % 64 == 0);

  std::string text = "??????";
  ok(latentkv_upload(backend.get(), "abc", data + 1, 3, nullptr));
  ok(latentkv_download(backend.get(), data, text.data(), 5, nullptr));
  CHECK(text == std::string("\0abc\0?", 6));
  refused(latentkv_upload(backend.get(), nullptr, data, 3, nullptr), "host is null");
  refused(latentkv_download(backend.get(), nullptr, data, 3, nullptr), "source is null");
  refused(latentkv_buffer_create(backend.get(), SIZE_MAX, &created), "could not allocate",
          LATENTKV_ERROR_OUT_OF_MEMORY);
  backend.reset();
  CHECK(data[1] == 'a');
}

TEST_CASE("C: the row sizes of FlashMLA's FP8 cache, and of a grouped one") {
  auto sizes = sized<latentkv_row_sizes>();
  const auto mla = sized<latentkv_shape>({0, LATENTKV_SHAPE_ABSORBED, 128, 0, 512, 64, 0, 0.1});
  ok(latentkv_shape_get_row_sizes(&mla, LATENTKV_CACHE_FP8_BLOCK, &sizes));
  CHECK(std::vector{sizes.key_bytes, sizes.rope_bytes, sizes.value_bytes, sizes.row_bytes} ==
        std::vector<std::int64_t>{528, 128, 0, 656});
  const auto gqa = sized<latentkv_shape>({0, LATENTKV_SHAPE_GROUPED, 32, 8, 128, 0, 64, 0.1});
  ok(latentkv_shape_get_row_sizes(&gqa, LATENTKV_CACHE_F16, &sizes));
  CHECK(std::vector{sizes.key_bytes, sizes.rope_bytes, sizes.value_bytes, sizes.row_bytes} ==
        std::vector<std::int64_t>{256, 0, 128, 3072});
  refused(latentkv_shape_get_row_sizes(&gqa, LATENTKV_CACHE_FP8_BLOCK, &sizes), "MLA",
          LATENTKV_ERROR_UNSUPPORTED);
}

TEST_CASE("C: rows are written, copied and gathered in the engine's own planes") {
  const auto backend = c_cpu_backend();
  const auto shape = sized<latentkv_shape>({0, LATENTKV_SHAPE_EXPANDED, 1, 0, 2, 1, 1, 1});
  std::vector<float> keys(8);
  std::vector<float> ropes(4);
  std::vector<float> values(4);
  auto cache = sized<latentkv_cache_view>();
  ok(latentkv_cache_view_planar(&shape, LATENTKV_CACHE_F32, 2, keys.data(), 32, ropes.data(), 16,
                                values.data(), 16, &cache));
  CHECK(cache.num_pages == 2);

  const std::vector<float> rows = {1, 2, 3, 4, 5, 6, 7, 8};
  const std::array<std::int64_t, 2> slots = {3, -1};
  auto write = sized<latentkv_write_args>({.tokens = 2,
                                           .slots = slots.data(),
                                           .key = {rows.data(), 4},
                                           .rope = {rows.data() + 2, 4},
                                           .value = {rows.data() + 3, 4}});
  ok(latentkv_write_cache(backend.get(), &cache, &write, nullptr));
  const std::int64_t target = 1;
  ok(latentkv_copy_cache(backend.get(), &cache, slots.data(), &cache, &target, 1, nullptr));
  CHECK(keys == std::vector<float>{0, 0, 1, 2, 0, 0, 1, 2});
  CHECK(ropes == std::vector<float>{0, 3, 0, 3});
  CHECK(values == std::vector<float>{0, 4, 0, 4});

  std::vector<float> found(8, -1);
  const auto gather = sized<latentkv_gather_args>({.tokens = 2,
                                                   .slots = slots.data(),
                                                   .key = {found.data(), 4},
                                                   .rope = {found.data() + 2, 4},
                                                   .value = {found.data() + 3, 4}});
  ok(latentkv_gather_cache(backend.get(), &cache, &gather, nullptr));
  CHECK(found == std::vector<float>{1, 2, 3, 4, 0, 0, 0, 0});

  write.slots = nullptr;
  refused(latentkv_write_cache(backend.get(), &cache, &write, nullptr), "slots is null");
  refused(latentkv_copy_cache(backend.get(), &cache, &target, &cache, &target, SIZE_MAX, nullptr),
          "more than memory holds");
  refused(latentkv_cache_view_packed(&shape, LATENTKV_CACHE_F32, 2, nullptr, 32, &cache),
          "memory is null");
}

TEST_CASE("C: FP8 scales and 16-bit types") {
  const auto shape = sized<latentkv_shape>({0, LATENTKV_SHAPE_GROUPED, 1, 1, 1, 0, 1, 1});
  std::array<std::uint8_t, 2> codes{};
  auto cache = sized<latentkv_cache_view>();
  ok(latentkv_cache_view_packed(&shape, LATENTKV_CACHE_FP8, 1, codes.data(), 2, &cache));
  cache.fp8_scale = 0;  // Stands for 1.
  cache.fp8_value_scale = 0.5F;
  const std::uint16_t f16_one = 0x3C00;
  const std::uint16_t bf16_one = 0x3F80;
  const std::int64_t slot = 0;
  const auto write = sized<latentkv_write_args>(
      {.tokens = 1,
       .slots = &slot,
       .key = latentkv_dense_input(&f16_one, LATENTKV_DTYPE_F16, 1, 1),
       .value = latentkv_dense_input(&bf16_one, LATENTKV_DTYPE_BF16, 1, 1)});
  ok(latentkv_write_cache(c_cpu_backend().get(), &cache, &write, nullptr));
  CHECK(codes == std::array<std::uint8_t, 2>{0x38, 0x40});  // E4M3FN's 1 and 2.
}

TEST_CASE("C: merging few states and many") {
  constexpr int kFewTokens = 2;
  constexpr int kFewHeads = 3;
  constexpr int kWidth = 5;
  const int count = GENERATE(2, 64, 65);
  std::vector<std::vector<float>> outputs;
  std::vector<std::vector<float>> lses;
  std::vector<latentkv_attention_state> c_states;
  std::vector<AttentionState> states;
  for (int state = 0; state < count; ++state) {
    const auto& output = outputs.emplace_back(draw_values(30, state));
    const auto& lse = lses.emplace_back(draw_values(6, 100 + state));
    c_states.push_back({c_input(output, kFewHeads, kWidth), c_input(lse, kFewHeads, 1)});
    states.push_back({cpp_input(output, kFewHeads, kWidth), cpp_input(lse, kFewHeads, 1)});
  }
  const std::vector<float> sinks = {2, -1, 4};
  std::vector<float> expected(30);
  std::vector<float> expected_lse(6);
  must(reference_backend()->merge_states({states, cpp_output(expected, kFewHeads, kWidth),
                                          cpp_output(expected_lse, kFewHeads, 1), sinks, kFewTokens,
                                          kFewHeads, kWidth}));

  const auto backend = c_cpu_backend();
  auto args = sized<latentkv_merge_args>({.states = c_states.data(),
                                          .num_states = count,
                                          .tokens = kFewTokens,
                                          .heads = kFewHeads,
                                          .width = kWidth,
                                          .output = c_output(outputs[0], kFewHeads, kWidth),
                                          .lse = c_output(lses[0], kFewHeads, 1),
                                          .sinks = sinks.data()});
  const std::int64_t before = allocation_count();
  const latentkv_status status = latentkv_merge_states(backend.get(), &args, nullptr);
  const bool allocated = allocation_count() > before;
  ok(status);
  CHECK(allocated == (count > 64));
  CHECK(relative_error(outputs[0], expected) <= kExactTolerance);
  CHECK(relative_error(lses[0], expected_lse) <= kExactTolerance);

  c_states[1].lse.dtype = -1;
  refused(latentkv_merge_states(backend.get(), &args, nullptr), "states[1]: lse: dtype is -1");
  args.states = nullptr;
  refused(latentkv_merge_states(backend.get(), &args, nullptr), "states is null");
}

TEST_CASE("C: matmuls with submatrices of block-scaled weights") {
  const bool transposed = GENERATE(false, true);
  const int inputs = transposed ? 3 : 5;
  const int outputs = transposed ? 5 : 3;
  const std::vector<float> stored = draw_values(80, 1);  // [10, 8]
  const std::vector<float> scales = draw_values(15, 2);  // [5, 3], in blocks of 2 x 4
  const std::vector<float> input = draw_values(40, 3);
  const std::vector<float> bias = draw_values(std::size_t{2} * outputs, 4);
  std::vector<float> expected(std::size_t{8} * outputs);
  std::vector<float> found(expected.size());
  must(reference_backend()->multiply(
      {.weights = {stored.data(), DType::f32, 8, 3, 5, 1, 2, scales.data(), 3, 2, 4},
       .input = cpp_input(input, 2, inputs),
       .output = cpp_output(expected, 2, outputs),
       .tokens = 4,
       .heads = 2,
       .head_row_step = 6,
       .transposed = transposed,
       .bias = bias}));

  const auto weights = sized<latentkv_weight_view>({.data = stored.data(),
                                                    .row_stride = 8,
                                                    .rows = 3,
                                                    .cols = 5,
                                                    .first_row = 1,
                                                    .first_col = 2,
                                                    .block_rows = 2,
                                                    .block_cols = 4,
                                                    .scale_row_stride = 3,
                                                    .scales = scales.data()});
  auto args = sized<latentkv_product_args>({.weights = &weights,
                                            .input = c_input(input, 2, inputs),
                                            .output = c_output(found, 2, outputs),
                                            .bias = bias.data(),
                                            .tokens = 4,
                                            .heads = 2,
                                            .head_row_step = 6,
                                            .transposed = transposed});
  const auto backend = c_cpu_backend();
  ok(latentkv_multiply(backend.get(), &args, nullptr));
  CHECK(relative_error(found, expected) <= kExactTolerance);
  args.heads = -2;
  refused(latentkv_multiply(backend.get(), &args, nullptr), "heads is -2");
  args.weights = nullptr;
  refused(latentkv_multiply(backend.get(), &args, nullptr), "weights is null");
}

/// Multiplies ones by ones, in a matrix large enough to be shared among workers.
latentkv_status multiply_ones(const latentkv_backend* backend, std::vector<float>& output) {
  constexpr int kSide = 512;
  const std::vector<float> ones(std::size_t{kSide} * kSide, 1);
  output.resize(kSide);
  const auto weights = sized<latentkv_weight_view>(
      {.data = ones.data(), .row_stride = kSide, .rows = kSide, .cols = kSide});
  const auto args = sized<latentkv_product_args>(
      {.weights = &weights, .input = {ones.data()}, .output = {output.data()}, .tokens = 1});
  return latentkv_multiply(backend, &args, nullptr);
}

TEST_CASE("C: the engine's executor runs the work") {
  int tasks = 0;
  const latentkv_executor run_serially = [](void* pool, int count, latentkv_task task,
                                            const void* context) {
    for (int worker = 0; worker < count; ++worker) {
      ++*static_cast<int*>(pool);
      task(context, worker);
    }
  };
  const auto options = sized<latentkv_cpu_options>(
      {.threads = 3, .executor = run_serially, .pool = &tasks, .instruction_set = "portable"});
  const auto backend = c_cpu_backend(&options);
  auto info = sized<latentkv_backend_info>();
  ok(latentkv_backend_get_info(backend.get(), &info));
  CHECK(std::string(info.name) == "cpu-portable");
  CHECK(info.threads == 3);
  CHECK(info.is_device == 0);

  std::vector<float> output;
  ok(multiply_ones(backend.get(), output));
  CHECK(tasks == 3);
  CHECK(output == std::vector<float>(512, 512));
}

TEST_CASE("C: what an executor throws becomes a status") {
  const latentkv_executor broken = [](void* pool, int, latentkv_task, const void*) {
    if (pool != nullptr) throw 1;
    throw std::runtime_error("the pool is shut down");
  };
  int anything = 0;
  for (void* pool : {static_cast<void*>(&anything), static_cast<void*>(nullptr)}) {
    const auto options =
        sized<latentkv_cpu_options>({.threads = 2, .executor = broken, .pool = pool});
    std::vector<float> output;
    refused(multiply_ones(c_cpu_backend(&options).get(), output),
            pool != nullptr ? "unknown type" : "the pool is shut down", LATENTKV_ERROR_INTERNAL);
  }
}

TEST_CASE("C: a row transform with a norm, RoPE, scales and a gate") {
  const bool per_head = GENERATE(false, true);
  const std::vector<float> input = draw_values(48, 1);  // [3, 2, 8]
  const std::vector<float> weight = draw_values(8, 2);
  const std::vector<float> bias = draw_values(8, 3);
  const std::vector<float> table = draw_values(20, 4);  // [5, 4]
  const std::vector<float> gate = draw_values(48, 5);
  const std::vector<float> token_scales = {2, 3, 5};
  const std::array<std::int32_t, 3> positions = {4, 0, 2};
  std::vector<float> expected(48);
  std::vector<float> found(48);
  must(reference_backend()->transform_rows(
      {.input = cpp_input(input, 2, 8),
       .output = cpp_output(expected, 2, 8),
       .tokens = 3,
       .heads = 2,
       .width = 8,
       .norm = {NormKind::layer, {weight.data()}, {bias.data()}, 0.1F},
       .rotation = {RopeLayout::half_split, cpp_input(table, 1, 4), 5, positions, 4, 3},
       .scale = 0.7F,
       .token_scales = token_scales,
       .gate = cpp_input(gate, 2, 8),
       .gate_per_head = per_head}));

  const auto norm = sized<latentkv_row_norm>({.kind = LATENTKV_NORM_LAYER,
                                              .epsilon = 0.1F,
                                              .weight = {weight.data()},
                                              .bias = {bias.data()}});
  const auto rotation = sized<latentkv_rotation>({.layout = LATENTKV_ROPE_HALF_SPLIT,
                                                  .width = 4,
                                                  .first_column = 3,
                                                  .table_rows = 5,
                                                  .cos_sin = c_input(table, 1, 4),
                                                  .positions = positions.data()});
  const auto args = sized<latentkv_transform_args>({.input = c_input(input, 2, 8),
                                                    .output = c_output(found, 2, 8),
                                                    .tokens = 3,
                                                    .heads = 2,
                                                    .width = 8,
                                                    .scale = 0.7F,
                                                    .norm = &norm,
                                                    .rotation = &rotation,
                                                    .token_scales = token_scales.data(),
                                                    .gate = c_input(gate, 2, 8),
                                                    .gate_per_head = per_head});
  ok(latentkv_transform_rows(c_cpu_backend().get(), &args, nullptr));
  CHECK(relative_error(found, expected) <= kExactTolerance);
}

TEST_CASE("C: a latent is normalised and its rope key rotated as they are written to the cache") {
  const auto shape = sized<latentkv_shape>({0, LATENTKV_SHAPE_ABSORBED, 1, 0, 2, 2, 0, 1});
  std::vector<float> memory(8);
  auto cache = sized<latentkv_cache_view>();
  ok(latentkv_cache_view_packed(&shape, LATENTKV_CACHE_F32, 1, memory.data(), 32, &cache));
  const std::vector<float> row = {1, 7, 3, 4};  // The latent's RMS is 5.
  const std::vector<float> weight = {10, 5};
  const std::vector<float> quarter_turn = {0, 1};
  const std::int64_t slot = 1;
  const auto norm =
      sized<latentkv_row_norm>({.kind = LATENTKV_NORM_RMS, .weight = {weight.data()}});
  const auto rotation =
      sized<latentkv_rotation>({.width = 2, .table_rows = 1, .cos_sin = {quarter_turn.data()}});
  auto args = sized<latentkv_latent_args>(
      {.tokens = 1, .slots = &slot, .latent = {row.data()}, .rope = {row.data() + 2}});
  const auto backend = c_cpu_backend();
  ok(latentkv_write_latents(backend.get(), &cache, &args, nullptr));
  CHECK(memory == std::vector<float>{0, 0, 0, 0, 1, 7, 3, 4});

  args.norm = &norm;
  args.rotation = &rotation;
  args.scale = 2;
  ok(latentkv_write_latents(backend.get(), &cache, &args, nullptr));
  CHECK(relative_error(memory, std::vector<float>{0, 0, 0, 0, 4, 14, -4, 3}) <= kExactTolerance);
}

}  // namespace
}  // namespace latentkv::testing
