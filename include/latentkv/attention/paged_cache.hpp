// A cache that owns its memory: one page table over the rows of every attention module of a model.
// A convenience built on the public calls; the kernels never require it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"
#include "latentkv/cache/index_layout.hpp"
#include "latentkv/cache/page_table.hpp"
#include "latentkv/cache/view.hpp"
#include "latentkv/config/model_arch_config.hpp"
#include "latentkv/detail/attention/check_arguments.hpp"
#include "latentkv/detail/core/math.hpp"

namespace latentkv {

/// Give `budget_bytes`, `max_tokens` or both; the smaller cache wins.
struct CacheOptions {
  CacheFormat cache_format = CacheFormat::bf16;
  int page_size = 64;
  std::int64_t budget_bytes = 0;  ///< Total over all layers. Rounded down to whole pages.
  std::int64_t max_tokens = 0;    ///< Total over all sequences. Rounded up to whole pages.
  float fp8_scale = 1.0F;         ///< Formats fp8 and fp8_fnuz: value = code * scale.
};

struct CacheStats {
  int num_pages = 0;
  int used_pages = 0;
  int shared_pages = 0;  ///< Used pages that several sequences share.
  int peak_pages = 0;    ///< Only this many pages have ever been touched.
  int num_sequences = 0;
  std::int64_t num_tokens = 0;       ///< The sum of the sequences' lengths.
  std::int64_t bytes_per_token = 0;  ///< All layers, indexer keys included.
  std::int64_t capacity_bytes = 0;
  std::int64_t used_bytes = 0;
};

/// The sequence calls match PageTable's, and also perform the row copies that PageTable asks for. A
/// failed call changes nothing. Not thread-safe, though any number of threads may attend to its
/// views.
///
/// With a device back end, only the rows are in device memory. The returned slots and pages are in
/// host memory, for the caller to upload. A call that copies rows waits for `stream`.
class PagedCache {
 public:
  /// Allocates rows for each of `config.attentions()`, and keys for each indexer, all in one
  /// format. A module that shares a cache gets its source's rows.
  static Result<PagedCache> create(BackendPtr backend, const ModelArchConfig& config,
                                   const CacheOptions& options) {
    std::vector<RowLayout> layouts;
    std::vector<ModuleArrays> modules;
    for (const AttentionConfig& module : config.attentions()) {
      const AttentionFields& fields = module.fields();
      const std::size_t distance = fields.cache_source_distance;
      if (fields.compress_ratio > 0 || (fields.shares_cache && distance == 0)) {
        return detail::unsupported("attention module ", modules.size(), " has a compressed or ",
                                   "shared cache; a paged cache keeps one row a token and module");
      }
      ModuleArrays arrays{distance > 0 ? modules[modules.size() - distance].rows : layouts.size()};
      if (distance == 0) {
        LATENTKV_ASSIGN(const RowLayout layout,
                        RowLayout::create(module.shape(), options.cache_format));
        layouts.push_back(layout);
      }
      if (fields.indexer && !fields.indexer->shared) {
        LATENTKV_ASSIGN(const RowLayout layout,
                        index_layout(*fields.indexer, options.cache_format));
        arrays.index_keys = layouts.size();
        layouts.push_back(layout);
      }
      modules.push_back(arrays);
    }
    return from_layouts(std::move(backend), layouts, modules, options);
  }

  /// For an engine with its own config: `num_layers` layers of one shape.
  static Result<PagedCache> create(BackendPtr backend, const AttentionShape& shape, int num_layers,
                                   const CacheOptions& options) {
    LATENTKV_TRY(detail::check_range("num_layers", num_layers, 1, kMaxLayers));
    LATENTKV_ASSIGN(const RowLayout layout, RowLayout::create(shape, options.cache_format));
    std::vector<ModuleArrays> modules;
    while (std::ssize(modules) < num_layers) {
      modules.push_back({modules.size()});
    }
    return from_layouts(std::move(backend), std::vector(num_layers, layout), modules, options);
  }

