// Backend::copy_cache on a GPU. The pairs of slots must act as if copied one after another, and the
// host cannot see whether one depends on another. So every block checks for that. Independent pairs
// are divided among the blocks; otherwise one block copies them all in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/operations/cache_parts.hpp"
#include "gpu/operations/collectives.hpp"
#include "latentkv/detail/attention/check_operations.hpp"

namespace latentkv::detail::gpu {

template <class Gpu>
struct CopyKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMaxPairs = kThreads;

  struct Shared {
    /// The address of each pair's source and target row, which also tells two caches apart. Null if
    /// the pair is skipped.
    const std::byte* read[kMaxPairs];
    const std::byte* written[kMaxPairs];
    int warp_sums[kThreads / Gpu::kLanes];
  };

  CacheParts source;
  CacheParts target;
  const std::int64_t* from;
  const std::int64_t* to;
  int pairs;
  int access_bytes;  ///< 16, 4 or 1: divides every head row's address and size.

  LATENTKV_DEVICE void operator()() const {
    Shared& shared = *reinterpret_cast<Shared*>(Gpu::shared_memory());
    const bool in_order = any_pair_depends(shared);
    if (in_order && Gpu::block() != 0) return;
    for (int pair = Gpu::block(); pair < pairs; pair += in_order ? 1 : Gpu::blocks()) {
      if (shared.read[pair] == nullptr) continue;
      for (int index = 0; index < source.num_head_rows(); ++index) {
        copy_head_row(pair, source.head_row(index));
      }
    }
  }

 private:
  /// Whether a row that one pair writes is read or written by another.
  LATENTKV_DEVICE bool any_pair_depends(Shared& shared) const {
    const int own = Gpu::thread();
    const bool is_copied = own < pairs && source.holds(from[own]) && target.holds(to[own]);
    const std::byte* const written = is_copied ? target.at(to[own], {}).codes : nullptr;
    shared.read[own] = is_copied ? source.at(from[own], {}).codes : nullptr;
    shared.written[own] = written;
    Gpu::barrier();

    int hazards = 0;
    for (int other = 0; is_copied && other < pairs; ++other) {
      const bool aliases = shared.read[other] == written || shared.written[other] == written;
      if (aliases && other != own) ++hazards;
    }
    return block_reduce_sum<Gpu, kThreads>(hazards, shared.warp_sums) > 0;
  }

  /// A thread copies the same bytes of every row, so dependent pairs need no barrier.
  LATENTKV_DEVICE void copy_head_row(int pair, CacheParts::HeadRow head_row) const {
    const CachePart& part = source.parts[head_row.part];
    const int bytes = part_bytes(part.format, part.width);
    const auto [read, read_scales] = source.at(from[pair], head_row);
    const auto [written, written_scales] = target.at(to[pair], head_row);
    copy_as<std::byte>(read_scales, written_scales, scale_plane_bytes(part.format, part.width));
    if (access_bytes == kVecBytes) return copy_as<Vec16B>(read, written, bytes);
    if (access_bytes == sizeof(std::uint32_t)) return copy_as<std::uint32_t>(read, written, bytes);
    copy_as<std::byte>(read, written, bytes);
  }

  template <class T>
  static LATENTKV_DEVICE void copy_as(const std::byte* read, std::byte* written, int bytes) {
    constexpr int kBytes = sizeof(T);
    for (int offset = Gpu::thread() * kBytes; offset < bytes; offset += kThreads * kBytes) {
      const T value = Gpu::load(reinterpret_cast<const T*>(read + offset));
      Gpu::store(reinterpret_cast<T*>(written + offset), value);
    }
  }
};

/// The widest access for which every head row of every token is aligned.
inline int widest_access(const CacheParts& cache) {
  std::uintptr_t bits = 0;
  for (const CachePart& part : cache.parts) {
    const CachePlane& plane = part.plane;
    bits |= reinterpret_cast<std::uintptr_t>(plane.data) | plane.page_stride | plane.token_stride;
    bits |= part_bytes(part.format, part.width) | (part.heads > 1 ? plane.head_stride : 0);
  }
  constexpr int kWordBytes = sizeof(std::uint32_t);
  if (bits % kVecBytes == 0) return kVecBytes;
  return bits % kWordBytes == 0 ? kWordBytes : 1;
}

template <class Api>
Status copy_cache(const Device<Api>& device, const CacheView& source,
                  std::span<const std::int64_t> from, const CacheView& target,
                  std::span<const std::int64_t> to, Stream stream) {
  using Kernel = CopyKernel<typename Api::Gpu>;
  LATENTKV_TRY(check_copy(source, from, target, to));
  if (from.empty()) return {};
  Kernel kernel{CacheParts::of(source), CacheParts::of(target)};
  LATENTKV_TRY(kernel.source.check_accessible(device).with_context("source"));
  LATENTKV_TRY(kernel.target.check_accessible(device).with_context("target"));
  LATENTKV_TRY(device.check_accessible({{"from", from.data()}, {"to", to.data()}}));
  kernel.access_bytes = min(widest_access(kernel.source), widest_access(kernel.target));

  // The stream keeps the launches in order.
  constexpr int kPairsPerBlock = 4;
  for (std::size_t first = 0; first < from.size(); first += Kernel::kMaxPairs) {
    kernel.from = from.data() + first;
    kernel.to = to.data() + first;
    kernel.pairs = static_cast<int>(min<std::size_t>(from.size() - first, Kernel::kMaxPairs));
    const int blocks = device.grid_size_for(ceil_div(kernel.pairs, kPairsPerBlock));
    LATENTKV_TRY(device.launch(kernel, blocks, sizeof(typename Kernel::Shared), stream));
  }
  return {};
}

}  // namespace latentkv::detail::gpu
