// Backend::write_cache, write_latents and gather_cache on a GPU: a warp for each head row.
#pragma once

#include <cstdint>
#include <span>

#include "gpu/operations/cache_parts.hpp"
#include "gpu/operations/transform.hpp"
#include "latentkv/detail/attention/layer_operations.hpp"
#include "latentkv/detail/cache/row_codec.hpp"

namespace latentkv::detail::gpu {

/// Serves write_cache too, as the fused write with no norm and no RoPE.
/// One kernel for all formats would need more scalar registers than CDNA has.
template <class Gpu, bool HasScalePlane>
struct BasicWriteKernel {
  static constexpr int kThreads = kRowThreads;

  CacheParts cache;
  const std::int64_t* slots;
  std::int64_t tokens;
  TransformArgs sources[CacheParts::kCount];

  /// The rows are numbered part by part. A part's types are then the same for every thread, so
  /// that AMD's chips branch on them without saving lane masks.
  LATENTKV_DEVICE void operator()() const {
    std::int64_t row = Warp<Gpu>::this_warp().first_row;
    LATENTKV_GPU_NO_UNROLL
    for (int part = 0; part < CacheParts::kCount; ++part) {
      for (; row < Gpu::reload(*this).rows(part); row += Warp<Gpu>::reloaded().row_step) {
        Gpu::reload(*this).write(part, row);
      }
      row -= Gpu::reload(*this).rows(part);
    }
  }

 private:
  /// Reads the transform's options for each value. Hoisted out of the quantisers' loops, their
  /// tests would take more scalar registers than CDNA has.
  struct ReloadedRow {
    TransformedRow row;
    const TransformArgs& args;

    LATENTKV_DEVICE float operator[](int column) const {
      return TransformedRow(row, Gpu::reload(args))[column];
    }
  };

  constexpr std::int64_t rows(int part) const { return tokens * cache.parts[part].heads; }

  LATENTKV_DEVICE void write(int part_index, std::int64_t row) const {
    const auto warp = Warp<Gpu>::reloaded();
    const CachePart& part = cache.parts[part_index];
    const std::int64_t token = row / part.heads;
    const CacheParts::HeadRow head_row{part_index, static_cast<int>(row % part.heads)};
    const std::int64_t slot = slots[token];
    if (!cache.holds(slot) || cos_sin_row(sources[1].rotation, token) < 0) return;
    const TransformArgs& source = sources[head_row.part];
    TransformArgs args = source;
    args.gate = {};  // No source has a gate. Saying so lets the compiler leave out its code.
    const ReloadedRow values{{warp, args, token, head_row.head}, source};
    const PartAddress target = cache.at(slot, head_row);
    if constexpr (HasScalePlane) {
      quantise_with_scale_plane(part.format, values, part.width, target, warp);
    } else {
      quantise_inline_part(part.format, part.fp8_scale, values, part.width, target.codes, warp);
    }
  }
};

template <class Gpu>
using WriteKernel = BasicWriteKernel<Gpu, false>;
/// Its parts are in a format with a scale plane, or in bf16.
template <class Gpu>
using ScalePlaneWriteKernel = BasicWriteKernel<Gpu, true>;

template <class Gpu>
struct GatherKernel {
  static constexpr int kThreads = kRowThreads;

  CacheParts cache;
  const std::int64_t* slots;
  std::int64_t tokens;
  OutputView targets[CacheParts::kCount];

