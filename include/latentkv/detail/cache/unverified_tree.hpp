// A draft tree at the end of a sequence, between its step and the choice of a path.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "latentkv/core/status.hpp"

namespace latentkv::detail {

struct UnverifiedTree {
  int begin = 0;            ///< The position of the step's first token.
  int branch_position = 0;  ///< Up to here every token saw all before it, as in any sequence.
  /// For each of the step's tokens, the earlier ones of them that it saw.
  std::array<std::uint64_t, 64> ancestors = {};

  /// From one sequence's checked draft bits. Absent if no token misses an earlier one.
  static std::optional<UnverifiedTree> of(int begin, std::span<const std::uint64_t> bits) {
    UnverifiedTree tree{begin, -1};
    for (std::size_t index = 0; index < bits.size() && index < tree.ancestors.size(); ++index) {
      const std::uint64_t earlier = (std::uint64_t{1} << index) - 1;
      tree.ancestors[index] = bits[index] == 0 ? earlier : bits[index] & earlier;
      if (tree.branch_position < 0 && tree.ancestors[index] != earlier) {
        tree.branch_position = begin + static_cast<int>(index);
      }
    }
    return tree.branch_position < 0 ? std::nullopt : std::optional(tree);
  }

  /// Checks that `accepted` is a path from the root: each token's ancestors must be exactly the
  /// tokens accepted before it. The indices are increasing, and relative to `prefix`.
  Status check_path(int prefix, std::span<const int> accepted) const {
    if (prefix > branch_position) {
      return invalid("draft_tokens leaves ", prefix, " tokens, but the draft tree branches after ",
                     branch_position);
    }
    std::uint64_t kept = prefix > begin ? (std::uint64_t{1} << (prefix - begin)) - 1 : 0;
    for (std::size_t index = 0; index < accepted.size(); ++index) {
      const int node = prefix + accepted[index] - begin;
      if (node < 0) continue;
      if (ancestors[node] != kept) {
        return invalid("accepted[", index, "] is ", accepted[index], ", whose ancestors in the ",
                       "draft tree are not the tokens accepted before it");
      }
      kept |= std::uint64_t{1} << node;
    }
    return {};
  }
};

}  // namespace latentkv::detail
