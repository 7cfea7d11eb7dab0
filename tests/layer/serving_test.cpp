// Layers on a PagedCache as an engine drives them, against each sequence run alone.
#include <map>
#include <random>

#include "latentkv/cache/footprint.hpp"
#include "latentkv/kernels/reference.hpp"
#include "layer/model_runner.hpp"

namespace latentkv::testing {
namespace {

/// Random calls on several sequences. Every output must have the bits of its sequence's prefill.
class RandomEngine {
 public:
  RandomEngine(const ModelArchConfig& model, int page_size)
      : served_(model, {.backend = cpu(2), .page_size = page_size}),
        alone_(model, {.page_size = 5}),
        random_(page_size) {}

  void run(int steps) {
    for (int step = 0; step < steps; ++step) {
      if (sequences_.size() < kMaxSequences) add();
      extend_all();
      for (auto& [id, tokens] : sequences_) {
        must(served_.cache.cache_prefix(id, tokens));
        if (draw(3) == 0) roll_back(id, tokens);
      }
      if (draw(3) == 0) swap_out_and_in(any());
      const SequenceId id = any();
      if (sequences_[id].size() > kMaxLength || draw(6) == 0) release(id);
      std::erase_if(sequences_, [&](const auto& entry) {
        return entry.second.size() > 2 * kMaxLength && served_.cache.release(entry.first).ok();
      });
    }
    CHECK(prefix_hits_ > 0);
    CHECK(deep_rollbacks_ > 0);
    CHECK(refused_rollbacks_ > 0);
  }

 private:
  static constexpr std::size_t kMaxSequences = 5;
  static constexpr std::size_t kMaxLength = 60;

  int draw(std::size_t below) { return static_cast<int>(random_() % below); }
  SequenceId any() { return std::next(sequences_.begin(), draw(sequences_.size()))->first; }

  void add() {
    if (!sequences_.empty() && draw(2) == 0) {
      const SequenceId parent = any();
      sequences_[must(served_.cache.fork(parent))] = sequences_[parent];
      return;
    }
    Tokens prompt = sequences_.empty() ? Tokens() : sequences_[any()];
    const SequenceId id = served_.cache.add_from_prefix(prompt);
    prompt.resize(must(served_.cache.length(id)));
    prefix_hits_ += prompt.empty() ? 0 : 1;
    sequences_[id] = prompt;
  }

  void extend_all() {
    std::vector<SequenceId> ids;
    std::vector<int> counts;
    Tokens all;
    Floats expected;
    for (auto& [id, tokens] : sequences_) {
      const Tokens added = random_ids(draw(2) == 0 ? 1 : 1 + draw(20), draw(1 << 30));
      ids.push_back(id);
      counts.push_back(static_cast<int>(added.size()));
      all = concatenated(all, added);
      tokens = concatenated(tokens, added);
      expected = joined(expected, alone_.alone(tokens, added.size()));
    }
    if (draw(4) == 0) {
      must(served_.step(ids, counts, random_ids(all.size(), 0)));
      must(served_.cache.abandon_step());
    }
    REQUIRE(must(served_.step(ids, counts, all)) == expected);
  }

  void roll_back(SequenceId id, Tokens& tokens) {
    const int depth =
        std::min<int>(draw(ModelRunner::kRollback + 4), static_cast<int>(tokens.size()));
    const Status status = served_.cache.truncate(id, static_cast<int>(tokens.size()) - depth);
    if (status.ok()) tokens.resize(tokens.size() - depth);
    if (!status.ok()) check_error(status, {"max_rollback"});
    deep_rollbacks_ += status.ok() && depth > 4 ? 1 : 0;
    refused_rollbacks_ += status.ok() ? 0 : 1;
  }

  void swap_out_and_in(SequenceId id) {
    const SavedSequence saved = must(served_.cache.export_sequence(id));
    const Tokens tokens = sequences_[id];
    release(id);
    sequences_[must(served_.cache.import_sequence(saved, tokens))] = tokens;
  }

  void release(SequenceId id) {
    must(served_.cache.release(id));
    sequences_.erase(id);
  }

