// A drawn norm and rotation, with the arrays that they name.
#pragma once

#include <cstdint>
#include <vector>

#include "conformance/random_array.hpp"

namespace latentkv::conformance {

class RandomSteps {
 public:
  /// The norm is for rows of `norm_width`, and the rotation for rows of `turned_width`.
  RandomSteps(Random& random, const TypeDrawer& draw_type, int tokens, int norm_width,
              int turned_width)
      : weight_(random, draw_type(), 1, 1, norm_width),
        has_bias_(random.one_in(2)),
        bias_(random, draw_type(), has_bias_ ? 1 : 0, 1, norm_width),
        kind_(random.pick({NormKind::none, NormKind::rms, NormKind::rms, NormKind::layer})),
        layout_(random.pick({RopeLayout::none, RopeLayout::interleaved, RopeLayout::half_split})),
        width_(turned_width < 2 ? 0 : 2 * random.between(1, turned_width / 2)),
        first_column_(random.between(0, turned_width - width_)),
        table_rows_(tokens + 2),
        table_(random, draw_type(), table_rows_, 1, width_),
        positions_(random.one_in(3) ? 0 : tokens) {
    for (std::int32_t& position : positions_) {
      position = random.between(0, table_rows_ - 1);
    }
  }

  Status add_to(Mirror& mirror) {
    return add_all(mirror, weight_.bytes(), bias_.bytes(), table_.bytes(), std::span(positions_));
  }

  RowNorm norm(const Mirror& place) {
    constexpr float kEpsilon = 0.1F;  // Large enough to show if it is left out.
    if (kind_ == NormKind::none) return {};
    return {kind_, place(weight_.input()), place(bias_.input()), kEpsilon};
  }

  Rotation rotation(const Mirror& place) {
    if (layout_ == RopeLayout::none || width_ == 0) return {};
    return {layout_, place(table_.input()), table_rows_, place(std::span(positions_)),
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
