// The options of MlaLayer and LatentAttention.
#pragma once

#include "latentkv/attention/problem.hpp"

namespace latentkv {

/// The two ways to compute MLA. They differ only in rounding and in cost.
enum class MlaForm {
  /// On a CPU each sequence takes the form with fewer operations. On a GPU a step is absorbed,
  /// unless its activations are 16-bit and its `max_total_kv_length` shows that expanding is
  /// cheaper.
  automatic,
  absorbed,  ///< Queries move into the latent space and read the cache in place: decode.
  expanded,  ///< Latents are expanded into every head's keys and values: long prefills.
};

struct MlaOptions {
  PlanOptions plan;
  /// A tree or sparse mask and `plan.batch_invariant` each need the absorbed form.
  MlaForm form = MlaForm::automatic;
  /// How many keys the expanded form holds at once. It bounds the workspace. A GPU holds at least
  /// `plan.max_query_tokens`.
  int chunk_keys = 512;
};

}  // namespace latentkv
