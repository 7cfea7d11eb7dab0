// MLA between the projections, without checks: what MlaLayer and LatentAttention both call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "latentkv/detail/layer/layer_ops.hpp"
#include "latentkv/detail/layer/workspace.hpp"
#include "latentkv/layer/mla_options.hpp"

namespace latentkv::detail {

/// A call that has been checked, and that has at least one sequence and one token.
struct MlaArgs {
  const CacheView& cache;
  const WeightView& kv_b_proj;  ///< [heads * (nope + v), rank]
  AttentionArgs attention;      ///< At the expanded shape's widths.
  int tokens = 0;
  /// If it has tokens, the rotation that `attention.query_rope` still needs. A GPU runs it beside
  /// its first matmul.
  TransformArgs query_rope;
  ScheduledPlan* shared_plan = nullptr;  ///< For the absorbed form's `LayerOps::attend`.
};

/// One subclass for CPUs, which reads the batch, and one for devices. Immutable.
class MlaAttention {
 public:
  virtual ~MlaAttention() = default;

  const Plan& absorbed_plan() const { return absorbed_; }
  /// The kernel that decoding runs.
  virtual std::string_view kernel_name() const = 0;
  /// The size of the memory under `attend`'s arena, at any alignment.
  virtual std::size_t workspace_bytes() const = 0;

  /// Refuses arguments that the forms on offer cannot take.
  virtual Status check(const AttentionArgs& args) const {
    if (form_ != MlaForm::expanded || !accepts_draft_mask(mask()) || args.mask.drafts.empty())
      return {};
    return unsupported("form is expanded, but mask.drafts needs the absorbed form");
  }

  virtual Status attend(const LayerOps& ops, const MlaArgs& args, Arena arena) const = 0;

 protected:
  MlaAttention(const AttentionShape& expanded, Plan absorbed, MlaForm form, DType activation_type)
      : shape_(expanded),
        absorbed_(std::move(absorbed)),
        form_(form),
        activation_type_(activation_type) {}

  MlaForm form() const { return form_; }
  MaskKind mask() const { return absorbed_.options().mask; }

  /// Compares the two forms' multiplications for one head. The absorbed form takes each query
  /// through `kv_b_proj`. The expanded form takes each key through it, but then pays less for each
  /// query-key pair.
  bool expanding_is_cheaper(double queries, double keys, double pairs) const {
    // The expanded form reads the weights by itself, which takes as long as this many tokens.
    constexpr double kTokensPerWeightRead = 16;
    const double projection = static_cast<double>(head_rows()) * rank();
    const double absorbed = queries * projection + pairs * 2 * rank();
    const double expanded = (keys + kTokensPerWeightRead) * projection + pairs * head_rows();
    return expanded < absorbed;
  }

  void reserve_absorbed(Arena& arena) const { partition(arena, 0); }

  /// `latent_type`, which is no wider than the activations', is that of attention's output.
  Status attend_absorbed(const LayerOps& ops, const MlaArgs& args, DType latent_type,
                         Arena arena) const {
    const Scratch scratch = partition(arena, args.tokens);
    ProductArgs product{.weights = args.kv_b_proj.row_window(0, shape_.key_dim()),
                        .input = args.attention.query,
                        .output = scratch.queries.output(),
                        .tokens = args.tokens,
                        .heads = shape_.num_heads(),
                        .head_row_step = head_rows(),
                        .transposed = true};
    AttentionArgs latent = args.attention;
    latent.query = scratch.queries.input();
    latent.output = scratch.latent_output.output();
    latent.output.dtype = latent_type;
    FusedOps absorb{.products = {&product, 1}};
    absorb.transform = args.query_rope;
    absorb.padding = ops.pad(latent, args.tokens, scratch.offsets);
    LATENTKV_TRY(ops.run(absorb));
    LATENTKV_TRY(ops.attend(absorbed_, args.cache, latent, scratch.plan, args.shared_plan));

    product.weights = args.kv_b_proj.row_window(shape_.key_dim(), shape_.value_dim());
    product.input = latent.output;
    product.output = args.attention.output;
    product.transposed = false;
    return ops.multiply({product});
  }

 private:
  struct Scratch {
    Rows queries;           ///< [tokens, heads, rank]
    Rows latent_output;     ///< [tokens, heads, rank]: attention's output, in the latent space.
    std::int32_t* offsets;  ///< [sequences + 1]
    std::span<std::byte> plan;
  };

  int rank() const { return absorbed_.shape().key_dim(); }
  /// One head's rows of `kv_b_proj`: the key rows, then the value rows.
  int head_rows() const { return shape_.key_dim() + shape_.value_dim(); }

  Scratch partition(Arena& arena, int tokens) const {
    const PlanOptions& options = absorbed_.options();
    const auto rows = [&] {
      return take_rows(arena, options.max_query_tokens, tokens, shape_.num_heads(), rank(),
                       activation_type_);
    };
    return {rows(), rows(), arena.take<std::int32_t>(options.max_sequences + 1),
            take_bytes(arena, absorbed_.workspace_bytes())};
  }

  AttentionShape shape_;  ///< The expanded shape.
  Plan absorbed_;
  MlaForm form_;
  DType activation_type_;
};

}  // namespace latentkv::detail
