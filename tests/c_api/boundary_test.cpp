// Rules common to every C function: struct sizes, null pointers and error messages.
#include <array>
#include <cstddef>
#include <thread>

#include "c_api/harness.hpp"

namespace latentkv::testing {
namespace {

/// `T` as a later release might declare it.
template <class T>
struct Newer {
  T known;
  std::int64_t added;
};

latentkv_config_fields small_model() {
  return sized<latentkv_config_fields>({.num_layers = 2, .hidden_size = 64, .num_heads = 4});
}

int head_size_of(const latentkv_config_fields& fields) {
  auto info = sized<latentkv_config_info>();
  ok(latentkv_config_get_info(c_config(fields).get(), &info));
  return info.head_size;
}

TEST_CASE("C: fields beyond an older caller's struct count as 0") {
  latentkv_config_fields fields = small_model();
  fields.head_dim = 24;
  CHECK(head_size_of(fields) == 24);
  fields.struct_size = offsetof(latentkv_config_fields, num_key_value_heads);
  CHECK(head_size_of(fields) == 16);
}

TEST_CASE("C: a newer caller's fields are accepted while they are 0") {
  Newer<latentkv_config_fields> newer{small_model(), 0};
  newer.known.struct_size = sizeof newer;
  CHECK(head_size_of(newer.known) == 16);
  newer.added = 1;
  latentkv_config* config = nullptr;
  refused(latentkv_config_create(&newer.known, &config), "fields sets a field at byte",
          LATENTKV_ERROR_UNSUPPORTED);
}

TEST_CASE("C: a result is filled in as far as the caller's struct goes") {
  const auto config = c_config(small_model());
  latentkv_config_info older{offsetof(latentkv_config_info, hidden_size), -1, -1, -1, -1};
  ok(latentkv_config_get_info(config.get(), &older));
  CHECK(older.struct_size == offsetof(latentkv_config_info, hidden_size));
  CHECK(older.num_attentions == 2);
  CHECK(older.hidden_size == -1);

  Newer<latentkv_config_info> newer{{sizeof newer}, -1};
  ok(latentkv_config_get_info(config.get(), &newer.known));
  CHECK(newer.known.struct_size == sizeof newer);
  CHECK(newer.known.hidden_size == 64);
  CHECK(newer.added == 0);
}

TEST_CASE("C: a size that no struct has is refused") {
  latentkv_config_fields fields = small_model();
  latentkv_config* config = nullptr;
  for (const std::size_t size : {std::size_t{0}, sizeof(void*), sizeof fields - 1, SIZE_MAX - 7}) {
    fields.struct_size = size;
    refused(latentkv_config_create(&fields, &config),
            "fields.struct_size is " + std::to_string(size));
  }
}

TEST_CASE("C: unknown constants, reserved fields and contradictory shapes are refused") {
  const auto backend = c_cpu_backend();
  const auto create = [&](const latentkv_shape& shape, const latentkv_plan_options& options) {
    const latentkv_shape sized_shape = sized(shape);
    const latentkv_plan_options sized_options = sized(options);
    latentkv_plan* plan = nullptr;
    const latentkv_status status =
        latentkv_plan_create(backend.get(), &sized_shape, &sized_options, &plan);
    CHECK(plan == nullptr);
    return status;
  };
  const latentkv_shape mla = {0, LATENTKV_SHAPE_ABSORBED, 4, 0, 32, 8, 0, 0.5};
  const latentkv_plan_options f16 = {.cache_format = LATENTKV_CACHE_F16};
  refused(create(mla, {}), "cache_format is 0, expected 1 to 12");
  refused(create(mla, {.cache_format = LATENTKV_CACHE_F16, .mask = 5}), "mask is 5");
  refused(create(mla, {.cache_format = LATENTKV_CACHE_F16, .precision = 2}), "precision is 2");
  refused(create(mla, {.cache_format = LATENTKV_CACHE_F16, .max_kv_length = -1}), "max_kv_length");
  refused(create({}, f16), "shape: kind is 0");
  refused(create({0, LATENTKV_SHAPE_ABSORBED, 4, 0, 32, 8, 0, 0}, f16), "softmax_scale is 0");
  refused(create({0, LATENTKV_SHAPE_ABSORBED, 4, 4, 32, 8, 0, 1}, f16), "num_kv_heads is 4");
  refused(create({0, LATENTKV_SHAPE_ABSORBED, 4, 1, 32, 8, 16, 1}, f16), "value_dim is 16");
  refused(create({0, LATENTKV_SHAPE_EXPANDED, 4, 2, 32, 8, 16, 1}, f16), "num_kv_heads is 2");
  refused(create({0, LATENTKV_SHAPE_GROUPED, 4, 2, 32, 8, 16, 1}, f16), "rope_dim is 8");

  latentkv_backend* none = nullptr;
  const auto options = sized<latentkv_cpu_options>({.reserved = 1});
  refused(latentkv_backend_create_cpu(&options, &none), "options.reserved is 1",
          LATENTKV_ERROR_UNSUPPORTED);
  const auto transform = sized<latentkv_transform_args>({.gate = {.reserved = 2}});
  refused(latentkv_transform_rows(backend.get(), &transform, nullptr), "gate.reserved is 2",
          LATENTKV_ERROR_UNSUPPORTED);
}

/// Calls `function` with 0 or null for every argument.
template <class... Args>
void check_nulls(latentkv_status (*function)(Args...), const std::string& message) {
  refused(function(Args{}...), message + " is null");
}

TEST_CASE("C: every function refuses null, and says which function it is") {
#define CHECK_NULLS(function, argument) check_nulls(function, #function ": " argument)
  CHECK_NULLS(latentkv_shape_get_row_sizes, "shape");
  CHECK_NULLS(latentkv_cache_view_packed, "shape");
  CHECK_NULLS(latentkv_cache_view_planar, "shape");
  CHECK_NULLS(latentkv_config_create, "fields");
  CHECK_NULLS(latentkv_config_load, "path");
  CHECK_NULLS(latentkv_config_shard, "config");
  CHECK_NULLS(latentkv_config_get_info, "config");
  CHECK_NULLS(latentkv_config_get_attention_info, "config");
  CHECK_NULLS(latentkv_config_get_shape, "config");
  CHECK_NULLS(latentkv_config_get_expanded_shape, "config");
  CHECK_NULLS(latentkv_config_get_cache_bytes, "config");
  CHECK_NULLS(latentkv_config_get_cos_sin, "config");
  CHECK_NULLS(latentkv_config_get_token_scales, "config");
  CHECK_NULLS(latentkv_backend_create_cpu, "backend");
  CHECK_NULLS(latentkv_backend_create_reference, "backend");
  CHECK_NULLS(latentkv_backend_create_cuda, "backend");
  CHECK_NULLS(latentkv_backend_create_cuda_with_options, "backend");
  CHECK_NULLS(latentkv_backend_create_hip, "backend");
  CHECK_NULLS(latentkv_backend_get_info, "backend");
  CHECK_NULLS(latentkv_buffer_create, "backend");
  CHECK_NULLS(latentkv_upload, "backend");
  CHECK_NULLS(latentkv_download, "backend");
  CHECK_NULLS(latentkv_write_cache, "backend");
  CHECK_NULLS(latentkv_gather_cache, "backend");
  CHECK_NULLS(latentkv_copy_cache, "backend");
  CHECK_NULLS(latentkv_transform_rows, "backend");
  CHECK_NULLS(latentkv_write_latents, "backend");
  CHECK_NULLS(latentkv_merge_states, "backend");
  CHECK_NULLS(latentkv_multiply, "backend");
  CHECK_NULLS(latentkv_plan_create, "backend");
  CHECK_NULLS(latentkv_plan_get_info, "plan");
  CHECK_NULLS(latentkv_plan_attend, "plan");
  CHECK_NULLS(latentkv_plan_run_phase, "plan");
  CHECK_NULLS(latentkv_plan_validate, "plan");
  CHECK_NULLS(latentkv_page_table_create, "table");
  CHECK_NULLS(latentkv_page_table_get_info, "table");
  CHECK_NULLS(latentkv_page_table_add_sequence, "table");
  CHECK_NULLS(latentkv_page_table_fork, "table");
  CHECK_NULLS(latentkv_page_table_release, "table");
  CHECK_NULLS(latentkv_page_table_get_length, "table");
  CHECK_NULLS(latentkv_page_table_truncate, "table");
  CHECK_NULLS(latentkv_page_table_append, "table");
  CHECK_NULLS(latentkv_page_table_commit_path, "table");
  CHECK_NULLS(latentkv_page_table_get_batch, "table");
#undef CHECK_NULLS

  CHECK(latentkv_buffer_data(nullptr) == nullptr);
  latentkv_buffer_destroy(nullptr);
  latentkv_backend_destroy(nullptr);
  latentkv_config_destroy(nullptr);
  latentkv_plan_destroy(nullptr);
  latentkv_page_table_destroy(nullptr);
}

TEST_CASE("C: a GPU that does not exist is refused, whether or not its back end is built") {
  for (const auto create : {latentkv_backend_create_cuda, latentkv_backend_create_hip}) {
    latentkv_backend* backend = nullptr;
    CHECK(create(1000, &backend) != LATENTKV_OK);
    CHECK(backend == nullptr);
  }
}

TEST_CASE("C: bad CUDA options are refused, whether or not its back end is built") {
  latentkv_backend* backend = nullptr;
  const auto reserved = sized<latentkv_cuda_options>({.reserved = 1});
  refused(latentkv_backend_create_cuda_with_options(&reserved, &backend), "reserved",
          LATENTKV_ERROR_UNSUPPORTED);
  const auto unknown = sized<latentkv_cuda_options>({.instruction_set = "avx2"});
  CHECK(latentkv_backend_create_cuda_with_options(&unknown, &backend) ==
        LATENTKV_ERROR_UNSUPPORTED);
  CHECK(backend == nullptr);
}

TEST_CASE("C: each thread has its own message, and a long one is truncated") {
  const std::string name(5000, 'x');
  const auto options = sized<latentkv_cpu_options>({.instruction_set = name.c_str()});
  latentkv_backend* backend = nullptr;
  refused(latentkv_backend_create_cpu(&options, &backend), "instruction_set is 'xxx",
          LATENTKV_ERROR_UNSUPPORTED);
  const std::string message = latentkv_last_error();
  CHECK(message.size() < name.size());

  std::array<std::string, 2> elsewhere;
  std::thread([&] {
    elsewhere[0] = latentkv_last_error();
    latentkv_backend_create_reference(nullptr);
    elsewhere[1] = latentkv_last_error();
  }).join();
  CHECK(elsewhere[0].empty());
  CHECK(elsewhere[1] == "latentkv_backend_create_reference: backend is null");
  CHECK(latentkv_last_error() == message);
  CHECK(latentkv_version() == LATENTKV_VERSION_NUMBER);
}

}  // namespace
}  // namespace latentkv::testing
