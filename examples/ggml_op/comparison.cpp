#include "comparison.hpp"

#include <ggml-cpu.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <string>

namespace ggml_example {
namespace {

using example::WorkloadStep;
using latentkv::AttentionShape;
using latentkv::StatusCode;

/// A context for the descriptions of one graph's tensors. Their data lies in buffers.
ggml_context_ptr new_context() {
  constexpr std::size_t kMaxTensors = 64;
  const std::size_t bytes = kMaxTensors * ggml_tensor_overhead() + ggml_graph_overhead();
  return ggml_context_ptr(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = true}));
}

ggml_tensor* as_input(ggml_tensor* tensor) {
  ggml_set_input(tensor);
  return tensor;
}

template <class T>
void write(ggml_tensor* tensor, const std::vector<T>& values) {
  ggml_backend_tensor_set(tensor, values.data(), 0, values.size() * sizeof(T));
}

std::vector<float> read(const ggml_tensor* tensor) {
  std::vector<float> values(ggml_nelements(tensor));
  ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
  return values;
}

/// [tokens, heads, width] as [heads, tokens, width], and back.
ggml_tensor* swap_tokens_and_heads(ggml_context* context, ggml_tensor* tensor) {
  return ggml_permute(context, tensor, 0, 2, 1, 3);
}

/// MLA's values: the first columns of its keys.
ggml_tensor* values_of(ggml_context* context, const AttentionShape& shape, ggml_tensor* keys) {
  return ggml_view_2d(context, keys, shape.value_dim(), keys->ne[1], keys->nb[1], 0);
}

/// ggml's kernel rounds the queries to the cache's type, and accumulates f16 values in f16.
ggml_tensor* flash_attention(ggml_context* context, const AttentionShape& shape, ggml_tensor* query,
                             ggml_tensor* cache, ggml_tensor* mask) {
  return ggml_flash_attn_ext(context, swap_tokens_and_heads(context, query), cache,
                             values_of(context, shape, cache), mask,
                             static_cast<float>(shape.softmax_scale()), /*max_bias=*/0,
                             /*logit_softcap=*/0);
}

ggml_tensor* f32_attention(ggml_context* context, const AttentionShape& shape, ggml_tensor* query,
                           ggml_tensor* cache, ggml_tensor* mask) {
  ggml_tensor* const keys = ggml_cast(context, cache, GGML_TYPE_F32);
  ggml_tensor* const logits = ggml_mul_mat(context, keys, swap_tokens_and_heads(context, query));
  ggml_tensor* const probs = ggml_soft_max_ext(
      context, logits, mask, static_cast<float>(shape.softmax_scale()), /*max_bias=*/0);
  ggml_tensor* const values =
      ggml_cont(context, ggml_transpose(context, values_of(context, shape, keys)));
  return ggml_cont(context, swap_tokens_and_heads(context, ggml_mul_mat(context, values, probs)));
}

}  // namespace

struct Comparison::Graph {
  ggml_cgraph* nodes;
  MlaOperands operands;
  ggml_tensor* latents;  ///< f32 [tokens, rank + rope]
  ggml_tensor* slots;    ///< i64 [tokens]
  ggml_tensor* mask;  ///< f16 [tokens, slots], added to the logits. Only ggml's attention needs it.
  ggml_tensor* latentkv;
  ggml_tensor* flash;
  ggml_tensor* f32;
};

Result<Comparison> Comparison::create(MlaOp& op, ggml_type cache_type, int sequences, int capacity,
                                      int threads) {
  const std::int64_t slots = std::int64_t{sequences} * capacity;
  if (slots > latentkv::kMaxKvLength) {
    return Status(StatusCode::invalid_argument, "the sequences need " + std::to_string(slots) +
                                                    " cache slots, expected at most " +
                                                    std::to_string(latentkv::kMaxKvLength));
  }
  Comparison made(op);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    made.first_slots_.push_back(sequence * capacity);
  }
  made.backend_.reset(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(made.backend_.get(), threads);
  made.allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));

  const AttentionShape& shape = op.plan().shape();
  made.cache_context_ = new_context();
  made.cache_ = ggml_new_tensor_2d(made.cache_context_.get(), cache_type,
                                   shape.key_dim() + shape.rope_dim(), slots);
  made.cache_buffer_.reset(
      ggml_backend_alloc_ctx_tensors(made.cache_context_.get(), made.backend_.get()));
  if (!made.cache_buffer_) return Status(StatusCode::out_of_memory, "no memory for ggml's cache");
  // ggml's matmuls read masked rows too, so those must be finite.
  ggml_backend_buffer_clear(made.cache_buffer_.get(), 0);
  return made;
}

