// The latentkv jobs and the peak FMA and bandwidth jobs, as C functions. A function that fails
// prints the reason and returns null, false or NaN.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "conformance/random.hpp"
#include "job.hpp"
#include "latentkv/kernels/reference.hpp"
#include "latentkv/layers.hpp"
#include "timing/machine_limits.hpp"
#include "timing/timed_attention.hpp"

namespace bench {
namespace {

using namespace latentkv;

bool succeeded(const Status& status) {
  if (!status.ok()) std::fprintf(stderr, "latentkv: %s\n", status.message().c_str());
  return status.ok();
}

class CheckedJob : public Job {
 public:
  /// The last run's relative error against the reference back end.
  virtual Result<double> error() = 0;
};

class AttentionJob final : public CheckedJob {
 public:
  explicit AttentionJob(benchmark::TimedAttention attention) : attention_(std::move(attention)) {}

  static Result<Job*> create(benchmark::Workload workload, const char* format, int threads) {
    LATENTKV_ASSIGN(workload.format, parse_cache_format(format));
    LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.threads = threads}));
    LATENTKV_ASSIGN(const auto spec, benchmark::describe(workload));
    LATENTKV_ASSIGN(auto attention, benchmark::TimedAttention::create(spec, backend));
    return new AttentionJob(std::move(attention));
  }

  bool run() override { return succeeded(attention_.run()); }
  double work() const override { return attention_.operations(); }
  Result<double> error() override { return attention_.sampled_error(); }
  const benchmark::TimedAttention& attention() const { return attention_; }

  /// Dequantises the first sequence's cache rows into dense f32 arrays [tokens, kv_heads, width].
  Status gather(float* key, float* rope, float* value) const {
    const AttentionShape& shape = attention_.plan().shape();
    const Batch& batch = attention_.args().batch;
    std::vector<std::int64_t> slots(batch.kv_lengths[0]);
    for (int position = 0; position < batch.kv_lengths[0]; ++position) {
      slots[position] = batch.page_table.slot(0, position, attention_.cache().page_size);
    }
    return reference_backend()->gather_cache(
        attention_.cache(), slots,
        {OutputView::dense(key, DType::f32, shape.num_kv_heads(), shape.key_dim()),
         OutputView::dense(rope, DType::f32, 1, shape.rope_dim()),
         OutputView::dense(value, DType::f32, shape.num_kv_heads(), shape.value_dim())});
  }

 private:
  benchmark::TimedAttention attention_;
};

/// A decode step of a whole DeepSeek-V3 attention module, with bf16 weights and an f16 cache.
class LayerJob final : public CheckedJob {
 public:
  LayerJob(MlaWeights weights, MlaLayer layer, benchmark::TimedAttention context)
      : weights_(std::move(weights)),
        layer_(std::move(layer)),
        context_(std::move(context)),
        workspace_(layer_.workspace_bytes()),
        input_(kDims.hidden_size),
        output_(kDims.hidden_size) {
    conformance::Random random(0);
    std::generate(input_.begin(), input_.end(), [&] { return random.normal(); });
  }

  static Result<Job*> create(int tokens, int threads) {
    LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.threads = threads}));
    LATENTKV_ASSIGN(const AttentionConfig config, AttentionConfig::create({.dims = kDims}));
    LATENTKV_ASSIGN(MlaWeights weights, MlaWeights::create(config, DummyWeights(), "attn"));
    LATENTKV_ASSIGN(MlaLayer layer, MlaLayer::create(backend, weights, {.plan = kPlan}));
    LATENTKV_ASSIGN(const auto spec, benchmark::describe({.context = tokens}));
    LATENTKV_ASSIGN(auto context, benchmark::TimedAttention::create(spec, backend));
    return new LayerJob(std::move(weights), std::move(layer), std::move(context));
  }

  bool run() override { return succeeded(step(layer_, output_, workspace_)); }

  /// Bytes of the five weight matrices and of the cache.
  double work() const override {
    const double heads = kDims.num_heads;
    const double from_hidden = kDims.q_lora_rank + kDims.head_size() + heads * kDims.v_head_dim;
    const double weights = kDims.hidden_size * from_hidden +
                           heads * kDims.qk_head_dim() * kDims.q_lora_rank +
                           heads * (kDims.qk_nope_head_dim + kDims.v_head_dim) * kDims.kv_lora_rank;
    return weights * dtype_bytes(DType::bf16) + context_.cache_bytes();
  }

  Result<double> error() override {
    LATENTKV_ASSIGN(const MlaLayer reference_layer,
                    MlaLayer::create(reference_backend(), weights_, {.plan = kPlan}));
    std::vector<std::byte> workspace(reference_layer.workspace_bytes());
    std::vector<float> expected(output_.size());
    LATENTKV_TRY(step(reference_layer, expected, workspace));
    return conformance::relative_error(output_, expected);
  }

 private:
  static constexpr AttentionDims kDims{.hidden_size = 7168,
                                       .num_heads = 128,
                                       .q_lora_rank = 1536,
                                       .kv_lora_rank = 512,
                                       .qk_nope_head_dim = 128,
                                       .qk_rope_head_dim = 64,
                                       .v_head_dim = 128};
  static constexpr PlanOptions kPlan{.cache_format = CacheFormat::f16,
                                     .precision = Precision::fast};

  Status step(const MlaLayer& layer, std::span<float> output,
              std::span<std::byte> workspace) const {
    const Batch& batch = context_.args().batch;
    const std::int32_t position = batch.kv_lengths[0] - 1;
    const std::int64_t slot = batch.page_table.slot(0, position, context_.cache().page_size);
    return layer.forward(
        context_.cache(),
        {.batch = batch,
         .positions = {&position, 1},
         .slots = {&slot, 1},
         .input = InputView::dense(input_.data(), DType::f32, 1, kDims.hidden_size),
         .output = OutputView::dense(output.data(), DType::f32, 1, kDims.hidden_size)},
        workspace);
  }

  MlaWeights weights_;
  MlaLayer layer_;
  benchmark::TimedAttention context_;  ///< Supplies a filled cache.
  std::vector<std::byte> workspace_;
  std::vector<float> input_;
  std::vector<float> output_;
};

