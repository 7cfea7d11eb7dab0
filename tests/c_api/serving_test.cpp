// Checkpoints, layers and paged caches through the C interface.
#include <array>
#include <numeric>

#include "c_api/harness.hpp"
#include "io/files.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/layer/linear.hpp"
#include "support/allocations.hpp"

namespace latentkv::testing {
namespace {

using Floats = std::vector<float>;

constexpr int kHidden = 24;
constexpr double kTransformersTolerance = 1e-4;

/// Takes ownership of what `create` makes.
template <class T, class Create>
Handle<T> made(void (*destroy)(T*), const Create& create) {
  T* handle = nullptr;
  ok(create(&handle));
  return {handle, destroy};
}

/// The first module of one of the checkpoints, with its recorded input and output.
struct Served {
  explicit Served(std::string_view name, int page_size = 4)
      : folder(fixture(detail::concat("checkpoints/", name))) {
    const auto config = made(latentkv_config_destroy, [&](auto** out) {
      return latentkv_config_load(folder.c_str(), nullptr, 0, out);
    });
    const auto checkpoint = made(latentkv_checkpoint_destroy, [&](auto** out) {
      return latentkv_checkpoint_open(folder.c_str(), out);
    });
    const auto weights = made(latentkv_weights_destroy, [&](auto** out) {
      return latentkv_weights_create(config.get(), 0, checkpoint.get(), nullptr, out);
    });
    const auto plan = sized<latentkv_plan_options>(
        {.cache_format = LATENTKV_CACHE_F32, .max_query_tokens = 64, .max_kv_length = 64});
    // A CPU ignores the activations' type.
    const auto options =
        sized<latentkv_layer_options>({.plan = &plan, .activation_type = LATENTKV_DTYPE_BF16});
    layer = made(latentkv_layer_destroy, [&](auto** out) {
      return latentkv_layer_create(backend.get(), weights.get(), &options, out);
    });
    ok(latentkv_step_schedule_add(schedule.get(), layer.get()));
    const auto sizes = sized<latentkv_cache_options>({.max_tokens = 256,
                                                      .cache_format = LATENTKV_CACHE_F32,
                                                      .page_size = page_size,
                                                      .trim_windows = 1});
    cache = made(latentkv_paged_cache_destroy, [&](auto** out) {
      return latentkv_paged_cache_create(backend.get(), config.get(), &sizes, out);
    });
    auto info = sized<latentkv_layer_info>();
    ok(latentkv_layer_get_info(layer.get(), &info));
    workspace.resize(info.workspace_bytes);
  }

  Floats recorded(std::string_view name, int first, int end) const {
    const Checkpoint file = must(Checkpoint::open(folder + "/expected.safetensors"));
    const Floats all = must(load_floats(file, name, must(file.stored(name)).shape));
    return {all.begin() + std::ptrdiff_t{first} * kHidden,
            all.begin() + std::ptrdiff_t{end} * kHidden};
  }

  int length(latentkv_sequence_id id) const {
    std::int32_t tokens = -1;
    ok(latentkv_paged_cache_get_length(cache.get(), id, &tokens));
    return tokens;
  }

  /// Runs the recorded tokens up to `end`, and compares them with transformers'.
  void check_up_to(latentkv_sequence_id id, int end, const std::uint64_t* drafts = nullptr) {
    const int first = length(id);
    const std::int32_t tokens = end - first;
    Floats states = recorded("attn_input", first, end);
    ok(latentkv_paged_cache_begin_step(cache.get(), &id, &tokens, 1, drafts, nullptr));
    auto args = sized<latentkv_layer_args>();
    ok(latentkv_paged_cache_get_step(cache.get(), 0, &args));
    args.input = c_input(states, 1, kHidden);
    args.output = c_output(states, 1, kHidden);
    args.schedule = schedule.get();
    CHECK(args.batch->max_total_kv_length == end);
    ok(latentkv_layer_validate(layer.get(), &args));
    const std::int64_t allocations = allocation_count();
    const latentkv_status status =
        latentkv_layer_forward(layer.get(), &args, workspace.data(), workspace.size(), nullptr);
    const std::int64_t allocated = allocation_count() - allocations;
    ok(status);
    CHECK(allocated == 0);
    CHECK(relative_error(states, recorded("attn_output", first, end)) < kTransformersTolerance);
  }

