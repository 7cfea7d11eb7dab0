// What a GPU plan holds: the checks, the workspace and the three launches of a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "gpu/attention/combine_kernel.hpp"
#include "gpu/attention/invariant_combine_kernel.hpp"
#include "gpu/attention/kernel_list.hpp"
#include "gpu/attention/schedule_kernel.hpp"
#include "gpu/device.hpp"
#include "latentkv/detail/attention/check_indices.hpp"
#include "latentkv/detail/attention/plan_id.hpp"
#include "latentkv/detail/core/arena.hpp"

namespace latentkv::detail::gpu {

template <class Api>
class DeviceAttention final : public AttentionKernel {
 public:
  static Result<std::shared_ptr<const AttentionKernel>> create(const Device<Api>& device,
                                                               const AttentionShape& shape,
                                                               const PlanOptions& options,
                                                               MainKernel main) {
    const auto kernel = std::make_shared<DeviceAttention>(device, shape, options, std::move(main));
    if (kernel->max_tiles() <= kMaxCount) return {kernel};
    return unsupported("max_query_tokens is ", options.max_query_tokens, ", which at ",
                       shape.num_heads(), " heads makes more than 2^31 Q tiles");
  }

  DeviceAttention(Device<Api> device, const AttentionShape& shape, const PlanOptions& options,
                  MainKernel main)
      : device_(std::move(device)), shape_(shape), options_(options), main_(std::move(main)) {}

  std::string_view name() const override { return main_.name; }

  std::size_t workspace_bytes() const override {
    Arena arena;
    partition(arena);
    return arena.bytes();
  }

  int num_phases() const override { return 1; }
  DType query_type() const override { return main_.query_type; }

  Status run_phase(const AttentionCall& /*call*/, int /*phase*/, int /*worker*/,
                   int /*workers*/) const override {
    return unsupported("run_phase is for host threads; on a GPU call attend with a stream");
  }

  Status run(const AttentionCall& call, Stream stream) const override {
    if (call.args.batch.num_sequences() == 0) return {};
    LATENTKV_ASSIGN(const int tokens, mask_tokens(call.args));
    const AttentionParams params = make_params(call.cache, call.args);
    LATENTKV_TRY(check(call, params));
    Arena arena(call.workspace);
    Schedule schedule = partition(arena);
    schedule.fingerprint = fingerprint(params, tokens);
    if (!call.args.reuse_schedule) LATENTKV_TRY(write_schedule(params, schedule, tokens, stream));
    LATENTKV_TRY(main_.launch(params, schedule, stream));
    const int combined_rows = main_.blocks * main_.tile_rows;
    if (schedule.batch_invariant) {
      return device_.launch(InvariantCombineKernel<Gpu>{params, schedule}, combined_rows, 0,
                            stream);
    }
    return device_.launch(CombineKernel<Gpu>{params, schedule}, combined_rows, 0, stream);
  }

 private:
  using Gpu = typename Api::Gpu;

  std::int64_t max_tiles() const {
    const std::int64_t tokens = options_.max_query_tokens;
    const int group = shape_.group_size();
    if (options_.mask == MaskKind::sparse) return tokens * ceil_div(group, main_.tile_rows);
    return tokens * group / main_.tile_rows +
           std::min<std::int64_t>(options_.max_sequences, tokens);
  }

  Schedule partition(Arena& arena) const {
    const std::int64_t buffers_per_block =
        options_.batch_invariant ? kBlockBuffers + kPoolBuffersPerBlock : 2;
    const std::int64_t partial_rows = buffers_per_block * main_.blocks * main_.tile_rows;
    return {.fingerprint = 0,
            .blocks = main_.blocks,
            .tile_rows = main_.tile_rows,
            .tile_keys = main_.tile_keys,
            .batch_invariant = options_.batch_invariant,
            .header = arena.take<ScheduleHeader>(1),
            .tile_offsets = arena.take<std::int64_t>(options_.max_sequences + 1),
            .tiles = arena.take<QTile>(max_tiles()),
            .item_offsets = arena.take<std::int64_t>(max_tiles() + 1),
            .padded_offsets = arena.take<std::int64_t>(main_.blocks + 1),
            .split_tiles = arena.take<SplitTile>(main_.blocks),
            .partial_outputs = arena.take<float>(partial_rows * shape_.value_dim()),
            .partial_lses = arena.take<float>(partial_rows),
            .invariant = invariant_arrays(arena, partial_rows)};
  }

