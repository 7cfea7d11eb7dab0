// What back ends on host memory share: allocation, argument checks, cache access and threading.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <span>

#include "latentkv/core/executor.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/attention/check_operations.hpp"
#include "latentkv/detail/attention/layer_backend.hpp"
#include "latentkv/detail/cache/part.hpp"
#include "latentkv/detail/cache/row_codec.hpp"
#include "latentkv/detail/core/arena.hpp"
#include "latentkv/detail/core/thread_group.hpp"
#include "latentkv/detail/kernels/compressed_kv.hpp"
#include "latentkv/detail/kernels/host_top_k.hpp"
#include "latentkv/detail/kernels/token_metadata.hpp"
#include "latentkv/detail/kernels/transformed_row.hpp"

namespace latentkv::detail {

/// One worker's range [begin, end) when `count` work items are split evenly.
struct WorkRange {
  std::int64_t begin;
  std::int64_t end;

  static constexpr WorkRange of(std::int64_t count, int worker, int workers) {
    return {count * worker / workers, count * (worker + 1) / workers};
  }
};

class HostBackend : public LayerBackend, private IndexerOps {
 public:
  explicit HostBackend(const Executor& executor) : executor_(executor) {
    executor_.workers = std::clamp(executor_.workers, 1, kMaxWorkers);
  }

  int threads() const final { return executor_.workers; }
  bool is_device() const final { return false; }

  Result<Buffer> allocate(std::size_t bytes) const final {
    constexpr auto kMaxBytes = static_cast<std::size_t>(std::numeric_limits<std::ptrdiff_t>::max());
    // Large blocks come from calloc as fresh mappings, which take no memory until written.
    void* const block =
        bytes < kMaxBytes - kCacheLineBytes ? std::calloc(bytes + kCacheLineBytes, 1) : nullptr;
    if (block == nullptr) {
      return Status(StatusCode::out_of_memory, concat("could not allocate ", bytes, " bytes"));
    }
    Arena aligned({static_cast<std::byte*>(block), bytes + kCacheLineBytes});
    return Buffer{{aligned.take<std::byte>(0), [block](std::byte*) { std::free(block); }}, bytes};
  }

  Status upload(std::span<const std::byte> host, std::span<std::byte> target,
                Stream /*stream*/) const final {
    LATENTKV_TRY(check_bytes("target", target, host.size()));
    std::copy(host.begin(), host.end(), target.begin());
    return {};
  }

  Status download(std::span<const std::byte> source, std::span<std::byte> host,
                  Stream /*stream*/) const final {
    LATENTKV_TRY(check_bytes("host", host, source.size()));
    std::copy(source.begin(), source.end(), host.begin());
    return {};
  }

  Status write_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                     const TokenRows<InputView>& rows, Stream /*stream*/) const final {
    LATENTKV_TRY(check_cache_access(cache, std::ssize(slots), rows));
    LATENTKV_TRY(check_slots("slots", slots, cache));
    for_each_row(cache, slots, rows, [](const CachePart& part, PartAddress stored, InputView row) {
      if (stored.codes == nullptr) return;
      quantise_part(part.format, part.fp8_scale, SourceRow{row.data, row.dtype}, part.width,
                    stored);
    });
    return {};
  }

  Status write_latents(const CacheView& cache, std::span<const std::int64_t> slots,
                       const LatentRows& rows, Stream stream) const final {
    LATENTKV_TRY(check_latent_write(cache, std::ssize(slots), rows));
    LATENTKV_TRY(check_slots("slots", slots, cache));
    for (std::int64_t token = 0; token < std::ssize(slots); ++token) {
      if (slots[token] >= 0) LATENTKV_TRY(check_position(rows.rotation, token));
    }
    return cache_latents({&cache, slots, rows}, stream);
  }

  Status cache_latents(const LatentWrite& args, Stream /*stream*/) const final {
    const CacheView& cache = *args.cache;
    const std::span<const std::int64_t> slots = args.slots;
    const auto write = [&](const CachePart& part, const TransformArgs& transform,
                           std::int64_t token) {
      if (part.width == 0 || slots[token] < 0) return;
      transform_and_quantise(part, transform, token, part.at(slots[token], cache.page_size, 0));
    };
    const TransformArgs for_latent = latent_transform(args.rows, cache.layout);
    const TransformArgs for_rope = rope_transform(args.rows, cache.layout);
    parallel_for(std::ssize(slots), cache.layout.row_bytes(), [&](std::int64_t token) {
      write(CachePart::key(cache), for_latent, token);
      write(CachePart::rope(cache), for_rope, token);
    });
    return {};
  }

