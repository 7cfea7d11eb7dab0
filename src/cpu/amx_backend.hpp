// The AVX-512 VNNI back end, with `fast`'s GEMMs on AMX.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>

#include "instruction_sets.hpp"
#include "latentkv/detail/cpu/amx_bf16_gemms.hpp"
#include "latentkv/detail/cpu/amx_gemms.hpp"
#include "latentkv/kernels/cpu_templates.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class... Widths>
class AmxBackend final : public SimdBackend<Widths...> {
 public:
  explicit AmxBackend(const Executor& executor) : SimdBackend<Widths...>(executor) {}

  std::string_view name() const override { return "cpu-amx"; }

 private:
  std::unique_ptr<const TileOps> choose_tile_ops(const AttentionShape& shape,
                                                 const PlanOptions& options) const override {
    const bool takes_bf16 =
        is_exact_in_bf16(options.cache_format) &&
        is_exact_in_bf16(options.extra_cache_format.value_or(options.cache_format));
    const int width = std::max(shape.key_dim(), shape.rope_dim());
    // The permission raises the min size of the process's signal stacks, so only a plan that needs
    // it asks.
    if (is_approximate(shape, options) && (takes_bf16 || width <= AmxAccumulators::kMaxWidth) &&
        request_amx_permission()) {
      // The loops run over whole tiles, so they gain nothing from compile-time widths.
      using Ops = std::unique_ptr<const TileOps>;
      if (takes_bf16) return Ops(new SimdTileOps<RuntimeWidths, AmxBf16Gemms>(shape, options));
      return Ops(new SimdTileOps<RuntimeWidths, AmxGemms>(shape, options));
    }
    return SimdBackend<Widths...>::choose_tile_ops(shape, options);
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
