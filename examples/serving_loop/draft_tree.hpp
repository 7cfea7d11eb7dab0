// Prompt-lookup speculation: guesses that a token is followed by what followed it before.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace serving {

/// Node 0 is the last known token, and the others are guesses.
struct DraftTree {
  static constexpr int kBranches = 2;

  std::vector<std::int32_t> tokens;
  std::vector<int> parents;
  std::vector<std::uint64_t> ancestors;  ///< Each node's bit, and those of the nodes above it.

  /// One branch of up to `depth` tokens for each of the last token's latest earlier occurrences.
  static DraftTree guess(std::span<const std::int32_t> known, int depth) {
    DraftTree tree{{known.back()}, {-1}, {1}};
    std::vector<std::size_t> starts;
    for (std::size_t index = 0; index + 1 < known.size(); ++index) {
      if (known[index] == known.back()) starts.push_back(index + 1);
    }
    for (const std::size_t start :
         std::span(starts).last(std::min<std::size_t>(kBranches, starts.size()))) {
      int node = 0;
      for (const std::int32_t token :
           known.subspan(start, std::min<std::size_t>(depth, known.size() - start))) {
        const int existing = tree.child(node, token);
        node = existing >= 0 ? existing : tree.add(node, token);
      }
    }
    return tree;
  }

  /// -1 if the node has no child with that token.
  int child(int node, std::int32_t token) const {
    for (int other = node + 1; other < std::ssize(tokens); ++other) {
      if (parents[other] == node && tokens[other] == token) return other;
    }
    return -1;
  }

  int add(int parent, std::int32_t token) {
    const auto node = static_cast<int>(tokens.size());
    tokens.push_back(token);
    parents.push_back(parent);
    ancestors.push_back(ancestors[parent] | std::uint64_t{1} << node);
    return node;
  }
};

}  // namespace serving
