// The ggml operator by itself: what it reads, and how its errors get out of a graph.
#include "ggml_op/mla_op.hpp"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <cmath>
#include <limits>

#include "latentkv/cpu.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

constexpr int kHeads = 2;
constexpr int kRank = 32;
constexpr int kWidth = kRank + 32;
constexpr int kSlots = 8;
constexpr int kFirstSlot = 3;

/// One zero query and two keys, of all ones and of all threes, among rows of NaN. Both keys get
/// the same probability, so every output is 2.
struct TwoKeys {
  static Plan plan() {
    const AttentionShape shape = must(AttentionShape::absorbed(kHeads, kRank, kWidth - kRank, 1));
    return must(Plan::create(must(cpu_backend({.threads = 1})), shape,
                             {.cache_format = CacheFormat::f16, .max_workers = 2}));
  }

  TwoKeys() {
    ggml_set_zero(operands.query);
    fill_rows(0, kSlots, std::numeric_limits<float>::quiet_NaN());
    fill_rows(kFirstSlot, kFirstSlot + 1, 1);
    fill_rows(kFirstSlot + 1, kFirstSlot + 2, 3);
    ggml_set_i32_1d(operands.query_offsets, 0, 0);
    ggml_set_i32_1d(operands.query_offsets, 1, 1);
    ggml_set_i32(operands.kv_lengths, 2);
    ggml_set_i32(operands.first_slots, kFirstSlot);
  }

  void fill_rows(int begin, int end, float value) const {
    for (int index = begin * kWidth; index < end * kWidth; ++index) {
      ggml_set_f32_1d(operands.cache, index, value);
    }
  }

  Status compute(ggml_tensor* output, int threads) {
    ggml_cgraph* const graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, output);
    REQUIRE(ggml_graph_compute_with_ctx(context, graph, threads) == GGML_STATUS_SUCCESS);
    return op.take_status();
  }

  ggml_example::MlaOp op{plan()};
  ggml_context_ptr owner{ggml_init({.mem_size = std::size_t{16} << 20})};
  ggml_context* context = owner.get();
  ggml_example::MlaOperands operands{
      .query = ggml_new_tensor_3d(context, GGML_TYPE_F32, kWidth, kHeads, 1),
      .cache = ggml_new_tensor_2d(context, GGML_TYPE_F16, kWidth, kSlots),
      .query_offsets = ggml_new_tensor_1d(context, GGML_TYPE_I32, 2),
      .kv_lengths = ggml_new_tensor_1d(context, GGML_TYPE_I32, 1),
      .first_slots = ggml_new_tensor_1d(context, GGML_TYPE_I32, 1),
      .workspace = ggml_new_tensor_1d(context, GGML_TYPE_I8, op.plan().workspace_bytes())};
};

void check_all(const ggml_tensor* output, float expected) {
  REQUIRE(ggml_nelements(output) == std::int64_t{kHeads} * kRank);
  for (int index = 0; index < kHeads * kRank; ++index) {
    REQUIRE(std::abs(ggml_get_f32_1d(output, index) - expected) < 1e-6F);
  }
}

TEST_CASE_METHOD(TwoKeys, "the operator reads the sequence's rows in place, and no others") {
  const int threads = GENERATE(1, 2, 5);
  ggml_tensor* const output = must(op.build(context, operands));
  must(compute(output, threads));
  check_all(output, 2);
  CHECK(op.workers() == std::min(threads, 2));

  fill_rows(kFirstSlot, kFirstSlot + 1, 7);
  must(compute(output, threads));
  check_all(output, 5);
}

TEST_CASE_METHOD(TwoKeys, "a bad index comes out of the graph once, with the output untouched") {
  ggml_tensor* const output = must(op.build(context, operands));
  ggml_set_f32(output, -1);
  ggml_set_i32(operands.first_slots, kSlots - 1);
  check_error(compute(output, 2), {"first_slots[0] is 7"});
  must(op.take_status());

  ggml_set_i32(operands.first_slots, kFirstSlot);
  ggml_set_i32_1d(operands.query_offsets, 0, 1);
  ggml_set_i32_1d(operands.query_offsets, 1, 2);
  check_error(compute(output, 2), {"query_offsets", "beyond"});
  check_all(output, -1);
}

TEST_CASE_METHOD(TwoKeys, "operands that do not suit the plan are refused before a node is made") {
  const auto build_with = [&](ggml_tensor* ggml_example::MlaOperands::*operand, ggml_type type,
                              int width, int rows) {
    ggml_example::MlaOperands changed = operands;
    changed.*operand = ggml_new_tensor_2d(context, type, width, rows);
    return op.build(context, changed);
  };
  using ggml_example::MlaOperands;
  check_error(build_with(&MlaOperands::query, GGML_TYPE_F32, kWidth, 3), {"query", "2, 64]"});
  check_error(build_with(&MlaOperands::cache, GGML_TYPE_Q8_0, kWidth, kSlots), {"cache", "f16"});
  check_error(build_with(&MlaOperands::cache, GGML_TYPE_Q4_0, kWidth, kSlots), {"q4_0"});
  check_error(build_with(&MlaOperands::kv_lengths, GGML_TYPE_I64, 1, 1), {"kv_lengths", "i32"});
}

}  // namespace
}  // namespace latentkv::testing
