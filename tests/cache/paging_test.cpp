#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

#include "conformance/random.hpp"
#include "latentkv/attention/paged_cache.hpp"
#include "latentkv/cache/page_table.hpp"
#include "support/backends.hpp"

namespace latentkv::testing {
namespace {

constexpr int kPages = 40;

/// Runs a page table beside a simple model that has no page numbers or reference counts. In the
/// model a sequence is a list of tokens, with a tag for each of its pages. Sequences with the same
/// tag share that page, and a write gives the page a new tag.
class ModelledTable {
 public:
  explicit ModelledTable(int page_size)
      : page_size_(page_size),
        table_(must(PageTable::create(kPages, page_size))),
        memory_(std::size_t{kPages} * page_size, -1) {}

  int refusals() const { return refusals_; }

  /// Applies one random operation. Returns false if the table and the model then disagree.
  bool step(conformance::Random& random) {
    if (model_.empty() || random.one_in(25)) {
      model_[table_.add_sequence()] = {};
      return agrees();
    }
    const SequenceId id = any_sequence(random);
    const int length = static_cast<int>(model_[id].tokens.size());
    const int choice = random.between(0, 19);
    bool correct = true;
    if (choice < 9) {
      correct = append(random, id);
    } else if (choice < 11 && model_.size() < 12) {
      model_[*table_.fork(id)] = model_[id];
    } else if (choice < 13) {
      const int kept = random.between(0, length);
      correct = table_.truncate(id, kept).ok();
      shrink(model_[id], kept);
    } else if (choice < 17) {
      correct = commit(random, id, random.between(0, std::min(length, 12)));
    } else {
      correct = table_.release(id).ok() && !table_.length(id).ok();
      model_.erase(id);
    }
    return correct && agrees();
  }

  int free_pages_after_releasing_all() {
    for (const auto& entry : model_) {
      must(table_.release(entry.first));
    }
    return table_.free_pages();
  }

 private:
  struct Sequence {
    std::vector<int> tokens;
    std::vector<int> page_tags;
  };
  using Model = std::map<SequenceId, Sequence>;

  SequenceId any_sequence(conformance::Random& random) const {
    return std::next(model_.begin(), random.between(0, static_cast<int>(model_.size()) - 1))->first;
  }

  static int pages_in(const Model& model) {
    std::set<int> tags;
    for (const auto& [id, sequence] : model) {
      tags.insert(sequence.page_tags.begin(), sequence.page_tags.end());
    }
    return static_cast<int>(tags.size());
  }

  void put(Sequence& sequence, std::size_t position, int token) {
    sequence.tokens.resize(std::max(sequence.tokens.size(), position + 1));
    sequence.tokens[position] = token;
    sequence.page_tags.resize(detail::ceil_div(sequence.tokens.size(), page_size_));
    sequence.page_tags[position / page_size_] = ++counter_;
  }

  void shrink(Sequence& sequence, int length) const {
    sequence.tokens.resize(length);
    sequence.page_tags.resize(detail::ceil_div(length, page_size_));
  }

  void copy(const SlotCopies& copies) {
    for (std::size_t pair = 0; pair < copies.from.size(); ++pair) {
      memory_.at(copies.to[pair]) = memory_.at(copies.from[pair]);
    }
  }

  bool refused(const Status& status) {
    ++refusals_;
    return status.code() == StatusCode::out_of_memory;
  }

  bool append(conformance::Random& random, SequenceId first) {
    std::vector<SequenceId> ids = {first};
    if (const SequenceId second = any_sequence(random); second != first) ids.push_back(second);
    Model grown = model_;
    std::vector<int> counts;
    std::vector<int> tokens;
    for (const SequenceId id : ids) {
      counts.push_back(random.between(0, 3 * page_size_));
      for (int added = 0; added < counts.back(); ++added) {
        tokens.push_back(++counter_);
        put(grown[id], grown[id].tokens.size(), tokens.back());
      }
    }
    const Result<Appended> appended = table_.append(ids, counts);
    if (pages_in(grown) > kPages) return refused(appended.status());
    if (!appended.ok() || appended->slots.size() != tokens.size()) return false;
    copy(appended->copies);
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      memory_.at(appended->slots[index]) = tokens[index];
    }
    model_ = grown;
    return true;
  }