  InvariantArrays invariant_arrays(Arena& arena, std::int64_t partial_rows) const {
    if (!options_.batch_invariant) return {};
    return {.chunk_splits = arena.take<int>(1),
            .buffer_offsets = arena.take<std::int64_t>(max_tiles() + 1),
            .partial_sums = arena.take<float>(partial_rows),
            .row_scales = arena.take<RowMergeScales>(std::int64_t{main_.blocks} * main_.tile_rows)};
  }

  /// A part that the row lacks gets the key's plane, so that its address is always valid.
  static KvCacheParams cache_params(const CacheView& view, const SparseIndices& table,
                                    int first_key) {
    KvCacheParams cache{
        .parts = {CachePart::key(view), CachePart::rope(view), CachePart::value(view)},
        .page_size = FastDivmod(view.page_size),
        .num_pages = static_cast<int>(view.num_pages),
        .entries = address_of(table.slots),
        .entries_per_row = table.width,
        .first_key = first_key,
        .list_lengths = address_of(table.lengths)};
    for (CachePart& part : cache.parts) {
      if (part.width == 0) part.plane = view.key;
    }
    return cache;
  }

  /// A page table as rows of entries. Only a padded table's rows are sequences.
  static SparseIndices rows_of(const PageTableView& table) {
    if (table.kind() == PageTableView::Kind::contiguous) return {table.offsets(), 1};
    return {table.pages(), table.kind() == PageTableView::Kind::padded ? table.row_stride() : 1};
  }

  std::span<const std::uint64_t> draft_bits(const MaskData& mask) const {
    if (options_.mask == MaskKind::tree) return mask.tree;
    return accepts_draft_mask(options_.mask) ? mask.drafts : std::span<const std::uint64_t>();
  }

  /// Arrays that the plan does not read stay null.
  AttentionParams make_params(const CacheView& cache, const AttentionArgs& args) const {
    const bool is_sparse = options_.mask == MaskKind::sparse;
    const PageTableView table = is_sparse ? PageTableView() : args.batch.page_table;
    int keys_per_entry = is_sparse ? 1 : cache.page_size;
    if (table.kind() == PageTableView::Kind::contiguous) keys_per_entry = kMaxCount;
    const int first_extra_key =
        args.extra ? round_up(args.mask.sparse_width, main_.tile_keys) : kMaxCount;
    return {
        .caches = {cache_params(cache, is_sparse ? SparseIndices::first(args) : rows_of(table), 0),
                   cache_params(args.extra ? args.extra->cache : cache, SparseIndices::extra(args),
                                first_extra_key)},
        .kv_heads = shape_.num_kv_heads(),
        .group_size = shape_.group_size(),
        .value_dim = shape_.value_dim(),
        .logit_scale = static_cast<float>(shape_.softmax_scale() * kLog2E),
        .output_scale = 1,
        .sequences = args.batch.num_sequences(),
        .query_offsets = args.batch.query_offsets.data(),
        .kv_lengths = is_sparse ? nullptr : args.batch.kv_lengths.data(),
        .table_kind = table.kind(),
        .page_entries = std::ssize(table.pages()),
        .page_offsets = table.offsets().data(),
        .keys_per_entry = FastDivmod(keys_per_entry),
        .mask = options_.mask,
        .ranges = options_.mask == MaskKind::ranges ? args.mask.ranges.data() : nullptr,
        .tree = address_of(draft_bits(args.mask)),
        .query = args.query,
        .query_rope = shape_.rope_dim() > 0 ? args.query_rope : args.query,
        .output = args.output,
        .lse = args.lse,
        .sinks = address_of(args.sinks)};
  }

  /// FNV-1a of the plan and of every size that a schedule's indices are checked against.
  std::uint64_t fingerprint(const AttentionParams& params, int mask_tokens) const {
    constexpr std::uint64_t kPrime = 0x100000001B3;
    std::uint64_t hash = reinterpret_cast<std::uintptr_t>(this);
    for (const std::int64_t value : std::initializer_list<std::int64_t>{
             number_, params.sequences, static_cast<int>(params.table_kind), params.page_entries,
             params.keys_per_entry.value(), params.caches[0].entries_per_row,
             params.caches[1].entries_per_row, mask_tokens, params.tree != nullptr}) {
      hash = (hash ^ value) * kPrime;
    }
    return hash;
  }

