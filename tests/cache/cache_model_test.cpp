// Random calls on a small PagedCache, with failing allocations, against a model of its sequences.
// In place of layers, the test writes a hash of a token's history into its rows, and at each step
// checks every row that a layer would read.
#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <new>
#include <optional>
#include <random>
#include <stdexcept>
#include <vector>

#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/cpu.hpp"
#include "support/allocations.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {
namespace {

using Tokens = std::vector<std::int32_t>;

constexpr int kWindow = 5;
constexpr int kRatio = 2;
constexpr int kRollback = 4;
constexpr std::size_t kMaxSequences = 6;
constexpr std::size_t kMaxLength = 28;

/// Catch2's own checks are too slow for so many.
void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// A dense module, a sliding one if `has_windows`, and V4's sparse one if `compresses`.
ModelArchConfig small_model(bool has_windows, bool compresses) {
  AttentionFields fields{.dims = {.hidden_size = 2, .num_heads = 1, .head_dim = 2}};
  std::vector<ModelArchConfig::Layer> layers = {{must(AttentionConfig::create(fields))}};
  fields.sliding_window = kWindow;
  if (has_windows) layers.push_back({must(AttentionConfig::create(fields))});
  fields.dims.shared_row = fields.compressor.overlaps = true;
  fields.compress_ratio = kRatio;
  if (compresses) layers.push_back({must(AttentionConfig::create(fields))});
  return must(ModelArchConfig::create(layers));
}

struct ModelSequence {
  Tokens tokens;
  std::uint64_t salt = 0;
  int min_length = 0;
};

/// How often each interesting thing happened.
struct Events {
  int failed_allocations = 0;
  int out_of_pages = 0;
  int prefix_hits = 0;
  int evictions = 0;
  int shared_imports = 0;
};

class CacheModel {
 public:
  CacheModel(bool has_windows, bool compresses, int page_size)
      : model_(small_model(has_windows, compresses)),
        has_windows_(has_windows),
        compresses_(compresses),
        cache_(must(
            PagedCache::create(must(cpu_backend({.threads = 1})), model_, options(page_size)))),
        random_(page_size) {}

  Events run(int calls) {
    while (calls_ < calls) {
      act();
    }
    while (!sequences_.empty()) {
      release(any());
    }
    expect(cache_.stats().used_bytes == 0, "pages leaked");
    cache_.clear_prefixes();
    expect(cache_.stats().cached_pages == 0, "prefixes leaked");
    return events_;
  }

 private:
  static CacheOptions options(int page_size) {
    CacheOptions options{
        .cache_format = CacheFormat::f32, .page_size = page_size, .max_tokens = 64};
    options.trim_windows = true;
    options.max_sequences = kMaxSequences;
    options.max_step_tokens = 16;
    options.max_rollback = kRollback;
    return options;
  }

  int draw(std::size_t below) { return static_cast<int>(random_() % below); }
  SequenceId any() { return std::next(sequences_.begin(), draw(sequences_.size()))->first; }

  /// Returns nothing if an allocation failed. A failed call must leave every sequence as it was.
  template <class Call>
  auto attempt(const Call& call) -> std::optional<decltype(call())> {
    ++calls_;
    std::optional<decltype(call())> result;
    fail_allocation_after(draw(8) == 0 ? draw(12) : -1);
    try {
      result.emplace(call());
    } catch (const std::bad_alloc&) {
      ++events_.failed_allocations;
    }
    fail_allocation_after(-1);
    return result;
  }

  /// Whether the call succeeded. The only error allowed is running out of pages.
  bool succeeded(const Status& status) {
    expect(status.ok() || status.code() == StatusCode::out_of_memory, status.message().c_str());
    events_.out_of_pages += status.ok() ? 0 : 1;
    return status.ok();
  }

  void act() {
    const int choice = draw(16);
    if (sequences_.empty() || (choice < 2 && sequences_.size() < kMaxSequences)) return add();
    const SequenceId id = any();
    const ModelSequence& sequence = sequences_[id];
    expect(*cache_.length(id) == std::ssize(sequence.tokens), "a length differs");
    if (choice == 2 || sequence.tokens.size() > kMaxLength) return release(id);
    if (choice == 3 && sequences_.size() < kMaxSequences) return fork(id);
    if (choice == 4) return truncate(id);
    if (choice == 5) return swap_out_and_in(id);
    if (choice < 9) {
      const auto cached =
          attempt([&] { return cache_.cache_prefix(id, sequence.tokens, sequence.salt); });
      return expect(!cached || cached->ok(), "cache_prefix failed");
    }
    step();
  }

