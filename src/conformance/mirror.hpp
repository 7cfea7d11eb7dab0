// Copies a problem's host arrays to the device, and translates pointers to them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentkv/attention/backend.hpp"

namespace latentkv::conformance {

/// For a GPU back end, holds a device copy of each array, with the same misalignment as the
/// original and no padding after it. A CPU back end uses the originals. The arrays must outlive the
/// mirror.
class DeviceMirror {
 public:
  explicit DeviceMirror(BackendPtr backend) : backend_(std::move(backend)) {}

  /// Uploads `array`. If its elements are not const it is an output, which `fetch` downloads.
  template <class T>
  Status add(std::span<T> array) {
    if (!backend_->is_device() || array.empty()) return {};
    const std::span host = std::as_bytes(array);
    const std::size_t misalignment = reinterpret_cast<std::uintptr_t>(host.data()) % kMaxAlignment;
    LATENTKV_ASSIGN(Buffer memory, backend_->allocate(misalignment + host.size()));
    const std::span device = memory.span().subspan(misalignment);
    LATENTKV_TRY(backend_->upload(host, device));
    copies_.push_back({host, device, std::move(memory), !std::is_const_v<T>});
    return {};
  }

  /// Translates a pointer into an added array to the back end's address. Other pointers are
  /// returned unchanged.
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
    for (CachePlane* const plane : {&cache.key, &cache.rope, &cache.value, &cache.scales}) {
      plane->data = (*this)(plane->data);
    }
    return cache;
  }

  PageTableView operator()(const PageTableView& table) const {
    const std::span pages = (*this)(table.pages());
    const std::span offsets = (*this)(table.offsets());
    if (table.kind() == PageTableView::Kind::contiguous) return PageTableView::contiguous(offsets);
    if (table.kind() == PageTableView::Kind::indirect)
      return PageTableView::indirect(pages, offsets);
    return table.kind() == PageTableView::Kind::padded
               ? PageTableView::padded(pages, table.row_stride())
               : PageTableView::compressed(pages, offsets);
  }

  AttentionArgs operator()(const AttentionArgs& args) const {
    const DeviceMirror& mirror = *this;
    const MaskData& mask = args.mask;
    return {.batch = {mirror(args.batch.query_offsets), mirror(args.batch.kv_lengths),
                      mirror(args.batch.page_table)},
            .mask = {mirror(mask.ranges), mirror(mask.tree), mirror(mask.sparse_slots),
                     mask.sparse_width, mirror(mask.sparse_lengths), mirror(mask.drafts)},
            .query = mirror(args.query),
            .query_rope = mirror(args.query_rope),
            .output = mirror(args.output),
            .lse = mirror(args.lse),
            .sinks = mirror(args.sinks),
            .reuse_schedule = args.reuse_schedule,
            .extra = args.extra ? std::optional(mirror(*args.extra)) : std::nullopt};
  }

  ExtraKeys operator()(const ExtraKeys& keys) const {
    return {(*this)(keys.cache), (*this)(keys.slots), keys.width, (*this)(keys.lengths)};
  }

  /// Uploads every array again, to the same addresses.
  Status refresh() const {
    for (const Copy& copy : copies_) {
      LATENTKV_TRY(backend_->upload(copy.host, copy.device));
    }
    return {};
  }

  /// Downloads every output array.
  Status fetch(Stream stream = {}) const {
    for (const Copy& copy : copies_) {
      if (!copy.is_output) continue;
      const std::span host(const_cast<std::byte*>(copy.host.data()), copy.host.size());
      LATENTKV_TRY(backend_->download(copy.device, host, stream));
    }
    return {};
  }

 private:
  /// The widest load or store of any kernel, in bytes.
  static constexpr std::size_t kMaxAlignment = 16;

  struct Copy {
    std::span<const std::byte> host;
    std::span<std::byte> device;
    Buffer memory;
    bool is_output;
  };

  BackendPtr backend_;
  std::vector<Copy> copies_;
};

/// Adds each span in `arrays`, and stops at the first failure.
template <class... Arrays>
Status add_all(DeviceMirror& mirror, Arrays... arrays) {
  Status status;
  ((status = status.ok() ? mirror.add(arrays) : status), ...);
  return status;
}

}  // namespace latentkv::conformance
