// The layers on an emulated device. examples_test.cpp checks their numbers against transformers.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "emulator/runtime.hpp"
#include "latentkv/kernels/reference.hpp"
#include "latentkv/layer/tensor_map.hpp"
#include "layer/model_runner.hpp"
#include "on_device.hpp"

namespace latentkv::testing {
namespace {

using Indices = std::vector<std::int32_t>;

/// The arrays of a step of fixed capacity, as an engine keeps them for a captured graph.
class DeviceStep {
 public:
  static constexpr int kSequences = 3;
  static constexpr int kMostPages = 256;

  DeviceStep(const BackendPtr& backend, int tokens, std::size_t workspace_bytes)
      : offsets(backend, Indices(kSequences + 1)),
        lengths(backend, Indices(kSequences)),
        pages(backend, Indices(kMostPages)),
        page_offsets(backend, Indices(kSequences + 1)),
        positions(backend, Indices(tokens)),
        slots(backend, std::vector<std::int64_t>(tokens, -1)),
        input(backend, Floats(static_cast<std::size_t>(tokens) * kHidden)),
        output(backend, input.get()),
        workspace(backend, std::vector<std::uint8_t>(workspace_bytes, 0xFF)) {}

  /// Pads `step` with tokens whose slot is -1.
  void load(Step step) const {
    step.slots.resize(slots.span().size(), -1);
    offsets.set(step.offsets);
    lengths.set(step.pages.kv_lengths);
    pages.set(step.pages.pages);
    page_offsets.set(step.pages.offsets);
    positions.set(step.positions);
    slots.set(step.slots);
    input.set(step.input);
  }

  LayerArgs args(const PagedCache& cache) const {
    return {.batch = {offsets.span(), lengths.span(),
                      PageTableView::compressed(pages.span(), page_offsets.span())},
            .positions = positions.span(),
            .slots = slots.span(),
            .input = hidden_view(input.data()),
            .output = hidden_view(output.data()),
            .index_cache = cache.index_views().front()};
  }