  LATENTKV_DEVICE void operator()() const {
    const auto warp = Warp<Gpu>::this_warp();
    const int head_rows = cache.num_head_rows();
    for (std::int64_t row = warp.first_row; row < tokens * head_rows; row += warp.row_step) {
      const std::int64_t token = row / head_rows;
      const std::int64_t slot = slots[token];
      const CacheParts::HeadRow head_row = cache.head_row(static_cast<int>(row % head_rows));
      const CachePart& part = cache.parts[head_row.part];
      const OutputView target = targets[head_row.part].from(token, head_row.head);
      const PartAddress stored = cache.holds(slot) ? cache.at(slot, head_row) : PartAddress{};
      for (int column = warp.rank(); column < part.width; column += warp.size()) {
        const float value = stored.codes == nullptr ? 0
                                                    : dequantise_value(part.format, part.fp8_scale,
                                                                       stored, part.width, column);
        store_element(target.dtype, target.data, column, value);
      }
    }
  }
};

/// Launches a WriteKernel or a GatherKernel. `rows` are its dense source or target.
template <class Api, class Kernel, class View>
Status launch_on_head_rows(const Device<Api>& device, const Kernel& kernel,
                           const TokenRows<View>& rows, Stream stream) {
  if (kernel.tokens == 0) return {};
  const CacheParts& cache = kernel.cache;
  LATENTKV_TRY(cache.check_accessible(device));
  LATENTKV_TRY(device.check_accessible({{"slots", kernel.slots},
                                        {"the key or latent", rows.key.data},
                                        {"rows.rope", cache.if_present(1, rows.rope)},
                                        {"rows.value", cache.if_present(2, rows.value)}}));
  return launch_warp_per_row(device, kernel, kernel.tokens * cache.num_head_rows(), stream);
}

/// `kernel` has the arguments, whichever of the two kernels suits the format.
template <class Api, class Gpu>
Status launch_write(const Device<Api>& device, const WriteKernel<Gpu>& kernel,
                    const TokenRows<InputView>& rows, Stream stream) {
  if (!has_scale_plane(kernel.cache.parts[0].format)) {
    return launch_on_head_rows(device, kernel, rows, stream);
  }
  const ScalePlaneWriteKernel<Gpu> other{
      kernel.cache, kernel.slots, kernel.tokens, {kernel.sources[0], kernel.sources[1], {}}};
  return launch_on_head_rows(device, other, rows, stream);
}

template <class Api>
Status write_cache(const Device<Api>& device, const CacheView& cache,
                   std::span<const std::int64_t> slots, const TokenRows<InputView>& rows,
                   Stream stream) {
  LATENTKV_TRY(check_cache_access(cache, std::ssize(slots), rows));
  const WriteKernel<typename Api::Gpu> kernel{
      CacheParts::of(cache),
      slots.data(),
      std::ssize(slots),
      {{.input = rows.key}, {.input = rows.rope}, {.input = rows.value}}};
  return launch_write(device, kernel, rows, stream);
}

template <class Gpu>
WriteKernel<Gpu> latent_write_kernel(const LatentWrite& write) {
  const RowLayout& layout = write.cache->layout;
  return {CacheParts::of(*write.cache),
          write.slots.data(),
          std::ssize(write.slots),
          {latent_transform(write.rows, layout), rope_transform(write.rows, layout), {}}};
}

template <class Api>
Status cache_latents(const Device<Api>& device, const LatentWrite& write, Stream stream) {
  return launch_write(device, latent_write_kernel<typename Api::Gpu>(write),
                      TokenRows<InputView>{write.rows.latent, write.rows.rope}, stream);
}

template <class Api>
Status write_latents(const Device<Api>& device, const CacheView& cache,
                     std::span<const std::int64_t> slots, const LatentRows& rows, Stream stream) {
  LATENTKV_TRY(check_latent_write(cache, std::ssize(slots), rows));
  if (slots.empty()) return {};
  LATENTKV_TRY(check_accessible(device, rows.norm, rows.rotation));
  return cache_latents(device, {&cache, slots, rows}, stream);
}

template <class Api>
Status gather_cache(const Device<Api>& device, const CacheView& cache,
                    std::span<const std::int64_t> slots, const TokenRows<OutputView>& rows,
                    Stream stream) {
  LATENTKV_TRY(check_cache_access(cache, std::ssize(slots), rows));
  const GatherKernel<typename Api::Gpu> kernel{
      CacheParts::of(cache), slots.data(), std::ssize(slots), {rows.key, rows.rope, rows.value}};
  return launch_on_head_rows(device, kernel, rows, stream);
}

}  // namespace latentkv::detail::gpu
