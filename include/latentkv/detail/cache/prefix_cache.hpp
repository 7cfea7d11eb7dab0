// Finds cached pages by the token ids that they were computed from.
//
// A trie has a node for each page of group 0. With windows, a sequence can continue from a node
// only if the node has a *snapshot*: the window pages that the next step reads. Nodes and
// snapshots are evicted separately, the least recently used first, and only when their pages are
// needed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "latentkv/detail/cache/sequence_table.hpp"

namespace latentkv::detail {

template <class TokenList>
struct PrefixKey {
  std::int64_t parent;  ///< Its number, or 0 at the root.
  std::uint64_t salt;
  TokenList tokens;
};

struct PrefixNode {
  /// For each group, the pages up to the node's end that the next step reads. Group 0 has none.
  using WindowSnapshot = std::vector<std::vector<std::int32_t>>;

  std::int64_t number;
  PrefixNode* parent;
  std::int32_t page;
  int children = 0;
  std::int64_t last_use = 0;
  const PrefixKey<std::vector<std::int32_t>>* key = nullptr;
  WindowSnapshot snapshot = {};  ///< Empty if it has none.
  std::list<PrefixNode*>::iterator lru_position = {};
  std::list<PrefixNode*>::iterator snapshot_place = {};
};

class PrefixCache {
 public:
  using Tokens = std::span<const std::int32_t>;

  PrefixCache() = default;
  // Nodes point to each other.
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  PrefixCache(PrefixCache&&) = default;
  PrefixCache& operator=(PrefixCache&&) = default;
  ~PrefixCache() = default;

  /// Adds a sequence of the longest prefix of `tokens` that one can continue from.
  SequenceId add_sequence(SequenceTable& table, Tokens tokens, std::uint64_t salt) {
    const Path path = usable_path(table, tokens, salt);
    Sequence sequence = table.empty_sequence();
    sequence.length = static_cast<int>(path.size()) * page_size(table);
    sequence.min_length = table.has_windows() ? sequence.length : 0;
    for (const Node* node : path) {
      sequence.lists[0].pages.push_back(node->page);
    }
    for (std::size_t group = 1; group < sequence.lists.size() && !path.empty(); ++group) {
      const std::vector<std::int32_t>& window = path.back()->snapshot[group];
      PageList& list = sequence.lists[group];
      list.first =
          table.groups()[group].pages_for(sequence.length) - static_cast<int>(window.size());
      list.first_valid_position = table.groups()[group].lookback().first_read(sequence.length);
      list.pages.assign(list.first, kNoPage);
      list.pages.insert(list.pages.end(), window.begin(), window.end());
    }
    const SequenceId id = table.add(std::move(sequence));
    touch(path);
    if (table.has_windows() && !path.empty()) touch_snapshot(*path.back());
    return id;
  }

  /// The cached pages of group 0 for the start of `tokens`, whether or not they have snapshots.
  std::vector<std::int32_t> pages(const SequenceTable& table, Tokens tokens,
                                  std::uint64_t salt) const {
    std::vector<std::int32_t> pages;
    for (const Node* node : find_path(table, tokens, salt)) {
      pages.push_back(node->page);
    }
    return pages;
  }