  OnDevice<std::int32_t> offsets;
  OnDevice<std::int32_t> lengths;
  OnDevice<std::int32_t> pages;
  OnDevice<std::int32_t> page_offsets;
  OnDevice<std::int32_t> positions;
  OnDevice<std::int64_t> slots;
  OnDevice<float> input;
  OnDevice<float> output;
  OnDevice<std::uint8_t> workspace;
};

std::vector<SequenceId> add_sequences(PagedCache& cache) {
  return {cache.add_sequence(), cache.add_sequence(), cache.add_sequence()};
}

bool all_finite(const Floats& values) {
  return std::all_of(values.begin(), values.end(),
                     [](float value) { return std::isfinite(value); });
}

template <class Layer>
void check_replays(const AttentionFields& fields, Arch arch) {
  constexpr int kCapacity = 20;
  const BackendPtr backend = emulated(arch);
  Harness<Layer> device(fields, {.backend = backend});
  Harness<Layer> host(fields, {.backend = reference_backend()});
  const std::vector on_device = add_sequences(device.cache);
  const std::vector on_host = add_sequences(host.cache);
  const DeviceStep arrays(backend, kCapacity, device.layer.workspace_bytes());

  // While a stream is captured the emulator refuses to allocate, copy or wait.
  emulator::Graph graph;
  must(graph.capture([&](Stream stream) {
    return device.layer.forward(device.cache.views().front(), arrays.args(device.cache),
                                arrays.workspace.bytes(), stream);
  }));

  unsigned seed = 0;
  for (const std::vector<int>& tokens : {std::vector{3, 0, 11}, {12, 7, 1}, {1, 1, 0}}) {
    const std::size_t count = std::accumulate(tokens.begin(), tokens.end(), 0);
    const Floats input = random_floats(count * kHidden, ++seed);
    arrays.load(device.begin(on_device, tokens, input));
    must(graph.replay());
    const Floats output = arrays.output.get();
    CHECK(relative_error(rows(output, 0, count), host.run(on_host, tokens, input)) <
          kExactTolerance);
    CHECK(all_finite(output));
  }
}

TEST_CASE("on a device a draft tree runs beside a long prefill") {
  ModelRunner runner(mixed_model(), {.backend = emulated(Arch::nvidia), .batch_invariant = false});
  check_tree_beside_prefill(runner, 30);
}

TEST_CASE("on a device V4's sequences fork, roll back, and move to and from a CPU") {
  ModelRunner device(v4_model(), {.backend = emulated(Arch::cdna), .page_size = 2});
  ModelRunner host(v4_model());
  const Tokens prompt = random_ids(41, 1);
  const SequenceId on_host = host.cache.add_sequence();
  host.extend(on_host, prompt);
  const SequenceId first =
      must(device.cache.import_sequence(must(host.cache.export_sequence(on_host))));
  const SequenceId second = must(device.cache.fork(first));
  must(device.cache.truncate(second, 34));
  const Tokens kept(prompt.begin(), prompt.begin() + 34);
  const Floats expected = joined(host.alone(concatenated(prompt, {1}), 1),
                                 host.alone(concatenated(kept, {2, 3, 4}), 3));
  CHECK(relative_error(must(device.step({first, second}, {1, 3}, {1, 2, 3, 4})), expected) <
        kExactTolerance);
  const SequenceId back =
      must(host.cache.import_sequence(must(device.cache.export_sequence(second))));
  CHECK(relative_error(host.extend(back, {5}), host.alone(concatenated(kept, {2, 3, 4, 5}), 1)) <
        kExactTolerance);
}

// More than one round of the merge needs over 24 splits of 256 candidates.
TEST_CASE("an indexer splits one long sequence among blocks, and selects as the CPU does") {
  constexpr int kContext = 7000;
  const ModelArchConfig model = model_of({sparse_fields()});
  ModelRunner host(model,
                   {.page_size = 64, .max_tokens = kContext + 64, .max_step_tokens = kContext});
  ModelRunner device(
      model,
      {.backend = emulated(Arch::nvidia), .max_tokens = kContext + 64, .max_step_tokens = 2});
  const SequenceId id = host.cache.add_sequence();
  host.extend(id, random_ids(kContext, 1));
  const SequenceId moved = must(device.cache.import_sequence(must(host.cache.export_sequence(id))));
  for (const Tokens& tokens : {Tokens{1}, Tokens{2, 3}}) {
    CHECK(relative_error(device.extend(moved, tokens), host.extend(id, tokens)) < kExactTolerance);
  }
}

TEST_CASE("layers made from the same weights share one copy on a device") {
  const BackendPtr backend = emulated(Arch::nvidia);
  const detail::PlacedCopies<detail::SharedArray<float>> weights(Floats(8, 1));
  auto first = must(weights.placed_on(backend));
  CHECK(first->data() != weights.on_host().data());
  CHECK(must(weights.placed_on(backend)) == first);
  CHECK(must(weights.placed_on(emulated(Arch::nvidia)))->data() != first->data());
  const std::weak_ptr watched = std::exchange(first, nullptr);
  CHECK(watched.expired());
}

TEST_CASE("a captured step is replayed with other lengths and with padding") {
  check_replays<MlaLayer>(mla_fields(), Arch::nvidia);
  check_replays<MlaLayer>(windowed(mla_fields()), Arch::cdna);
  check_replays<MlaLayer>(sparse_fields(), Arch::rdna3);
  check_replays<MlaLayer>(sparse_fields(3), Arch::cdna);
  check_replays<MlaLayer>(learned_fields(), Arch::nvidia);
  check_replays<GqaLayer>(gqa_fields(), Arch::rdna3);
  check_replays<GqaLayer>(windowed(gqa_fields()), Arch::nvidia);
}

TEST_CASE("a device's indexer gives equal scores to the earlier keys") {
  // Without RoPE, tokens with one input have one key, so all scores of a query are equal.
  constexpr int kTokens = 9;
  AttentionFields fields = sparse_fields();
  fields.rope.layout = fields.indexer->rope_layout = RopeLayout::none;
  const BackendPtr backend = emulated();
  Harness<> device(fields, {.backend = backend});
  const DeviceStep arrays(backend, kTokens + 1, device.layer.workspace_bytes());
  arrays.load(device.begin(add_sequences(device.cache), {kTokens, 0, 0},
                           Floats(std::size_t{kTokens} * kHidden, 1)));
  const OnDevice<std::int32_t> selection(backend, Indices(std::size_t{kTokens + 1} * 6, 99));
  LayerArgs args = arrays.args(device.cache);
  args.selection = selection.span();
  must(device.layer.forward(device.cache.views().front(), args, arrays.workspace.bytes()));
  const Indices found = selection.get();
  CHECK(Indices(found.end() - 12, found.end()) ==
        Indices{0, 1, 2, 3, 4, 5, -1, -1, -1, -1, -1, -1});
}

TEST_CASE("a layer on a device stays inside its arrays whatever the indices hold") {
  constexpr std::int32_t kHuge = std::numeric_limits<std::int32_t>::max();
  const BackendPtr backend = emulated();
  for (const AttentionFields& fields : {windowed(mla_fields()), sparse_fields(3)}) {
    Setup setup{.backend = backend};
    setup.options.plan.max_query_tokens = 4;
    setup.options.plan.max_kv_length = 40;
    Harness<> device(fields, setup);
    const DeviceStep arrays(backend, 4, device.layer.workspace_bytes());
    arrays.lengths.set({30, kHuge, -5});
    arrays.pages.set({kHuge, -1, 0, 1 << 20});
    arrays.page_offsets.set({0, 4, kHuge, -7});
    arrays.slots.set({1 << 20, -9, 0, 1});
    for (const Indices& offsets : {Indices{0, 1, 3, 1000}, {-kHuge, 2, 1, kHuge}}) {
      arrays.offsets.set(offsets);
      // An access outside an allocation would end the test or fail the launch.
      must(device.layer.forward(device.cache.views().front(), arrays.args(device.cache),
                                arrays.workspace.bytes()));
      CHECK(all_finite(arrays.output.get()));
    }
  }
}

TEST_CASE("a layer on a device names a bad size or a host array, and caches nothing") {
  const BackendPtr backend = emulated();
  Harness<> device(mla_fields(), {.backend = backend});
  const CacheView& cache = device.cache.views().front();
  const DeviceStep arrays(backend, 2, device.layer.workspace_bytes());
  Step host = device.begin(add_sequences(device.cache), {2, 0, 0}, random_floats(40, 1));
  arrays.load(host);
  const auto first_row = [&] {
    Floats row(cache.layout.key_dim());
    must(backend->download({cache.key.at(0, 0), row.size() * sizeof(float)},
                           std::as_writable_bytes(std::span(row))));
    return row;
  };
  const Floats empty = first_row();
  const auto check_refused = [&](std::string_view words, const auto& spoil) {
    LayerArgs args = arrays.args(device.cache);
    spoil(args);
    check_error(device.layer.forward(cache, args, arrays.workspace.bytes()), {words});
    CHECK(first_row() == empty);
  };
  using Args = LayerArgs;
  check_refused("slots has 1", [](Args& args) { args.slots = args.slots.first(1); });
  check_refused("input is in host", [&](Args& args) { args.input.data = host.input.data(); });
  check_refused("max_query_tokens", [](Args& args) {
    args.positions = {args.positions.data(), 401};
  });
  check_refused("output is in host", [&](Args& args) { args.output.data = host.output.data(); });
  check_refused("slots is in host", [&](Args& args) { args.slots = host.slots; });
  check_refused("positions is in host", [&](Args& args) { args.positions = host.positions; });
  check_refused("pages is in host",
                [&](Args& args) { args.batch.page_table = host.pages.page_table(); });
  must(device.layer.forward(cache, arrays.args(device.cache), arrays.workspace.bytes()));
  CHECK(first_row() != empty);
}

TEST_CASE("a shard of a block-quantised matrix is uploaded from its first block on") {
  // Weight [r, c] is 1, and its block of 2 x 3 has the scale 1 + 4 * (r / 2) + c / 3.
  const Floats ones(std::size_t{6} * 12, 1);
  Floats scales(12);
  std::iota(scales.begin(), scales.end(), 1.0F);
  TensorMap tensors;
  tensors.set("m.weight", {DType::f32, {6, 12}, ones.data()});
  tensors.set("m.weight_scale_inv", {DType::f32, {3, 4}, scales.data()});
  const Linear whole = must(Linear::load(tensors, "m", 6, 12, /*has_bias=*/false, {2, 3}));

  const BackendPtr backend = emulated();
  const Linear rows = detail::LinearShards::outputs(whole, 1, 2);
  const Linear shard = must(detail::LinearShards::inputs(rows, 1, 3).placed_on(*backend));
  CHECK(shard.view().first_row == 1);
  CHECK(shard.view().row_stride == 5);
  const OnDevice<float> input(backend, {1, 10, 100, 1000});
  const OnDevice<float> output(backend, Floats(3));
  must(backend->multiply(shard.product({input.data()}, {output.data()}, 1)));
  CHECK(output.get() == Floats{6 * 11 + 7 * 1100, 10 * 11 + 11 * 1100, 10 * 11 + 11 * 1100});
  check_error(shard.placed_on(*backend), {"on a device"});
}

std::vector<std::uint16_t> to_bf16(const Floats& values) {
  std::vector<std::uint16_t> codes(values.size());
  std::transform(values.begin(), values.end(), codes.begin(), detail::float_to_bf16);
  return codes;
}

TEST_CASE("LatentAttention runs bf16 throughout, and gives zeros outside the batch") {
  constexpr int kHeads = 3;
  constexpr int kWidth = 16;  // Of a head's nope, rope and value parts.
  constexpr int kRank = 32;
  constexpr int kTokens = 5;
  constexpr std::size_t kRow = std::size_t{kHeads} * kWidth;
  const AttentionShape shape = must(AttentionShape::expanded(kHeads, kWidth, kWidth, kWidth, 0.03));
  const auto attend_on = [&](const BackendPtr& backend, DType output_type) {
    const LatentAttention attention = must(LatentAttention::create(
        backend, shape, kRank, {.plan = {.max_query_tokens = kTokens}, .form = MlaForm::absorbed}));
    const OnDevice latents(backend, to_bf16(random_floats(std::size_t{9} * (kRank + kWidth), 1)));
    const OnDevice weights(backend, to_bf16(random_floats(2 * kRow * kRank, 2)));
    const OnDevice queries(backend, to_bf16(random_floats(2 * kRow * kTokens, 3)));
    const OnDevice output(backend, Floats(kRow * kTokens, backend->is_device() ? 7.0F : 0.0F));
    const OnDevice indices(backend, Indices{1, 4, 9, 0});
    const OnDevice workspace(backend, std::vector<std::uint8_t>(attention.workspace_bytes(), 0xFF));
    const InputView query = InputView::dense(queries.data(), DType::bf16, kHeads, 2 * kWidth);
    must(attention.attend(must(CacheView::packed(attention.layout(), latents.bytes(), 9)),
                          WeightView::dense(weights.data(), DType::bf16, 2 * kRow, kRank),
                          {.batch = {indices.span().first(2), indices.span().subspan(2, 1),
                                     PageTableView::contiguous(indices.span().last(1))},
                           .query = query,
                           .query_rope = query.from(0, 0, kWidth),
                           .output = OutputView::dense(output.data(), output_type, kHeads, kWidth)},
                          kTokens, workspace.bytes()));
    const Floats stored = output.get();
    Floats values(stored.size());
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] = load_element(output_type, stored.data(), static_cast<std::int64_t>(index));
    }
    return values;
  };
  const Floats expected = attend_on(reference_backend(), DType::f32);
  for (const Arch arch : emulator::kArchs) {
    CHECK(relative_error(attend_on(emulated(arch), DType::bf16), expected) < 1e-2);
  }
}

}  // namespace
}  // namespace latentkv::testing
