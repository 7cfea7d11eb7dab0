// The conformance suite: every back end has to agree with the reference on the same seeded cases.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "conformance/graph_runner.hpp"
#include "conformance/problem.hpp"

namespace latentkv::conformance {

struct Errors {
  double output = 0;  ///< Relative, in the L2 norm.
  double lse = 0;     ///< Max absolute difference.

  /// Raises each error to that of `other`, if it is larger.
  void update_max(const Errors& other);
};

/// A row that is empty in one outcome and not in the other counts as an infinite error.
Errors compare(const Outcome& found, const Outcome& expected);

/// The error bounds of a CPU back end, for logits of standard deviation up to 10.
Errors error_bounds(Precision precision, InputProfile profile);

/// The precision or MMA type in which a back end computes a problem, and its error bounds.
struct ComputeMode {
  std::string_view name;  ///< "exact" or "fast"; "f16" or "bf16" for an MMA kernel.
  Errors bounds;
};

Result<ComputeMode> compute_mode_of(const Problem& problem, const BackendPtr& backend);

/// Returns `spec` with its queries rounded to the MMA input type, as the GPU error bounds assume.
ProblemSpec with_mma_queries(ProblemSpec spec);

/// The max errors for each `ComputeMode::name`.
using MaxErrors = std::map<std::string_view, Errors>;

/// Draws a shape, format, mask, precision, batch, paging and memory layout.
ProblemSpec draw_attention_case(std::uint64_t seed);

/// Cases that together reach every attention kernel of the GPU back ends, in each compute type.
std::vector<ProblemSpec> kernel_cases();

/// Checks each back end's attention on `spec`, with a worker count and a 16-bit output type drawn
/// from its seed. Returns each back end's errors, or a message that describes the first failure.
Result<std::vector<MaxErrors>> check_attention(const ProblemSpec& spec,
                                               std::span<const BackendPtr> backends);

/// Checks that in batch-invariant mode a row's bits do not depend on the batch, chunking, pages or
/// worker count.
Status check_invariance(std::uint64_t seed, const BackendPtr& backend);

/// Checks that a GPU gives a batch-invariant row the same bits whether its KV splits are merged by
/// the combine kernel, partly in the blocks, or wholly in one block. The work grows with the grid.
Status check_merge_order(CacheFormat format, const BackendPtr& backend);

/// The query tokens that `check_merge_order` adds to reach the last two of those ways, given its
/// plan's workspace: about half of the grid's rows, and a little more than all of them.
std::array<int, 2> merge_order_batches(std::size_t workspace_bytes);

/// The shape and length of `check_merge_order`'s sequences: a segment and four more KV splits.
inline constexpr int kMergeHeads = 16;
inline constexpr int kMergeLatent = 16;
inline constexpr int kMergeLength = 4096 + 3 * 512 + 16;

/// Checks a matmul, a state merge, a row transform and the cache operations, drawn from `seed`.
Status check_operations(std::uint64_t seed, const BackendPtr& backend);

/// Captures one call in a graph, and checks replays with the captured lengths and with shorter
/// ones.
Status check_replay(std::uint64_t seed, const BackendPtr& backend, GraphRunner& graph_runner);
Status check_replay(ProblemSpec spec, const BackendPtr& backend, GraphRunner& graph_runner);

/// Runs `check_attention`, `check_operations` and `check_invariance` over `cases` seeds from
/// `first_seed`. Returns each back end's max errors.
Result<std::vector<MaxErrors>> run_suite(std::uint64_t first_seed, int cases,
                                         std::span<const BackendPtr> backends);

}  // namespace latentkv::conformance
