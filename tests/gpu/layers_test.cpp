// The layers on an emulated device. examples_test.cpp checks their numbers against transformers.
#include <algorithm>
#include <array>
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

/// Against f32, for whole layers. They are the bounds of attention alone in these types.
double tolerance_of(DType activations) {
  if (activations == DType::f32) return kExactTolerance;
  return activations == DType::f16 ? 2e-3 : 1e-2;
}

/// The launches, since the counts were last reset, of the kernels whose name contains `name`.
int launches_of(std::string_view name) {
  int launches = 0;
  for (const auto& [kernel, count] : emulator::counts().kernels) {
    if (kernel.find(name) != std::string_view::npos) launches += count;
  }
  return launches;
}

/// DeepSeek-V3's structure, at the least widths that attention runs on matrix cores.
AttentionFields dense_fields() {
  return {.dims = {.hidden_size = kHidden,
                   .num_heads = 2,
                   .q_lora_rank = 24,
                   .kv_lora_rank = 32,
                   .qk_nope_head_dim = 16,
                   .qk_rope_head_dim = 16,
                   .v_head_dim = 16}};
}

/// For steps of up to `tokens` tokens, with a cache of the activations' type.
Setup setup_on(const BackendPtr& backend, DType activations, MlaForm form = MlaForm::automatic,
               int tokens = 20) {
  Setup setup{.backend = backend};
  setup.options.form = form;
  PlanOptions& plan = setup.options.plan;
  if (activations == DType::f16) plan.cache_format = CacheFormat::f16;
  if (activations == DType::bf16) plan.cache_format = CacheFormat::bf16;
  plan.max_query_tokens = tokens;
  plan.activation_type = activations;
  return setup;
}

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

bool all_nan(const Floats& values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isnan(value); });
}