  // Not copyable, as two copies would hand out the same pages.
  PagedCache(const PagedCache&) = delete;
  PagedCache& operator=(const PagedCache&) = delete;
  PagedCache(PagedCache&&) = default;
  PagedCache& operator=(PagedCache&&) = default;
  ~PagedCache() = default;

  /// The rows of each attention module, numbered as in `config.attentions()`. The views stay valid
  /// for the life of the cache.
  std::span<const CacheView> views() const { return views_; }
  /// Each module's indexer keys, on the same pages. Absent for a module with no indexer of its own.
  std::span<const std::optional<CacheView>> index_views() const { return index_views_; }

  SequenceId add_sequence() { return table_.add_sequence(); }
  Result<SequenceId> fork(SequenceId parent) { return table_.fork(parent); }
  Result<int> length(SequenceId id) const { return table_.length(id); }
  Status truncate(SequenceId id, int length) { return table_.truncate(id, length); }
  Status release(SequenceId id) { return table_.release(id); }
  Result<BatchPages> batch(std::span<const SequenceId> ids) const { return table_.batch(ids); }

  /// Makes room for `tokens[i]` more tokens in `ids[i]`, and returns the new tokens' slots,
  /// sequence after sequence.
  Result<std::vector<std::int64_t>> append(std::span<const SequenceId> ids,
                                           std::span<const int> tokens, Stream stream = {}) {
    LATENTKV_ASSIGN(Appended appended, table_.append(ids, tokens));
    LATENTKV_TRY(apply(appended.copies, stream));
    return std::move(appended.slots);
  }

  Result<std::vector<std::int64_t>> append(SequenceId id, int tokens, Stream stream = {}) {
    return append(std::span(&id, 1), std::span(&tokens, 1), stream);
  }

  Status commit_path(SequenceId id, int draft_tokens, std::span<const int> accepted,
                     Stream stream = {}) {
    LATENTKV_ASSIGN(const SlotCopies copies, table_.commit_path(id, draft_tokens, accepted));
    return apply(copies, stream);
  }

  CacheStats stats() const {
    const int used_pages = table_.num_pages() - table_.free_pages();
    const std::int64_t page_bytes = bytes_per_token_ * table_.page_size();
    return {.num_pages = table_.num_pages(),
            .used_pages = used_pages,
            .shared_pages = table_.shared_pages(),
            .peak_pages = table_.peak_pages(),
            .num_sequences = table_.num_sequences(),
            .num_tokens = table_.num_tokens(),
            .bytes_per_token = bytes_per_token_,
            .capacity_bytes = page_bytes * table_.num_pages(),
            .used_bytes = page_bytes * used_pages};
  }

 private:
  using Slot = std::int64_t;
  static constexpr std::size_t kCopyBatch = 4096;

  /// Which of the cache's arrays a module uses.
  struct ModuleArrays {
    std::size_t rows;
    std::optional<std::size_t> index_keys = {};
  };

  PagedCache(BackendPtr backend, PageTable table, std::int64_t bytes_per_token)
      : backend_(std::move(backend)), table_(std::move(table)), bytes_per_token_(bytes_per_token) {}

  static Result<std::int64_t> count_pages(std::int64_t bytes_per_token,
                                          const CacheOptions& options) {
    LATENTKV_TRY(detail::check_range("page_size", options.page_size, 1, kMaxKvLength));
    if (std::min(options.budget_bytes, options.max_tokens) < 0 ||
        std::max(options.budget_bytes, options.max_tokens) == 0) {
      return detail::invalid("budget_bytes is ", options.budget_bytes, " and max_tokens is ",
                             options.max_tokens, ", expected one or both to be positive");
    }
    const std::int64_t wanted = detail::ceil_div(options.max_tokens, options.page_size);
    if (options.budget_bytes == 0) return wanted;
    const std::int64_t within_budget = options.budget_bytes / bytes_per_token / options.page_size;
    if (within_budget == 0) {
      return detail::invalid("budget_bytes is ", options.budget_bytes, ", expected at least one ",
                             "page: ", options.page_size, " tokens of ", bytes_per_token, " bytes");
    }
    return options.max_tokens == 0 ? within_budget : std::min(wanted, within_budget);
  }

