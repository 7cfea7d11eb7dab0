// Absorbed MLA attention as an operator of ggml's CPU graphs. This file and mla_op.cpp are all that
// an engine on ggml needs.
#pragma once

#include <ggml.h>

#include <mutex>
#include <vector>

#include "latentkv/attention/plan.hpp"

namespace ggml_example {

using latentkv::Result;
using latentkv::Status;

/// Shapes have the outermost axis first: the reverse of ggml's `ne`.
struct MlaOperands {
  ggml_tensor* query;  ///< f32 [tokens, heads, rank + rope], already absorbed and rotated.
  /// [slots, rank + rope], read in place. Pass the result of the `ggml_set_rows` that stores the
  /// step's tokens, so that the graph runs that first.
  ggml_tensor* cache;
  ggml_tensor* query_offsets;  ///< i32 [sequences + 1]
  ggml_tensor* kv_lengths;     ///< i32 [sequences]
  ggml_tensor* first_slots;    ///< i32 [sequences]: each sequence's rows are contiguous.
  ggml_tensor* workspace;      ///< `plan().workspace_bytes()` bytes, shareable between layers.
};

/// The cache format whose bytes are those of rows of `type`.
Result<latentkv::CacheFormat> cache_format_of(ggml_type type);

/// A custom operator cannot reach ggml's barrier, but ggml's threads synchronise after every node.
/// So each of the plan's phases is one node. One MlaOp serves all layers of a shape, and must
/// outlive the graphs that it is in.
class MlaOp {
 public:
  /// `plan` is a CPU back end's, for an absorbed shape and a causal mask. At most its `max_workers`
  /// of ggml's threads share the work.
  explicit MlaOp(latentkv::Plan plan);
  // Graph nodes hold pointers to this object.
  MlaOp(const MlaOp&) = delete;
  MlaOp& operator=(const MlaOp&) = delete;

  const latentkv::Plan& plan() const { return plan_; }

  /// Makes the nodes, and returns the last: f32 [tokens, heads, rank].
  Result<ggml_tensor*> build(ggml_context* context, const MlaOperands& operands);

  /// The first error since the last call. A node cannot fail, so ask after computing a graph.
  Status take_status();

  /// How many of ggml's threads shared the last call.
  int workers() const { return workers_; }

 private:
  /// A node's user data.
  struct Phase {
    MlaOp* op;
    int index;
  };

  /// What ggml calls on each of its threads.
  static void compute(ggml_tensor* node, int thread, int threads, void* phase);

  Status check(const MlaOperands& operands) const;
  Status run_phase(int phase, int worker, int workers, const MlaOperands& operands,
                   const ggml_tensor* output) const;

  latentkv::Plan plan_;
  std::vector<Phase> phases_;
  int workers_ = 0;
  std::mutex status_mutex_;  ///< Workers lock it only to report an error.
  Status status_;
};

}  // namespace ggml_example