  Status gather_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                      const TokenRows<OutputView>& rows, Stream /*stream*/) const final {
    LATENTKV_TRY(check_cache_access(cache, std::ssize(slots), rows));
    LATENTKV_TRY(check_slots("slots", slots, cache));
    for_each_row(
        cache, slots, rows, [&](const CachePart& part, PartAddress stored, OutputView row) {
          if (stored.codes != nullptr) return dequantise(part, stored, row);
          std::memset(row.data, 0, static_cast<std::size_t>(part.width) * dtype_bytes(row.dtype));
        });
    return {};
  }

  Status copy_cache(const CacheView& source, std::span<const std::int64_t> from,
                    const CacheView& target, std::span<const std::int64_t> to,
                    Stream /*stream*/) const final {
    LATENTKV_TRY(check_copy(source, from, target, to));
    LATENTKV_TRY(check_slots("from", from, source));
    LATENTKV_TRY(check_slots("to", to, target));
    for (const auto part_of : {CachePart::key, CachePart::rope, CachePart::value}) {
      const CachePart read = part_of(source);
      const CachePart written = part_of(target);
      for (std::size_t pair = 0; pair < from.size() && read.width > 0; ++pair) {
        if (from[pair] < 0 || to[pair] < 0) continue;
        for (int head = 0; head < read.heads; ++head) {
          const PartAddress old_row = read.at(from[pair], source.page_size, head);
          const PartAddress new_row = written.at(to[pair], target.page_size, head);
          std::memmove(new_row.codes, old_row.codes, part_bytes(read.format, read.width));
          if (old_row.scales == nullptr) continue;
          std::memmove(new_row.scales, old_row.scales, source.layout.scale_bytes());
        }
      }
    }
    return {};
  }

  Status merge_states(const MergeArgs& args, Stream /*stream*/) const final {
    LATENTKV_TRY(check_merge(args));
    parallel_for(std::int64_t{args.tokens} * args.heads, args.width, [&](std::int64_t row) {
      merge_row(args, static_cast<int>(row / args.heads), static_cast<int>(row % args.heads));
    });
    return {};
  }

  Status transform_rows(const TransformArgs& args, Stream /*stream*/) const final {
    LATENTKV_TRY(check_transform(args));
    for (int token = 0; token < args.tokens; ++token) {
      LATENTKV_TRY(check_position(args.rotation, token));
    }
    parallel_for(args.tokens, std::int64_t{args.heads} * args.width, [&](std::int64_t token) {
      for (int head = 0; head < args.heads; ++head) {
        transform_row(args, token, head);
      }
    });
    return {};
  }

  Status multiply(const ProductArgs& args, Stream /*stream*/) const final {
    LATENTKV_TRY(check_matmul_args(args));
    if (args.tokens == 0) return {};
    const double weights = static_cast<double>(args.weights.rows) * args.weights.cols * args.heads;
    const int workers = workers_for(weights * args.tokens);
    // Few tokens are memory-bound, and cores get unequal shares of the bandwidth. So workers take
    // small slices in turn. No result depends on the slicing.
    constexpr int kMaxMemoryBoundTokens = 8;
    constexpr int kSlicesPerWorker = 16;
    const bool is_dynamic = workers > 1 && args.tokens <= kMaxMemoryBoundTokens;
    const int slices = is_dynamic ? workers * kSlicesPerWorker : workers;
    std::atomic<int> next_slice = workers;
    for_each_worker(executor_, workers, [&](int worker) {
      for (int slice = worker; slice < slices; slice = next_slice.fetch_add(1)) {
        multiply_slice(args, slice, slices);
      }
    });
    return {};
  }

 protected:
  const Executor& executor() const { return executor_; }

  virtual void transform_row(const TransformArgs& args, std::int64_t token, int head) const {
    const TransformedRow row(SingleThread(), args, token, head);
    row.store(SingleThread(), args.output.dtype, args.output.at(token, head));
  }

  /// Applies `transform` to a token's single row, and quantises the result into `stored`.
  virtual void transform_and_quantise(const CachePart& part, const TransformArgs& transform,
                                      std::int64_t token, PartAddress stored) const {
    const TransformedRow row(SingleThread(), transform, token, 0);
    quantise_part(part.format, part.fp8_scale, row, part.width, stored);
  }

 private:
  /// Dequantises one stored part into the first row of `row`.
  virtual void dequantise(const CachePart& part, PartAddress stored, OutputView row) const = 0;
  virtual void merge_row(const MergeArgs& args, int token, int head) const = 0;
  virtual void multiply_slice(const ProductArgs& args, int worker, int workers) const = 0;

  Status prepare_token_metadata(const TokenMetadataArgs& setup, Stream /*stream*/) const final {
    for (int token = 0; token < setup.tokens; ++token) {
      set_up_token(SingleThread(), setup, token);
    }
    return {};
  }

  Status build_window_indices(const WindowIndicesArgs& args, Stream /*stream*/) const final {
    parallel_for(args.tokens, args.width, [&](std::int64_t token) {
      list_token_slots(SingleThread(), args, static_cast<int>(token));
    });
    return {};
  }

  Status compress(const CompressArgs& args, Stream /*stream*/) const final {
    constexpr int kColumns = 64;
    parallel_for(args.tokens, args.state.layout.key_dim(), [&](std::int64_t index) {
      const TokenCompressor token(args, static_cast<int>(index));
      token.write_slots();
      for (const CompressorColumns& compressor : args.compressors) {
        for (int first = 0; first < compressor.width; first += kColumns) {
          token.pool<kColumns>(compressor, first);
        }
      }
    });
    return {};
  }

  std::size_t top_k_workspace_bytes(const TopKShape& shape) const final {
    return HostTopK::workspace_bytes(shape, threads());
  }

  Status indexer_top_k(const TopKArgs& args, std::span<std::byte> workspace,
                       Stream /*stream*/) const final {
    HostTopK(*this, executor_, args, Arena(workspace)).run();
    return {};
  }

  /// The number of workers for a job of `values` elements. A small job gets fewer, as it finishes
  /// before another thread could wake.
  int workers_for(double values) const {
    constexpr double kValuesPerWorker = 32768;
    return static_cast<int>(std::clamp<double>(values / kValuesPerWorker, 1, threads()));
  }

  /// Calls visit(index) for each of `count` work items of `values_each` values, in parallel if the
  /// job is large enough.
  template <class Visit>
  void parallel_for(std::int64_t count, std::int64_t values_each, const Visit& visit) const {
    const int workers = workers_for(static_cast<double>(count) * static_cast<double>(values_each));
    for_each_worker(executor_, workers, [&](int worker) {
      const WorkRange range = WorkRange::of(count, worker, workers);
      for (std::int64_t index = range.begin; index < range.end; ++index) {
        visit(index);
      }
    });
  }

  static Status check_position(const Rotation& rotation, std::int64_t token) {
    if (cos_sin_row(rotation, token) >= 0) return {};
    return check_entry("rotation.positions", rotation.positions, token, 0, rotation.table_rows - 1);
  }

  /// Calls visit(part, stored bytes or null for slot -1, row) for each token, part and head.
  template <class View, class Visit>
  void for_each_row(const CacheView& cache, std::span<const std::int64_t> slots,
                    const TokenRows<View>& rows, const Visit& visit) const {
    const auto visit_part = [&](const CachePart& part, const View& view, std::int64_t token) {
      for (int head = 0; head < part.heads && part.width > 0; ++head) {
        const std::int64_t slot = slots[token];
        visit(part, slot < 0 ? PartAddress{} : part.at(slot, cache.page_size, head),
              view.from(token, head));
      }
    };
    parallel_for(std::ssize(slots), cache.layout.row_bytes(), [&](std::int64_t token) {
      visit_part(CachePart::key(cache), rows.key, token);
      visit_part(CachePart::rope(cache), rows.rope, token);
      visit_part(CachePart::value(cache), rows.value, token);
    });
  }

  Executor executor_;
};

}  // namespace latentkv::detail
