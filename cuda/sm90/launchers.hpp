// Hopper's kernels as entries of the kernel list.
//
// Types and alignments are known only at the call. So each launcher has a `Fallback`, an MMA
// launcher that follows the same schedule, for the calls that its own kernel cannot take.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absorbed_kernel.hpp"
#include "gpu/attention/mma_launcher.hpp"
#include "prefill_kernel.hpp"

namespace latentkv::detail::gpu::sm90 {

/// Batch-invariant plans keep the MMA kernel: a fallback would change a row's bits.
inline bool may_use_wgmma(const KernelRequest& request) {
  return request.chip.uses_wgmma && !request.options.batch_invariant;
}

/// Whether each aligned vector of the scale plane, if there is one, holds the scales of two tokens.
inline bool scales_are_paired(const KvCacheParams& cache) {
  const CachePlane& scales = cache.parts[key_part].scales;
  return scales.data == nullptr ||
         (is_aligned(scales.data, kVecBytes) && scales.page_stride % kVecBytes == 0 &&
          scales.token_stride == kVecBytes / 2 && cache.page_size.value() % 2 == 0);
}

/// Whether cp.async can copy the call's rows, as `type`, and the epilogue can store pairs.
inline bool is_aligned_for_wgmma(const AttentionParams& params, DType type) {
  const OutputView& output = params.output;
  const bool stores_pairs = is_aligned(output.data, 2 * dtype_bytes(output.dtype)) &&
                            (output.token_stride | output.head_stride) % 2 == 0;
  return stores_pairs && rows_are_aligned(params.query, type) &&
         rows_are_aligned(params.query_rope, type) && caches_match_and_are_aligned(params) &&
         scales_are_paired(params.caches[0]) && scales_are_paired(params.caches[1]);
}

/// Prepares `Kernel`, which computes in `type`, and returns a MainKernel that runs it where it can
/// and `otherwise` where it cannot.
template <class Kernel, class Api>
Result<MainKernel> with_fallback(const Device<Api>& device, DType type, MainKernel otherwise) {
  constexpr int kBytes = sizeof(typename Kernel::Storage);
  LATENTKV_ASSIGN(const int blocks, device.template prepare<Kernel>(kBytes, kBytes));
  // Lets two blocks share their keys even in MHA, where HBM could not feed each block its own.
  const int max_group_tokens = std::max(otherwise.max_group_tokens, 2 * Kernel::kRows);
  auto launch = [device, type, fallback = std::move(otherwise.launch)](
                    const AttentionParams& params, const Schedule& schedule, Stream stream) {
    const bool has_range_and_draft_masks = params.ranges != nullptr && params.tree != nullptr;
    if (has_range_and_draft_masks || !is_aligned_for_wgmma(params, type))
      return fallback(params, schedule, stream);
    KernelArgs args{with_deferred_scales(params), schedule, FastDivmod(params.group_size)};
    // A scale that underflowed to 0 would turn a masked logit into NaN.
    args.params.logit_scale = std::max(args.params.logit_scale, std::numeric_limits<float>::min());
    return device.launch(Kernel{args}, schedule.blocks, kBytes, stream);
  };
  return MainKernel{Kernel::name(),    blocks,           Kernel::kRows,       Kernel::kKeys,
                    std::move(launch), max_group_tokens, otherwise.query_type};
}

template <class Fallback>
class AbsorbedLauncher {
 public:
  static bool supports(const KernelRequest& request) {
    const AttentionShape& shape = request.shape;
    const bool rope_fits = shape.rope_dim() == 0 || shape.rope_dim() == kPanelColumns;
    const CacheFormat format = request.options.cache_format;
    return may_use_wgmma(request) && Fallback::supports(request) && shape.values_alias_keys() &&
           shape.key_dim() == AbsorbedStorage::kLatent && rope_fits && reads(format) &&
           request.options.extra_cache_format.value_or(format) == format;
  }

  template <class Api>
  static Result<MainKernel> make(const Device<Api>& device, const KernelRequest& request) {
    static_assert(Fallback::kTileRows == AbsorbedStorage::kRows);
    LATENTKV_ASSIGN(MainKernel main, Fallback::make(device, request));
    const CacheFormat format = request.options.cache_format;
    if (format == CacheFormat::f16) return add<CacheFormat::f16, DType::f16>(device, main);
    if (format == CacheFormat::bf16) return add<CacheFormat::bf16, DType::bf16>(device, main);
    if (format == CacheFormat::fp8_block) {
      return add<CacheFormat::fp8_block, DType::bf16>(device, main);
    }
    if (format == CacheFormat::fp8_v4) return add<CacheFormat::fp8_v4, DType::bf16>(device, main);
    if (format == CacheFormat::fp8) {
      LATENTKV_ASSIGN(main, (add<CacheFormat::fp8, DType::f16>(device, main)));
      return add<CacheFormat::fp8, DType::bf16>(device, main);
    }
    return unsupported("the wgmma kernel does not read cache format ", to_string(format));
  }

 private:
  static bool reads(CacheFormat format) {
    return format == CacheFormat::f16 || format == CacheFormat::bf16 ||
           format == CacheFormat::fp8 || format == CacheFormat::fp8_block ||
           format == CacheFormat::fp8_v4;
  }

  template <CacheFormat Format, DType Type, class Api>
  static Result<MainKernel> add(const Device<Api>& device, const MainKernel& otherwise) {
    return with_fallback<WgmmaAbsorbedKernel<typename Api::HopperGpu, Format, Type>>(device, Type,
                                                                                     otherwise);
  }
};

template <class Tiling, class Fallback>
struct PrefillLauncher {
  /// With fewer rows, one of the two consumer warpgroups would have none.
  static bool supports(const KernelRequest& request) {
    const CacheFormat format = request.options.cache_format;
    return may_use_wgmma(request) && Fallback::supports(request) &&
           Tiling::supports(request.shape) &&
           (format == CacheFormat::f16 || format == CacheFormat::bf16) &&
           expected_rows(request.shape, request.options) > kWarpgroupRows;
  }

  template <class Api>
  static Result<MainKernel> make(const Device<Api>& device, const KernelRequest& request) {
    static_assert(Fallback::kTileRows == Tiling::kRows);
    using Gpu = typename Api::HopperGpu;
    LATENTKV_ASSIGN(const MainKernel main, Fallback::make(device, request));
    if (request.options.cache_format == CacheFormat::f16) {
      return with_fallback<WgmmaPrefillKernel<Gpu, Tiling, DType::f16>>(device, DType::f16, main);
    }
    return with_fallback<WgmmaPrefillKernel<Gpu, Tiling, DType::bf16>>(device, DType::bf16, main);
  }
};

}  // namespace latentkv::detail::gpu::sm90
