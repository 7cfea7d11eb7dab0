// A seeded attention problem with all its memory, for checking and timing back ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "conformance/aligned_allocator.hpp"
#include "conformance/mirror.hpp"
#include "conformance/relative_error.hpp"
#include "latentkv/attention/plan.hpp"

namespace latentkv::conformance {

/// Input distributions that stress quantised arithmetic in different ways.
enum class InputProfile {
  gaussian,
  spread_norms,      ///< Key norms differ 100-fold.
  outlier_keys,      ///< Every 64th channel of the keys is 30 times larger.
  outlier_both,      ///< As `outlier_keys`, in the queries too.
  outlier_balanced,  ///< As `outlier_keys`, with those query channels 30 times smaller.
  large_rope,        ///< Rope keys are 30 times larger, rope queries 30 times smaller.
  dominant_key,      ///< Key 0 takes nearly all attention, and has a small norm.
  sink_key,          ///< Column 0 is nonzero only in key 0, whose logit it raises by 20.
  /// As in a trained model: a sink with a small value, local keys, and a flat tail. Key 0 leads the
  /// tail by `sink_lead`, the last key by 2 less, and each key before that by 1/8 less again.
  /// Unlike the others, these keys depend on the sequence's length.
  peaked,
};

enum class MemoryLayout {
  packed,      ///< [pages, tokens, row]
  planar,      ///< An array for each part.
  head_major,  ///< [pages, heads, tokens, width] for each part, with gaps, and misaligned.
};

/// Keys, queries and masks depend only on the seed, `id` and the position, so the same sequence can
/// be placed in another batch, on other pages or in other chunks.
struct SequenceSpec {
  int queries = 1;
  int length = 0;
  int id = 0;
};

/// The second cache of a sparse problem. It holds as many keys as the first, but other ones.
struct ExtraSpec {
  CacheFormat format;
  int width;
  int page_size = 64;
};

struct ProblemSpec {
  AttentionShape shape;
  std::vector<SequenceSpec> sequences;
  CacheFormat format = CacheFormat::f16;
  MaskKind mask = MaskKind::causal;
  Precision precision = Precision::exact;
  bool batch_invariant = false;
  int sparse_width = 0;
  bool sparse_gaps = true;  ///< Whether some sparse slots are -1.
  int page_size = 64;
  PageTableView::Kind table = PageTableView::Kind::padded;
  MemoryLayout memory_layout = MemoryLayout::packed;
  DType query_type = DType::f32;
  DType query_rounding = DType::f32;  ///< Queries are rounded to this type first.
  int row_gap = 0;                    ///< Unused elements after each row of queries and outputs.
  bool sinks = false;
  InputProfile profile = InputProfile::gaussian;
  float logit_stddev = 1.0F;
  std::uint64_t seed = 0;
  float sink_lead = 20.0F;  ///< In natural logits, for the `peaked` profile.
  bool sparse_lengths =
      false;  ///< Whether the sparse lists have lengths, and bad slots after them.
  std::optional<ExtraSpec> extra;
  bool drafts = false;  ///< Whether a causal or ranges mask has random draft bits.

  std::string text() const;
};

/// Outputs [tokens, heads, value_dim] and log-sum-exps [tokens, heads].
struct Outcome {
  std::vector<float> output;
  std::vector<float> lse;
};

/// A call's arguments in a back end's memory. `host_args` points to the host originals.
struct PreparedCall {
  DeviceMirror mirror;
  CacheView cache;
  AttentionArgs args;
  AttentionArgs host_args;
};

/// `value`, rounded to `type`.
float rounded(float value, DType type);

/// Owns the memory of one problem. Every byte that a correct kernel does not use holds NaN, and the
/// pages are shuffled.
class Problem {
 public:
  static Result<std::unique_ptr<Problem>> create(const ProblemSpec& spec);
  /// An estimate of the bytes that `create` and one run allocate.
  static double memory_needed(const ProblemSpec& spec);

  const ProblemSpec& spec() const { return spec_; }
  const CacheView& cache() const { return cache_; }
  int tokens() const { return query_offsets_.back(); }

  PlanOptions plan_options(int workers = 0) const;
  /// Fills the problem's output buffers with NaN, and returns arguments that point to host memory.
  AttentionArgs prepare(DType output_type = DType::f32);
  /// Calls `prepare` and mirrors the arrays to `backend`. Call the mirror's `fetch` before
  /// `outcome`.
  Result<PreparedCall> place(const BackendPtr& backend, DType output_type = DType::f32);
  /// Truncates sequence s to its first `lengths[s]` keys, in place.
  void truncate(std::span<const int> lengths);
  /// Returns the outputs written since `prepare`. Fails if a gap between rows was overwritten.
  Result<Outcome> outcome() const;

  /// Calls `attend` on a GPU or when `workers` is 0. Otherwise runs each phase on the calling
  /// thread, one worker after another in shuffled order.
  Result<Outcome> run(const BackendPtr& backend, int workers = 0, DType output_type = DType::f32);

 private:
  Problem(const ProblemSpec& spec, const RowLayout& layout);

  void assign_pages();
  Status allocate_cache();
  PageTableView page_table() const;
  Status fill_cache();
  void fill_queries();
  void fill_mask();
  Status add_extra_cache();

  ProblemSpec spec_;
  CacheView cache_;
  std::vector<std::byte, AlignedAllocator<std::byte>> cache_memory_;
  std::vector<std::int32_t> query_offsets_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> pages_;
  std::vector<std::int32_t> page_offsets_;
  int pages_per_row_ = 0;
  std::vector<KeyRange> ranges_;
  std::vector<std::uint64_t> tree_;
  std::vector<std::int32_t> sparse_slots_;
  std::vector<std::int32_t> sparse_lengths_;
  std::unique_ptr<Problem> extra_;  ///< Lends its cache and its sparse lists.
  std::vector<float> sinks_;
  std::vector<std::byte> queries_;
  std::vector<std::byte> output_;
  DType output_type_ = DType::f32;
  std::vector<float> lse_;
};

}  // namespace latentkv::conformance