class FmaJob final : public Job {
 public:
  bool run() override {
    operations_ = benchmark::run_fma_loop();
    return true;
  }
  double work() const override { return operations_; }

 private:
  double operations_ = 0;
};

class MemoryJob final : public Job {
 public:
  explicit MemoryJob(int threads) : threads_(threads), words_(kBytes / sizeof(std::uint64_t), 1) {}

  /// Each thread reads an even number of ones, so its XOR must be 0.
  bool run() override {
    const std::size_t words_per_thread = words_.size() / threads_ / 2 * 2;
    std::uint64_t all = 0;
#pragma omp parallel for num_threads(threads_) reduction(| : all)
    for (int thread = 0; thread < threads_; ++thread) {
      all |= benchmark::read_memory(
          std::span(words_).subspan(thread * words_per_thread, words_per_thread));
    }
    return all == 0;
  }
  double work() const override {
    return kBytes;
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{512} << 20;

  int threads_;
  std::vector<std::uint64_t> words_;
};

Job* or_null(const Result<Job*>& job) {
  return succeeded(job.status()) ? *job : nullptr;
}

}  // namespace

extern "C" {

Job* attention_job(int heads, int context, int queries, int batch, int min_context, int prefill,
                   int sparse, int latent, int rope, const char* format, bool fast, bool invariant,
                   int threads, int kv_heads, int sink_lead, bool bf16_queries) {
  return or_null(AttentionJob::create({.heads = heads,
                                       .context = context,
                                       .queries = queries,
                                       .batch = batch,
                                       .min_context = min_context,
                                       .prefill = prefill,
                                       .sparse = sparse,
                                       .latent = latent,
                                       .rope = rope,
                                       .precision = fast ? Precision::fast : Precision::exact,
                                       .batch_invariant = invariant,
                                       .kv_heads = kv_heads,
                                       .sink_lead = sink_lead,
                                       .bf16_queries = bf16_queries},
                                      format, threads));
}

Job* layer_job(int tokens, int threads) {
  return or_null(LayerJob::create(tokens, threads));
}
Job* fma_job() {
  return new FmaJob;
}
Job* memory_job(int threads) {
  return new MemoryJob(threads);
}

bool job_run(Job* job) {
  return job->run();
}
double job_work(const Job* job) {
  return job->work();
}
void job_free(Job* job) {
  delete job;
}

/// `job` must be an attention or layer job.
double job_error(Job* job) {
  const Result<double> error = static_cast<CheckedJob*>(job)->error();
  return succeeded(error.status()) ? *error : detail::kNan;
}

double attention_cache_bytes(const Job* job) {
  return static_cast<const AttentionJob*>(job)->attention().cache_bytes();
}

/// Copies out an attention job's queries, keys, values and last output.
bool attention_arrays(const Job* job, float* query, float* key, float* rope, float* value,
                      float* output) {
  const auto& attention_job = *static_cast<const AttentionJob*>(job);
  const AttentionArgs& args = attention_job.attention().args();
  const std::size_t tokens = args.batch.query_offsets.back();
  std::memcpy(query, args.query.data, tokens * args.query.token_stride * sizeof(float));
  std::memcpy(output, args.output.data, tokens * args.output.token_stride * sizeof(float));
  return succeeded(attention_job.gather(key, rope, value));
}

/// Writes at most `size` bytes.
void attention_kernel_name(const Job* job, char* name, int size) {
  const Plan& plan = static_cast<const AttentionJob*>(job)->attention().plan();
  std::snprintf(name, size, "%s", std::string(plan.kernel_name()).c_str());
}

}  // extern "C"
}  // namespace bench