  void add() {
    ModelSequence sequence{Tokens(draw(kMaxLength)), static_cast<std::uint64_t>(draw(2))};
    std::generate(sequence.tokens.begin(), sequence.tokens.end(), [&] { return next_token(); });
    const auto id = attempt([&] { return cache_.add_from_prefix(sequence.tokens, sequence.salt); });
    if (!id) return;
    const int length = *cache_.length(*id);
    expect(length == 0 || length < std::ssize(sequence.tokens), "a hit left nothing to compute");
    sequence.tokens.resize(length);
    sequence.min_length = has_windows_ ? length : 0;
    events_.prefix_hits += length > 0 ? 1 : 0;
    sequences_[*id] = sequence;
  }

  /// Mostly 0, so that sequences have prefixes in common.
  std::int32_t next_token() { return draw(8) == 0 ? 1 : 0; }

  void release(SequenceId id) {
    ++calls_;
    const std::int64_t allocations = allocation_count();
    expect(cache_.release(id).ok() && allocation_count() == allocations,
           "release failed or allocated");
    sequences_.erase(id);
  }

  void fork(SequenceId id) {
    if (const auto child = attempt([&] { return cache_.fork(id); }))
      sequences_[**child] = sequences_[id];
  }

  void truncate(SequenceId id) {
    ++calls_;
    ModelSequence& sequence = sequences_[id];
    const int length = std::max(static_cast<int>(sequence.tokens.size()) - draw(kRollback + 3), 0);
    const std::int64_t allocations = allocation_count();
    const bool is_cut = cache_.truncate(id, length).ok();
    expect(is_cut == (length == 0 || length >= sequence.min_length), "the rollback depth differs");
    if (!is_cut) return;
    expect(allocation_count() == allocations, "truncate allocated");
    sequence.tokens.resize(length);
    sequence.min_length = std::min(sequence.min_length, length);
  }

  void swap_out_and_in(SequenceId id) {
    const auto saved = attempt([&] { return cache_.export_sequence(id); });
    if (!saved) return;
    const ModelSequence sequence = sequences_[id];
    release(id);
    const CacheStats before = cache_.stats();
    const auto moved =
        attempt([&] { return cache_.import_sequence(**saved, sequence.tokens, sequence.salt); });
    const CacheStats after = cache_.stats();
    if (!moved || !succeeded(moved->status())) {
      return expect(after.used_bytes == before.used_bytes &&
                        after.cached_pages == before.cached_pages &&
                        after.num_sequences == before.num_sequences,
                    "a failed import changed the cache");
    }
    sequences_[**moved] = sequence;
    events_.shared_imports += after.shared_pages > before.shared_pages ? 1 : 0;
  }

  void step() {
    std::vector<SequenceId> ids;
    std::vector<int> counts;
    for (const auto& [id, sequence] : sequences_) {
      if (draw(2) == 0) continue;
      ids.push_back(id);
      counts.push_back(draw(2) == 0 ? 1 : draw(7));
    }
    const std::int64_t needed = *cache_.pages_needed(ids, counts);
    const CacheStats before = cache_.stats();
    const auto begun = attempt([&] { return cache_.begin_step(ids, counts); });
    const CacheStats after = cache_.stats();
    if (!begun || !succeeded(begun->status())) {
      return expect(after.used_pages == before.used_pages &&
                        after.cached_pages == before.cached_pages &&
                        after.num_tokens == before.num_tokens,
                    "a failed step changed the cache");
    }
    expect(needed <= before.num_pages - before.used_pages, "pages_needed was too many");
    events_.evictions += after.cached_pages < before.cached_pages ? 1 : 0;
    std::vector<ModelSequence> grown;
    for (std::size_t index = 0; index < ids.size(); ++index) {
      ModelSequence& sequence = grown.emplace_back(sequences_[ids[index]]);
      std::generate_n(std::back_inserter(sequence.tokens), counts[index],
                      [&] { return next_token(); });
      if (has_windows_)
        sequence.min_length = std::max<int>(sequence.min_length,
                                            static_cast<int>(sequence.tokens.size()) - kRollback);
    }
    run_modules(**begun, grown);
    if (draw(10) == 0) return expect(cache_.abandon_step().ok(), "abandon_step failed");
    for (std::size_t index = 0; index < ids.size(); ++index) {
      sequences_[ids[index]] = grown[index];
    }
    if (!compresses_ && !ids.empty() && counts[0] >= 3) commit(ids[0]);
  }

