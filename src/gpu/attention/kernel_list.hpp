// Which kernel a plan gets, and how a call reaches it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "gpu/attention/device_attention.hpp"
#include "gpu/attention/mma_kernel.hpp"
#include "gpu/attention/plain_kernel.hpp"

namespace latentkv::detail::gpu {

constexpr std::string_view instruction_name(Family family) {
  if (family == Family::nvidia) return "mma";
  return family == Family::cdna ? "mfma" : "wmma";
}

inline bool rows_are_aligned(const CachePart& part) {
  const CachePlane& plane = part.plane;
  const std::int64_t strides =
      plane.page_stride | plane.token_stride | (part.heads > 1 ? plane.head_stride : 0);
  return is_aligned(plane.data, kVecBytes) && strides % kVecBytes == 0;
}

inline bool rows_are_aligned(const InputView& view, DType type) {
  return view.dtype == type && is_aligned(view.data, kVecBytes) &&
         (view.token_stride | view.head_stride) % kVecValues == 0;
}

template <class Api>
Result<MainKernel> plan_plain_kernel(const Device<Api>& device) {
  using Kernel = PlainKernel<typename Api::Gpu>;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  LATENTKV_ASSIGN(const int blocks, device.template prepare<Kernel>(kBytes, kBytes));
  return MainKernel{"plain-f32", blocks, Kernel::kRows, Kernel::kKeys,
                    [device](const Call& call, const Schedule& schedule, Stream stream) {
                      return device.launch(Kernel{call, schedule}, schedule.blocks, kBytes, stream);
                    }};
}

template <class Api, class Tiling>
class MmaLauncher {
 public:
  static Result<MainKernel> plan(const Device<Api>& device, CacheFormat format) {
    const int tiles = is_16_bit_float(format) ? Tiling::kStages : (has_residual(format) ? 2 : 1);
    const int bytes = Tiling::shared_bytes(tiles);
    // The queries' type, which may decide, is known only at the call.
    LATENTKV_ASSIGN(const int f16_blocks,
                    device.template prepare<Kernel<DType::f16>>(Tiling::kMaxSharedBytes, bytes));
    LATENTKV_ASSIGN(const int bf16_blocks,
                    device.template prepare<Kernel<DType::bf16>>(Tiling::kMaxSharedBytes, bytes));
    const std::string values = Tiling::kStoredValue > 0 ? concat("/", Tiling::kStoredValue) : "";
    return MainKernel{concat(instruction_name(Api::Gpu::kFamily), "-", Tiling::kKey, "+",
                             Tiling::kRope, values, "-", Tiling::kRows, "x", Tiling::kKeys),
                      std::min(f16_blocks, bf16_blocks), Tiling::kRows, Tiling::kKeys,
                      MmaLauncher(device, bytes)};
  }

  Status operator()(Call call, const Schedule& schedule, Stream stream) const {
    const CachePart& key = call.parts[key_part];
    if (defers_scale(key.format)) {
      call.logit_scale *= key.fp8_scale;
      call.output_scale = call.parts[Tiling::kStoredValue > 0 ? value_part : key_part].fp8_scale;
    }
    return compute_type(key.format, call.query.dtype) == DType::f16
               ? launch<DType::f16>(call, schedule, stream)
               : launch<DType::bf16>(call, schedule, stream);
  }

 private:
  template <DType Type>
  using Kernel = MmaKernel<typename Api::Gpu, Tiling, Type>;

  MmaLauncher(Device<Api> device, int shared_bytes)
      : device_(std::move(device)), shared_bytes_(shared_bytes) {}

  template <DType Type>
  Status launch(const Call& call, const Schedule& schedule, Stream stream) const {
    bool direct_keys = is_16_bit_float(call.parts[key_part].format);
    for (const CachePart& part : call.parts) {
      direct_keys = direct_keys && rows_are_aligned(part);
    }
    const bool direct_queries =
        rows_are_aligned(call.query, Type) && rows_are_aligned(call.query_rope, Type);
    return device_.launch(Kernel<Type>{call, schedule, direct_keys, direct_queries},
                          schedule.blocks, shared_bytes_, stream);
  }

  Device<Api> device_;
  int shared_bytes_;
};

/// The query rows that share a KV head in an average sequence of a full call. An invariant plan's
/// kernel may not depend on its capacities. The expanded shape serves long prefills alone.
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

/// Of the narrowest tilings that hold the shape and fit the chip, the first with enough rows or
/// else the last.
template <class Api, class... Members>
Result<MainKernel> plan_main_kernel(const Device<Api>& device, const AttentionShape& shape,
                                    const PlanOptions& options, TilingList<Members...> /*list*/) {
  struct Candidate {
    bool is_usable;
    int key_width;
    int rows;
    Result<MainKernel> (*plan)(const Device<Api>&, CacheFormat);
  };
  const Candidate candidates[] = {
      {Members::holds(shape) && Members::kMaxSharedBytes <= device.chip().shared_bytes,
       Members::kKey, Members::kRows, &MmaLauncher<Api, Members>::plan}...};
  const Candidate* chosen = nullptr;
  for (const Candidate& candidate : candidates) {
    if (!candidate.is_usable) continue;
    if (chosen == nullptr || (candidate.key_width == chosen->key_width &&
                              chosen->rows < expected_rows(shape, options))) {
      chosen = &candidate;
    }
  }
  if (chosen == nullptr || options.cache_format == CacheFormat::f32)
    return plan_plain_kernel(device);
  return chosen->plan(device, options.cache_format);
}

template <class Api>
Result<std::shared_ptr<const AttentionKernel>> choose_attention(const Device<Api>& device,
                                                                const AttentionShape& shape,
                                                                const PlanOptions& options) {
  LATENTKV_ASSIGN(MainKernel main,
                  plan_main_kernel(device, shape, options, Tilings<typename Api::Gpu>{}));
  return DeviceAttention<Api>::create(device, shape, options, std::move(main));
}

}  // namespace latentkv::detail::gpu