  /// Inserts the sequence's full pages that `tokens` covers, skipping those inserted earlier. If a
  /// page is already cached, the sequence drops its duplicate and shares the cached one.
  void insert(SequenceTable& table, Sequence& sequence, Tokens tokens, std::uint64_t salt) {
    const std::size_t size = page_size(table);
    const CachedPrefix before = sequence.cached.salt == salt ? sequence.cached : CachedPrefix();
    if (tokens.size() < before.length + size) return;
    tokens = tokens.subspan(before.length);
    const std::size_t first = before.length / size;
    Path path = find_path(table, tokens, salt, before.last);
    const std::size_t known = path.size();

    // Everything is allocated apart, and spliced in once nothing can fail.
    Nodes new_nodes;
    std::list<Node*> new_order;
    for (std::size_t index = known; index < tokens.size() / size; ++index) {
      Node* const parent = index == 0 ? before.last : path.back();
      const Tokens own = tokens.subspan(index * size, size);
      Key key{parent == nullptr ? 0 : parent->number, salt, {own.begin(), own.end()}};
      Node added{next_node_id_++, parent, sequence.lists[0].pages[first + index]};
      auto& [stored_key, node] = *new_nodes.emplace(std::move(key), std::move(added)).first;
      node.key = &stored_key;
      node.lru_position = new_order.insert(new_order.end(), &node);
      path.push_back(&node);
    }
    std::list<Node*> snapshotted;
    std::vector<WindowSnapshot> snapshots;
    for (std::size_t index = 0; index < path.size() && table.has_windows(); ++index) {
      if (!path[index]->snapshot.empty()) continue;
      WindowSnapshot snapshot =
          snapshot_at(table, sequence, static_cast<int>((first + index + 1) * size));
      if (snapshot.empty()) continue;
      snapshotted.push_back(path[index]);
      snapshots.push_back(std::move(snapshot));
    }

    nodes_.merge(new_nodes);
    lru_.splice(lru_.end(), new_order);
    share_pages(table.groups()[0].pool(), sequence.lists[0], first, path, known);
    add_snapshots(table, snapshotted, snapshots);
    touch(path);
    sequence.cached = {path.back(), static_cast<int>((first + path.size()) * size), salt};
  }

  /// Evicts until `group` has `needed` free pages. It has that many free or cached.
  void evict_until_free(SequenceTable& table, std::size_t group, std::int64_t needed) {
    const PagePool& pool = table.groups()[group].pool();
    while (group == 0 && pool.free_pages() < needed) {
      Node& oldest = *lru_.front();
      if (oldest.children == 0 && has_evictable_page(pool, oldest)) {
        evict(table, oldest);
      } else {
        lru_.splice(lru_.end(), lru_, lru_.begin());
      }
    }
    for (auto next = snapshot_lru_.begin(); pool.free_pages() < needed;) {
      Node& node = **next++;
      const std::vector<std::int32_t>& pages = node.snapshot[group];
      const auto is_used = [&](std::int32_t page) { return pool.is_used(page); };
      if (!std::all_of(pages.begin(), pages.end(), is_used)) drop_snapshot(table, node);
    }
  }

  void clear(SequenceTable& table) {
    for (auto& [key, node] : nodes_) {
      drop_snapshot(table, node);
      table.groups()[0].pool().release_for_prefix(node.page);
    }
    table.forget_cached_prefixes();
    lru_.clear();
    nodes_.clear();
  }

 private:
  using Node = PrefixNode;
  using Key = PrefixKey<std::vector<std::int32_t>>;
  using WindowSnapshot = PrefixNode::WindowSnapshot;

  /// Compares the tokens themselves, so there is no hash to collide.
  struct KeyOrder {
    using is_transparent = void;  // NOLINT(readability-identifier-naming): std::map looks for it.

    template <class One, class Other>
    bool operator()(const One& one, const Other& other) const {
      if (one.parent != other.parent || one.salt != other.salt) {
        return std::tie(one.parent, one.salt) < std::tie(other.parent, other.salt);
      }
      return std::ranges::lexicographical_compare(one.tokens, other.tokens);
    }
  };

  using Nodes = std::map<Key, Node, KeyOrder>;
  using Path = std::vector<Node*>;

  static int page_size(const SequenceTable& table) { return table.groups()[0].page_size(); }

  /// Whether any page from this leaf to the root is unused. A fork may share the leaf's page but
  /// have its own copy of an ancestor's, which can be freed only after the leaf is evicted.
  static bool has_evictable_page(const PagePool& pool, const Node& leaf) {
    const Node* node = &leaf;
    while (node != nullptr && pool.is_used(node->page)) {
      node = node->parent;
    }
    return node != nullptr;
  }

  /// The nodes for `tokens`, which follow those of `parent`.
  Path find_path(const SequenceTable& table, Tokens tokens, std::uint64_t salt,
                 const Node* parent = nullptr) const {
    const std::size_t size = page_size(table);
    Path path;
    for (; tokens.size() >= size; tokens = tokens.subspan(size)) {
      const auto found = nodes_.find(
          PrefixKey<Tokens>{parent == nullptr ? 0 : parent->number, salt, tokens.first(size)});
      if (found == nodes_.end()) break;
      parent = &found->second;
      path.push_back(const_cast<Node*>(parent));
    }
    return path;
  }

