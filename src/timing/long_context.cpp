// Decodes with one of DeepSeek-V4-Flash's compressed sparse layers, on dummy weights and one
// thread, at contexts of up to a million tokens.
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <vector>

#include "latentkv/cache/footprint.hpp"
#include "latentkv/layers.hpp"
#include "timing/machine_limits.hpp"
#include "timing/timed_attention.hpp"

namespace latentkv::benchmark {
namespace {

constexpr std::array kContexts = {10'000, 100'000, 1'000'000};
constexpr int kMaxContext = kContexts.back() + 1;
constexpr int kRatio = 4;
constexpr int kFillTokens = 128;
constexpr int kRounds = 21;
constexpr CacheFormat kFormat = CacheFormat::fp8_v4;

AttentionFields flash_layer() {
  AttentionFields fields{.dims = {.hidden_size = 4096,
                                  .num_heads = 64,
                                  .q_lora_rank = 1024,
                                  .qk_rope_head_dim = 64,
                                  .head_dim = 512,
                                  .shared_row = true,
                                  .o_groups = 8,
                                  .o_lora_rank = 1024}};
  fields.sliding_window = 128;
  fields.sinks = true;
  fields.compress_ratio = kRatio;
  fields.compressor.overlaps = true;
  fields.indexer = {.num_heads = 64, .head_dim = 128, .top_k = 512 * kRatio, .pool_size = kRatio};
  fields.indexer->key_norm = NormKind::rms;
  fields.indexer->rope_last = true;
  return fields;
}

double peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

/// Writes random values to every slot, as a real prefill of this length would take hours.
Status fill(const Backend& backend, const CacheView& cache) {
  const int width = cache.layout.key_dim();
  std::vector<std::int64_t> slots;
  for (std::int64_t first = 0; first < cache.num_slots(); first += kFillTokens) {
    slots.resize(std::min<std::int64_t>(kFillTokens, cache.num_slots() - first));
    std::iota(slots.begin(), slots.end(), first);
    LATENTKV_ASSIGN(
        const Tensor rows,
        DummyWeights(DType::f32, first).get("weight", {std::int64_t{kFillTokens} * width, 1}));
    LATENTKV_TRY(backend.write_cache(cache, slots,
                                     {.key = InputView::dense(rows.data, DType::f32, 1, width)}));
  }
  return {};
}

/// A sequence of each of `kContexts`, which share their pages.
Result<std::vector<SequenceId>> add_sequences(const Backend& backend, PagedCache& cache) {
  const SequenceId growing = cache.add_sequence();
  std::vector<SequenceId> ids;
  int length = 0;
  for (const int context : kContexts) {
    while (length < context) {
      const int tokens = std::min(kFillTokens, context - length);
      LATENTKV_TRY(cache.begin_step({&growing, 1}, {&tokens, 1}).status());
      length += tokens;
    }
    LATENTKV_ASSIGN(ids.emplace_back(), cache.fork(growing));
  }
  LATENTKV_TRY(cache.release(growing));
  LATENTKV_ASSIGN(const CacheStep step, cache.begin_step({}, {}));
  const LayerArgs args = step.args(0);
  if (!args.compressed || !args.index_cache) return detail::invalid("the layer is not sparse");
  for (const CacheView& view :
       {cache.views()[0], args.compressed->entries, args.compressed->state, *args.index_cache}) {
    LATENTKV_TRY(fill(backend, view));
  }
  return ids;
}

void report_times(const std::array<std::vector<double>, kContexts.size()>& seconds,
                  double peak_flops) {
  for (std::size_t index = 0; index < kContexts.size(); ++index) {
    std::printf("%8d tokens: %7.2f ms a step", kContexts[index], median(seconds[index]) * 1e3);
    if (index > 0)
      std::printf(", %.2f times the last", median(seconds[index]) / median(seconds[index - 1]));
    std::printf("\n");
  }
  // Only the indexer's scan and top-k grow with the context.
  const IndexerConfig indexer = flash_layer().indexer.value_or(IndexerConfig());
  const double keys = static_cast<double>(kContexts.back() - kContexts.front()) / kRatio;
  const double flops = 2 * keys * indexer.num_heads * indexer.head_dim /
                       (median(seconds.back()) - median(seconds.front()));
  std::printf("indexer scan: %.1f GFLOP/s, %.2f of the FMA peak\n", flops / 1e9,
              flops / peak_flops);
}

Status run() {
  LATENTKV_ASSIGN(const BackendPtr backend, cpu_backend({.threads = 1}));
  LATENTKV_ASSIGN(const ModelArchConfig model, ModelArchConfig::create(flash_layer(), 1));
  LATENTKV_ASSIGN(const SharedRowWeights weights,
                  SharedRowWeights::create(model.attentions()[0], DummyWeights(DType::bf16), ""));
  const double with_weights = peak_resident_bytes();
  LATENTKV_ASSIGN(const SharedRowLayer layer,
                  SharedRowLayer::create(backend, weights,
                                         {.cache_format = kFormat, .max_kv_length = kMaxContext}));
  std::vector<std::byte> workspace(layer.workspace_bytes());
  CacheOptions options{.cache_format = kFormat,
                       .max_tokens = kMaxContext + kFillTokens * std::ssize(kContexts)};
  options.max_sequences = kContexts.size() + 1;
  options.max_step_tokens = kFillTokens;
  LATENTKV_ASSIGN(PagedCache cache, PagedCache::create(backend, model, options));
  LATENTKV_ASSIGN(const std::vector<SequenceId> ids, add_sequences(*backend, cache));

  const int hidden = model.hidden_size();
  LATENTKV_ASSIGN(const Tensor input, DummyWeights(DType::f32).get("weight", {hidden, 1}));
  std::vector<float> output(hidden);
  std::array<std::vector<double>, kContexts.size()> seconds;
  std::vector<double> peaks;
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t index = 0; index < ids.size(); ++index) {
      const double loop_start = now();
      const double operations = run_fma_loop();
      const double start = now();
      peaks.push_back(operations / (start - loop_start));
      LATENTKV_ASSIGN(const CacheStep step, cache.begin_step({&ids[index], 1}, std::array{1}));
      const LayerArgs args = step.args(0, InputView::dense(input.data, DType::f32, 1, hidden),
                                       OutputView::dense(output.data(), DType::f32, 1, hidden));
      LATENTKV_TRY(layer.forward(cache.views()[0], args, workspace));
      seconds[index].push_back(now() - start);
      LATENTKV_TRY(cache.abandon_step());
    }
  }
  report_times(seconds, median(peaks));
  LATENTKV_ASSIGN(const CacheFootprint footprint, CacheFootprint::create(model, kFormat));
  const auto cache_bytes = static_cast<double>(footprint.bytes(kContexts.back()).value_or(0));
  const double used = peak_resident_bytes() - with_weights;
  std::printf("peak memory beside the weights: %.1f MB, %.2f times the cache's footprint\n",
              used / 1e6, used / cache_bytes);
  return {};
}

}  // namespace
}  // namespace latentkv::benchmark

int main() {
  const latentkv::Status status = latentkv::benchmark::run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
