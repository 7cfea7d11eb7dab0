// Attention in ggml, as C functions. ggml gets everything that an engine could prepare in advance:
// unpaged keys, a precomputed mask, queries in its own layout, and a planned graph.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "job.hpp"

namespace bench {

/// All arrays are dense f32. baselines.py has the same fields.
struct GgmlProblem {
  const float* query;  ///< [heads, rows, key_width]
  const float* key;    ///< [kv_heads, keys, key_width]
  /// For flash attention: [kv_heads, keys, value_width], or null to use the keys' first columns.
  /// For the matmul variant: transposed, [kv_heads, value_width, keys].
  const float* value;
  const float* mask;  ///< Additive, [rows, keys]; or null.
  int heads;
  int kv_heads;
  int rows;
  int keys;
  int key_width;
  int value_width;
  /// Rows per chunk in causal prefill. Each chunk attends only to the keys up to its last row.
  int chunk;
  int threads;
  float scale;
  bool flash;
  bool f16_cache;
};

namespace {

class GgmlJob final : public Job {
 public:
  explicit GgmlJob(const GgmlProblem& problem)
      : problem_(problem), context_(ggml_init({kMetadataBytes, nullptr, true}), ggml_free) {
    const ggml_type type = problem.f16_cache ? GGML_TYPE_F16 : GGML_TYPE_F32;
    query_ = tensor(GGML_TYPE_F32, problem.query, problem.key_width, problem.rows, problem.heads);
    key_ = tensor(type, problem.key, problem.key_width, problem.keys, problem.kv_heads);
    if (!problem.flash) {
      value_ = tensor(type, problem.value, problem.keys, problem.value_width, problem.kv_heads);
    } else if (problem.value != nullptr) {
      value_ = tensor(type, problem.value, problem.value_width, problem.keys, problem.kv_heads);
    } else {
      value_ = key_;
    }
    graph_ = ggml_new_graph(context_.get());
    for (int first = 0; first < problem.rows; first += problem.chunk) {
      outputs_.push_back(attend(first, std::min(problem.chunk, problem.rows - first)));
      ggml_build_forward_expand(graph_, outputs_.back());
    }
    // Use a back-end buffer, as llama.cpp does. A context's own memory is less aligned, and slower.
    buffer_.reset(
        ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), ggml_backend_cpu_buffer_type()));
    for (const Input& input : inputs_) {
      input.fill();
    }
    plan_ = ggml_graph_plan(graph_, problem.threads, nullptr);
    work_.resize(plan_.work_size);
    plan_.work_data = work_.data();
  }

  bool run() override { return ggml_graph_compute(graph_, &plan_) == GGML_STATUS_SUCCESS; }

  /// Writes `output` [heads, rows, value_width].
  void copy_output(float* output) const {
    // Flash attention returns [rows, heads, width], the matmul variant [heads, rows, width].
    const int row_axis = problem_.flash ? 2 : 1;
    for (int head = 0; head < problem_.heads; ++head) {
      for (int row = 0; row < problem_.rows; ++row, output += problem_.value_width) {
        const ggml_tensor* chunk = outputs_[row / problem_.chunk];
        const std::size_t offset =
            row % problem_.chunk * chunk->nb[row_axis] + head * chunk->nb[3 - row_axis];
        std::memcpy(output, static_cast<const char*>(chunk->data) + offset,
                    problem_.value_width * sizeof(float));
      }
    }
  }

 private:
  static constexpr std::size_t kMetadataBytes = std::size_t{16} << 20;

  /// A tensor that is filled once it has memory. The rows of `values` lie `stride` apart.
  struct Input {
    ggml_tensor* tensor;
    const float* values;
    std::int64_t stride;

    void fill() const {
      for (std::int64_t row = 0; row < ggml_nrows(tensor); ++row) {
        void* const target = static_cast<char*>(tensor->data) + row * tensor->nb[1];
        if (tensor->type == GGML_TYPE_F16) {
          ggml_fp32_to_fp16_row(values + row * stride, static_cast<ggml_fp16_t*>(target),
                                tensor->ne[0]);
        } else {
          std::memcpy(target, values + row * stride, tensor->nb[1]);
        }
      }
    }
  };

  /// Creates an input tensor [planes, rows, width]. A `stride` of 0 means `width`.
  ggml_tensor* tensor(ggml_type type, const float* values, int width, int rows, int planes,
                      int stride = 0) {
    ggml_tensor* const result = ggml_new_tensor_3d(context_.get(), type, width, rows, planes);
    inputs_.push_back({result, values, stride == 0 ? width : stride});
    return result;
  }

  ggml_tensor* view(ggml_tensor* whole, int width, int rows, int first_row = 0) const {
    return ggml_view_3d(context_.get(), whole, width, rows, whole->ne[2], whole->nb[1],
                        whole->nb[2], first_row * whole->nb[1]);
  }

  ggml_tensor* attend(int first_row, int rows) {
    ggml_context* const context = context_.get();
    const int keys = problem_.keys - (problem_.rows - first_row - rows);
    ggml_tensor* const query = view(query_, problem_.key_width, rows, first_row);
    ggml_tensor* const key = view(key_, problem_.key_width, keys);
    ggml_tensor* mask = nullptr;
    if (problem_.mask != nullptr) {
      mask = tensor(problem_.flash ? GGML_TYPE_F16 : GGML_TYPE_F32,
                    problem_.mask + std::int64_t{first_row} * problem_.keys, keys, rows, 1,
                    problem_.keys);
    }
    if (problem_.flash) {
      ggml_tensor* const value = view(value_, problem_.value_width, keys);
      return ggml_flash_attn_ext(context, query, key, value, mask, problem_.scale, 0, 0);
    }
    ggml_tensor* const logits =
        ggml_mul_mat(context, key, ggml_is_contiguous(query) ? query : ggml_cont(context, query));
    ggml_tensor* const probs = ggml_soft_max_ext_inplace(context, logits, mask, problem_.scale, 0);
    return ggml_mul_mat(context, view(value_, keys, problem_.value_width), probs);
  }

  GgmlProblem problem_;
  std::unique_ptr<ggml_context, void (*)(ggml_context*)> context_;
  std::unique_ptr<ggml_backend_buffer, void (*)(ggml_backend_buffer*)> buffer_{
      nullptr, ggml_backend_buffer_free};
  std::vector<Input> inputs_;
  ggml_tensor* query_;
  ggml_tensor* key_;
  ggml_tensor* value_;
  std::vector<ggml_tensor*> outputs_;
  ggml_cgraph* graph_;
  ggml_cplan plan_;
  std::vector<std::uint8_t> work_;
};

}  // namespace

extern "C" {

Job* ggml_job(const GgmlProblem* problem) {
  ggml_cpu_init();
  return new GgmlJob(*problem);
}

void ggml_job_output(const Job* job, float* output) {
  static_cast<const GgmlJob*>(job)->copy_output(output);
}

const char* ggml_job_version() {
  return ggml_version();
}

/// Whether ggml was built with SIMD and with the llamafile GEMM kernels.
bool ggml_job_is_native() {
  return (ggml_cpu_has_avx2() != 0 || ggml_cpu_has_neon() != 0) && ggml_cpu_has_llamafile() != 0;
}

}  // extern "C"
}  // namespace bench
