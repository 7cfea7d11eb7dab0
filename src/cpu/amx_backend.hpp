// The AVX-512 VNNI back end, with `fast`'s GEMMs on AMX.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>

#include "instruction_sets.hpp"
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
    const int width = std::max(shape.key_dim(), shape.rope_dim());
    // The permission raises the min size of the process's signal stacks, so only a plan that needs
    // it asks.
    if (uses_int16(shape, options) && width <= AmxAccumulators::kMaxWidth &&
        request_amx_permission()) {
      // The loops run over whole tiles, so they gain nothing from compile-time widths.
      return std::unique_ptr<const TileOps>(
          new SimdTileOps<RuntimeWidths, AmxGemms>(shape, options));
    }
    return SimdBackend<Widths...>::choose_tile_ops(shape, options);
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