  ModelRunner served_;
  ModelRunner alone_;
  std::mt19937 random_;
  std::map<SequenceId, Tokens> sequences_;
  int prefix_hits_ = 0;
  int deep_rollbacks_ = 0;
  int refused_rollbacks_ = 0;
};

// Engines have shipped stale compressor state beyond four draft tokens, rollbacks that reach into
// another sequence, and prefix hits on a stale window.
TEST_CASE("regression: random forks, rollbacks, prefix hits and swaps equal each sequence alone") {
  for (const int page_size : {1, 8}) {
    CAPTURE(page_size);
    RandomEngine(v4_model(), page_size).run(40);
    RandomEngine(mixed_model(), page_size).run(25);
  }
}

TEST_CASE("a rollback is exact up to max_rollback, and a deeper one changes nothing") {
  ModelRunner runner(v4_model());
  const Tokens tokens = random_ids(61, 1);
  const SequenceId id = runner.cache.add_sequence();
  runner.extend(id, tokens);
  const int min_length = 61 - ModelRunner::kRollback;
  check_error(runner.cache.truncate(id, min_length - 1), {"48 tokens", "49", "max_rollback"});
  check_error(runner.cache.commit_path(id, 4, std::vector{0, 2}), {"chains"});
  CHECK(must(runner.cache.length(id)) == 61);
  must(runner.cache.truncate(id, min_length));
  const Tokens kept(tokens.begin(), tokens.begin() + min_length);
  CHECK(runner.extend(id, {1, 2, 3}) == runner.alone(concatenated(kept, {1, 2, 3}), 3));
}

TEST_CASE("windows do not grow with a sequence, and the rest grows as the footprint says") {
  for (const ModelArchConfig& model : {v4_model(), mixed_model()}) {
    ModelRunner runner(model, {.max_tokens = 20'000});
    const SequenceId id = runner.cache.add_sequence();
    const auto grow = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        must(runner.cache.begin_step({&id, 1}, std::vector{120}));
      }
      return runner.cache.stats();
    };
    const CacheStats early = grow(2);
    const CacheStats late = grow(100);
    CHECK(early.window_bytes > 0);
    CHECK(late.window_bytes == early.window_bytes);
    const CacheFootprint footprint = must(CacheFootprint::create(model, CacheFormat::f32));
    CHECK(late.used_bytes - early.used_bytes ==
          footprint.bytes(12'240).value() - footprint.bytes(240).value());
    check_error(runner.cache.append(id, 1), {"begin_step"});
  }
}

TEST_CASE("a sequence moves between page sizes and back ends") {
  for (const ModelArchConfig& model : {v4_model(), mixed_model()}) {
    ModelRunner source(model, {.page_size = 16});
    ModelRunner target(model, {.backend = reference_backend(), .page_size = 3});
    const SequenceId id = source.cache.add_sequence();
    source.extend(id, random_ids(59, 1));
    const SequenceId moved =
        must(target.cache.import_sequence(must(source.cache.export_sequence(id))));
    must(source.cache.truncate(id, 50));
    must(target.cache.truncate(moved, 50));
    const Tokens more = random_ids(20, 2);
    CHECK(relative_error(target.extend(moved, more), source.extend(id, more)) < kExactTolerance);
  }
}

TEST_CASE("a draft tree runs beside a long prefill, on dense, sliding and sparse layers") {
  for (const int prefix : {2, 30, 150}) {
    CAPTURE(prefix);
    ModelRunner runner(mixed_model(), {.backend = cpu(2), .batch_invariant = false});
    check_tree_beside_prefill(runner, prefix);
  }
}

TEST_CASE("a non-causal draft block sees all of itself") {
  const Tokens prefix = random_ids(20, 1);
  const Tokens block = random_ids(5, 2);
  const std::vector<std::uint64_t> whole_block(5, 0b11111);
  ModelRunner runner(model_of({mla_fields()}));
  const SequenceId id = runner.cache.add_sequence();
  runner.extend(id, prefix);
  const Floats found = must(runner.step({id}, {5}, block, whole_block));

  testing::Setup unmasked;
  unmasked.options.plan.mask = MaskKind::none;
  Harness expected(mla_fields(), unmasked, DummyWeights(DType::f32));
  Floats input;
  for (const std::int32_t token : concatenated(prefix, block)) {
    input = joined(input, random_floats(kHidden, token));
  }
  const Floats output = expected.prefill(input);
  std::transform(input.begin(), input.end(), output.begin(), input.begin(), std::plus());
  CHECK(relative_error(found, rows(input, 20, 5)) < kExactTolerance);
}

TEST_CASE("drafts that a layer cannot take are refused, and the step can be abandoned") {
  const std::vector<std::uint64_t> tree = {0b1, 0b11, 0b101};
  for (const ModelArchConfig& model : {v4_model(), model_of({mla_fields(), sparse_fields(2)})}) {
    ModelRunner runner(model);
    const SequenceId id = runner.cache.add_sequence();
    runner.extend(id, {1, 2});
    check_error(runner.step({id}, {3}, {3, 4, 5}, tree), {"only chains"});
    must(runner.cache.abandon_step());
    CHECK(runner.extend(id, {6}) == runner.alone({1, 2, 6}, 1));
    must(runner.step({runner.cache.add_sequence()}, {3}, {3, 4, 5},
                     std::vector<std::uint64_t>{0, 0b11, 0b111}));
    check_error(runner.step({id}, {2}, {3, 4}, tree), {"drafts is 3"});
    check_error(runner.step({id}, {2}, {3, 4}, std::span(tree).last(2)), {"drafts[1] is 5"});
    CHECK(must(runner.cache.length(id)) == 3);
  }
}

TEST_CASE("regression: a draft tree must be committed, and along one of its paths") {
  ModelRunner runner(mixed_model(), {.page_size = 1});
  PagedCache& cache = runner.cache;
  const SequenceId id = cache.add_sequence();
  runner.extend(id, {1, 2});
  must(runner.step({id}, {4}, {3, 4, 5, 6}, std::vector<std::uint64_t>{0b1, 0b11, 0b101, 0b1101}));
  check_error(cache.cache_prefix(id, Tokens{1, 2, 3, 4, 5}), {"commit_path"});
  check_error(cache.truncate(id, 5), {"branches after 4"});
  check_error(cache.fork(id), {"commit_path"});
  check_error(cache.export_sequence(id), {"commit_path"});
  check_error(runner.step({id}, {1}, {7}), {"commit_path"});
  check_error(cache.commit_path(id, 4, std::vector{0, 1, 2}), {"accepted[2] is 2"});
  check_error(cache.commit_path(id, 4, std::vector{0, 3}), {"accepted[1] is 3"});
  check_error(cache.commit_path(id, 1, std::vector{0}), {"branches after 4"});
  must(cache.commit_path(id, 3, std::vector{1, 2}));
  CHECK(relative_error(runner.extend(id, {7}), runner.alone({1, 2, 3, 5, 6, 7}, 1)) <
        kExactTolerance);

  std::vector<std::uint64_t> wide(ModelRunner::kRollback + 2);
  wide.back() = std::uint64_t{1} << (wide.size() - 1);
  check_error(cache.begin_step({&id, 1}, std::vector{14}, wide), {"14 tokens", "max_rollback"});
  must(cache.begin_step({&id, 1}, std::vector{14}));
  check_error(cache.commit_path(id, 14, std::vector{0, 2, 3, 4}), {"max_rollback"});
}

TEST_CASE("regression: a layer refuses a step that has ended, or whose pages were given away") {
  Harness harness(mla_fields());
  PagedCache& cache = harness.cache;
  Floats states = random_floats(std::size_t{5} * kHidden, 1);
  const auto begin = [&](SequenceId id) {
    return must(cache.begin_step({&id, 1}, std::vector{5}))
        .args(0, hidden_view(states.data()), hidden_view(states.data()));
  };
  const SequenceId first = cache.add_sequence();
  const SequenceId second = cache.add_sequence();
  const LayerArgs earlier = begin(first);
  const LayerArgs later = begin(second);
  check_error(harness.forward(earlier), {"step that has ended"});
  const SavedSequence saved = must(cache.export_sequence(first));
  must(cache.import_sequence(saved));
  must(cache.release(second));
  must(harness.forward(later));
  must(cache.import_sequence(saved));
  check_error(harness.forward(later), {"step that has ended"});

  const LayerArgs abandoned = begin(first);
  must(cache.abandon_step());
  check_error(harness.forward(abandoned), {"step that has ended"});
  must(harness.forward(begin(first)));
  check_error(cache.begin_step(std::vector{first, first}, std::vector{1, 1}), {"repeats"});
  must(cache.abandon_step());
  CHECK(must(cache.length(first)) == 10);
}

TEST_CASE("regression: a hit on an imported sequence makes no checkpoint of rows that it lacks") {
  AttentionFields fields = v4_fields(0);
  fields.sliding_window = 16;
  ModelRunner runner(model_of({fields}), {.page_size = 8});
  const Tokens tokens = random_ids(30, 1);
  ModelRunner source(model_of({fields}));
  const SequenceId original = source.cache.add_sequence();
  source.extend(original, tokens);
  must(runner.cache.cache_prefix(
      must(runner.cache.import_sequence(must(source.cache.export_sequence(original)))), tokens));
  const SequenceId hit = runner.cache.add_from_prefix(tokens);
  REQUIRE(must(runner.cache.length(hit)) == 24);
  must(runner.cache.cache_prefix(hit, std::span(tokens).first(24)));
  CHECK(must(runner.cache.length(runner.cache.add_from_prefix(std::span(tokens).first(17)))) == 0);
}

TEST_CASE("regression: an f32 output in a bf16 input's memory is right in every micro-batch") {
  constexpr int kTokens = 5000;
  AttentionFields fields = windowed(mla_fields());
  fields.dims.q_lora_rank = 0;
  const ModelArchConfig model = model_of({fields});
  const MlaLayer layer = must(
      MlaLayer::create(cpu(), must(MlaWeights::create(model.attentions()[0], DummyWeights(), "")),
                       {.plan = {.max_query_tokens = kTokens}}));
  PagedCache cache = must(PagedCache::create(cpu(), model, {.max_tokens = kTokens}));
  const CacheStep step =
      must(cache.begin_step(std::vector{cache.add_sequence()}, std::vector{kTokens}));
  Floats shared = random_floats(std::size_t{kTokens} * kHidden, 1);
  for (std::size_t index = 0; index < shared.size(); ++index) {
    store_element(DType::bf16, shared.data(), static_cast<std::int64_t>(index), shared[index]);
  }
  const InputView input = InputView::dense(shared.data(), DType::bf16, 1, kHidden);
  Floats apart(shared.size());
  std::vector<std::byte> workspace(layer.workspace_bytes());
  must(layer.forward(cache.views()[0], step.args(0, input, hidden_view(apart.data())), workspace));
  must(layer.forward(cache.views()[0], step.args(0, input, hidden_view(shared.data())), workspace));
  CHECK((shared == apart));
}

TEST_CASE("a step longer than a micro-batch equals the same tokens in short steps") {
  // So many heads make the micro-batches 256 and 768 tokens long.
  AttentionFields fields = windowed(mla_fields());
  fields.dims = {.hidden_size = kHidden,
                 .num_heads = 512,
                 .q_lora_rank = 4,
                 .kv_lora_rank = 4,
                 .qk_nope_head_dim = 2,
                 .qk_rope_head_dim = 2,
                 .v_head_dim = 2};
  fields.learned_query_scale = true;
  if (GENERATE(false, true)) fields.sliding_window = 0;
  const ModelArchConfig model = model_of({fields});
  const std::vector<int> counts = {30, 0, fields.sliding_window > 0 ? 1500 : 780, 3, 290};
  ModelRunner short_steps(model, {.max_tokens = 4000});
  Tokens all;
  Floats expected;
  for (const int count : counts) {
    const SequenceId id = short_steps.cache.add_sequence();
    for (int done = 0; done < count; done += 100) {
      const Tokens part = random_ids(std::min(100, count - done), count + done);
      all = concatenated(all, part);
      expected = joined(expected, short_steps.extend(id, part));
    }
  }
  for (const MlaForm form : {MlaForm::absorbed, MlaForm::expanded}) {
    ModelRunner runner(
        model,
        {.batch_invariant = false, .max_tokens = 4000, .max_step_tokens = 2000, .form = form});
    std::vector<SequenceId> ids(counts.size());
    std::generate(ids.begin(), ids.end(), [&] { return runner.cache.add_sequence(); });
    // One more sequence has a tree, so that the others' draft bits are read.
    std::vector<std::uint64_t> drafts(all.size());
    drafts.insert(drafts.end(), {0b01, 0b10});
    if (form == MlaForm::expanded) drafts.clear();
    ids.push_back(runner.cache.add_sequence());
    const Floats found =
        must(runner.step(ids, concatenated(counts, {2}), concatenated(all, {1, 2}), drafts));
    CHECK(relative_error(rows(found, 0, all.size()), expected) < kExactTolerance);
  }
}

TEST_CASE("regression: an indexer's workspace does not grow with chunk times context") {
  const auto workspace = [](const AttentionFields& fields, int context) {
    return ModelRunner(model_of({fields}), {.max_tokens = context, .max_step_tokens = 512})
        .workspace_bytes();
  };
  for (const AttentionFields& fields : {v4_fields(4, true), sparse_fields()}) {
    CHECK(workspace(fields, 1 << 20) == workspace(fields, 1 << 10));
  }
}

TEST_CASE("DeepSeek-V3's workspace for 8,192 tokens is under 1 GiB") {
  // The hidden size has no part in the workspace.
  const AttentionDims dims{.hidden_size = kHidden,
                           .num_heads = 128,
                           .q_lora_rank = 1536,
                           .kv_lora_rank = 512,
                           .qk_nope_head_dim = 128,
                           .qk_rope_head_dim = 64,
                           .v_head_dim = 128};
  const MlaWeights weights =
      must(MlaWeights::create(must(AttentionConfig::create({.dims = dims})), DummyWeights(), ""));
  const MlaLayer layer = must(MlaLayer::create(
      cpu(2), weights, {.plan = {.max_sequences = 256, .max_query_tokens = 8192}}));
  CHECK(layer.workspace_bytes() < std::size_t{1} << 30);
}

template <class Layer>
void check_contradictions_are_refused(const AttentionFields& fields) {
  Harness<Layer> harness(fields);
  const Step good = harness.begin({harness.cache.add_sequence(), harness.cache.add_sequence()},
                                  {3, 1}, random_floats(std::size_t{4} * kHidden, 1));
  const auto check_refused = [&](std::string_view words, void (*corrupt)(Step&)) {
    Step step = good;
    corrupt(step);
    check_error(harness.forward(step.args()), {words});
    check_error(harness.layer.validate(harness.cache.views().front(), step.args()), {words});
  };
  check_refused("before the append", [](Step& step) { step.pages.kv_lengths[0] = 0; });
  check_refused("slots[0] is 64, but the page table", [](Step& step) {
    step.slots = {64, 65, 66, 4};
  });
  check_refused("slots[1] is 0, but the page table", [](Step& step) { step.slots = {0, 0, 0, 4}; });
  check_refused("slots has 0 more than once", [](Step& step) {
    step.pages.pages[1] = 0;
    step.slots[3] = 0;
  });
  check_refused("pages[1] is 999", [](Step& step) { step.pages.pages[1] = 999; });
  Step step = good;
  step.pages.kv_lengths[1] = 0;  // A padding sequence.
  step.slots[3] = -1;
  must(harness.forward(step.args()));
  must(harness.layer.validate(harness.cache.views().front(), step.args()));
}

TEST_CASE("regression: a stale batch, slots on another page and a repeated slot are refused") {
  check_contradictions_are_refused<MlaLayer>(mla_fields());
  check_contradictions_are_refused<MlaLayer>(sparse_fields());
  check_contradictions_are_refused<GqaLayer>(windowed(gqa_fields()));
}

TEST_CASE("regression: write_latents can cache rope columns in transformers' order") {
  const AttentionShape shape = must(AttentionShape::absorbed(1, 2, 4, 1));
  Floats stored(6);
  const CacheView cache = must(CacheView::packed(must(RowLayout::create(shape, CacheFormat::f32)),
                                                 std::as_writable_bytes(std::span(stored)), 1));
  Floats row = {8, 9, 1, 2, 3, 4};
  const Floats cos_sin = {1, 0, 0, 1};  // The second pair turns by a quarter.
  const InputView input = InputView::dense(row.data(), DType::f32, 1, 6);
  LatentRows latents{.latent = input, .rope = input.from(0, 0, 2)};
  latents.rotation = {.layout = RopeLayout::interleaved,
                      .cos_sin = InputView::dense(cos_sin.data(), DType::f32, 1, 4),
                      .table_rows = 1,
                      .width = 4};
  const std::int64_t slot = 0;
  must(cpu()->write_latents(cache, {&slot, 1}, latents));
  CHECK(stored == Floats{8, 9, 1, 2, -4, 3});
  latents.rotation.deinterleave = true;
  must(cpu()->write_latents(cache, {&slot, 1}, latents));
  CHECK(stored == Floats{8, 9, 1, -4, 2, 3});

  Floats queries(6);
  TransformArgs transform{input, hidden_view(queries.data(), 6), 1, 1, 6, {}, latents.rotation};
  transform.rotation.first_column = 2;
  must(cpu()->transform_rows(transform));
  CHECK(queries == stored);
  transform.output = hidden_view(row.data(), 6);
  check_error(cpu()->transform_rows(transform), {"deinterleave", "input's memory"});
}

}  // namespace
}  // namespace latentkv::testing
