// MLA between the projections: from each head's query to each head's output, over the latent cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "latentkv/attention/plan.hpp"
#include "latentkv/detail/attention/check_operations.hpp"
#include "latentkv/detail/layer/batch_slices.hpp"
#include "latentkv/detail/layer/expanded_attention.hpp"
#include "latentkv/detail/layer/padded_attention.hpp"
#include "latentkv/detail/layer/workspace.hpp"

namespace latentkv {

/// The two ways to compute MLA. They differ only in rounding and in cost.
enum class MlaForm {
  automatic,  ///< Each sequence takes the form with fewer operations.
  absorbed,   ///< Queries move into the latent space and read the cache in place: decode.
  expanded,   ///< Latents are expanded into every head's keys and values: long prefills.
};

struct MlaOptions {
  PlanOptions plan;
  /// A tree or sparse mask, `plan.batch_invariant` and a device each need the absorbed form.
  MlaForm form = MlaForm::automatic;
  /// How many keys the expanded form holds at once. It bounds the workspace.
  int chunk_keys = 512;
};

/// For an engine that runs its own projections. It holds no weights, so one object serves all
/// layers of a shape. Immutable and cheap to copy; concurrent calls need separate workspaces.
class LatentAttention {
 public:
  /// `expanded` is `AttentionShape::expanded`, or a config's `expanded_shape()`: the widths of the
  /// queries and the output. `kv_lora_rank` is the width of the cached latent.
  static Result<LatentAttention> create(const BackendPtr& backend, const AttentionShape& expanded,
                                        int kv_lora_rank, const MlaOptions& options) {
    LATENTKV_ASSIGN(const AttentionShape absorbed,
                    AttentionShape::absorbed(expanded.num_heads(), kv_lora_rank,
                                             expanded.rope_dim(), expanded.softmax_scale()));
    if (backend == nullptr) return detail::invalid("backend is null");
    LATENTKV_TRY(check_options(*backend, expanded, kv_lora_rank, options));
    const auto for_slices = [&](int rows) {
      PlanOptions sliced = options.plan;
      sliced.max_query_tokens = slice_capacity(*backend, rows, expanded.num_heads(), options.plan);
      return sliced;
    };
    LATENTKV_ASSIGN(Plan plan, Plan::create(backend, absorbed, for_slices(kAbsorbedRows)));
    LatentAttention attention(backend, expanded, std::move(plan), options);

    const bool may_expand = options.form == MlaForm::automatic && options.plan.max_query_tokens > 1;
    if (options.form == MlaForm::expanded ||
        (may_expand && expanded_form_blocker(*backend, options.plan).empty())) {
      LATENTKV_ASSIGN(attention.expanded_, detail::ExpandedAttention::create(
                                               backend, expanded, kv_lora_rank,
                                               for_slices(kExpandedRows), options.chunk_keys));
    }
    attention.workspace_bytes_ = attention.measure_workspace();
    return attention;
  }

  /// The layout that the cache must have.
  const RowLayout& layout() const { return absorbed_.layout(); }

  /// The kernel that decoding runs.
  std::string_view kernel_name() const {
    return (form_ == MlaForm::expanded ? expanded_->plan() : absorbed_).kernel_name();
  }

  /// The size of a call's workspace, at any alignment. It does not grow with the context.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// `cache` already holds the queries' own tokens. `kv_b_proj` is [heads * (nope + v), rank].
  /// `args.query` is [tokens, heads, nope] and `args.output` is [tokens, heads, v]; the rest is as
  /// for `Plan::attend`, except that every call makes its own schedule.
  ///
  /// `tokens` is at least the last query offset. A device back end, whose offsets host code cannot
  /// read, computes `tokens` rows, and writes zeros to the rows outside the batch.
  Status attend(const CacheView& cache, const WeightView& kv_b_proj, const AttentionArgs& args,
                int tokens, std::span<std::byte> workspace, Stream stream = {}) const {
    LATENTKV_TRY(detail::check_workspace(workspace, workspace_bytes()));
    LATENTKV_TRY(check_call(cache, kv_b_proj, args, tokens, max_query_tokens_));
    return attend_checked(cache, kv_b_proj, args, tokens, workspace, stream);
  }

 private:
  friend class MlaLayer;

  /// The most rows, of one token and head, that each form holds at once on a CPU. Each slice of the
  /// expanded form expands the keys again, so its slices are longer.
  static constexpr int kAbsorbedRows = 64 * 1024;
  static constexpr int kExpandedRows = 384 * 1024;