template <class Layer>
void check_replays(const AttentionFields& fields, Arch arch, DType activations = DType::f32,
                   MlaForm form = MlaForm::automatic) {
  constexpr int kCapacity = 20;
  const BackendPtr backend = emulated(arch);
  Harness<Layer> device(fields, setup_on(backend, activations, form, kCapacity));
  Harness<Layer> host(fields, {.backend = reference_backend()});
  const std::vector on_device = add_sequences(device.cache);
  const std::vector on_host = add_sequences(host.cache);
  const DeviceStep arrays(backend, kCapacity, device.layer.workspace_bytes());

  // While a stream is captured the emulator refuses to allocate, copy or wait.
  emulator::Graph graph;
  LayerArgs args = arrays.args(device.cache);
  args.batch.max_total_kv_length = 36;
  must(graph.capture([&](Stream stream) {
    return device.layer.forward(device.cache.views().front(), args, arrays.workspace.bytes(),
                                stream);
  }));

  unsigned seed = 0;
  for (const std::vector<int>& tokens : {std::vector{3, 0, 11}, {12, 7, 1}, {1, 1, 0}}) {
    const std::size_t count = std::accumulate(tokens.begin(), tokens.end(), 0);
    const Floats input = random_floats(count * kHidden, ++seed);
    arrays.load(device.begin(on_device, tokens, input));
    must(graph.replay());
    const Floats output = arrays.output.get();
    CHECK(relative_error(rows(output, 0, count), host.run(on_host, tokens, input)) <
          tolerance_of(activations));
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

TEST_CASE("a captured step is replayed in the expanded form, and with 16-bit activations") {
  check_replays<MlaLayer>(mla_fields(), Arch::cdna, DType::f32, MlaForm::expanded);
  check_replays<MlaLayer>(windowed(mla_fields()), Arch::nvidia, DType::f32, MlaForm::expanded);
  check_replays<MlaLayer>(dense_fields(), Arch::nvidia, DType::bf16, MlaForm::expanded);
  check_replays<MlaLayer>(dense_fields(), Arch::rdna4, DType::f16);
  check_replays<MlaLayer>(mla_fields(), Arch::generic, DType::bf16);
  check_replays<GqaLayer>(gqa_fields(), Arch::cdna, DType::f16);
}

/// What `model`'s modules add to their input, over a prefill of two sequences and a decode step.
Floats added_by(const ModelArchConfig& model, const RunnerSetup& setup) {
  ModelRunner runner(model, setup);
  const std::vector ids = {runner.cache.add_sequence(), runner.cache.add_sequence()};
  Floats added;
  for (const std::vector<int>& counts : {std::vector{17, 2}, {1, 1}}) {
    const Tokens tokens = random_ids(counts[0] + counts[1], counts[0]);
    const Floats states = must(runner.step(ids, counts, tokens));
    for (std::size_t index = 0; index < states.size(); ++index) {
      added.push_back(states[index] -
                      random_floats(kHidden, tokens[index / kHidden])[index % kHidden]);
    }
  }
  return added;
}

TEST_CASE("with 16-bit activations every matmul runs on matrix cores, whatever the weights' type") {
  struct Case {
    AttentionFields fields;
    Arch arch;
    DType activations;
    DType matrices;
  };
  for (const Case& each : {Case{dense_fields(), Arch::nvidia, DType::bf16, DType::fp8_e4m3},
                           Case{dense_fields(), Arch::cdna, DType::bf16, DType::fp8_e4m3fnuz},
                           Case{dense_fields(), Arch::rdna3, DType::f16, DType::f32},
                           Case{sparse_fields(3), Arch::rdna4, DType::f16, DType::bf16},
                           Case{windowed(gqa_fields()), Arch::rdna3, DType::bf16, DType::bf16},
                           Case{v4_fields(4, true), Arch::nvidia, DType::f16, DType::f16}}) {
    CAPTURE(each.arch, to_string(each.matrices));
    const ModelArchConfig model = model_of({each.fields});
    RunnerSetup setup{.backend = reference_backend(), .batch_invariant = false};
    setup.matrix_type = each.matrices;
    const Floats expected = added_by(model, setup);
    const emulator::ScopedSettings scoped;
    setup.backend = emulated(each.arch);
    setup.activation_type = each.activations;
    CHECK(relative_error(added_by(model, setup), expected) < tolerance_of(each.activations));
    CHECK(launches_of("MmaMatmulKernel") > 0);
    CHECK(launches_of("SimtMatmulKernel") == 0);
  }
}

TEST_CASE("16-bit layers are batch-invariant") {
  RunnerSetup setup{.backend = emulated(), .format = CacheFormat::fp8_block};
  setup.activation_type = DType::bf16;
  ModelRunner runner(model_of({dense_fields()}), setup);
  const SequenceId id = runner.cache.add_sequence();
  runner.extend(id, {1, 2, 3});
  CHECK(runner.extend(id, {4}) == runner.alone({1, 2, 3, 4}, 1));
}

// Every launch of `forward` counts. The page table's upload, which is not the layers', has none
// here.
TEST_CASE("a dense decode step takes seven launches for each layer, and two for its schedule") {
  constexpr int kLayers = 3;
  AttentionFields fields = dense_fields();
  fields.dims.q_lora_rank = GENERATE(24, 0);
  const auto decode = [&](bool shares_schedule, int expected_schedules) {
    RunnerSetup setup{.backend = emulated(), .batch_invariant = false, .format = CacheFormat::bf16};
    setup.activation_type = DType::bf16;
    setup.shares_schedule = shares_schedule;
    ModelRunner runner(model_of(std::vector(kLayers, fields)), setup);
    const SequenceId id = runner.cache.add_sequence();
    runner.extend(id, {1, 2});
    const emulator::ScopedSettings scoped;
    Floats output = runner.extend(id, {3});
    CHECK(launches_of("ScheduleKernel") == expected_schedules);
    CHECK(emulator::counts().launches == 7 * kLayers + 2 * expected_schedules);
    return output;
  };
  CHECK(decode(true, 1) == decode(false, kLayers));
}

TEST_CASE("layers of several kinds take turns with one schedule for each kind") {
  AttentionFields other_rope = mla_fields();
  other_rope.rope.theta = 50;
  for (const std::vector<AttentionFields>& kinds :
       {std::vector{mla_fields(), windowed(mla_fields()), other_rope},
        std::vector{v4_fields(4, true), v4_fields(6)}}) {
    std::vector modules = kinds;
    modules.insert(modules.end(), kinds.begin(), kinds.end());
    const Floats expected = added_by(model_of(modules), {});
    const emulator::ScopedSettings scoped;
    CHECK(relative_error(
              added_by(model_of(modules), {.backend = emulated(), .batch_invariant = false}),
              expected) < kExactTolerance);
    CHECK(launches_of("ScheduleKernel") == 2 * std::ssize(kinds));
  }
}

TEST_CASE("a stale schedule is made again, and a foreign one is refused") {
  const BackendPtr backend = emulated();
  const Setup setup = setup_on(backend, DType::f32);
  std::array layers = {Harness<>(dense_fields(), setup), Harness<>(dense_fields(), setup)};
  Harness<> host(dense_fields());
  // All three caches hand out the same slots.
  const std::vector ids = add_sequences(host.cache);
  const DeviceStep arrays(backend, 3, layers[0].layer.workspace_bytes());
  StepSchedule schedule;
  std::int64_t open_step = 0;
  const auto forward = [&](int index, const DeviceStep& step, Stream stream = {}) {
    LayerArgs args = step.args(host.cache);
    args.schedule = &schedule;
    args.ticket = {&open_step, open_step};
    return layers[index].layer.forward(layers[index].cache.views().front(), args,
                                       step.workspace.bytes(), stream);
  };
  Floats expected;
  const auto begin = [&](const DeviceStep& step, const std::vector<int>& tokens) {
    Step on_host = host.begin(ids, tokens, random_floats(std::size_t{3} * kHidden, tokens[0]));
    must(host.forward(on_host.args()));
    expected = on_host.output;
    step.load(on_host);
  };
  const auto schedules = [&](int index, const DeviceStep& step) {
    const emulator::ScopedSettings scoped;
    must(forward(index, step));
    CHECK(relative_error(step.output.get(), expected) < kExactTolerance);
    return launches_of("ScheduleKernel") == 1;
  };

  must(schedule.add(layers[0].layer));
  begin(arrays, {2, 1, 0});
  check_error(forward(1, arrays), {"has not been added"});
  must(schedule.add(layers[1].layer));
  CHECK(schedules(0, arrays));
  CHECK(!schedules(1, arrays));

  LayerArgs without_ticket = arrays.args(host.cache);
  without_ticket.schedule = &schedule;
  check_error(layers[0].layer.forward(layers[0].cache.views().front(), without_ticket,
                                      arrays.workspace.bytes()),
              {"needs args.ticket"});

  // The arrays change in place under one ticket, but the layers run out of turn.
  begin(arrays, {0, 1, 2});
  CHECK(schedules(1, arrays));
  CHECK(schedules(0, arrays));
  CHECK(!schedules(1, arrays));
  CHECK(schedules(1, arrays));
  begin(arrays, {1, 1, 1});
  CHECK(schedules(0, arrays));
  // Layer 1 is in turn, so only a reset, the ticket or other arrays tell of a change.
  schedule.reset();
  CHECK(schedules(1, arrays));
  CHECK(schedules(0, arrays));
  ++open_step;
  CHECK(schedules(1, arrays));
  CHECK(schedules(0, arrays));
  CHECK(!schedules(1, arrays));
  const DeviceStep others(backend, 3, layers[0].layer.workspace_bytes());
  begin(others, {3, 0, 0});
  CHECK(schedules(0, others));
  {
    const emulator::ScopedSettings scoped;
    must(forward(1, arrays));
    CHECK(launches_of("ScheduleKernel") == 1);
  }
  CHECK(schedules(1, others));
  CHECK(schedules(0, others));
  CHECK(!schedules(1, others));

  // A graph that is captured after a warm-up holds the schedule's launches.
  emulator::Graph graph;
  must(graph.capture([&](Stream stream) {
    LATENTKV_TRY(forward(0, others, stream));
    return forward(1, others, stream);
  }));
  begin(others, {0, 2, 1});
  must(graph.replay());
  CHECK(relative_error(others.output.get(), expected) < kExactTolerance);
}

/// Runs a step of a PagedCache through `device`'s layer.
Floats extend_on_device(Harness<>& device, const BackendPtr& backend,
                        const std::vector<SequenceId>& ids, const std::vector<int>& tokens,
                        const Floats& input) {
  const CacheStep step = must(device.cache.begin_step(ids, tokens));
  const OnDevice states(backend, input);
  const Buffer workspace = must(backend->allocate(device.layer.workspace_bytes()));
  must(device.layer.forward(device.cache.views().front(),
                            step.args(0, hidden_view(states.data()), hidden_view(states.data())),
                            workspace.span()));
  return states.get();
}

TEST_CASE("on Hopper a 16-bit layer expands a prompt and absorbs a decode step, both with wgmma") {
  constexpr int kPrompt = 80;
  AttentionFields fields = dense_fields();
  fields.dims = {.hidden_size = kHidden,
                 .num_heads = 1,
                 .q_lora_rank = 24,
                 .kv_lora_rank = 512,
                 .qk_nope_head_dim = 128,
                 .qk_rope_head_dim = 64,
                 .v_head_dim = 128};
  emulator::DeviceProperties hopper = emulator::small_chip(Arch::nvidia);
  hopper.uses_wgmma = true;
  const BackendPtr backend = must(emulator::open_backend(Arch::nvidia, hopper));
  Harness<> device(fields, setup_on(backend, DType::bf16, MlaForm::automatic, kPrompt));
  Harness<> host(fields);
  const std::vector on_device = {device.cache.add_sequence()};
  const std::vector on_host = {host.cache.add_sequence()};
  for (const int tokens : {kPrompt, 1}) {
    const emulator::ScopedSettings scoped;
    const Floats input = random_floats(static_cast<std::size_t>(tokens) * kHidden, tokens);
    CHECK(relative_error(extend_on_device(device, backend, on_device, {tokens}, input),
                         host.run(on_host, {tokens}, input)) < tolerance_of(DType::bf16));
    CHECK(launches_of(tokens == 1 ? "WgmmaAbsorbedKernel" : "WgmmaPrefillKernel") == 1);
  }
}

TEST_CASE("a device expands by itself only with 16-bit activations, and when that surely pays") {
  // Expanding pays from 30 tokens at these widths.
  AttentionFields fields = dense_fields();
  fields.dims.num_heads = 1;
  fields.dims.kv_lora_rank = 64;
  const BackendPtr backend = emulated();
  const auto expands = [&](const Setup& setup, int cached_in_other) {
    Harness<> device(fields, setup);
    const std::vector ids = {device.cache.add_sequence(), device.cache.add_sequence()};
    must(device.cache.append(ids[1], cached_in_other));
    const emulator::ScopedSettings scoped;
    extend_on_device(device, backend, ids, {47, 1}, Floats(std::size_t{48} * kHidden, 1));
    return launches_of("ChunkSetupKernel") > 0;
  };
  Setup setup = setup_on(backend, DType::bf16, MlaForm::automatic, 48);
  CHECK(expands(setup, 1));
  CHECK(!expands(setup, 100));
  setup.options.plan.batch_invariant = true;
  CHECK(!expands(setup, 1));
  CHECK(!expands(setup_on(backend, DType::f32, MlaForm::automatic, 48), 1));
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
  for (auto [fields, setup] :
       {std::pair(windowed(mla_fields()), setup_on(backend, DType::f32)),
        std::pair(sparse_fields(3), setup_on(backend, DType::f32)),
        std::pair(dense_fields(), setup_on(backend, DType::bf16)),
        std::pair(dense_fields(), setup_on(backend, DType::f32, MlaForm::expanded))}) {
    setup.options.plan.max_sequences = DeviceStep::kSequences;
    setup.options.chunk_keys = 64;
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

TEST_CASE("a device's expanded form gives the reference's states under every range mask") {
  constexpr int kHeads = 2;
  constexpr int kWidth = 4;  // Of a head's nope, rope and value parts, and of the latent.
  constexpr int kTokens = 9;
  constexpr std::ptrdiff_t kRow = std::ptrdiff_t{kHeads} * kWidth;
  const MaskKind mask = GENERATE(MaskKind::causal, MaskKind::none, MaskKind::ranges);
  const AttentionShape shape = must(AttentionShape::expanded(kHeads, kWidth, kWidth, kWidth, 0.3));
  struct States {
    Floats output;
    Floats lse;
  };
  // The first and the last token are padding, the second sequence has no queries, and chunks of
  // nine keys cut the others.
  const auto attend_on = [&](const BackendPtr& backend, std::int64_t total) -> Result<States> {
    MlaOptions options = default_options();
    options.plan.mask = mask;
    options.plan.max_query_tokens = options.chunk_keys = kTokens;
    options.form = backend->is_device() ? MlaForm::expanded : MlaForm::absorbed;
    const LatentAttention attention =
        must(LatentAttention::create(backend, shape, kWidth, options));
    const OnDevice latents(backend, random_floats(std::size_t{24} * 2 * kWidth, 1));
    const OnDevice weights(backend, random_floats(2 * kRow * kWidth, 2));
    const OnDevice queries(backend, random_floats(2 * kRow * kTokens, 3));
    const OnDevice sinks(backend, Floats{0.5F, -1});
    const OnDevice output(backend, Floats(kRow * kTokens, backend->is_device() ? 7.0F : 0.0F));
    const OnDevice lse(backend, Floats(std::size_t{kHeads} * kTokens));
    const OnDevice offsets(backend, Indices{1, 4, 4, 8});
    const OnDevice lengths(backend, Indices{11, 2, 10});
    const OnDevice first_slots(backend, Indices{13, 0, 2});
    const OnDevice ranges(
        backend, std::vector<KeyRange>{
                     {0, 5}, {-3, 2}, {8, 99}, {9, 11}, {0, 1}, {3, 9}, {7, 10}, {6, 8}, {0, 5}});
    const OnDevice workspace(backend, std::vector<std::uint8_t>(attention.workspace_bytes(), 0xFF));
    const InputView query = InputView::dense(queries.data(), DType::f32, kHeads, 2 * kWidth);
    LATENTKV_TRY(
        attention.attend(must(CacheView::packed(attention.layout(), latents.bytes(), 24)),
                         WeightView::dense(weights.data(), DType::f32, 2 * kRow, kWidth),
                         {.batch = {offsets.span(), lengths.span(),
                                    PageTableView::contiguous(first_slots.span()), total},
                          .mask = {.ranges = ranges.span()},
                          .query = query,
                          .query_rope = query.from(0, 0, kWidth),
                          .output = OutputView::dense(output.data(), DType::f32, kHeads, kWidth),
                          .lse = OutputView::dense(lse.data(), DType::f32, kHeads, 1),
                          .sinks = sinks.span()},
                         kTokens, workspace.bytes()));
    const Floats all = lse.get();
    return States{output.get(), {all.begin() + kHeads, all.end() - kHeads}};
  };
  States expected = must(attend_on(reference_backend(), 23));
  for (const std::int64_t total : {23, 0}) {
    const States found = must(attend_on(emulated(), total));
    CHECK(relative_error(found.output, expected.output) < kExactTolerance);
    CHECK(relative_error(found.lse, expected.lse) < kExactTolerance);
  }
  // A bound that is too low is refused on a CPU. On a device the sequence beyond it gets NaN.
  check_error(attend_on(reference_backend(), 20), {"max_total_kv_length"});
  const States cut = must(attend_on(emulated(), 20));
  const auto part = [](const Floats& values, std::ptrdiff_t begin, std::ptrdiff_t end) {
    return Floats(values.begin() + begin, values.begin() + end);
  };
  CHECK(relative_error(part(cut.output, 0, 4 * kRow), part(expected.output, 0, 4 * kRow)) <
        kExactTolerance);
  CHECK(all_nan(part(cut.output, 4 * kRow, 8 * kRow)));
  CHECK(all_nan(part(cut.lse, std::ptrdiff_t{3} * kHeads, std::ssize(cut.lse))));
  CHECK(part(cut.output, 8 * kRow, kTokens * kRow) == Floats(kRow, 0));
}

TEST_CASE("a replay with more keys than were captured for gives NaN to the sequences beyond") {
  const BackendPtr backend = emulated(GENERATE(Arch::nvidia, Arch::cdna));
  Harness<> device(dense_fields(), setup_on(backend, DType::bf16, MlaForm::expanded));
  Harness<> host(dense_fields());
  const DeviceStep arrays(backend, 8, device.layer.workspace_bytes());
  LayerArgs args = arrays.args(device.cache);
  args.batch.max_total_kv_length = 6;
  emulator::Graph graph;
  must(graph.capture([&](Stream stream) {
    return device.layer.forward(device.cache.views().front(), args, arrays.workspace.bytes(),
                                stream);
  }));
  const std::vector tokens = {4, 2, 1};
  const Floats input = random_floats(std::size_t{7} * kHidden, 1);
  arrays.load(device.begin(add_sequences(device.cache), tokens, input));
  must(graph.replay());
  const Floats expected = host.run(add_sequences(host.cache), tokens, input);
  const Floats output = arrays.output.get();
  CHECK(relative_error(rows(output, 0, 6), rows(expected, 0, 6)) < tolerance_of(DType::bf16));
  CHECK(all_nan(rows(output, 6, 1)));
  CHECK(all_finite(rows(output, 7, 1)));
}

}  // namespace
}  // namespace latentkv::testing
