// The description of an attention problem: what a plan fixes, and what each call supplies.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "latentkv/cache/format.hpp"
#include "latentkv/cache/view.hpp"
#include "latentkv/core/views.hpp"

namespace latentkv {

/// Which keys a query sees. A sequence has q queries and kv_len keys.
enum class MaskKind {
  causal,  ///< Aligned to the end: query i sees keys up to kv_len - q + i.
  none,    ///< All keys.
  ranges,  ///< One range of positions for each query: sliding windows, shards.
  tree,    ///< The last q keys are draft tokens, seen by ancestry; all earlier keys are seen.
  sparse,  ///< A list of cache slots for each query. Lengths and page table are not read.
};

enum class Precision {
  exact,  ///< f32 arithmetic.
  fast,   ///< On CPUs, int16 matmuls where faster, and no PV for negligible keys.
};

constexpr std::string_view to_string(MaskKind mask) {
  switch (mask) {
    case MaskKind::causal: return "causal";
    case MaskKind::none: return "none";
    case MaskKind::ranges: return "ranges";
    case MaskKind::tree: return "tree";
    case MaskKind::sparse: return "sparse";
  }
  return "unknown";
}

constexpr std::string_view to_string(Precision precision) {
  return precision == Precision::exact ? "exact" : "fast";
}

inline constexpr int kMaxDraftTokens = 64;
inline constexpr int kMaxKvLength = 1 << 30;

struct PlanOptions {
  CacheFormat cache_format = CacheFormat::bf16;
  MaskKind mask = MaskKind::causal;
  Precision precision = Precision::exact;
  /// Makes a row's output bits independent of the other rows of the batch, the page size, where its
  /// pages lie, the number of workers, the query length, the chunking and the capacities below.
  bool batch_invariant = false;

  int max_sequences = 1;
  int max_query_tokens = 1;  ///< Total over the batch.
  /// The maximum keys of one sequence; under a sparse mask, the maximum slots of one query, in both
  /// caches together.
  int max_kv_length = 1 << 20;
  /// The maximum number of workers that share a call. 0 means the back end's thread count.
  int max_workers = 0;
  /// The format of `AttentionArgs::extra`'s cache, if calls may have one. It needs a sparse mask
  /// and an absorbed shape.
  std::optional<CacheFormat> extra_cache_format;
  /// For layers and LatentAttention on a GPU: the type of their activations. With f16 or bf16 their
  /// matmuls round both operands to it, and run on matrix cores. A CPU and a Plan ignore it.
  DType activation_type = DType::f32;

  bool operator==(const PlanOptions&) const = default;
};

/// The sequences of one call. Prefill and decode may be mixed.
struct Batch {
  /// [sequences + 1], non-decreasing. Sequence s has query tokens query_offsets[s] up to
  /// query_offsets[s + 1]. Every per-token array is indexed by these numbers.
  std::span<const std::int32_t> query_offsets;
  /// [sequences]: keys in the cache, the queries' own included.
  std::span<const std::int32_t> kv_lengths;
  PageTableView page_table;
  /// Optional: at least the sum of `kv_lengths`, also in every replay of a graph. It tells host
  /// code how many keys MLA's expanded form has to expand on a GPU, where a sequence that ends
  /// beyond it gets NaN. 0 means unknown. A Plan ignores it.
  std::int64_t max_total_kv_length = 0;

  int num_sequences() const {
    return query_offsets.empty() ? 0 : static_cast<int>(query_offsets.size()) - 1;
  }
};

/// Positions [begin, end) of a sequence. What lies outside [0, kv_len) is ignored.
struct KeyRange {
  std::int32_t begin = 0;
  std::int32_t end = 0;
};

/// The data of a mask. Only the members for the plan's MaskKind are read.
struct MaskData {
  std::span<const KeyRange> ranges;  ///< [tokens]
  /// [tokens]. Bit j says whether the query sees its sequence's draft token j.
  std::span<const std::uint64_t> tree;
  /// [tokens, sparse_width] cache slots; -1 is skipped. These slots are 32-bit, as in FlashMLA,
  /// whereas the slots of cache writes are 64-bit, as in vLLM.
  std::span<const std::int32_t> sparse_slots;
  int sparse_width = 0;
  /// Optional, [tokens]: only this many of a token's slots are read. FlashMLA's `topk_length`.
  std::span<const std::int32_t> sparse_lengths;
  /// Optional with a causal or ranges mask, [tokens]. In a sequence of q <= kMaxDraftTokens
  /// queries, bit j says whether the query sees the j-th of the last q keys. It replaces causality
  /// among those keys, and narrows a range. Longer sequences ignore it, so drafts can run beside a
  /// prefill.
  std::span<const std::uint64_t> drafts;
};

/// Keys in a second cache, which join those of a sparse mask in one softmax. DeepSeek-V4 has its
/// window in one cache and its compressed entries in the other.
struct ExtraKeys {
  /// Has the first cache's widths and FP8 scale, but its own format and page size.
  CacheView cache;
  std::span<const std::int32_t> slots;  ///< [tokens, width]; -1 is skipped.
  int width = 0;
  std::span<const std::int32_t> lengths;  ///< Optional, as `MaskData::sparse_lengths`.
};

/// One call's arguments. All arrays are the caller's, in the back end's memory. Queries and output
/// are f32, f16 or bf16.
struct AttentionArgs {
  Batch batch;
  MaskData mask;
  InputView query;       ///< [tokens, heads, key_dim]
  InputView query_rope;  ///< [tokens, heads, rope_dim], already rotated. Unused at rope width 0.
  OutputView output;     ///< [tokens, heads, value_dim]. Zeros for a row that sees nothing.
  /// Optional, f32 [tokens, heads, 1]: the natural log of the sum of exp(scaled logit) over the
  /// visible keys. -infinity for a row that sees nothing. Never includes a sink.
  OutputView lse;
  /// Optional, [heads]: a logit that joins the softmax's denominator only. When states are merged,
  /// pass it to the last call alone.
  std::span<const float> sinks;
  /// Skips scheduling, for the later layers of a step. The workspace must hold this plan's schedule
  /// for the same lengths and ranges and, on a GPU, for a page table of the same size and offsets.
  bool reuse_schedule = false;
  std::optional<ExtraKeys> extra;
};

}  // namespace latentkv
