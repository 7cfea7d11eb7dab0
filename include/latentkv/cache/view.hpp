// One layer's paged cache, described by strides so that an engine's own memory is read in place.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "latentkv/cache/format.hpp"
#include "latentkv/core/status.hpp"
#include "latentkv/detail/core/host_device.hpp"

namespace latentkv {

/// Where one part (key, rope or value) of every token lies. Strides count bytes. On a CPU any
/// alignment works.
struct CachePlane {
  void* data = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t token_stride = 0;  ///< Between the tokens of a page.
  std::int64_t head_stride = 0;   ///< Between KV heads. Unused in the rope plane.

  LATENTKV_HOST_DEVICE std::byte* at(std::int64_t page, std::int64_t token,
                                     std::int64_t head = 0) const {
    return static_cast<std::byte*>(data) + page * page_stride + token * token_stride +
           head * head_stride;
  }
};

/// A token's *slot* is page * page_size + its index in the page. The view owns nothing.
struct CacheView {
  RowLayout layout;
  std::int64_t num_pages = 0;
  int page_size = 0;
  CachePlane key;    ///< For MLA, the latent.
  CachePlane rope;   ///< Unused when the rope width is 0.
  CachePlane value;  ///< Unused when the values alias the keys.
  /// Formats fp8 and fp8_fnuz: value = code * scale. An MLA latent has this one scale, both as key
  /// and as value; only a separate value plane reads `fp8_value_scale`.
  float fp8_scale = 1.0F;
  float fp8_value_scale = 1.0F;
  CachePlane scales;  ///< The key's scales. Unused when the layout's `scale_bytes` is 0.

  constexpr std::int64_t num_slots() const { return num_pages * page_size; }

  /// [pages, page_size, row], each row being keys, scales, rope, values: the MLA cache of FlashMLA,
  /// vLLM and ggml. In fp8_v4 and fp8_row, a page's scales follow all its rows instead. The view
  /// has as many whole pages as `memory` holds.
  static Result<CacheView> packed(const RowLayout& layout, std::span<std::byte> memory,
                                  int page_size) {
    LATENTKV_TRY(count_pages("the cache", memory, layout.row_bytes(), page_size).status());
    return padded(layout, memory, page_size, layout.row_bytes() * page_size);
  }

  /// `packed`, with pages that start `page_bytes` apart. FlashMLA rounds its fp8_v4 pages up to a
  /// multiple of 576 bytes.
  static Result<CacheView> padded(const RowLayout& layout, std::span<std::byte> memory,
                                  int page_size, std::int64_t page_bytes) {
    LATENTKV_TRY(count_pages("the cache", memory, layout.row_bytes(), page_size).status());
    LATENTKV_TRY(detail::check_range("page_bytes", page_bytes, layout.row_bytes() * page_size,
                                     std::ssize(memory)));
    const bool scales_follow_page = detail::block_scaling(layout.format()).scales_follow_page;
    const int inline_scales = scales_follow_page ? 0 : layout.scale_bytes();
    const std::int64_t row = layout.row_bytes() - layout.scale_bytes() + inline_scales;
    std::byte* const after_keys =
        memory.data() + std::int64_t{layout.num_kv_heads()} * layout.key_bytes();
    std::byte* const rope = after_keys + inline_scales;
    CacheView view{.layout = layout,
                   .num_pages = std::ssize(memory) / page_bytes,
                   .page_size = page_size,
                   .key = {memory.data(), page_bytes, row, layout.key_bytes()},
                   .rope = {rope, page_bytes, row, 0},
                   .value = {rope + layout.rope_bytes(), page_bytes, row, layout.value_bytes()}};
    if (inline_scales > 0) view.scales = {after_keys, page_bytes, row, 0};
    if (scales_follow_page)
      view.scales = {memory.data() + row * page_size, page_bytes, layout.scale_bytes(), 0};
    return view;
  }

  /// A separate array [pages, page_size, kv_heads, width] for each part: FlashInfer's `ckv` and
  /// `kpe`, or its K and V. Pass an empty span for a part that the layout lacks. Each key is
  /// followed by its scales.
  static Result<CacheView> planar(const RowLayout& layout, std::span<std::byte> key,
                                  std::span<std::byte> rope, std::span<std::byte> value,
                                  int page_size) {
    CacheView view{layout, std::numeric_limits<std::int64_t>::max(), page_size};
    const auto place = [&](std::string_view name, std::span<std::byte> memory, std::int64_t heads,
                           int bytes, CachePlane& plane) -> Status {
      if (bytes == 0) return {};
      LATENTKV_ASSIGN(const std::int64_t pages,
                      count_pages(name, memory, heads * bytes, page_size));
      view.num_pages = std::min(view.num_pages, pages);
      plane = {memory.data(), heads * bytes * page_size, heads * bytes, bytes};
      return {};
    };
    const int heads = layout.num_kv_heads();
    LATENTKV_TRY(
        place("the key plane", key, heads, layout.key_bytes() + layout.scale_bytes(), view.key));
    if (layout.scale_bytes() > 0) {
      view.scales = view.key;
      view.scales.data = key.data() + layout.key_bytes();
    }
    LATENTKV_TRY(place("the rope plane", rope, 1, layout.rope_bytes(), view.rope));
    LATENTKV_TRY(place("the value plane", value, heads, layout.value_bytes(), view.value));
    return view;
  }