  /// Allocates one array for each of `layouts`.
  static Result<PagedCache> from_layouts(BackendPtr backend, std::span<const RowLayout> layouts,
                                         std::span<const ModuleArrays> modules,
                                         const CacheOptions& options) {
    if (backend == nullptr) return detail::invalid("backend is null");
    LATENTKV_TRY(detail::check_fp8_scale("fp8_scale", options.fp8_scale));
    std::int64_t bytes_per_token = 0;
    for (const RowLayout& layout : layouts) {
      bytes_per_token += layout.row_bytes();
    }
    LATENTKV_ASSIGN(const std::int64_t pages, count_pages(bytes_per_token, options));
    LATENTKV_ASSIGN(PageTable table, PageTable::create(pages, options.page_size));
    const std::int64_t slots = pages * options.page_size;
    if (!detail::checked_product({slots, bytes_per_token})) {
      return detail::invalid(slots, " tokens of ", bytes_per_token, " bytes exceed 2^63 bytes");
    }

    PagedCache cache(std::move(backend), std::move(table), bytes_per_token);
    for (const RowLayout& layout : layouts) {
      LATENTKV_ASSIGN(Buffer memory, cache.backend_->allocate(slots * layout.row_bytes()));
      LATENTKV_ASSIGN(CacheView view, CacheView::packed(layout, memory.span(), options.page_size));
      view.fp8_scale = view.fp8_value_scale = options.fp8_scale;
      cache.memory_.push_back(std::move(memory));
      cache.arrays_.push_back(view);
    }
    if (cache.backend_->is_device()) {
      LATENTKV_ASSIGN(cache.slot_lists_, cache.backend_->allocate(2 * kCopyBatch * sizeof(Slot)));
    }
    for (const ModuleArrays& module : modules) {
      cache.views_.push_back(cache.arrays_[module.rows]);
      std::optional<CacheView>& keys = cache.index_views_.emplace_back();
      if (module.index_keys) keys = cache.arrays_[*module.index_keys];
    }
    return cache;
  }

  Status copy_rows(std::span<const Slot> from, std::span<const Slot> to, Stream stream) const {
    for (const CacheView& view : arrays_) {
      LATENTKV_TRY(backend_->copy_cache(view, from, view, to, stream));
    }
    return {};
  }

  /// Uploads `slots`, as list number `list` of `slot_lists_`.
  Result<std::span<const Slot>> upload(std::span<const Slot> slots, int list, Stream stream) const {
    const std::span<std::byte> target =
        slot_lists_.span().subspan(list * kCopyBatch * sizeof(Slot));
    LATENTKV_TRY(backend_->upload(std::as_bytes(slots), target, stream));
    return std::span(reinterpret_cast<const Slot*>(target.data()), slots.size());
  }

  Status apply(const SlotCopies& copies, Stream stream) const {
    if (copies.from.empty()) return {};
    if (!backend_->is_device()) return copy_rows(copies.from, copies.to, stream);
    for (std::size_t first = 0; first < copies.from.size(); first += kCopyBatch) {
      const std::size_t pairs = std::min(kCopyBatch, copies.from.size() - first);
      LATENTKV_ASSIGN(const auto from, upload({&copies.from[first], pairs}, 0, stream));
      LATENTKV_ASSIGN(const auto to, upload({&copies.to[first], pairs}, 1, stream));
      LATENTKV_TRY(copy_rows(from, to, stream));
    }
    // A download waits for the copies, so the next call may reuse the lists on another stream.
    std::byte unused{};
    return backend_->download(slot_lists_.span().first(1), {&unused, 1}, stream);
  }

  BackendPtr backend_;
  PageTable table_;
  std::int64_t bytes_per_token_;
  std::vector<Buffer> memory_;
  Buffer slot_lists_;              ///< On a device: [2, kPairsAtOnce] slots, to copy from and to.
  std::vector<CacheView> arrays_;  ///< Rows and indexer keys, each once however many share it.
  std::vector<CacheView> views_;   ///< One entry for each module, as in `index_views_`.
  std::vector<std::optional<CacheView>> index_views_;
};

}  // namespace latentkv
