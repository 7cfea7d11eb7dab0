// The conformance suite: every back end has to agree with the reference on the same seeded cases.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "conformance/problem.hpp"
#include "conformance/recorder.hpp"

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

/// How a back end computes one problem, and the errors that this allows.
struct Arithmetic {
  std::string_view name;  ///< "exact" or "fast", or on matrix cores "f16" or "bf16".
  Errors bounds;
};

Result<Arithmetic> arithmetic_of(const Problem& problem, const BackendPtr& backend);

/// Rounds the queries to the type that matrix cores compute in, as a GPU's bounds assume.
ProblemSpec for_matrix_cores(ProblemSpec spec);

/// The largest errors in each arithmetic, by its name.
using WorstErrors = std::map<std::string_view, Errors>;

/// Draws a shape, format, mask, precision, batch, paging and memory layout.
ProblemSpec draw_attention_case(std::uint64_t seed);

/// Checks each back end's attention on `spec`, with a worker count and a 16-bit output type drawn
/// from its seed. Returns each back end's errors, or a message that describes the first failure.
Result<std::vector<WorstErrors>> check_attention(const ProblemSpec& spec,
                                                 std::span<const BackendPtr> backends);

/// Checks that a batch-invariant row keeps its bits when everything around it changes.
Status check_invariance(std::uint64_t seed, const BackendPtr& backend);

/// Checks a weight product, a state merge, row steps and cache accesses drawn from `seed`.
Status check_operations(std::uint64_t seed, const BackendPtr& backend);

/// Captures one call in a graph, and checks its replays: with the same lengths, and with others.
Status check_replay(std::uint64_t seed, const BackendPtr& backend, Recorder& recorder);

/// All three checks on `cases` seeds from `first_seed`. Returns each back end's largest errors.
Result<std::vector<WorstErrors>> run_suite(std::uint64_t first_seed, int cases,
                                           std::span<const BackendPtr> backends);

}  // namespace latentkv::conformance