  /// Host code cannot cut a batch that lies on a device.
  static int slice_capacity(const Backend& backend, int rows, int heads,
                            const PlanOptions& options) {
    return backend.is_device() ? options.max_query_tokens
                               : detail::slice_tokens(rows, heads, options.max_query_tokens);
  }

  struct Scratch {
    float* queries;        ///< [tokens, heads, rank]
    float* latent_output;  ///< [tokens, heads, rank]: attention's output, in the latent space.
    std::span<std::byte> plan;
  };

  LatentAttention(BackendPtr backend, const AttentionShape& shape, Plan absorbed,
                  const MlaOptions& options)
      : backend_(std::move(backend)),
        shape_(shape),
        absorbed_(std::move(absorbed)),
        form_(options.form),
        max_query_tokens_(options.plan.max_query_tokens) {}

  /// The option that rules out the expanded form; empty if nothing does.
  static std::string expanded_form_blocker(const Backend& backend, const PlanOptions& options) {
    if (backend.is_device()) return "a device back end, whose lengths the host cannot read,";
    if (options.batch_invariant) return "batch_invariant";
    if (detail::is_range_mask(options.mask)) return {};
    return detail::concat("a ", to_string(options.mask), " mask");
  }

  static Status check_options(const Backend& backend, const AttentionShape& shape, int rank,
                              const MlaOptions& options) {
    using namespace detail;
    if (shape.values_alias_keys() || shape.group_size() != 1) {
      return invalid("the shape is absorbed or grouped, expected an expanded shape");
    }
    if (options.plan.extra_cache_format) {
      return unsupported("extra_cache_format is set, but only a Plan takes an extra cache");
    }
    LATENTKV_TRY(check_range("form", static_cast<int>(options.form), 0,
                             static_cast<int>(MlaForm::expanded)));
    const std::int64_t width =
        std::int64_t{shape.num_heads()} * (rank + shape.key_dim() + shape.value_dim());
    LATENTKV_TRY(check_workspace_rows("chunk_keys", options.chunk_keys, width));
    LATENTKV_TRY(check_workspace_rows("max_query_tokens", options.plan.max_query_tokens, width));
    const std::string cause = expanded_form_blocker(backend, options.plan);
    if (options.form != MlaForm::expanded || cause.empty()) return {};
    return unsupported("form is expanded, but ", cause, " needs the absorbed form");
  }

  /// The checks that `attend` makes before it writes anything. On a device they read no array.
  Status check_call(const CacheView& cache, const WeightView& kv_b_proj, const AttentionArgs& args,
                    int tokens, int max_tokens) const {
    using namespace detail;
    const int rows = shape_.num_heads() * head_rows();
    LATENTKV_TRY(check_weights(kv_b_proj).with_context("kv_b_proj"));
    LATENTKV_TRY(check_range("kv_b_proj.rows", kv_b_proj.rows, rows, rows));
    LATENTKV_TRY(check_range("kv_b_proj.cols", kv_b_proj.cols, rank(), rank()));
    // The expanded form keeps its accumulator in the output.
    if (expanded_ && args.output.dtype != DType::f32) {
      return unsupported("output.dtype is ", to_string(args.output.dtype),
                         ", expected f32 unless the form is absorbed");
    }
    if (form_ == MlaForm::expanded && takes_drafts(mask()) && !args.mask.drafts.empty()) {
      return unsupported("form is expanded, but mask.drafts needs the absorbed form");
    }
    return padded().check(shape_, cache, args, tokens, max_tokens);
  }

  detail::PaddedAttention padded() const { return {*backend_, absorbed_}; }
  MaskKind mask() const { return absorbed_.options().mask; }
  int rank() const { return absorbed_.shape().key_dim(); }
  /// One head's rows of `kv_b_proj`: the key rows, then the value rows.
  int head_rows() const { return shape_.key_dim() + shape_.value_dim(); }

  detail::SliceArrays take_arrays(detail::Arena& arena) const {
    return detail::SliceArrays::take(arena, absorbed_.options().max_sequences);
  }

  Scratch partition(detail::Arena& arena) const {
    const std::int64_t rows =
        std::int64_t{absorbed_.options().max_query_tokens} * shape_.num_heads();
    return {arena.take<float>(rows * rank()), arena.take<float>(rows * rank()),
            detail::take_bytes(arena, absorbed_.workspace_bytes())};
  }

  std::size_t measure_workspace() const {
    detail::Arena for_absorbed;
    take_arrays(for_absorbed);
    detail::Arena for_expanded = for_absorbed;
    if (form_ != MlaForm::expanded) partition(for_absorbed);
    if (expanded_) expanded_->reserve(for_expanded);
    return std::max(for_absorbed.bytes(), for_expanded.bytes());
  }

