#include "calls.hpp"

#include "boundary.hpp"
#include "enums.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "views.hpp"

namespace latentkv::c_api {
namespace {

Result<ExtraKeys> to_extra_keys(const latentkv_attention_args& args, std::size_t tokens) {
  LATENTKV_ASSIGN(const CacheView cache, to_cache("extra_cache", args.extra_cache));
  LATENTKV_TRY(detail::check_range("extra_width", args.extra_width, 1, kMaxKvLength));
  LATENTKV_ASSIGN(const auto slots,
                  to_span("extra_slots", args.extra_slots, tokens * args.extra_width));
  return ExtraKeys{cache, slots, args.extra_width, optional_span(args.extra_lengths, tokens)};
}

}  // namespace

// Ranges may be in device memory, so they are reinterpreted and the layouts must match.
static_assert(sizeof(latentkv_key_range) == sizeof(KeyRange) &&
              offsetof(latentkv_key_range, begin) == offsetof(KeyRange, begin) &&
              offsetof(latentkv_key_range, end) == offsetof(KeyRange, end));

Result<PlanOptions> to_plan_options(const latentkv_plan_options* caller) {
  LATENTKV_ASSIGN(const latentkv_plan_options given, read_struct("options", caller));
  constexpr int kDefaultMaxKvLength = 1 << 20;
  PlanOptions options{.batch_invariant = given.batch_invariant != 0,
                      .max_sequences = or_default(given.max_sequences, 1),
                      .max_query_tokens = or_default(given.max_query_tokens, 1),
                      .max_kv_length = or_default(given.max_kv_length, kDefaultMaxKvLength),
                      .max_workers = given.max_workers};
  LATENTKV_ASSIGN(options.cache_format, kFormatTable.from_c("cache_format", given.cache_format));
  LATENTKV_ASSIGN(options.mask, kMaskTable.from_c("mask", given.mask));
  LATENTKV_ASSIGN(options.precision, kPrecisionTable.from_c("precision", given.precision));
  LATENTKV_TRY(check_reserved("options", given.reserved));
  if (given.extra_cache_format != 0) {
    LATENTKV_ASSIGN(options.extra_cache_format,
                    kFormatTable.from_c("extra_cache_format", given.extra_cache_format));
  }
  return options;
}

Result<PageTableView> to_page_table(const latentkv_batch& batch) {
  LATENTKV_ASSIGN(const auto kind, kPagingTable.from_c("batch.paging", batch.paging));
  const std::size_t sequences = batch.num_sequences;
  if (kind == PageTableView::Kind::contiguous) {
    LATENTKV_ASSIGN(const auto slots, to_span("batch.first_slots", batch.first_slots, sequences));
    return PageTableView::contiguous(slots);
  }
  if (kind != PageTableView::Kind::padded) {
    const bool is_indirect = kind == PageTableView::Kind::indirect;
    LATENTKV_ASSIGN(const auto pages, to_span("batch.pages", batch.pages, batch.num_page_entries));
    LATENTKV_ASSIGN(const auto offsets, to_span("batch.page_offsets", batch.page_offsets,
                                                sequences + (is_indirect ? 0 : 1)));
    return is_indirect ? PageTableView::indirect(pages, offsets)
                       : PageTableView::compressed(pages, offsets);
  }
  LATENTKV_TRY(detail::check_range("batch.row_stride", batch.row_stride, 0, detail::kMaxCount));
  LATENTKV_ASSIGN(const auto pages,
                  to_span("batch.pages", batch.pages, sequences * batch.row_stride));
  return PageTableView::padded(pages, batch.row_stride);
}

Result<Batch> to_batch(const latentkv_batch& given, const PlanOptions& options, Indices indices) {
  LATENTKV_TRY(detail::check_range("batch.num_sequences (the plan's max_sequences bounds it)",
                                   given.num_sequences, 0, options.max_sequences));
  LATENTKV_TRY(detail::check_range("batch.num_tokens", given.num_tokens, 0, detail::kMaxCount));
  Batch batch;
  const std::size_t sequences = given.num_sequences;
  if (sequences == 0) return batch;
  LATENTKV_ASSIGN(batch.query_offsets,
                  to_span("batch.query_offsets", given.query_offsets, sequences + 1));
  if (indices == Indices::on_host && given.num_tokens < batch.query_offsets.back()) {
    return detail::invalid("batch.num_tokens is ", given.num_tokens, ", expected at least the ",
                           "last of query_offsets, ", batch.query_offsets.back());
  }
  if (options.mask == MaskKind::sparse) return batch;
  LATENTKV_ASSIGN(batch.kv_lengths, to_span("batch.kv_lengths", given.kv_lengths, sequences));
  LATENTKV_ASSIGN(batch.page_table, to_page_table(given));
  batch.max_total_kv_length = given.max_total_kv_length;
  return batch;
}

Result<MaskData> to_mask(const latentkv_attention_args& args, MaskKind kind, std::size_t tokens) {
  MaskData mask;
  mask.drafts = optional_span(args.drafts, tokens);
  if (kind == MaskKind::ranges) {
    LATENTKV_ASSIGN(mask.ranges,
                    to_span("ranges", reinterpret_cast<const KeyRange*>(args.ranges), tokens));
  } else if (kind == MaskKind::tree) {
    LATENTKV_ASSIGN(mask.tree, to_span("tree", args.tree, tokens));
  } else if (kind == MaskKind::sparse) {
    LATENTKV_TRY(detail::check_range("sparse_width", args.sparse_width, 1, kMaxKvLength));
    mask.sparse_width = args.sparse_width;
    LATENTKV_ASSIGN(mask.sparse_slots,
                    to_span("sparse_slots", args.sparse_slots, tokens * args.sparse_width));
    mask.sparse_lengths = optional_span(args.sparse_lengths, tokens);
  }
  return mask;
}

Result<Call> to_call(const AttentionShape& shape, const PlanOptions& options,
                     const latentkv_cache_view* cache, const latentkv_attention_args* caller,
                     Indices indices) {
  LATENTKV_ASSIGN(const CacheView view, to_cache("cache", cache));
  LATENTKV_ASSIGN(const latentkv_attention_args given, read_struct("args", caller));
  LATENTKV_ASSIGN(const latentkv_batch batch, read_struct("batch", given.batch));
  AttentionArgs args{.sinks = optional_span(given.sinks, shape.num_heads()),
                     .reuse_schedule = given.reuse_schedule != 0};
  LATENTKV_ASSIGN(args.batch, to_batch(batch, options, indices));
  LATENTKV_ASSIGN(args.mask, to_mask(given, options.mask, batch.num_tokens));
  LATENTKV_ASSIGN(args.query, to_view("query", given.query));
  LATENTKV_ASSIGN(args.query_rope, to_view("query_rope", given.query_rope));
  LATENTKV_ASSIGN(args.output, to_view("output", given.output));
  LATENTKV_ASSIGN(args.lse, to_view("lse", given.lse));
  LATENTKV_TRY(check_reserved("args", given.reserved));
  if (given.extra_cache != nullptr || given.extra_slots != nullptr) {
    LATENTKV_ASSIGN(args.extra, to_extra_keys(given, batch.num_tokens));
  }
  return Call{view, args, batch.num_tokens};
}

}  // namespace latentkv::c_api