Result<Comparison::Graph> Comparison::build(ggml_context* context, int tokens) const {
  const AttentionShape& shape = op_->plan().shape();
  const std::int64_t width = cache_->ne[0];
  const std::int64_t sequences = std::ssize(first_slots_);
  const auto workspace_bytes = static_cast<std::int64_t>(op_->plan().workspace_bytes());

  Graph graph{.nodes = ggml_new_graph(context)};
  graph.latents = as_input(ggml_new_tensor_2d(context, GGML_TYPE_F32, width, tokens));
  graph.slots = as_input(ggml_new_tensor_1d(context, GGML_TYPE_I64, tokens));
  graph.mask = as_input(ggml_new_tensor_2d(context, GGML_TYPE_F16, cache_->ne[1], tokens));
  ggml_tensor* const query =
      as_input(ggml_new_tensor_3d(context, GGML_TYPE_F32, width, shape.num_heads(), tokens));
  ggml_tensor* const cache = ggml_set_rows(context, cache_, graph.latents, graph.slots);
  graph.operands = {
      .query = query,
      .cache = cache,
      .query_offsets = as_input(ggml_new_tensor_1d(context, GGML_TYPE_I32, sequences + 1)),
      .kv_lengths = as_input(ggml_new_tensor_1d(context, GGML_TYPE_I32, sequences)),
      .first_slots = as_input(ggml_new_tensor_1d(context, GGML_TYPE_I32, sequences)),
      .workspace = ggml_new_tensor_1d(context, GGML_TYPE_I8, workspace_bytes)};

  LATENTKV_ASSIGN(ggml_tensor* const attended, op_->build(context, graph.operands));
  // The operator's result is a view, whose memory ggml may reuse once its readers have run.
  graph.latentkv = ggml_dup(context, attended);
  graph.flash = flash_attention(context, shape, query, cache, graph.mask);
  graph.f32 = f32_attention(context, shape, query, cache, graph.mask);
  for (ggml_tensor* output : {graph.latentkv, graph.flash, graph.f32}) {
    ggml_set_output(output);
    ggml_build_forward_expand(graph.nodes, output);
  }
  return graph;
}

void Comparison::set_inputs(const Graph& graph, const WorkloadStep& step) const {
  const std::int64_t num_slots = cache_->ne[1];
  const ggml_fp16_t masked = ggml_fp32_to_fp16(-std::numeric_limits<float>::infinity());
  std::vector<ggml_fp16_t> mask(step.tokens() * num_slots, masked);
  std::vector<std::int64_t> slots(step.tokens());
  for (int token = 0; token < step.tokens(); ++token) {
    const int first_slot = first_slots_[step.sequences[token]];
    slots[token] = first_slot + step.positions[token];
    const auto row = mask.begin() + token * num_slots;
    std::fill(row + first_slot, row + slots[token] + 1, ggml_fp32_to_fp16(0));
  }
  write(graph.latents, step.latents);
  write(graph.slots, slots);
  write(graph.mask, mask);
  write(graph.operands.query, step.queries);
  write(graph.operands.query_offsets, step.query_offsets);
  write(graph.operands.kv_lengths, step.kv_lengths);
  write(graph.operands.first_slots, first_slots_);
}

Result<Outputs> Comparison::run(const WorkloadStep& step) {
  const ggml_context_ptr context = new_context();
  LATENTKV_ASSIGN(const Graph graph, build(context.get(), step.tokens()));
  if (!ggml_gallocr_reserve(allocator_.get(), graph.nodes) ||
      !ggml_gallocr_alloc_graph(allocator_.get(), graph.nodes)) {
    return Status(StatusCode::out_of_memory, "no memory for ggml's graph");
  }
  set_inputs(graph, step);
  const ggml_status computed = ggml_backend_graph_compute(backend_.get(), graph.nodes);
  if (computed != GGML_STATUS_SUCCESS) {
    return Status(StatusCode::invalid_argument, ggml_status_to_string(computed));
  }
  LATENTKV_TRY(op_->take_status());
  return Outputs{read(graph.latentkv), read(graph.flash), read(graph.f32)};
}

}  // namespace ggml_example
