// The norms that a row can be given.
#pragma once

namespace latentkv {

enum class NormKind {
  none,
  rms,    ///< x / sqrt(mean(x^2) + epsilon) * weight + bias
  layer,  ///< LayerNorm: the `rms` formula applied to x - mean(x).
};

}  // namespace latentkv
