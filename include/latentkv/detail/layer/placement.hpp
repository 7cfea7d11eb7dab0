// Moves a module's tensors to where a back end can read them. On the host nothing is copied.
#pragma once

#include <optional>

#include "latentkv/layer/weights.hpp"

namespace latentkv::detail {

template <class... Parts>
Status place_all(const Backend& backend, Parts&... parts);

/// `Array` is a Linear or a SharedArray.
template <class Array>
Status place(const Backend& backend, Array& array) {
  LATENTKV_ASSIGN(array, array.placed_on(backend));
  return {};
}

template <class Part>
Status place(const Backend& backend, std::optional<Part>& part) {
  return part ? place_all(backend, *part) : Status();
}

inline Status place(const Backend& backend, OutputTensors& tensors) {
  return place_all(backend, tensors.o_proj, tensors.gate, tensors.sinks);
}

inline Status place(const Backend& backend, QueryScaleTensors& tensors) {
  return place_all(backend, tensors.slope, tensors.offset);
}

inline Status place(const Backend& backend, IndexerTensors& tensors) {
  return place_all(backend, tensors.query, tensors.key, tensors.key_norm_weight,
                   tensors.key_norm_bias, tensors.head_weights, tensors.pool_bias,
                   tensors.pool_gate, tensors.input_norm_weight, tensors.input_norm_bias,
                   tensors.query_scale);
}

inline Status place(const Backend& backend, MlaTensors& tensors) {
  return place_all(backend, tensors.q_a_proj, tensors.q_a_norm, tensors.query, tensors.kv_a_proj,
                   tensors.kv_a_norm, tensors.kv_b_proj, tensors.output, tensors.indexer,
                   tensors.rope_key_norm, tensors.query_scale);
}

inline Status place(const Backend& backend, GqaTensors& tensors) {
  return place_all(backend, tensors.query, tensors.key, tensors.value, tensors.output);
}

/// Stops at the first failure.
template <class... Parts>
Status place_all(const Backend& backend, Parts&... parts) {
  Status status;
  ((status = status.ok() ? place(backend, parts) : status), ...);
  return status;
}

}  // namespace latentkv::detail