  /// Keeps the first and last of three drafts. The moved row keeps the hash that it was written
  /// with, so it is checked here and then cut off.
  void commit(SequenceId id) {
    ModelSequence& sequence = sequences_[id];
    const std::uint32_t moved = hashes_of(sequence).back();
    const auto kept = attempt([&] { return cache_.commit_path(id, 3, std::array{0, 2}); });
    if (!kept || !succeeded(*kept)) return;
    const int length = static_cast<int>(sequence.tokens.size()) - 1;
    const CacheStep step = *cache_.begin_step({&id, 1}, std::array{0});
    for (std::size_t module = 0; module < cache_.views().size(); ++module) {
      expect(
          *word(cache_.views()[module], step.args(module).batch.page_table, 0, length - 1) == moved,
          "an accepted row was not moved");
    }
    expect(cache_.truncate(id, length - 1).ok(), "a draft could not be cut");
    sequence.tokens.resize(length - 1);
  }

  /// For each token, a hash of the salt and of all tokens up to it.
  static std::vector<std::uint32_t> hashes_of(const ModelSequence& sequence) {
    std::vector<std::uint32_t> hashes;
    auto hash = static_cast<std::uint32_t>(sequence.salt + 7);
    for (const std::int32_t token : sequence.tokens) {
      hash = (hash ^ (hash >> 15) ^ token) * 0x9E3779B1U + 1;
      hashes.push_back(hash);
    }
    return hashes;
  }

  /// The first word of a row; null if it has no page.
  static std::uint32_t* word(const CacheView& view, const PageTableView& table, int sequence,
                             int row) {
    const std::int64_t slot = table.slot(sequence, row, view.page_size);
    return slot < 0 ? nullptr
                    : reinterpret_cast<std::uint32_t*>(
                          view.key.at(slot / view.page_size, slot % view.page_size));
  }

  /// Rows of `ratio` tokens, of which the step writes the new ones and reads those from `first`.
  struct Access {
    CacheView view;
    PageTableView table;
    int ratio;
    int first;
  };

  static std::vector<Access> accesses(const CacheView& rows, const LayerArgs& args, bool slides,
                                      int cached) {
    std::vector<Access> all = {
        {rows, args.batch.page_table, 1, slides ? std::max(cached - kWindow + 1, 0) : 0}};
    if (!args.compressed) return all;
    all.push_back({args.compressed->entries, args.compressed->entry_table, kRatio, 0});
    all.push_back({args.compressed->state, args.compressed->state_table, 1,
                   std::max((cached / kRatio - 1) * kRatio, 0)});
    return all;
  }

  void run_modules(const CacheStep& step, const std::vector<ModelSequence>& sequences) const {
    for (int index = 0; index < std::ssize(sequences); ++index) {
      const std::vector<std::uint32_t> hashes = hashes_of(sequences[index]);
      for (std::size_t module = 0; module < cache_.views().size(); ++module) {
        const LayerArgs args = step.args(module);
        const int length = args.batch.kv_lengths[index];
        const int cached =
            length - (args.batch.query_offsets[index + 1] - args.batch.query_offsets[index]);
        expect(length == std::ssize(hashes), "kv_lengths differs");
        for (const Access& access : accesses(cache_.views()[module], args, module > 0, cached)) {
          for (int row = access.first; row < length / access.ratio; ++row) {
            const std::uint32_t hash = hashes[(row + 1) * access.ratio - 1];
            std::uint32_t* const stored = word(access.view, access.table, index, row);
            if (row < cached / access.ratio)
              expect(stored != nullptr && *stored == hash, "a cached row differs");
            if (stored != nullptr) *stored = hash;
          }
        }
      }
    }
  }

