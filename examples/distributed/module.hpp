// The weights kv_b_proj and o_proj, and their shards for a range of heads.
#pragma once

#include <span>

#include "common/workload.hpp"
#include "latentkv/attention/backend.hpp"
#include "latentkv/attention/sharding.hpp"
#include "latentkv/layer/dummy_weights.hpp"

namespace distributed {

using namespace latentkv;
using example::Workload;
using example::WorkloadStep;

/// Every rank draws the same dummy weights. An engine would load only its shard.
class Module {
 public:
  static Result<Module> create(const BackendPtr& backend, const AttentionConfig& config) {
    const AttentionDims& dims = config.dims();
    const std::int64_t heads = dims.num_heads;
    const DummyWeights source;
    LATENTKV_ASSIGN(const Tensor kv_b_proj,
                    source.get("kv_b_proj.weight", {heads * head_rows(dims), dims.kv_lora_rank}));
    LATENTKV_ASSIGN(const Tensor o_proj,
                    source.get("o_proj.weight", {dims.hidden_size, heads * dims.v_head_dim}));
    return Module(backend, config, kv_b_proj, o_proj);
  }

  const BackendPtr& backend() const { return backend_; }
  const AttentionConfig& config() const { return config_; }
  const AttentionDims& dims() const { return config_.dims(); }
  HeadShard all_heads() const { return {0, dims().num_heads}; }

  WeightView kv_b_proj(HeadShard heads) const {
    const int rows = head_rows(dims());
    return view_of(kv_b_proj_).row_window(heads.first * rows, heads.count * rows);
  }

  /// The share of `heads` in the module's output [tokens, hidden]: `attended` [tokens, heads.count,
  /// v] through their columns of `o_proj`. Zeros for no heads.
  Result<std::vector<float>> project(HeadShard heads, std::span<const float> attended,
                                     int tokens) const {
    const int hidden = dims().hidden_size;
    std::vector<float> output(static_cast<std::size_t>(tokens) * hidden);
    if (heads.count == 0) return output;
    const int columns = heads.count * dims().v_head_dim;
    LATENTKV_TRY(backend_->multiply(
        {.weights = view_of(o_proj_).col_window(heads.first * dims().v_head_dim, columns),
         .input = InputView::dense(attended.data(), DType::f32, 1, columns),
         .output = OutputView::dense(output.data(), DType::f32, 1, hidden),
         .tokens = tokens}));
    return output;
  }

 private:
  Module(BackendPtr backend, AttentionConfig config, Tensor kv_b_proj, Tensor o_proj)
      : backend_(std::move(backend)),
        config_(std::move(config)),
        kv_b_proj_(std::move(kv_b_proj)),
        o_proj_(std::move(o_proj)) {}

  /// One head's rows of `kv_b_proj`.
  static int head_rows(const AttentionDims& dims) {
    return dims.qk_nope_head_dim + dims.v_head_dim;
  }

  static WeightView view_of(const Tensor& matrix) {
    return WeightView::dense(matrix.data, matrix.dtype, static_cast<int>(matrix.shape[0]),
                             static_cast<int>(matrix.shape[1]));
  }

  BackendPtr backend_;
  AttentionConfig config_;
  Tensor kv_b_proj_;
  Tensor o_proj_;
};

}  // namespace distributed
