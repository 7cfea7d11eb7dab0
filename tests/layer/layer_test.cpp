// The layers' contract. Their numbers are checked against transformers in tests/examples.
#include <algorithm>
#include <cmath>

#include "harness.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/kernels/reference.hpp"
#include "latentkv/layer/tensor_map.hpp"
#include "support/allocations.hpp"

namespace latentkv::testing {
namespace {

Floats random_tokens(std::size_t tokens, unsigned seed) {
  return random_floats(tokens * kHidden, seed);
}

/// Calls check(harness type, fields) for a module of each kind.
template <class Check>
void for_each_kind(const Check& check) {
  int kind = 0;
  for (const AttentionFields& fields :
       {mla_fields(), windowed(mla_fields()), sparse_fields(), sparse_fields(3), learned_fields(),
        gqa_fields(), windowed(gqa_fields())}) {
    CAPTURE(kind++);
    if (fields.dims.kind() == AttentionKind::mla) {
      check(std::type_identity<Harness<MlaLayer>>(), fields);
    } else {
      check(std::type_identity<Harness<GqaLayer>>(), fields);
    }
  }
}

/// Runs `input` in uneven chunks, batched between two other sequences, and returns its outputs.
template <class Layer>
Floats run_in_ragged_batches(Harness<Layer>& harness, const Floats& input) {
  PagedCache& cache = harness.cache;
  const std::vector ids = {cache.add_sequence(), cache.add_sequence(), cache.add_sequence()};
  const int length = static_cast<int>(input.size()) / kHidden;
  Floats output;
  int done = 0;
  for (const int tokens : {5, 1, 0, length - 24, 17, 1}) {
    const Floats batch =
        joined(joined(random_tokens(1, 5), rows(input, done, tokens)), random_tokens(6, 6));
    output = joined(output, rows(harness.run(ids, {1, tokens, 6}, batch), 1, tokens));
    done += tokens;
  }
  return output;
}

TEST_CASE("regression: a model without MLA and with head_dim 0 runs its first request") {
  const AttentionFields fields{.dims = {.hidden_size = 1280, .num_heads = 10, .head_dim = 0}};
  const Floats input = random_floats(std::size_t{3} * 1280, 1);
  Harness<GqaLayer> harness(fields);
  CHECK(harness.cache.views().front().layout.key_dim() == 128);
  CHECK(relative_error(harness.prefill(input),
                       Harness<GqaLayer>(fields, {.backend = reference_backend()}).prefill(input)) <
        kExactTolerance);
}

TEST_CASE("a sequence in a ragged batch matches the reference run on it alone") {
  const Floats input = random_tokens(70, 1);
  for_each_kind([&](auto type, const AttentionFields& fields) {
    using LayerHarness = typename decltype(type)::type;
    LayerHarness batched(fields, {.backend = cpu(2)});
    LayerHarness alone(fields, {.backend = reference_backend()});
    CHECK(relative_error(run_in_ragged_batches(batched, input), alone.prefill(input)) <
          kExactTolerance);
  });
}

TEST_CASE("batch-invariant bits do not depend on the batch, chunks, pages, threads or capacities") {
  const Floats input = random_tokens(300, 1);
  Setup first;
  first.options.plan.batch_invariant = true;
  first.options.plan.cache_format = CacheFormat::bf16;
  first.options.plan.precision = GENERATE(Precision::exact, Precision::fast);
  Setup second{first.options, cpu(3), 7};
  second.options.plan.max_kv_length = 100000;
  for_each_kind([&](auto type, const AttentionFields& fields) {
    using LayerHarness = typename decltype(type)::type;
    LayerHarness batched(fields, second);
    const bool same_bits =
        run_in_ragged_batches(batched, input) == LayerHarness(fields, first).prefill(input);
    CHECK(same_bits);
  });
}

TEST_CASE("a layer's forward allocates nothing") {
  for_each_kind([&](auto type, const AttentionFields& fields) {
    typename decltype(type)::type harness(fields, {.backend = cpu(2)});
    const std::vector ids = {harness.cache.add_sequence(), harness.cache.add_sequence()};
    Step step = harness.begin(ids, {1, 60}, random_tokens(61, 1));
    const LayerArgs args = step.args();
    const std::int64_t before = allocation_count();
    const Status status = harness.forward(args);
    const std::int64_t after = allocation_count();
    must(status);
    CHECK(before > 0);
    CHECK(after == before);
  });
}

TEST_CASE("a fork and a truncation carry the indexer's keys along with the rows") {
  const Floats prefix = random_tokens(22, 1);
  const Floats ending = random_tokens(9, 2);
  for_each_kind([&](auto type, const AttentionFields& fields) {
    typename decltype(type)::type harness(fields);
    const Floats expected = rows(harness.prefill(joined(prefix, ending)), 22, 9);
    const SequenceId parent = harness.cache.add_sequence();
    harness.extend(parent, joined(prefix, random_tokens(5, 3)));
    const SequenceId child = must(harness.cache.fork(parent));
    must(harness.cache.truncate(child, 22));
    CHECK(relative_error(harness.extend(child, ending), expected) < kExactTolerance);
  });
}

TEST_CASE("the owning cache takes the bytes that the footprint states, indexer keys included") {
  AttentionFields fields = sparse_fields(GENERATE(0, 3));
  const AttentionConfig selecting = must(AttentionConfig::create(fields));
  fields.indexer->shared = true;
  const AttentionConfig sharing = must(AttentionConfig::create(fields));
  const ModelArchConfig model =
      must(ModelArchConfig::create({{selecting}, {sharing}, {selecting}}));
  const PagedCache cache = must(PagedCache::create(cpu(), model, {.max_tokens = 64}));
  const int key_values = fields.indexer->pool_size > 0 ? 16 : 8;
  CHECK(cache.stats().bytes_per_token == std::int64_t{2} * (3 * 36 + 2 * key_values));
  CHECK(cache.stats().bytes_per_token ==
        must(CacheFootprint::create(model, CacheFormat::bf16)).bytes_per_token());
  CHECK(cache.views().size() == 3);
  CHECK_FALSE(cache.index_views()[1].has_value());
  CHECK(cache.index_views()[0].value().key.data != cache.index_views()[2].value().key.data);
}

TEST_CASE("modules that share rows have one array, which a committed path rearranges once") {
  AttentionFields fields = sparse_fields();
  const AttentionConfig source = must(AttentionConfig::create(fields));
  fields.shares_cache = true;
  const ModelArchConfig unnamed = must(ModelArchConfig::create(fields, 1));
  check_error(PagedCache::create(cpu(), unnamed, {.max_tokens = 64}), {"shared cache"});
  fields.cache_source_distance = 1;
  check_error(ModelArchConfig::create(fields, 2), {"module -1", "does not exist"});
  const ModelArchConfig model =
      must(ModelArchConfig::create({{source}, {must(AttentionConfig::create(fields))}}));
  PagedCache cache =
      must(PagedCache::create(cpu(), model, {.cache_format = CacheFormat::f32, .max_tokens = 64}));
  CHECK(cache.views()[1].key.data == cache.views()[0].key.data);
  CHECK(cache.index_views()[1].value().key.data != cache.index_views()[0].value().key.data);
  CHECK(cache.stats().bytes_per_token == std::int64_t{4} * (36 + 2 * 8));

  const SequenceId sequence = cache.add_sequence();
  must(cache.append(sequence, 3));
  float* const values = static_cast<float*>(cache.views()[0].key.data);
  values[36] = 1;
  values[72] = 2;
  must(cache.commit_path(sequence, 3, std::vector{1, 2}));
  CHECK(Floats{values[0], values[36]} == Floats{1, 2});
}

TEST_CASE("an indexer always selects the first and the recent tokens, within its top-k") {
  constexpr int kTokens = 300;  // More keys than are scored at once.
  Harness<> harness(learned_fields());
  std::vector<std::int32_t> selection(std::size_t{kTokens} * 6);
  Step step = harness.begin({harness.cache.add_sequence()}, {kTokens}, random_tokens(kTokens, 1));
  LayerArgs args = step.args();
  args.selection = selection;
  must(harness.forward(args));
  int complete = 0;
  for (int token = 6; token < kTokens; ++token) {
    const std::span chosen = std::span(selection).subspan(std::size_t{6} * token, 6);
    complete += chosen[0] == 0 && chosen[4] == token - 1 && chosen[5] == token;
  }
  CHECK(complete == kTokens - 6);
}

TEST_CASE("learned frequencies lie beside a model's layers, and in GGUF are divisors") {
  const AttentionConfig config = must(AttentionConfig::create(learned_fields()));
  const Floats stored = {1, 0.25F};
  TensorMap source;
  source.set("model.lerope.alpha", {DType::f32, {2}, stored.data()});
  source.set("rope_freqs.weight", {DType::f32, {2}, stored.data()});
  CHECK(must(detail::load_rope_alpha(config, source, "model.layers.3.attention")) == stored);

  const RopeTable plain(config);
  const Floats alpha = must(detail::load_rope_alpha(config, source, "blk.3"));
  Floats cos_sin(4);
  must(plain.with_learned_frequencies(alpha)).fill(5, 0, cos_sin.data());
  // The plain frequencies are 1 and 0.01.
  CHECK(relative_error(cos_sin, Floats{std::cos(5.F), std::cos(0.2F), std::sin(5.F),
                                       std::sin(0.2F)}) < kExactTolerance);
  check_error(plain.with_learned_frequencies(Floats(3)), {"alpha is 3", "2"});
  check_error(plain.with_learned_frequencies(Floats{0, detail::kNan}), {"learned factor", "nan"});
}

TEST_CASE("a sliding window ignores the tokens before it, and none within it") {
  const auto last_output = [](std::size_t changed_token) {
    Floats input = random_tokens(30, 1);
    input[changed_token * kHidden] += 5;
    return rows(Harness<>(windowed(mla_fields())).prefill(input), 29, 1);
  };
  CHECK(relative_error(last_output(20), last_output(0)) < kExactTolerance);
  CHECK(relative_error(last_output(21), last_output(0)) > 1e-3);
}

TEST_CASE("each branch of a draft tree matches the same tokens run as a sequence") {
  const Floats prefix = random_tokens(6, 1);
  const Floats drafts = random_tokens(3, 2);  // A root and its two children.
  Setup setup;
  setup.options.plan.mask = MaskKind::tree;
  Harness<> harness(mla_fields(), setup);
  Step step = harness.begin({harness.cache.add_sequence()}, {9}, joined(prefix, drafts));
  step.positions[8] = 7;
  const std::vector<std::uint64_t> tree = {0x1, 0x3, 0x7, 0xF, 0x1F, 0x3F, 0x7F, 0xFF, 0x17F};
  LayerArgs args = step.args();
  args.mask.tree = tree;
  must(harness.forward(args));
  for (const int child : {1, 2}) {
    const Floats path = joined(joined(prefix, rows(drafts, 0, 1)), rows(drafts, child, 1));
    CHECK(relative_error(rows(step.output, 6 + child, 1),
                         rows(Harness<>(mla_fields()).prefill(path), 7, 1)) < kExactTolerance);
  }
  const AttentionConfig sparse = must(AttentionConfig::create(sparse_fields()));
  check_error(
      MlaLayer::create(cpu(), must(MlaWeights::create(sparse, DummyWeights(), "")), setup.options),
      {"mask is tree", "indexer"});
}

TEST_CASE("top-k is exact; ties go to the earlier key and NaN comes last") {
  const auto best = [](const Floats& scores, std::size_t count) {
    std::vector<detail::ScoredKey> memory(count);
    const detail::TopKHeap keys(memory);
    keys.clear();
    keys.push(0, std::span(scores).first(2));
    keys.push(2, std::span(scores).subspan(2));
    std::vector<int> indices;
    for (const detail::ScoredKey key : keys.finish()) {
      indices.push_back(key.index);
    }
    return indices;
  };
  CHECK(best({1, 0, 1, 2, 1, 1}, 3) == std::vector{0, 2, 3});
  CHECK(best({-0.0F, 0, 0, -0.0F}, 2) == std::vector{0, 1});
  CHECK(best({detail::kNan, -5, detail::kNan, -7, 3}, 3) == std::vector{1, 3, 4});
}

TEST_CASE("a module that shares a selection attends to the slots that it is given") {
  AttentionFields fields = sparse_fields();
  Harness<> selecting(fields);
  fields.indexer->shared = true;
  Harness<> sharing(fields);
  const Floats input = random_tokens(20, 1);
  std::vector<std::int32_t> selection(std::size_t{20} * selecting.layer.selection_width());

  Step first = selecting.begin({selecting.cache.add_sequence()}, {20}, input);
  LayerArgs args = first.args();
  args.selection = selection;
  must(selecting.forward(args));
  CHECK(std::vector(selection.begin() + 6, selection.begin() + 12) ==
        std::vector{0, 1, -1, -1, -1, -1});

  Step second = sharing.begin({sharing.cache.add_sequence()}, {20}, input);
  args = second.args();
  check_error(sharing.forward(args), {"selection has 0 entries", "120"});
  args.selection = selection;
  must(sharing.forward(args));
  CHECK(relative_error(second.output, first.output) < kExactTolerance);
  CHECK(relative_error(second.output, Harness<>(mla_fields()).prefill(input)) > 0.01);
}

bool is_untouched(const CacheView& cache) {
  const auto* const bytes = static_cast<const std::byte*>(cache.key.data);
  return std::all_of(bytes, bytes + cache.num_pages * cache.key.page_stride,
                     [](std::byte byte) { return byte == std::byte{0}; });
}

TEST_CASE("16-bit hidden states with gaps give the f32 result, rounded once, in place") {
  constexpr int kTokens = 8;
  constexpr int kStride = kHidden + 3;
  const DType stored = GENERATE(DType::f16, DType::bf16);
  for_each_kind([&](auto type, const AttentionFields& fields) {
    const auto to_16bit = [&](const Floats& values) {
      std::vector<std::uint16_t> codes(std::size_t{kTokens} * kStride);
      for (int index = 0; index < kTokens * kHidden; ++index) {
        store_element(stored, codes.data(), index / kHidden * kStride + index % kHidden,
                      values[index]);
      }
      return codes;
    };
    Floats input = random_tokens(kTokens, 1);
    std::vector<std::uint16_t> states = to_16bit(input);
    for (int index = 0; index < kTokens * kHidden; ++index) {
      input[index] =
          load_element(stored, states.data(), index / kHidden * kStride + index % kHidden);
    }
    Setup setup;
    setup.options.plan.batch_invariant = true;
    typename decltype(type)::type harness(fields, setup);
    Step step = harness.begin({harness.cache.add_sequence()}, {kTokens}, input);
    LayerArgs args = step.args();
    args.input = args.output = OutputView::dense(states.data(), stored, 1, kStride);
    must(harness.forward(args));
    CHECK(states == to_16bit(harness.prefill(input)));
  });
}

TEST_CASE("a failed forward names its cause and writes neither cache nor output") {
  for_each_kind([&](auto type, const AttentionFields& fields) {
    typename decltype(type)::type harness(fields);
    const Step good = harness.begin({harness.cache.add_sequence()}, {8}, random_tokens(8, 1));
    const auto check_refused = [&](std::string_view words, void (*corrupt)(Step&)) {
      Step step = good;
      corrupt(step);
      check_error(harness.forward(step.args()), {words});
      CHECK(is_untouched(harness.cache.views().front()));
      CHECK((!good.index_cache || is_untouched(*good.index_cache)));
      CHECK(std::all_of(step.output.begin(), step.output.end(), detail::is_nan));
    };
    check_refused("slots[7] is 1024", [](Step& step) { step.slots[7] = 1024; });
    check_refused("positions[3] is -1", [](Step& step) { step.positions[3] = -1; });
    check_refused("pages[1] is 999", [](Step& step) { step.pages.pages[1] = 999; });
    check_refused("kv_lengths[0] is 401", [](Step& step) { step.pages.kv_lengths[0] = 401; });
    check_refused("query_offsets[0] is 1", [](Step& step) { step.offsets[0] = 1; });
    check_refused("max_query_tokens", [](Step& step) { step.offsets[1] = 401; });
    Step spare = good;
    LayerArgs args = spare.args();
    args.output.token_stride = kHidden - 1;
    check_error(harness.forward(args), {"output.token_stride is 19", "20"});
    args.input = {};
    check_error(harness.forward(args), {"input.data is null"});
    CHECK(is_untouched(harness.cache.views().front()));
    if (fields.indexer) {
      check_refused("index_cache is absent", [](Step& step) { step.index_cache.reset(); });
      check_refused("index_cache.page_size", [](Step& step) { step.index_cache->page_size = 2; });
    }
    harness.workspace.pop_back();
    check_refused("workspace has", [](Step&) {});
  });
}

}  // namespace
}  // namespace latentkv::testing
