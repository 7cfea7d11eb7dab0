// A ggml cache, and for each step one graph that attends to it three times.
#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <vector>

#include "common/workload.hpp"
#include "mla_op.hpp"

namespace ggml_example {

/// Each output is [tokens, heads, rank].
struct Outputs {
  std::vector<float> latentkv;  ///< From MlaOp.
  std::vector<float> flash;     ///< From `ggml_flash_attn_ext`, as llama.cpp calls it.
  std::vector<float> f32;       ///< From ggml's matmuls and softmax, on the cache cast to f32.
};

class Comparison {
 public:
  /// `op` must outlive the result. Sequence s has `capacity` slots, starting at s * capacity.
  static Result<Comparison> create(MlaOp& op, ggml_type cache_type, int sequences, int capacity,
                                   int threads);

  /// Caches the step's tokens with ggml's own writer, and attends.
  Result<Outputs> run(const example::WorkloadStep& step);

 private:
  struct Graph;

  explicit Comparison(MlaOp& op) : op_(&op) {}

  Result<Graph> build(ggml_context* context, int tokens) const;
  void set_inputs(const Graph& graph, const example::WorkloadStep& step) const;

  MlaOp* op_;
  std::vector<std::int32_t> first_slots_;  ///< [sequences]
  ggml_backend_ptr backend_;
  ggml_gallocr_ptr allocator_;
  ggml_context_ptr cache_context_;
  ggml_backend_buffer_ptr cache_buffer_;
  ggml_tensor* cache_ = nullptr;  ///< [slots, rank + rope]
};

}  // namespace ggml_example
