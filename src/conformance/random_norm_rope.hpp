// A random norm and RoPE rotation, with the arrays that they point to.
#pragma once

#include <cstdint>
#include <vector>

#include "conformance/random_array.hpp"

namespace latentkv::conformance {

class RandomNormRope {
 public:
  /// The norm is for rows of `norm_width`, and the rotation for rows of `rope_width`.
  RandomNormRope(Random& random, const DTypeSampler& draw_type, int tokens, int norm_width,
                 int rope_width)
      : weight_(random, draw_type(), 1, 1, norm_width),
        has_bias_(random.one_in(2)),
        bias_(random, draw_type(), has_bias_ ? 1 : 0, 1, norm_width),
        kind_(random.pick({NormKind::none, NormKind::rms, NormKind::rms, NormKind::layer})),
        layout_(random.pick({RopeLayout::none, RopeLayout::interleaved, RopeLayout::half_split})),
        width_(rope_width < 2 ? 0 : 2 * random.between(1, rope_width / 2)),
        first_column_(random.between(0, rope_width - width_)),
        table_rows_(tokens + 2),
        table_(random, draw_type(), table_rows_, 1, width_),
        positions_(random.one_in(3) ? 0 : tokens) {
    for (std::int32_t& position : positions_) {
      position = random.between(0, table_rows_ - 1);
    }
  }

  Status add_to(DeviceMirror& mirror) {
    return add_all(mirror, weight_.bytes(), bias_.bytes(), table_.bytes(), std::span(positions_));
  }

  RowNorm norm(const DeviceMirror& mirror) {
    constexpr float kEpsilon = 0.1F;  // Large enough that omitting it fails the check.
    if (kind_ == NormKind::none) return {};
    return {kind_, mirror(weight_.input()), mirror(bias_.input()), kEpsilon};
  }

  Rotation rotation(const DeviceMirror& mirror) {
    if (layout_ == RopeLayout::none || width_ == 0) return {};
    return {layout_, mirror(table_.input()), table_rows_, mirror(std::span(positions_)),
            width_,  first_column_};
  }

 private:
  RandomArray weight_;
  bool has_bias_;
  RandomArray bias_;
  NormKind kind_;
  RopeLayout layout_;
  int width_;
  int first_column_;
  int table_rows_;
  RandomArray table_;
  std::vector<std::int32_t> positions_;
};

}  // namespace latentkv::conformance