 private:
  static Result<std::int64_t> count_pages(std::string_view name, std::span<std::byte> memory,
                                          std::int64_t token_bytes, int page_size) {
    LATENTKV_TRY(detail::check_range("page_size", page_size, 1, std::numeric_limits<int>::max()));
    const std::int64_t pages = static_cast<std::int64_t>(memory.size()) / token_bytes / page_size;
    if (pages > 0) return pages;
    return detail::invalid(name, " has ", memory.size(), " bytes, expected at least one page of ",
                           page_size, " tokens of ", token_bytes, " bytes");
  }
};

/// Maps a position in a sequence to its slot. The arrays are the caller's, and are indexed by
/// sequence, never by query token. Entries that no query needs may hold anything.
class PageTableView {
 public:
  enum class Kind { padded, compressed, contiguous, indirect };

  PageTableView() = default;

  /// `pages` is [sequences, row_stride]: FlashMLA's and vLLM's block table.
  static PageTableView padded(std::span<const std::int32_t> pages, int row_stride) {
    return {Kind::padded, pages, {}, row_stride};
  }

  /// Sequence s has pages[offsets[s]] up to pages[offsets[s + 1]]: FlashInfer's table. `offsets` is
  /// [sequences + 1].
  static PageTableView compressed(std::span<const std::int32_t> pages,
                                  std::span<const std::int32_t> offsets) {
    return {Kind::compressed, pages, offsets, 0};
  }

  /// No paging: sequence s fills consecutive slots from first_slots[s]. `first_slots` is
  /// [sequences].
  static PageTableView contiguous(std::span<const std::int32_t> first_slots) {
    return {Kind::contiguous, {}, first_slots, 0};
  }

  /// Sequence s has the pages from pages[starts[s]] on. `starts` is [sequences], in any order, so a
  /// batch can change without any row of the table moving.
  static PageTableView indirect(std::span<const std::int32_t> pages,
                                std::span<const std::int32_t> starts) {
    return {Kind::indirect, pages, starts, 0};
  }

  constexpr Kind kind() const { return kind_; }
  constexpr std::span<const std::int32_t> pages() const { return pages_; }
  /// A compressed table's offsets, a contiguous one's first slots, or an indirect one's starts.
  constexpr std::span<const std::int32_t> offsets() const { return offsets_; }
  constexpr int row_stride() const { return row_stride_; }

  /// The slot of a position. Reads the arrays on the host, unchecked.
  std::int64_t slot(int sequence, int position, int page_size) const;

 private:
  PageTableView(Kind kind, std::span<const std::int32_t> pages,
                std::span<const std::int32_t> offsets, int row_stride)
      : kind_(kind), pages_(pages), offsets_(offsets), row_stride_(row_stride) {}

  Kind kind_ = Kind::padded;
  std::span<const std::int32_t> pages_;
  std::span<const std::int32_t> offsets_;
  int row_stride_ = 0;
};

namespace detail {

/// Where a paged sequence's entries start in `table.pages()`.
constexpr std::int64_t first_entry(const PageTableView& table, int sequence) {
  return table.kind() == PageTableView::Kind::padded ? std::int64_t{sequence} * table.row_stride()
                                                     : table.offsets()[sequence];
}

/// Where a paged sequence's entries end in `table.pages()`, at the latest.
constexpr std::int64_t end_entry(const PageTableView& table, int sequence) {
  if (table.kind() == PageTableView::Kind::compressed) return table.offsets()[sequence + 1];
  if (table.kind() == PageTableView::Kind::padded) return first_entry(table, sequence + 1);
  return static_cast<std::int64_t>(table.pages().size());
}

/// `table` from sequence number `sequence` onwards. That sequence must exist.
inline PageTableView slice_table(const PageTableView& table, int sequence) {
  if (table.kind() == PageTableView::Kind::padded) {
    return PageTableView::padded(table.pages().subspan(first_entry(table, sequence)),
                                 table.row_stride());
  }
  const std::span<const std::int32_t> offsets = table.offsets().subspan(sequence);
  if (table.kind() == PageTableView::Kind::indirect) {
    return PageTableView::indirect(table.pages(), offsets);
  }
  return table.kind() == PageTableView::Kind::compressed
             ? PageTableView::compressed(table.pages(), offsets)
             : PageTableView::contiguous(offsets);
}

}  // namespace detail

inline std::int64_t PageTableView::slot(int sequence, int position, int page_size) const {
  if (kind_ == Kind::contiguous) return std::int64_t{offsets_[sequence]} + position;
  const std::int64_t page = pages_[detail::first_entry(*this, sequence) + position / page_size];
  return page * page_size + position % page_size;
}

}  // namespace latentkv