  static std::size_t tokens_of(const SparseIndices& lists) {
    const std::size_t tokens = lists.slots.size() / lists.width;
    return lists.lengths.empty() ? tokens : std::min(tokens, lists.lengths.size());
  }

  /// The number of tokens for which the call has mask data.
  Result<int> mask_tokens(const AttentionArgs& args) const {
    const MaskData& mask = args.mask;
    std::size_t tokens = kMaxCount;
    if (options_.mask == MaskKind::ranges) tokens = mask.ranges.size();
    if (options_.mask == MaskKind::tree) tokens = mask.tree.size();
    if (!draft_bits(mask).empty()) tokens = std::min(tokens, draft_bits(mask).size());
    if (options_.mask == MaskKind::sparse) tokens = tokens_of(SparseIndices::first(args));
    if (args.extra) tokens = std::min(tokens, tokens_of(SparseIndices::extra(args)));
    if (tokens > 0) return static_cast<int>(std::min<std::size_t>(tokens, kMaxCount));
    return invalid("the plan's mask is ", to_string(options_.mask),
                   ", but args.mask has no data for it",
                   args.extra ? ", or args.extra has none" : "");
  }

  Status check_planes(const KvCacheParams& cache) const {
    return device_.check_accessible({{"cache.key", cache.parts[key_part].plane.data},
                                     {"cache.rope", cache.parts[rope_part].plane.data},
                                     {"cache.value", cache.parts[value_part].plane.data},
                                     {"cache.scales", cache.parts[key_part].scales.data}});
  }

  Status check(const AttentionCall& call, const AttentionParams& params) const {
    // Only the device knows the token count. Checking two tokens catches a stride left at 0.
    const int tokens = std::min({params.sequences, options_.max_query_tokens, 2});
    LATENTKV_TRY(check_query_views(shape_, call.args, tokens));
    const KvCacheParams& first = params.caches[0];
    const KvCacheParams& extra = params.caches[1];
    LATENTKV_TRY(check_planes(first));
    LATENTKV_TRY(check_planes(extra).with_context("extra"));
    const bool is_sparse = options_.mask == MaskKind::sparse;
    return device_.check_accessible(
        {{"workspace", call.workspace.data()},
         {"query_offsets", params.query_offsets},
         {"kv_lengths", params.kv_lengths},
         {"page_table.offsets", params.page_offsets},
         {is_sparse ? "mask.sparse_slots" : "page_table.pages", first.entries},
         {"mask.ranges", params.ranges},
         {options_.mask == MaskKind::tree ? "mask.tree" : "mask.drafts", params.tree},
         {"mask.sparse_lengths", first.list_lengths},
         {"extra.slots", extra.entries},
         {"extra.lengths", extra.list_lengths},
         {"query", params.query.data},
         {"query_rope", params.query_rope.data},
         {"output", params.output.data},
         {"lse", params.lse.data},
         {"sinks", params.sinks}});
  }

  /// The allowed sizes of a block group, as a bit set. A size must span few tokens, and leave few
  /// blocks without a group.
  std::uint32_t allowed_group_sizes() const {
    constexpr int kBlocksPerIdleBlock = 16;
    std::uint32_t sizes = 1U << 1;
    for (int size = 2; size <= kMaxGroupBlocks; ++size) {
      const bool few_tokens =
          size * main_.tile_rows <= main_.max_group_tokens * shape_.group_size();
      const bool few_idle = main_.blocks % size * kBlocksPerIdleBlock <= main_.blocks;
      if (few_tokens && few_idle) sizes |= 1U << size;
    }
    return sizes;
  }

  Status write_schedule(const AttentionParams& params, const Schedule& schedule, int tokens,
                        Stream stream) const {
    constexpr int kMinSplitKeys = 128;
    const ScheduleKernel<Gpu> kernel{
        .params = params,
        .schedule = schedule,
        .max_query_tokens = options_.max_query_tokens,
        .max_kv_length = options_.max_kv_length,
        .mask_tokens = tokens,
        .allowed_group_sizes = allowed_group_sizes(),
        .min_work_per_group = kMinSplitKeys / main_.tile_keys + kWorkItemOverhead};
    return device_.launch(kernel, 1, sizeof(typename ScheduleKernel<Gpu>::Shared), stream);
  }

  Device<Api> device_;
  AttentionShape shape_;
  PlanOptions options_;
  MainKernel main_;
  std::int64_t number_ = next_plan_id();
};

}  // namespace latentkv::detail::gpu