  bool commit(conformance::Random& random, SequenceId id, int drafts) {
    Model moved = model_;
    Sequence& sequence = moved[id];
    const int prefix = static_cast<int>(sequence.tokens.size()) - drafts;
    std::vector<int> accepted;
    for (int draft = 0; draft < drafts; ++draft) {
      if (random.one_in(3)) continue;
      const int target = static_cast<int>(accepted.size());
      if (target != draft) put(sequence, prefix + target, sequence.tokens[prefix + draft]);
      accepted.push_back(draft);
    }
    // The rejected tokens' pages are freed only after the accepted ones have been read from them.
    const Result<SlotCopies> copies = table_.commit_path(id, drafts, accepted);
    if (pages_in(moved) > kPages) return refused(copies.status());
    if (!copies.ok()) return false;
    copy(*copies);
    shrink(sequence, prefix + static_cast<int>(accepted.size()));
    model_ = moved;
    return true;
  }

  bool agrees() const {
    bool correct = table_.free_pages() == kPages - pages_in(model_) &&
                   table_.num_sequences() == std::ssize(model_);
    for (const auto& [id, sequence] : model_) {
      const BatchPages pages = *table_.batch(std::array{id});
      correct = correct && pages.kv_lengths[0] == std::ssize(sequence.tokens);
      for (int position = 0; correct && position < pages.kv_lengths[0]; ++position) {
        correct = memory_.at(pages.page_table().slot(0, position, page_size_)) ==
                  sequence.tokens[position];
      }
    }
    return correct;
  }