  std::string folder;
  Handle<latentkv_backend> backend = c_cpu_backend();
  Handle<latentkv_layer> layer = {nullptr, latentkv_layer_destroy};
  Handle<latentkv_paged_cache> cache = {nullptr, latentkv_paged_cache_destroy};
  Handle<latentkv_step_schedule> schedule =
      made(latentkv_step_schedule_destroy, latentkv_step_schedule_create);
  std::vector<std::byte> workspace;
};

TEST_CASE("C: a layer refuses a schedule that it has not been added to, or one without a step") {
  Served served("gqa_window_head_dim_zero");
  const Served other("gqa_window_head_dim_zero");
  latentkv_sequence_id id = -1;
  ok(latentkv_paged_cache_add_sequence(served.cache.get(), nullptr, 0, 0, &id));
  ok(latentkv_step_schedule_reset(served.schedule.get()));
  served.check_up_to(id, 2);
  Floats states = served.recorded("attn_input", 0, 2);
  auto args = sized<latentkv_layer_args>();
  ok(latentkv_paged_cache_get_step(served.cache.get(), 0, &args));
  args.input = c_input(states, 1, kHidden);
  args.output = c_output(states, 1, kHidden);
  args.schedule = other.schedule.get();
  CHECK(latentkv_layer_forward(served.layer.get(), &args, served.workspace.data(),
                               served.workspace.size(),
                               nullptr) == LATENTKV_ERROR_INVALID_ARGUMENT);
  args.schedule = served.schedule.get();
  args.open_step = nullptr;
  CHECK(latentkv_layer_forward(served.layer.get(), &args, served.workspace.data(),
                               served.workspace.size(),
                               nullptr) == LATENTKV_ERROR_INVALID_ARGUMENT);
}

TEST_CASE("C: layers of every kind match transformers through hits, forks, rollbacks and swaps") {
  const char* name = GENERATE("v4_three_kinds", "glm_shared_selection", "gqa_window_head_dim_zero");
  CAPTURE(name);
  Served served(name, 2);
  latentkv_paged_cache* const cache = served.cache.get();
  std::array<std::int32_t, 28> tokens{};
  std::iota(tokens.begin(), tokens.end(), 0);
  latentkv_sequence_id first = -1;
  ok(latentkv_paged_cache_add_sequence(cache, nullptr, 0, 0, &first));
  served.check_up_to(first, 14);
  ok(latentkv_paged_cache_cache_prefix(cache, first, tokens.data(), 14, 5));
  latentkv_sequence_id second = -1;
  ok(latentkv_paged_cache_add_sequence(cache, tokens.data(), tokens.size(), 5, &second));
  CHECK(served.length(second) == 14);
  served.check_up_to(second, 19);
  ok(latentkv_paged_cache_abandon_step(cache));
  auto args = sized<latentkv_layer_args>();
  refused(latentkv_paged_cache_get_step(cache, 0, &args), "no step is open");
  served.check_up_to(second, 23);
  const std::array<std::int32_t, 2> accepted = {0, 1};
  ok(latentkv_paged_cache_commit_path(cache, second, 4, accepted.data(), 2, nullptr));
  latentkv_sequence_id third = -1;
  ok(latentkv_paged_cache_fork(cache, second, &third));
  ok(latentkv_paged_cache_truncate(cache, third, 20));
  ok(latentkv_paged_cache_release(cache, second));

  const ScratchFolder folder;
  const auto saved = made(latentkv_saved_sequence_destroy, [&](auto** out) {
    return latentkv_paged_cache_export(cache, third, nullptr, out);
  });
  ok(latentkv_saved_sequence_write(saved.get(), folder.path("saved").c_str()));
  const auto read = made(latentkv_saved_sequence_destroy, [&](auto** out) {
    return latentkv_saved_sequence_read(folder.path("saved").c_str(), out);
  });
  std::size_t bytes = 0;
  const auto encoded = made(latentkv_buffer_destroy, [&](auto** out) {
    return latentkv_saved_sequence_encode(read.get(), out, &bytes);
  });
  const auto decoded = made(latentkv_saved_sequence_destroy, [&](auto** out) {
    return latentkv_saved_sequence_decode(latentkv_buffer_data(encoded.get()), bytes, out);
  });
  Served other(name, 5);
  latentkv_sequence_id moved = -1;
  ok(latentkv_paged_cache_import(other.cache.get(), decoded.get(), nullptr, 0, 0, nullptr, &moved));
  CHECK(other.length(moved) == 20);
  other.check_up_to(moved, 28);
}

TEST_CASE("C: a step takes drafts, and the cache counts its pages") {
  Served served("glm_shared_selection");
  latentkv_paged_cache* const cache = served.cache.get();
  latentkv_sequence_id id = -1;
  ok(latentkv_paged_cache_add_sequence(cache, nullptr, 0, 0, &id));
  const std::int32_t tokens = 13;
  std::int64_t pages = 0;
  ok(latentkv_paged_cache_get_pages_needed(cache, &id, &tokens, 1, &pages));
  CHECK(pages == 4);
  served.check_up_to(id, tokens);
  auto info = sized<latentkv_paged_cache_info>();
  ok(latentkv_paged_cache_get_info(cache, &info));
  CHECK(info.available_pages == 60);
  CHECK(info.num_tokens == tokens);
  std::array<std::uint64_t, 3> drafts = {0b1, 0b11, 0b111};
  served.check_up_to(id, 16, drafts.data());
  drafts[1] = 0b1;
  const std::int32_t three = 3;
  refused(latentkv_paged_cache_begin_step(cache, &id, &three, 1, drafts.data(), nullptr),
          "drafts[1]");
  refused(latentkv_layer_forward(served.layer.get(), nullptr, nullptr, 0, nullptr), "args is null");
  ok(latentkv_paged_cache_clear_prefixes(cache));
}

/// A cache of `rows`, which are 4 floats wide.
latentkv_cache_view view_of(const latentkv_shape& shape, Floats& rows, int page_size) {
  auto view = sized<latentkv_cache_view>();
  ok(latentkv_cache_view_packed(&shape, LATENTKV_CACHE_F32, page_size, rows.data(),
                                rows.size() * sizeof(float), &view));
  return view;
}

// A query of zeros weighs every key, and a sink of 0, alike.
TEST_CASE("C: two caches and a sink join in one softmax") {
  const auto backend = c_cpu_backend();
  const auto shape = sized<latentkv_shape>(
      {.kind = LATENTKV_SHAPE_ABSORBED, .num_heads = 1, .key_dim = 4, .softmax_scale = 1});
  const auto options = sized<latentkv_plan_options>({.cache_format = LATENTKV_CACHE_F32,
                                                     .mask = LATENTKV_MASK_SPARSE,
                                                     .max_kv_length = 4,
                                                     .extra_cache_format = LATENTKV_CACHE_F32});
  const auto plan = made(latentkv_plan_destroy, [&](auto** out) {
    return latentkv_plan_create(backend.get(), &shape, &options, out);
  });
  Floats window = {4, 0, 0, 0, 0, 8, 0, 0};
  Floats entries = {9, 9, 9, 9, 0, 0, 12, 0};
  const latentkv_cache_view first = view_of(shape, window, 1);
  const latentkv_cache_view second = view_of(shape, entries, 2);
  const std::array<std::int32_t, 2> counting = {0, 1};
  const std::array<std::int32_t, 2> entry_slots = {1, 0};
  const auto batch = sized<latentkv_batch>(
      {.num_sequences = 1, .num_tokens = 1, .query_offsets = counting.data()});
  const Floats zeros(4);
  Floats output(4);
  const auto args = sized<latentkv_attention_args>({.batch = &batch,
                                                    .query = c_input(zeros, 1, 4),
                                                    .output = c_output(output, 1, 4),
                                                    .sinks = zeros.data(),
                                                    .sparse_slots = counting.data(),
                                                    .sparse_width = 2,
                                                    .extra_cache = &second,
                                                    .extra_slots = entry_slots.data(),
                                                    .extra_lengths = &counting[1],
                                                    .extra_width = 2});
  std::vector<std::byte> workspace(1 << 20);
  ok(latentkv_plan_attend(plan.get(), &first, &args, workspace.data(), workspace.size(), nullptr));
  CHECK(relative_error(output, Floats{1, 2, 3, 0}) < kExactTolerance);
}

TEST_CASE("C: latent attention takes the mean latent through kv_b_proj's value rows") {
  const auto backend = c_cpu_backend();
  const auto expanded = sized<latentkv_shape>({.kind = LATENTKV_SHAPE_EXPANDED,
                                               .num_heads = 1,
                                               .key_dim = 1,
                                               .value_dim = 2,
                                               .softmax_scale = 1});
  const auto plan = sized<latentkv_plan_options>({.cache_format = LATENTKV_CACHE_F32});
  const auto options = sized<latentkv_layer_options>(
      {.plan = &plan,
       .form = GENERATE(as<latentkv_mla_form>{}, LATENTKV_FORM_ABSORBED, LATENTKV_FORM_EXPANDED)});
  const auto attention = made(latentkv_latent_attention_destroy, [&](auto** out) {
    return latentkv_latent_attention_create(backend.get(), &expanded, 4, &options, out);
  });
  auto info = sized<latentkv_layer_info>();
  ok(latentkv_latent_attention_get_info(attention.get(), &info));
  Floats latents = {4, 0, 0, 2, 0, 8, 0, 0};
  const latentkv_cache_view cache = view_of(
      sized<latentkv_shape>(
          {.kind = LATENTKV_SHAPE_ABSORBED, .num_heads = 1, .key_dim = 4, .softmax_scale = 1}),
      latents, 2);
  const Floats kv_b_proj = {0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0, 3};
  const auto weights = sized<latentkv_weight_view>(
      {.data = kv_b_proj.data(), .row_stride = 4, .rows = 3, .cols = 4});
  const std::array<std::int32_t, 3> counting = {0, 1, 2};
  const auto batch = sized<latentkv_batch>({.num_sequences = 1,
                                            .num_tokens = 1,
                                            .query_offsets = counting.data(),
                                            .kv_lengths = &counting[2],
                                            .row_stride = 1,
                                            .pages = counting.data()});
  const Floats query = {1};
  Floats output(2);
  const auto args = sized<latentkv_attention_args>(
      {.batch = &batch, .query = c_input(query, 1, 1), .output = c_output(output, 1, 2)});
  std::vector<std::byte> workspace(info.workspace_bytes);
  ok(latentkv_latent_attention_attend(attention.get(), &cache, &weights, &args, workspace.data(),
                                      workspace.size(), nullptr));
  CHECK(relative_error(output, Floats{6, 3}) < kExactTolerance);
}

TEST_CASE("C: dummy weights load for one rank, and a shard's config is not the whole model's") {
  const auto config =
      c_config(sized<latentkv_config_fields>({.num_layers = 1, .hidden_size = 8, .num_heads = 2}));
  const auto dummy = made(latentkv_checkpoint_destroy, [&](auto** out) {
    return latentkv_checkpoint_create_dummy(LATENTKV_DTYPE_BF16, 0, out);
  });
  auto options = sized<latentkv_weight_options>({.rank = 1, .ranks = 2});
  made(latentkv_weights_destroy, [&](auto** out) {
    return latentkv_weights_create(config.get(), 0, dummy.get(), &options, out);
  });
  latentkv_weights* weights = nullptr;
  options.rank = 2;
  refused(latentkv_weights_create(config.get(), 0, dummy.get(), &options, &weights), "rank is 2");
  const auto shard = made(latentkv_config_destroy,
                          [&](auto** out) { return latentkv_config_shard(config.get(), 2, out); });
  const auto file = made(latentkv_checkpoint_destroy, [&](auto** out) {
    return latentkv_checkpoint_open(fixture("checkpoints/v4_three_kinds").c_str(), out);
  });
  refused(latentkv_weights_create(shard.get(), 0, file.get(), nullptr, &weights),
          "config is a shard");
}

}  // namespace
}  // namespace latentkv::testing