  Path usable_path(const SequenceTable& table, Tokens tokens, std::uint64_t salt) const {
    Path path = find_path(table, tokens, salt);
    while (table.has_windows() && !path.empty() && path.back()->snapshot.empty()) {
      path.pop_back();
    }
    return path;
  }

  /// Empty if the sequence no longer has all the pages. Every page size divides `length`.
  static WindowSnapshot snapshot_at(const SequenceTable& table, const Sequence& sequence,
                                    int length) {
    WindowSnapshot snapshot(1);
    for (std::size_t group = 1; group < sequence.lists.size(); ++group) {
      const PageGroup& pages = table.groups()[group];
      const PageList& list = sequence.lists[group];
      const int first = pages.lookback().first_read(length);
      if (first < length && first < list.first_valid_position) return {};
      const auto begin = list.pages.begin() + first / pages.page_size();
      const auto end = list.pages.begin() + length / pages.page_size();
      if (std::find(begin, end, kNoPage) != end) return {};
      snapshot.emplace_back(begin, end);
    }
    return snapshot;
  }

  /// The first `known` nodes were already cached, so the sequence switches to their pages. The new
  /// nodes take a reference to the sequence's pages. `path[0]` is page `first` of the sequence.
  static void share_pages(PagePool& pool, PageList& list, std::size_t first, const Path& path,
                          std::size_t known) {
    for (std::size_t index = 0; index < path.size(); ++index) {
      Node& node = *path[index];
      if (index >= known) {
        pool.retain_for_prefix(node.page);
        if (node.parent != nullptr) ++node.parent->children;
      } else if (list.pages[first + index] != node.page) {
        pool.retain(node.page);
        pool.release(list.pages[first + index]);
        list.set(static_cast<int>(first + index), node.page);
      }
    }
  }

  void add_snapshots(SequenceTable& table, std::list<Node*>& nodes,
                     std::vector<WindowSnapshot>& snapshots) {
    auto snapshot = snapshots.begin();
    for (auto lru_position = nodes.begin(); lru_position != nodes.end(); ++lru_position) {
      Node& node = **lru_position;
      node.snapshot = std::move(*snapshot++);
      node.snapshot_place = lru_position;
      for (std::size_t group = 1; group < node.snapshot.size(); ++group) {
        for (const std::int32_t page : node.snapshot[group]) {
          table.groups()[group].pool().retain_for_prefix(page);
        }
      }
    }
    snapshot_lru_.splice(snapshot_lru_.end(), nodes);
  }

  /// Marks the path most recently used, with children ahead of parents so that leaves are evicted
  /// first.
  void touch(const Path& path) {
    ++clock_;
    auto parent = lru_.end();
    for (Node* const node : path) {
      node->last_use = clock_;
      lru_.splice(parent, lru_, node->lru_position);
      parent = node->lru_position;
    }
  }

  void touch_snapshot(const Node& node) {
    snapshot_lru_.splice(snapshot_lru_.end(), snapshot_lru_, node.snapshot_place);
  }

  void drop_snapshot(SequenceTable& table, Node& node) {
    if (node.snapshot.empty()) return;
    for (std::size_t group = 1; group < node.snapshot.size(); ++group) {
      for (const std::int32_t page : node.snapshot[group]) {
        table.groups()[group].pool().release_for_prefix(page);
      }
    }
    node.snapshot.clear();
    snapshot_lru_.erase(node.snapshot_place);
  }

  void evict(SequenceTable& table, Node& leaf) {
    drop_snapshot(table, leaf);
    table.groups()[0].pool().release_for_prefix(leaf.page);
    // If the parent is now a leaf and was not used after this child, move it to the front of the
    // LRU list. Eviction may have moved it to the back while it had children.
    if (Node* const parent = leaf.parent;
        parent != nullptr && --parent->children == 0 && parent->last_use <= leaf.last_use) {
      lru_.splice(lru_.begin(), lru_, parent->lru_position);
    }
    lru_.erase(leaf.lru_position);
    nodes_.erase(nodes_.find(*leaf.key));
  }

  Nodes nodes_;
  std::list<Node*> lru_;  ///< The least recently used first.
  std::list<Node*> snapshot_lru_;
  std::int64_t next_node_id_ = 1;
  std::int64_t clock_ = 0;
};

}  // namespace latentkv::detail