  int page_size_;
  PageTable table_;
  std::vector<int> memory_;
  Model model_;
  int counter_ = 0;
  int refusals_ = 0;
};

TEST_CASE("100,000 random page-table operations agree with a simple model and leak no page") {
  constexpr int kOperations = 25'000;
  for (const int page_size : {1, 3, 4, 16}) {
    INFO("page size " << page_size);
    conformance::Random random(page_size);
    ModelledTable table(page_size);
    int done = 0;
    while (done < kOperations && table.step(random)) {
      ++done;
    }
    REQUIRE(done == kOperations);
    CHECK(table.refusals() > 100);
    CHECK(table.free_pages_after_releasing_all() == kPages);
  }
}

TEST_CASE("the page table names a bad argument") {
  check_error(PageTable::create(0, 16), {"num_pages is 0"});
  PageTable table = must(PageTable::create(2, 4));
  const SequenceId id = table.add_sequence();
  must(table.append(id, 5));
  check_error(table.append(id, 4), {"out of pages", "1 needed", "0 of 2 free"});
  check_error(table.append(id, -1), {"tokens is -1"});
  check_error(table.append(std::array{id, id}, std::array{1, 1}), {"ids[1] repeats ids[0]"});
  check_error(table.truncate(id, 6), {"6", "0 to 5"});
  check_error(table.commit_path(id, 3, std::array{1, 1}), {"accepted[1] is 1"});
  check_error(table.commit_path(id, 3, std::array{3}), {"accepted[0] is 3"});
  check_error(table.fork(SequenceId{7}), {"sequence 7"});
  CHECK(must(table.length(id)) == 5);
}

ModelArchConfig mla_model(int layers) {
  return must(ModelArchConfig::create({.dims = {.hidden_size = 7168,
                                                .num_heads = 96,
                                                .kv_lora_rank = 512,
                                                .qk_nope_head_dim = 128,
                                                .qk_rope_head_dim = 64,
                                                .v_head_dim = 128}},
                                      layers));
}

void write_all_layers(const Backend& backend, const PagedCache& cache,
                      const std::vector<std::int64_t>& slots, float first_value) {
  for (const CacheView& layer : cache.views()) {
    for (const std::int64_t slot : slots) {
      const std::vector<float> row(512, first_value++);
      must(backend.write_cache(layer, std::span(&slot, 1), {{row.data()}, {row.data()}}));
    }
  }
}

std::vector<float> cached_values(const Backend& backend, const PagedCache& cache, SequenceId id,
                                 int layer) {
  const BatchPages pages = must(cache.batch(std::array{id}));
  const CacheView& view = cache.views()[layer];
  std::vector<float> values;
  for (int position = 0; position < pages.kv_lengths[0]; ++position) {
    std::vector<float> row(512);
    const std::int64_t slot = pages.page_table().slot(0, position, view.page_size);
    must(backend.gather_cache(view, std::span(&slot, 1), {{row.data()}, {row.data()}}));
    values.push_back(row[0]);
  }
  return values;
}

TEST_CASE("the owning cache copies on write and commits paths in every layer") {
  const BackendPtr backend = must(cpu_backend());
  PagedCache cache =
      must(PagedCache::create(backend, mla_model(2), {.page_size = 4, .budget_bytes = 50'000}));
  const SequenceId parent = cache.add_sequence();
  write_all_layers(*backend, cache, must(cache.append(parent, 6)), 0);
  const SequenceId child = must(cache.fork(parent));
  write_all_layers(*backend, cache, must(cache.append(child, 3)), 100);
  write_all_layers(*backend, cache, must(cache.append(parent, 1)), 50);
  must(cache.commit_path(child, 3, std::array{0, 2}));
  CHECK(cached_values(*backend, cache, parent, 1) == std::vector<float>{6, 7, 8, 9, 10, 11, 51});
  CHECK(cached_values(*backend, cache, child, 0) == std::vector<float>{0, 1, 2, 3, 4, 5, 100, 102});
  CHECK(cached_values(*backend, cache, child, 1) ==
        std::vector<float>{6, 7, 8, 9, 10, 11, 103, 105});

  const CacheStats stats = cache.stats();
  CHECK(stats.bytes_per_token == 2304);
  CHECK(stats.num_pages == 5);
  CHECK(stats.used_pages == 3);
  CHECK(stats.shared_pages == 1);
  CHECK(stats.peak_pages == 4);
  CHECK(stats.num_tokens == 15);
  CHECK(stats.capacity_bytes == 46'080);
  check_error(PagedCache::create(backend, mla_model(2), {.budget_bytes = 1000}),
              {"budget_bytes is 1000", "2304"});
  check_error(PagedCache::create(backend, mla_model(2), {}), {"budget_bytes", "max_tokens"});
}

#ifdef __linux__
TEST_CASE("the owning cache touches memory only as it is used") {
  constexpr std::int64_t kBudget = 256 << 20;
  const BackendPtr backend = must(cpu_backend());
  PagedCache cache = must(PagedCache::create(backend, mla_model(1), {.budget_bytes = kBudget}));
  write_all_layers(*backend, cache, must(cache.append(cache.add_sequence(), 1000)), 0);

  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto* start = static_cast<std::byte*>(cache.views()[0].key.data);
  start -= reinterpret_cast<std::uintptr_t>(start) % page;
  std::vector<unsigned char> resident(cache.stats().capacity_bytes / page);
  REQUIRE(mincore(start, resident.size() * page, resident.data()) == 0);
  const std::size_t touched =
      page * std::ranges::count_if(resident, [](int flags) { return flags & 1; });
  CHECK(touched >= 1'152'000);
  CHECK(touched <= kBudget / 32);  // Leaves room for huge pages.
}
#endif

}  // namespace
}  // namespace latentkv::testing
