// The MMA kernel as an entry of a kernel list: what a tiling supports, and how a call reaches it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "gpu/attention/kernel_list.hpp"
#include "gpu/attention/mma_kernel.hpp"
#include "latentkv/detail/attention/check_indices.hpp"

namespace latentkv::detail::gpu {

constexpr std::string_view instruction_name(Arch arch) {
  if (arch == Arch::nvidia) return "mma";
  return arch == Arch::cdna ? "mfma" : "wmma";
}

inline bool rows_are_aligned(const CachePart& part) {
  const CachePlane& plane = part.plane;
  const std::int64_t strides =
      plane.page_stride | plane.token_stride | (part.heads > 1 ? plane.head_stride : 0);
  return is_aligned(plane.data, kVecBytes) && strides % kVecBytes == 0;
}

/// Whether both caches have the same format, and every part's rows start on a vector.
inline bool caches_match_and_are_aligned(const AttentionParams& params) {
  for (const KvCacheParams& cache : params.caches) {
    if (cache.parts[key_part].format != params.part(key_part).format) return false;
    for (const CachePart& part : cache.parts) {
      if (!rows_are_aligned(part)) return false;
    }
  }
  return true;
}

inline bool rows_are_aligned(const InputView& view, DType type) {
  return view.dtype == type && is_aligned(view.data, kVecBytes) &&
         (view.token_stride | view.head_stride) % kVecValues == 0;
}

/// Moves a per-cache scale into the logits and the epilogue, for a kernel that multiplies codes.
inline AttentionParams with_deferred_scales(AttentionParams params) {
  if (!defers_scale(params.part(key_part).format)) return params;
  const Part values = params.part(value_part).width > 0 ? value_part : key_part;
  params.logit_scale *= params.part(key_part).fp8_scale;
  params.output_scale = params.part(values).fp8_scale;
  return params;
}

/// How many query rows share a KV head in an average sequence of a full call. A batch-invariant
/// plan's kernel must not depend on its capacities. The expanded shape is taken to be for prefill.
inline std::int64_t expected_rows(const AttentionShape& shape, const PlanOptions& options) {
  const bool is_expanded = !shape.values_alias_keys() && shape.rope_dim() > 0;
  if (is_expanded && options.mask != MaskKind::sparse) {
    return options.batch_invariant ? kMaxCount : options.max_query_tokens;
  }
  const bool one_token = options.batch_invariant || options.mask == MaskKind::sparse;
  const std::int64_t tokens =
      one_token ? 1 : ceil_div(options.max_query_tokens, options.max_sequences);
  return tokens * shape.group_size();
}

/// A tiling with many rows wastes work on few, so it is used only if `expected_rows`
/// exceeds `AboveRows`.
template <class Tiling, int AboveRows = 0>
class MmaLauncher {
 public:
  static constexpr int kTileRows = Tiling::kTileRows;

  static bool supports(const KernelRequest& request) {
    const CacheFormat format = request.options.cache_format;
    return codec_of(format) != Codec::none &&
           codecs_compatible(format, request.options.extra_cache_format.value_or(format)) &&
           Tiling::supports(request.shape) &&
           Tiling::kMaxSharedBytes <= request.chip.shared_bytes &&
           expected_rows(request.shape, request.options) > AboveRows;
  }

  template <class Api>
  static Result<MainKernel> make(const Device<Api>& device, const KernelRequest& request) {
    using F16Kernel = MmaKernel<typename Api::Gpu, Tiling, DType::f16>;
    using Bf16Kernel = MmaKernel<typename Api::Gpu, Tiling, DType::bf16>;
    const int bytes = Tiling::shared_bytes(key_tiles(request.options.cache_format));
    // The compute type may depend on the queries' type, which is known only at the call.
    LATENTKV_ASSIGN(const int f16_blocks,
                    device.template prepare<F16Kernel>(Tiling::kMaxSharedBytes, bytes));
    LATENTKV_ASSIGN(const int bf16_blocks,
                    device.template prepare<Bf16Kernel>(Tiling::kMaxSharedBytes, bytes));
    const auto launch = [device, bytes](const AttentionParams& params, const Schedule& schedule,
                                        Stream stream) {
      return compute_type(params.part(key_part).format, params.query.dtype) == DType::f16
                 ? launch_as<DType::f16>(device, params, schedule, bytes, stream)
                 : launch_as<DType::bf16>(device, params, schedule, bytes, stream);
    };
    MainKernel main{name(Api::Gpu::kArch), std::min(f16_blocks, bf16_blocks), kTileRows,
                    Tiling::kKeys, launch};
    main.query_type = compute_type(request.options.cache_format, DType::f32);
    return main;
  }

 private:
  static std::string name(Arch arch) {
    const std::string values = Tiling::kStoredValue > 0 ? concat("/", Tiling::kStoredValue) : "";
    return concat(instruction_name(arch), "-", Tiling::kKey, "+", Tiling::kRope, values, "-",
                  Tiling::kRows, "x", Tiling::kKeys);
  }

  /// The key tiles in shared memory. Only rows that need no conversion are pipelined.
  static int key_tiles(CacheFormat format) {
    if (codec_of(format) == Codec::half) return Tiling::kStages;
    return has_residual(format) ? 2 : 1;
  }

  template <DType Type, class Api>
  static Status launch_as(const Device<Api>& device, const AttentionParams& params,
                          const Schedule& schedule, int shared_bytes, Stream stream) {
    const bool can_copy_keys = codec_of(params.part(key_part).format) == Codec::half &&
                               caches_match_and_are_aligned(params);
    const bool can_copy_queries =
        rows_are_aligned(params.query, Type) && rows_are_aligned(params.query_rope, Type);
    const MmaKernel<typename Api::Gpu, Tiling, Type> kernel{with_deferred_scales(params), schedule,
                                                            can_copy_keys, can_copy_queries};
    return device.launch(kernel, schedule.blocks, shared_bytes, stream);
  }
};

}  // namespace latentkv::detail::gpu