  ModelArchConfig model_;
  bool has_windows_;
  bool compresses_;
  PagedCache cache_;
  std::mt19937 random_;
  std::map<SequenceId, ModelSequence> sequences_;
  int calls_ = 0;
  Events events_;
};

TEST_CASE("a million random calls with failing allocations keep every row, and leak no page") {
#ifdef LATENTKV_SANITIZED
  constexpr int kCalls = 60'000;
#else
  constexpr int kCalls = 1'000'002;
#endif
  constexpr int kSetups = 6;
  for (const int modules : {1, 2, 3}) {
    for (const int page_size : {1, modules + 2}) {
      CAPTURE(modules, page_size);
      const Events events = CacheModel(modules > 1, modules > 2, page_size).run(kCalls / kSetups);
      CHECK(events.failed_allocations > 0);
      CHECK(events.out_of_pages > 0);
      CHECK(events.prefix_hits > 0);
      CHECK(events.evictions > 0);
      CHECK(events.shared_imports > 0);
    }
  }
}

TEST_CASE("the prefix cache evicts the least recently used, and keeps salts apart") {
  PagedCache cache =
      must(PagedCache::create(must(cpu_backend({.threads = 1})), small_model(false, false),
                              {.page_size = 2, .max_tokens = 8}));
  const auto serve = [&](const Tokens& tokens) {
    const SequenceId id = cache.add_sequence();
    must(cache.append(id, static_cast<int>(tokens.size())));
    must(cache.cache_prefix(id, tokens));
    must(cache.release(id));
  };
  const auto hit = [&](const Tokens& prompt, std::uint64_t salt = 0) {
    const SequenceId id = cache.add_from_prefix(prompt, salt);
    const int length = must(cache.length(id));
    must(cache.release(id));
    return length;
  };
  serve({1, 1, 1, 1});
  serve({2, 2, 2, 2});
  CHECK(cache.available_pages() == 4);
  CHECK(hit({1, 1, 1, 1, 9}, 1) == 0);
  CHECK(hit({1, 1, 1, 1}) == 2);
  CHECK(hit({1, 1, 1, 1, 9}) == 4);
  serve({3, 3});
  CHECK(hit({2, 2, 2, 2, 9}) == 2);
  CHECK(hit({1, 1, 1, 1, 9}) == 4);
  CHECK(hit({3, 3, 9}) == 2);
}

TEST_CASE("regression: prefixes are evicted even where only windows take memory") {
  CacheOptions options{.page_size = 1024, .budget_bytes = 1 << 24};
  options.trim_windows = true;
  const ModelArchConfig model =
      must(ModelArchConfig::create({small_model(true, false).layers()[1]}));
  PagedCache cache = must(PagedCache::create(must(cpu_backend({.threads = 1})), model, options));
  for (int request = 0; request < 1100; ++request) {
    const SequenceId id = cache.add_sequence();
    must(cache.begin_step({&id, 1}, std::array{1024}));
    must(cache.cache_prefix(id, Tokens(1024, request)));
    must(cache.release(id));
  }
  CHECK(cache.stats().cached_pages == 1025);
}

TEST_CASE("regression: a failed allocation leaves a PageTable as it was") {
  int failures = 0;
  for (bool has_failed = true; has_failed; ++failures) {
    PageTable table = must(PageTable::create(64, 4));
    const SequenceId parent = table.add_sequence();
    must(table.append(parent, 6));
    const std::array ids = {parent, must(table.fork(parent))};
    const BatchPages before = must(table.batch(ids));
    fail_allocation_after(failures);
    try {
      has_failed = !table.append(ids, std::array{30, 9}).ok();
    } catch (const std::bad_alloc&) {
      has_failed = true;
    }
    fail_allocation_after(-1);
    const BatchPages after = must(table.batch(ids));
    CHECK((after.pages == before.pages && after.kv_lengths == before.kv_lengths) == has_failed);
    CHECK((table.free_pages() == 62) == has_failed);
  }
  CHECK(failures > 3);
}

}  // namespace
}  // namespace latentkv::testing
