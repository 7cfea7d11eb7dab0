// The AVX2 back end for CPUs whose int16 products are no faster than their FMAs.
#pragma once

#include <memory>
#include <string_view>

#include "latentkv/kernels/cpu_templates.hpp"

LATENTKV_BEGIN_TARGET
namespace latentkv::detail {
inline namespace LATENTKV_ISA {

template <class... Widths>
class Avx2F32Backend final : public SimdBackend<Widths...> {
 public:
  explicit Avx2F32Backend(const Executor& executor) : SimdBackend<Widths...>(executor) {}

  std::string_view name() const override { return "cpu-avx2f32"; }

 private:
  std::unique_ptr<const TileOps> choose_tile_ops(const AttentionShape& shape,
                                                 const PlanOptions& options) const override {
    return make_tile_ops<Widths...>(shape, options, /*uses_int16=*/false);
  }
};

}  // namespace LATENTKV_ISA
}  // namespace latentkv::detail
LATENTKV_END_TARGET
