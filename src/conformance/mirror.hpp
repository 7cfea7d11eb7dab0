// Puts a problem's host arrays where a back end can use them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// A device gets a copy of each array, as badly aligned as the original and not a byte longer. A
/// host back end uses the originals. The arrays must outlive the mirror.
class Mirror {
 public:
  explicit Mirror(BackendPtr backend) : backend_(std::move(backend)) {}

  /// `fetch` brings back an array whose elements are not const.
  template <class T>
  Status add(std::span<T> array) {
    if (!backend_->is_device() || array.empty()) return {};
    const std::span host = std::as_bytes(array);
    const std::size_t shift = reinterpret_cast<std::uintptr_t>(host.data()) % kKeptAlignment;
    LATENTKV_ASSIGN(Buffer memory, backend_->allocate(shift + host.size()));
    const std::span device = memory.span().subspan(shift);
    LATENTKV_TRY(backend_->upload(host, device));
    copies_.push_back({host, device, std::move(memory), !std::is_const_v<T>});
    return {};
  }

  /// The back end's address for one within an added array. Any other stays as it is.
  template <class T>
  T* operator()(T* address) const {
    for (const Copy& copy : copies_) {
      const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                    reinterpret_cast<std::uintptr_t>(copy.host.data());
      if (offset < copy.host.size())
        return static_cast<T*>(static_cast<void*>(&copy.device[offset]));
    }
    return address;
  }

  template <class T>
  std::span<T> operator()(std::span<T> array) const {
    return {(*this)(array.data()), array.size()};
  }

  template <class Void>
  BasicView<Void> operator()(BasicView<Void> view) const {
    view.data = (*this)(view.data);
    return view;
  }

  CacheView operator()(CacheView cache) const {
    for (CachePlane* const plane : {&cache.key, &cache.rope, &cache.value}) {
      plane->data = (*this)(plane->data);
    }
    return cache;
  }

  PageTableView operator()(const PageTableView& table) const {
    const std::span pages = (*this)(table.pages());
    const std::span offsets = (*this)(table.offsets());
    if (table.kind() == PageTableView::Kind::contiguous) return PageTableView::contiguous(offsets);
    return table.kind() == PageTableView::Kind::padded
               ? PageTableView::padded(pages, table.row_stride())
               : PageTableView::compressed(pages, offsets);
  }

  AttentionArgs operator()(const AttentionArgs& args) const {
    const Mirror& place = *this;
    const MaskData& mask = args.mask;
    return {
        .batch = {place(args.batch.query_offsets), place(args.batch.kv_lengths),
                  place(args.batch.page_table)},
        .mask = {place(mask.ranges), place(mask.tree), place(mask.sparse_slots), mask.sparse_width},
        .query = place(args.query),
        .query_rope = place(args.query_rope),
        .output = place(args.output),
        .lse = place(args.lse),
        .sinks = place(args.sinks),
        .reuse_schedule = args.reuse_schedule};
  }

  /// Uploads every array again, to the same addresses.
  Status refresh() const {
    for (const Copy& copy : copies_) {
      LATENTKV_TRY(backend_->upload(copy.host, copy.device));
    }
    return {};
  }

  Status fetch(Stream stream = {}) const {
    for (const Copy& copy : copies_) {
      if (!copy.is_written) continue;
      const std::span host(const_cast<std::byte*>(copy.host.data()), copy.host.size());
      LATENTKV_TRY(backend_->download(copy.device, host, stream));
    }
    return {};
  }

 private:
  /// No kernel's widest access is wider.
  static constexpr std::size_t kKeptAlignment = 16;

  struct Copy {
    std::span<const std::byte> host;
    std::span<std::byte> device;
    Buffer memory;
    bool is_written;
  };

  BackendPtr backend_;
  std::vector<Copy> copies_;
};

/// Adds each of `arrays`, which are spans.
template <class... Arrays>
Status add_all(Mirror& mirror, Arrays... arrays) {
  Status status;
  ((status = status.ok() ? mirror.add(arrays) : status), ...);
  return status;
}

}  // namespace latentkv::conformance
