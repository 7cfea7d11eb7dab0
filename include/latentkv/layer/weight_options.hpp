// How to read a module's weights: their quantisation, the shard to take, and what may be left over.
#pragma once

#include <array>

namespace latentkv {

/// The weights that share one scale in block FP8: a config's `weight_block_size`.
struct ScaleBlock {
  int rows = 128;
  int cols = 128;
};

/// The quantised formats that a checkpoint may hold. Unquantised matrices load under every method.
enum class QuantMethod {
  from_tensors,  ///< Any format but GPTQ, whose two conventions have the same tensors.
  scaled,        ///< FP8, and the formats of compressed-tensors and ModelOpt.
  awq,
  gptq,     ///< Stores each zero point minus 1.
  gptq_v2,  ///< Stores the zero points themselves.
  mlx,
  unsupported,  ///< No quantised matrix is read.
};

/// What a config says about quantisation. A matrix's own tensors decide its format.
struct Quantisation {
  QuantMethod method = QuantMethod::from_tensors;
  /// The inputs that share a scale, or 0 if unknown. Needed only where it is not a power of two or
  /// leaves a partial group.
  int group_size = 0;
  /// For messages: text such as `quantization_config.quant_method is "awq"`, padded with zeros. It
  /// is no std::string, so that options can be constexpr.
  std::array<char, 128> origin = {};
};

struct WeightOptions {
  ScaleBlock scale_block;
  /// Tensor parallelism: take only the heads of `rank` among `ranks`, as submatrices of the
  /// source's whole tensors. The ranks' layer outputs add up to the whole layer's.
  int rank = 0;
  int ranks = 1;
  Quantisation quantisation;
  /// Loads a module even if it has tensors that the layer would not use. Its output may then differ
  /// from the model's.
  bool allow_unused_tensors = false;
};

}  // namespace latentkv
