// Head and context shards, checked against explicit lists of the rank that owns each index.
#include "latentkv/attention/sharding.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

constexpr int kMaxLength = 40;

/// The owning rank of each of `count` indices in a contiguous split. Each rank gets as many indices
/// as it would get round-robin.
std::vector<int> contiguous_owners(int count, int ranks) {
  std::vector<int> owners(count);
  for (int index = 0; index < count; ++index) {
    owners[index] = index % ranks;
  }
  std::sort(owners.begin(), owners.end());
  return owners;
}

std::vector<int> interleaved_owners(int ranks, int block_size) {
  std::vector<int> owners;
  for (int rank = 0; owners.size() < kMaxLength; rank = (rank + 1) % ranks) {
    owners.insert(owners.end(), block_size, rank);
  }
  owners.resize(kMaxLength);
  return owners;
}

/// The indices in [begin, end) that `rank` owns.
std::vector<int> owned(const std::vector<int>& owners, int rank, int begin, int end) {
  std::vector<int> indices;
  for (int index = begin; index < end; ++index) {
    if (owners[index] == rank) indices.push_back(index);
  }
  return indices;
}

void check_shard(const ContextShard& shard, int rank, const std::vector<int>& owners) {
  const std::vector<int> cached = owned(owners, rank, 0, kMaxLength);
  for (int position = 0; position < kMaxLength; ++position) {
    CAPTURE(rank, position);
    REQUIRE(shard.holds(position) == (owners[position] == rank));
    REQUIRE(shard.local_length(position) == std::ssize(owned(owners, rank, 0, position)));
    // Causal, and a sliding window.
    for (const int begin : {0, std::max(position - 6, 0)}) {
      const KeyRange local = shard.local_range({begin, position + 1});
      REQUIRE(local.end <= std::ssize(cached));
      const std::vector<int> visible(cached.begin() + local.begin, cached.begin() + local.end);
      REQUIRE(visible == owned(owners, rank, begin, position + 1));
    }
  }
}

TEST_CASE(
    "head shards are contiguous ranges that cover the heads, uneven and empty ones included") {
  const int heads = GENERATE(1, 3, 10, 96);
  const int ranks = GENERATE(1, 2, 3, 4, 7);
  const std::vector<int> owners = contiguous_owners(heads, ranks);
  int next_head = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const HeadShard shard = must(HeadShard::create(rank, ranks, heads));
    CHECK(shard.first == next_head);
    CHECK(shard.count == std::count(owners.begin(), owners.end(), rank));
    next_head += shard.count;
  }
}

TEST_CASE("contiguous shards split a prompt, and the last rank takes what follows") {
  const int length = GENERATE(0, 1, 3, 10, 33);
  const int ranks = GENERATE(1, 2, 3, 4, 7);
  std::vector<int> owners = contiguous_owners(length, ranks);
  owners.resize(kMaxLength, ranks - 1);
  for (int rank = 0; rank < ranks; ++rank) {
    check_shard(must(ContextShard::contiguous(rank, ranks, length)), rank, owners);
  }
}

TEST_CASE("interleaved shards take blocks round-robin") {
  const int block_size = GENERATE(1, 3, 16, 64);
  const int ranks = GENERATE(1, 2, 3, 4, 7);
  for (int rank = 0; rank < ranks; ++rank) {
    check_shard(must(ContextShard::interleaved(rank, ranks, block_size)), rank,
                interleaved_owners(ranks, block_size));
  }
}

TEST_CASE("context shards take ranges that reach beyond any sequence") {
  constexpr int kMin = std::numeric_limits<int>::min();
  constexpr int kMax = std::numeric_limits<int>::max();
  const ContextShard odd = must(ContextShard::interleaved(1, 2, 1));
  CHECK_FALSE(odd.holds(-1));
  CHECK(odd.local_range({kMin, kMax}).begin == 0);
  CHECK(odd.local_range({kMin, kMax}).end == kMax / 2);
  CHECK(must(ContextShard::interleaved(5, 8, kMaxKvLength)).local_length(kMax) == 0);
  CHECK(must(ContextShard::contiguous(1, 2, 10)).local_length(kMax) == kMax - 5);
}

TEST_CASE("shards refuse a bad rank or size by name") {
  check_error(HeadShard::create(4, 4, 96), {"rank is 4", "0 to 3"});
  check_error(HeadShard::create(0, 0, 96), {"ranks is 0"});
  check_error(HeadShard::create(0, 4, 0), {"num_heads is 0"});
  check_error(ContextShard::contiguous(-1, 2, 10), {"rank is -1"});
  check_error(ContextShard::contiguous(0, 2, -1), {"length is -1"});
  check_error(ContextShard::interleaved(2, 2, 1), {"rank is 2"});
  check_error(ContextShard::interleaved(0, 2, 0), {"block_size is 0"});
}

}  // namespace
}  // namespace latentkv::testing
