// The interface between the library and the hardware. Plans, caches and layers are handed a
// Backend, so nothing below the back ends knows which of them exist.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "latentkv/attention/operations.hpp"
#include "latentkv/attention/problem.hpp"
#include "latentkv/config/attention_shape.hpp"
#include "latentkv/core/status.hpp"

namespace latentkv {

/// A device's work queue: a `cudaStream_t` or `hipStream_t`, null for the default stream. CPU back
/// ends ignore it, and have finished when a call returns.
struct Stream {
  void* handle = nullptr;
};

/// Memory of one back end, freed with its last copy.
struct Buffer {
  std::shared_ptr<std::byte> data;  ///< Aligned to 64 bytes.
  std::size_t size = 0;

  std::span<std::byte> span() const { return {data.get(), size}; }
};

namespace detail {

/// What a back end passes to Backend's constructor, so that only the library derives from it.
struct BackendKey {
  explicit BackendKey() = default;
};

/// One attention call whose sizes have been checked.
struct AttentionCall {
  const CacheView& cache;
  const AttentionArgs& args;
  std::span<std::byte> workspace;
  bool indices_checked = false;  ///< Whether the index arrays have been checked too.
};

/// What a back end builds for a Plan. Immutable.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  virtual std::string_view name() const = 0;
  virtual std::size_t workspace_bytes() const = 0;
  virtual int num_phases() const = 0;
  /// The type to which the kernel rounds its queries, and in which it reads them fastest.
  virtual DType query_type() const { return DType::f32; }
  virtual Status run_phase(const AttentionCall& call, int phase, int worker, int workers) const = 0;
  /// Runs all phases, on the back end's own threads or on `stream`.
  virtual Status run(const AttentionCall& call, Stream stream) const = 0;
};

}  // namespace detail

/// Obtained from a factory such as `cpu_backend()`; an engine cannot implement it. Immutable, and
/// safe to share between threads. Only `allocate` and planning allocate. A failed call changes
/// nothing.
///
/// Every array that a call names, indices included, lies in the back end's memory. A device back
/// end queues the call on `stream` and never waits, so it cannot report a bad index: it skips the
/// reads and writes that such an index would cause.
class Backend {
 public:
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// A name such as "reference" or "cpu-avx2".
  virtual std::string_view name() const = 0;
  /// The number of host threads that one call is spread over.
  virtual int threads() const = 0;
  /// Whether the back end uses device memory, which host code must not read or write.
  virtual bool is_device() const = 0;

  /// Returns zeroed memory. Host memory is not touched until it is used.
  virtual Result<Buffer> allocate(std::size_t bytes) const = 0;
  /// Copies `host` to the start of `target`, after the work on `stream`, and waits for the copy.
  virtual Status upload(std::span<const std::byte> host, std::span<std::byte> target,
                        Stream stream = {}) const = 0;
  /// Copies `source` to the start of `host`, after the work on `stream`, and waits for the copy.
  virtual Status download(std::span<const std::byte> source, std::span<std::byte> host,
                          Stream stream = {}) const = 0;

  /// Quantises token t of `rows` into slot t of `slots` [tokens]; -1 is skipped. Values beyond the
  /// format's range saturate. The slots must differ from each other.
  virtual Status write_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                             const TokenRows<InputView>& rows, Stream stream = {}) const = 0;

  /// `write_cache` for MLA, fused with the latent's norm and the rope key's rotation. The position
  /// of a token whose slot is -1 is not read. Interleaved rope columns stay interleaved, whereas
  /// transformers caches them de-interleaved: set `rows.rotation.deinterleave` for its order.
  virtual Status write_latents(const CacheView& cache, std::span<const std::int64_t> slots,
                               const LatentRows& rows, Stream stream = {}) const = 0;

  /// Dequantises slot `slots[t]` into token t of `rows`; -1 gives zeros.
  virtual Status gather_cache(const CacheView& cache, std::span<const std::int64_t> slots,
                              const TokenRows<OutputView>& rows, Stream stream = {}) const = 0;

  /// Copies the stored bytes of `from[i]` to `to[i]`, as if one after another; a pair with a -1 is
  /// skipped. The two caches may be the same; they must have the same RowLayout and FP8 scales.
  virtual Status copy_cache(const CacheView& source, std::span<const std::int64_t> from,
                            const CacheView& target, std::span<const std::int64_t> to,
                            Stream stream = {}) const = 0;

  virtual Status merge_states(const MergeArgs& args, Stream stream = {}) const = 0;

  /// Normalises, rotates, scales and gates rows: the elementwise work between a layer's matmuls.
  virtual Status transform_rows(const TransformArgs& args, Stream stream = {}) const = 0;

  /// A matmul with weights in their stored type. Input and output must not overlap.
  virtual Status multiply(const ProductArgs& args, Stream stream = {}) const = 0;

 protected:
  explicit Backend(detail::BackendKey /*key*/) {}

 private:
  friend class Plan;

  /// `options` has been checked, and its `max_workers` is at least 1.
  virtual Result<std::shared_ptr<const detail::AttentionKernel>> make_kernel(
      const AttentionShape& shape, const PlanOptions& options) const = 0;
};

using BackendPtr = std::shared_ptr<const Backend>;

}  // namespace latentkv
