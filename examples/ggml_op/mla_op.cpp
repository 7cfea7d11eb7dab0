#include "mla_op.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace ggml_example {
namespace {

using latentkv::CacheFormat;
using latentkv::StatusCode;

std::span<std::byte> bytes_of(const ggml_tensor* tensor) {
  return {static_cast<std::byte*>(tensor->data), ggml_nbytes(tensor)};
}

std::span<const std::int32_t> indices_of(const ggml_tensor* tensor) {
  return {static_cast<const std::int32_t*>(tensor->data), static_cast<std::size_t>(tensor->ne[0])};
}

/// An f32 tensor [tokens, heads, width]. ggml's strides count bytes, and a view's count elements.
latentkv::OutputView view_of(const ggml_tensor* tensor) {
  return {.data = tensor->data,
          .dtype = latentkv::DType::f32,
          .token_stride = static_cast<std::int64_t>(tensor->nb[2] / sizeof(float)),
          .head_stride = static_cast<std::int64_t>(tensor->nb[1] / sizeof(float))};
}

Status expect(bool holds, const std::string& message) {
  return holds ? Status() : Status(StatusCode::invalid_argument, message);
}

}  // namespace

Result<CacheFormat> cache_format_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32: return CacheFormat::f32;
    case GGML_TYPE_F16: return CacheFormat::f16;
    case GGML_TYPE_BF16: return CacheFormat::bf16;
    case GGML_TYPE_Q8_0: return CacheFormat::q8_0;
    default:
      return Status(StatusCode::unsupported, std::string("the cache's type is ") +
                                                 ggml_type_name(type) +
                                                 ", expected f32, f16, bf16 or q8_0");
  }
}

MlaOp::MlaOp(latentkv::Plan plan) : plan_(std::move(plan)) {
  for (int index = 0; index < plan_.num_phases(); ++index) {
    phases_.push_back({this, index});
  }
}

/// Checks the tensors' types and extents, which the plan cannot see.
Status MlaOp::check(const MlaOperands& operands) const {
  const latentkv::AttentionShape& shape = plan_.shape();
  const int width = shape.key_dim() + shape.rope_dim();
  const std::string row = std::to_string(width);
  const ggml_tensor* const query = operands.query;
  LATENTKV_TRY(expect(query->type == GGML_TYPE_F32 && query->nb[0] == sizeof(float) &&
                          query->ne[0] == width && query->ne[1] == shape.num_heads(),
                      "query is not f32 [tokens, " + std::to_string(shape.num_heads()) + ", " +
                          row + "] with contiguous rows"));
  LATENTKV_ASSIGN(const CacheFormat format, cache_format_of(operands.cache->type));
  LATENTKV_TRY(expect(format == plan_.layout().format() && operands.cache->ne[0] == width &&
                          ggml_is_contiguous(operands.cache),
                      "cache is not contiguous " + std::string(to_string(plan_.layout().format())) +
                          " [slots, " + row + "]"));
  for (const ggml_tensor* indices :
       {operands.query_offsets, operands.kv_lengths, operands.first_slots}) {
    LATENTKV_TRY(expect(indices->type == GGML_TYPE_I32 && ggml_is_contiguous(indices),
                        "query_offsets, kv_lengths or first_slots is not contiguous i32"));
  }
  return {};
}

Result<ggml_tensor*> MlaOp::build(ggml_context* context, const MlaOperands& operands) {
  LATENTKV_TRY(check(operands));
  // Every node names every operand, or ggml's allocator would hand an operand's memory to another
  // tensor after the first phase.
  std::array sources = {operands.query,      operands.cache,       operands.query_offsets,
                        operands.kv_lengths, operands.first_slots, operands.workspace};
  const int count = sources.size();
  const ggml_tensor* const query = operands.query;
  // Several phases write the output, so the first node owns it and the others work in place.
  ggml_tensor* node =
      ggml_custom_4d(context, GGML_TYPE_F32, plan_.shape().value_dim(), query->ne[1], query->ne[2],
                     1, sources.data(), count, compute, GGML_N_TASKS_MAX, phases_.data());
  for (Phase& phase : std::span(phases_).subspan(1)) {
    node = ggml_custom_inplace(context, node, sources.data(), count, compute, GGML_N_TASKS_MAX,
                               &phase);
  }
  return node;
}

void MlaOp::compute(ggml_tensor* node, int thread, int threads, void* phase) {
  const auto [op, index] = *static_cast<const Phase*>(phase);
  const int workers = std::min(threads, op->plan_.options().max_workers);
  if (thread >= workers) return;
  if (thread == 0) op->workers_ = workers;

  // An in-place node's first source is the node before it.
  ggml_tensor* const* const sources = node->src + (index == 0 ? 0 : 1);
  const MlaOperands operands{sources[0], sources[1], sources[2],
                             sources[3], sources[4], sources[5]};
  Status status = op->run_phase(index, thread, workers, operands, node);
  if (status.ok()) return;
  const std::lock_guard lock(op->status_mutex_);
  if (op->status_.ok()) op->status_ = std::move(status);
}

Status MlaOp::run_phase(int phase, int worker, int workers, const MlaOperands& operands,
                        const ggml_tensor* output) const {
  const std::span<const std::int32_t> offsets = indices_of(operands.query_offsets);
  if (!offsets.empty() && offsets.back() > output->ne[2]) {
    return {StatusCode::invalid_argument, "query_offsets ends beyond the query tensor's tokens"};
  }
  // ggml's cache is not paged, so it is described as one page that holds all its rows.
  const int slots = static_cast<int>(ggml_nrows(operands.cache));
  LATENTKV_ASSIGN(const latentkv::CacheView cache,
                  latentkv::CacheView::packed(plan_.layout(), bytes_of(operands.cache), slots));
  const latentkv::InputView query = view_of(operands.query);
  const latentkv::AttentionArgs args{.batch = {.query_offsets = offsets,
                                               .kv_lengths = indices_of(operands.kv_lengths),
                                               .page_table = latentkv::PageTableView::contiguous(
                                                   indices_of(operands.first_slots))},
                                     .query = query,
                                     .query_rope = query.from(0, 0, plan_.shape().key_dim()),
                                     .output = view_of(output)};
  return plan_.run_phase(phase, worker, workers, cache, args, bytes_of(operands.workspace));
}

Status MlaOp::take_status() {
  const std::lock_guard lock(status_mutex_);
  return std::exchange(status_, {});
}

}  // namespace ggml_example