  Status attend_checked(const CacheView& cache, const WeightView& kv_b_proj, AttentionArgs args,
                        int tokens, std::span<std::byte> workspace, Stream stream) const {
    const Batch& batch = args.batch;
    if (batch.num_sequences() == 0 || tokens == 0) return {};
    args.reuse_schedule = false;
    detail::Arena arena(workspace);
    const detail::SliceArrays arrays = take_arrays(arena);
    if (backend_->is_device()) {
      return attend_absorbed(cache, kv_b_proj, args, tokens, arrays.offsets, arena, stream);
    }

    // Neighbouring absorbed sequences run together, so that they share one read of the weights.
    for (int first = 0, end = 0; first < batch.num_sequences(); first = end) {
      const bool expands = should_expand(args, first);
      end = first + 1;
      while (!expands && end < batch.num_sequences() && !should_expand(args, end)) {
        ++end;
      }
      const int capacity = (expands ? expanded_->plan() : absorbed_).options().max_query_tokens;
      detail::BatchSlice slice = detail::BatchSlice::before(batch, first);
      while ((slice = slice.next(batch, end, capacity)).tokens() > 0) {
        AttentionArgs part = detail::from_token(args, slice.first_token);
        arrays.narrow(part, mask(), slice);
        LATENTKV_TRY(expands ? expanded_->attend(cache, kv_b_proj, part, arena, stream)
                             : attend_absorbed(cache, kv_b_proj, part, slice.tokens(),
                                               arrays.offsets, arena, stream));
      }
    }
    return {};
  }

  /// Compares the two forms' multiplications for one head. The absorbed form takes each query
  /// through `kv_b_proj`. The expanded form takes each key through it, but then pays less for each
  /// query-key pair.
  bool should_expand(const AttentionArgs& args, int sequence) const {
    if (form_ != MlaForm::automatic || !expanded_) return form_ == MlaForm::expanded;
    if (detail::has_drafts(mask(), args.mask, args.batch, sequence)) return false;
    // An expanded sequence reads the weights by itself, which takes as long as this many tokens.
    constexpr double kTokensPerWeightRead = 16;
    const int first = args.batch.query_offsets[sequence];
    const int end = args.batch.query_offsets[sequence + 1];
    double pairs = 0;
    KeyRange bounds;
    for (int token = first; token < end; ++token) {
      const KeyRange range = detail::visible_range(mask(), args.batch, args.mask, sequence, token);
      pairs += range.end - range.begin;
      bounds = detail::covering_range(std::array{bounds, range}, kMaxKvLength);
    }
    const double projection = static_cast<double>(head_rows()) * rank();
    const double absorbed = (end - first) * projection + pairs * 2 * rank();
    const double expanded =
        (bounds.end - bounds.begin + kTokensPerWeightRead) * projection + pairs * head_rows();
    return expanded < absorbed;
  }

  Status attend_absorbed(const CacheView& cache, const WeightView& kv_b_proj,
                         const AttentionArgs& args, int tokens, std::int32_t* offsets,
                         detail::Arena arena, Stream stream) const {
    const Scratch scratch = partition(arena);
    const int heads = shape_.num_heads();
    const OutputView queries = OutputView::dense(scratch.queries, DType::f32, heads, rank());
    ProductArgs product{.weights = kv_b_proj.row_window(0, shape_.key_dim()),
                        .input = args.query,
                        .output = queries,
                        .tokens = tokens,
                        .heads = heads,
                        .head_row_step = head_rows(),
                        .transposed = true,
                        .batch_invariant = absorbed_.options().batch_invariant};
    LATENTKV_TRY(backend_->multiply(product, stream));

    AttentionArgs latent = args;
    latent.query = queries;
    // A device's matrix cores run a matmul only if its input has the weights' 16-bit type.
    const bool keeps_16_bits = backend_->is_device() && args.output.dtype == kv_b_proj.dtype &&
                               kv_b_proj.scales == nullptr;
    latent.output = OutputView::dense(
        scratch.latent_output, keeps_16_bits ? args.output.dtype : DType::f32, heads, rank());
    LATENTKV_TRY(padded().attend(cache, latent, tokens, offsets, scratch.plan, stream));

    product.weights = kv_b_proj.row_window(shape_.key_dim(), shape_.value_dim());
    product.input = latent.output;
    product.output = args.output;
    product.transposed = false;
    return backend_->multiply(product, stream);
  }

  BackendPtr backend_;
  AttentionShape shape_;  ///< The expanded shape.
  Plan absorbed_;
  std::optional<detail::ExpandedAttention> expanded_;  ///< Absent if no call can need it.
  MlaForm form_;
  int max_query_tokens_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace latentkv
