// The conformance suite: every back end has to agree with the reference on the same seeded cases.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "conformance/problem.hpp"

namespace latentkv::conformance {

struct Errors {
  double output = 0;  ///< Relative, in the L2 norm.
  double lse = 0;     ///< The largest absolute difference.

  void include(const Errors& other);
};

/// A row that is empty in one outcome and not in the other counts as an infinite error.
Errors compare(const Outcome& found, const Outcome& expected);

/// The bounds that a CPU back end keeps, for logits of standard deviation up to 10.
Errors error_bounds(Precision precision, Profile profile);

/// Draws a shape, format, mask, precision, batch, paging and memory layout.
ProblemSpec draw_attention_case(std::uint64_t seed);

/// Checks each back end's attention on `spec`, with a worker count and a 16-bit output type drawn
/// from its seed. Returns each back end's errors, or a message that describes the first failure.
Result<std::vector<Errors>> check_attention(const ProblemSpec& spec,
                                            std::span<const BackendPtr> backends);

/// Checks that a batch-invariant row keeps its bits when everything around it changes.
Status check_invariance(std::uint64_t seed, const BackendPtr& backend);

/// Checks a weight product, a state merge and a cache round trip drawn from `seed`.
Status check_operations(std::uint64_t seed, const BackendPtr& backend);

struct WorstErrors {
  Errors exact;
  Errors fast;
};

/// All three checks on `cases` seeds from `first_seed`. Returns each back end's largest errors.
Result<std::vector<WorstErrors>> run_suite(std::uint64_t first_seed, int cases,
                                           std::span<const BackendPtr> backends);

}  // namespace latentkv::conformance
