// Checkpoints, weights, layers and latent attention.
#include "latentkv/layers.hpp"

#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "backend.hpp"
#include "boundary.hpp"
#include "calls.hpp"
#include "config.hpp"
#include "enums.hpp"
#include "latentkv/layer/module_prefix.hpp"
#include "views.hpp"
#ifdef LATENTKV_HAS_IO
#include "latentkv/io/checkpoint.hpp"
#endif

using namespace latentkv;
using namespace latentkv::c_api;

struct latentkv_checkpoint {
  std::unique_ptr<const TensorSource> source;
  bool is_dummy;
};

struct latentkv_weights {
  std::variant<MlaWeights, GqaWeights, SharedRowWeights> weights;
};

struct latentkv_layer {
  BackendPtr backend;
  PlanOptions options;
  std::variant<MlaLayer, GqaLayer, SharedRowLayer> layer;
  std::string kernel_name;
  int selection_width;
};

struct latentkv_step_schedule {
  StepSchedule schedule;
};

struct latentkv_latent_attention {
  BackendPtr backend;
  AttentionShape shape;
  PlanOptions options;
  LatentAttention attention;
  std::string kernel_name;
};

namespace {

constexpr EnumTable<MlaForm, 3> kFormTable{
    LATENTKV_FORM_AUTOMATIC, {MlaForm::automatic, MlaForm::absorbed, MlaForm::expanded}};

struct ForwardArgs {
  CacheView cache;
  LayerArgs args;
};

Result<MlaOptions> to_layer_options(const latentkv_layer_options* caller) {
  LATENTKV_ASSIGN(const latentkv_layer_options given, read_struct("options", caller));
  LATENTKV_TRY(check_reserved("options", given.reserved));
  LATENTKV_TRY(check_not_null("options.plan", given.plan));
  MlaOptions options;
  LATENTKV_ASSIGN(options.plan, to_plan_options(given.plan));
  LATENTKV_ASSIGN(options.plan.activation_type,
                  kDTypeTable.from_c("activation_type", given.activation_type));
  LATENTKV_ASSIGN(options.form, kFormTable.from_c("form", given.form));
  options.chunk_keys = or_default(given.chunk_keys, options.chunk_keys);
  return options;
}

template <class Weights>
Status load(const AttentionConfig& config, const TensorSource& source, const std::string& prefix,
            const WeightOptions& options, latentkv_weights** handle) {
  LATENTKV_ASSIGN(Weights weights, Weights::create(config, source, prefix, options));
  *handle = new latentkv_weights{std::move(weights)};
  return {};
}

Result<MlaLayer> make_layer(const BackendPtr& backend, const MlaWeights& weights,
                            const MlaOptions& options) {
  return MlaLayer::create(backend, weights, options);
}
Result<GqaLayer> make_layer(const BackendPtr& backend, const GqaWeights& weights,
                            const MlaOptions& options) {
  return GqaLayer::create(backend, weights, options.plan);
}
Result<SharedRowLayer> make_layer(const BackendPtr& backend, const SharedRowWeights& weights,
                                  const MlaOptions& options) {
  return SharedRowLayer::create(backend, weights, options.plan);
}

int selection_width(const GqaLayer& /*layer*/) {
  return 0;
}
int selection_width(const auto& layer) {
  return layer.selection_width();
}

/// The table must be for the step's sequences.
Result<PageTableView> to_table(std::string_view name, const latentkv_batch* caller, int sequences) {
  LATENTKV_ASSIGN(latentkv_batch batch, read_struct(name, caller));
  batch.num_sequences = sequences;
  return sequences == 0 ? PageTableView() : to_page_table(batch);
}

Result<CompressedCache> to_compressed(const latentkv_layer_args& given, int sequences) {
  LATENTKV_ASSIGN(const CacheView entries, to_cache("entries", given.entries));
  LATENTKV_ASSIGN(const auto entry_table, to_table("entry_table", given.entry_table, sequences));
  LATENTKV_ASSIGN(const CacheView state, to_cache("state", given.state));
  LATENTKV_ASSIGN(const auto state_table, to_table("state_table", given.state_table, sequences));
  return CompressedCache{entries, entry_table, state, state_table};
}

Result<ForwardArgs> to_forward_args(const latentkv_layer& layer, const latentkv_layer_args* caller,
                                    Indices indices) {
  LATENTKV_ASSIGN(const latentkv_layer_args given, read_struct("args", caller));
  LATENTKV_TRY(check_reserved("args", given.reserved));
  LATENTKV_TRY(detail::check_ticket({given.open_step, given.step}));
  LATENTKV_ASSIGN(const CacheView cache, to_cache("cache", given.cache));
  LATENTKV_ASSIGN(const latentkv_batch batch, read_struct("batch", given.batch));
  LayerArgs args;
  LATENTKV_ASSIGN(args.batch, to_batch(batch, layer.options, indices));
  const std::size_t tokens = batch.num_tokens;
  const latentkv_attention_args masks{.ranges = given.ranges,
                                      .tree = given.tree,
                                      .sparse_slots = given.sparse_slots,
                                      .sparse_width = given.sparse_width,
                                      .drafts = given.drafts};
  LATENTKV_ASSIGN(args.mask, to_mask(masks, layer.options.mask, tokens));
  LATENTKV_ASSIGN(args.positions, to_span("positions", given.positions, tokens));
  LATENTKV_ASSIGN(args.slots, to_span("slots", given.slots, tokens));
  LATENTKV_ASSIGN(args.input, to_view("input", given.input));
  LATENTKV_ASSIGN(args.output, to_view("output", given.output));
  args.prompt_lengths = optional_span(given.prompt_lengths, batch.num_sequences);
  args.selection = optional_span(given.selection, tokens * layer.selection_width);
  if (given.index_cache != nullptr) {
    LATENTKV_ASSIGN(args.index_cache, to_cache("index_cache", given.index_cache));
  }
  if (given.entries != nullptr) {
    LATENTKV_ASSIGN(args.compressed, to_compressed(given, batch.num_sequences));
  }
  args.ticket = {given.open_step, given.step};
  if (given.schedule != nullptr) args.schedule = &given.schedule->schedule;
  return ForwardArgs{cache, args};
}

}  // namespace

latentkv_status latentkv_checkpoint_open(const char* path, latentkv_checkpoint** checkpoint) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("path", path));
    LATENTKV_TRY(check_not_null("checkpoint", checkpoint));
#ifdef LATENTKV_HAS_IO
    LATENTKV_ASSIGN(const Checkpoint opened, Checkpoint::open(path));
    *checkpoint = new latentkv_checkpoint{std::make_unique<Checkpoint>(opened), false};
    return {};
#else
    return no_readers();
#endif
  });
}

latentkv_status latentkv_checkpoint_create_dummy(latentkv_dtype matrix_type, uint64_t seed,
                                                 latentkv_checkpoint** checkpoint) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_ASSIGN(const DType type, kDTypeTable.from_c("matrix_type", matrix_type));
    LATENTKV_TRY(check_not_null("checkpoint", checkpoint));
    *checkpoint = new latentkv_checkpoint{std::make_unique<DummyWeights>(type, seed), true};
    return {};
  });
}

void latentkv_checkpoint_destroy(latentkv_checkpoint* checkpoint) {
  delete checkpoint;
}

latentkv_status latentkv_weights_create(const latentkv_config* config, int32_t attention,
                                        const latentkv_checkpoint* checkpoint,
                                        const latentkv_weight_options* options,
                                        latentkv_weights** weights) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("config", config));
    LATENTKV_TRY(detail::check_range("attention", attention, 0, config->arch.num_attentions() - 1));
    LATENTKV_TRY(check_not_null("checkpoint", checkpoint));
    LATENTKV_TRY(check_not_null("weights", weights));
    latentkv_weight_options given{};
    if (options != nullptr) {
      LATENTKV_ASSIGN(given, read_struct("options", options));
    }
    LATENTKV_TRY(check_reserved("options", given.reserved));
    LATENTKV_ASSIGN(WeightOptions choices,
                    checkpoint->is_dummy ? WeightOptions() : config->weight_options);
    choices.rank = given.rank;
    choices.ranks = or_default(given.ranks, 1);
    choices.allow_unused_tensors = given.allow_unused_tensors != 0;
    const TensorSource& source = *checkpoint->source;
    LATENTKV_ASSIGN(const std::string prefix, given.prefix != nullptr
                                                  ? std::string(given.prefix)
                                                  : module_prefix(source, config->arch, attention));
    const AttentionConfig& module = config->arch.attentions()[attention];
    if (module.kind() == AttentionKind::mla)
      return load<MlaWeights>(module, source, prefix, choices, weights);
    if (module.kind() == AttentionKind::grouped)
      return load<GqaWeights>(module, source, prefix, choices, weights);
    return load<SharedRowWeights>(module, source, prefix, choices, weights);
  });
}

void latentkv_weights_destroy(latentkv_weights* weights) {
  delete weights;
}

latentkv_status latentkv_layer_create(const latentkv_backend* backend,
                                      const latentkv_weights* weights,
                                      const latentkv_layer_options* options,
                                      latentkv_layer** layer) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_TRY(check_not_null("weights", weights));
    LATENTKV_ASSIGN(const MlaOptions choices, to_layer_options(options));
    LATENTKV_TRY(check_not_null("layer", layer));
    const auto create = [&](const auto& own_weights) -> Status {
      LATENTKV_ASSIGN(const auto made, make_layer(backend->backend, own_weights, choices));
      *layer = new latentkv_layer{backend->backend, choices.plan, made,
                                  std::string(made.kernel_name()), selection_width(made)};
      return {};
    };
    return std::visit(create, weights->weights);
  });
}

void latentkv_layer_destroy(latentkv_layer* layer) {
  delete layer;
}

latentkv_status latentkv_layer_get_info(const latentkv_layer* layer, latentkv_layer_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("layer", layer));
    LATENTKV_TRY(check_struct("info", info));
    const auto bytes = [](const auto& own) { return own.workspace_bytes(); };
    fill_struct(info, {.kernel_name = layer->kernel_name.c_str(),
                       .workspace_bytes = std::visit(bytes, layer->layer),
                       .selection_width = layer->selection_width});
    return {};
  });
}

latentkv_status latentkv_step_schedule_create(latentkv_step_schedule** schedule) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("schedule", schedule));
    *schedule = new latentkv_step_schedule;
    return {};
  });
}

void latentkv_step_schedule_destroy(latentkv_step_schedule* schedule) {
  delete schedule;
}

latentkv_status latentkv_step_schedule_add(latentkv_step_schedule* schedule,
                                           const latentkv_layer* layer) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("schedule", schedule));
    LATENTKV_TRY(check_not_null("layer", layer));
    return std::visit([&](const auto& own) { return schedule->schedule.add(own); }, layer->layer);
  });
}

latentkv_status latentkv_step_schedule_reset(latentkv_step_schedule* schedule) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("schedule", schedule));
    schedule->schedule.reset();
    return {};
  });
}

latentkv_status latentkv_layer_forward(const latentkv_layer* layer, const latentkv_layer_args* args,
                                       void* workspace, size_t workspace_bytes, void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("layer", layer));
    LATENTKV_ASSIGN(const ForwardArgs call,
                    to_forward_args(*layer, args, indices_of(*layer->backend)));
    LATENTKV_ASSIGN(const auto scratch, to_bytes("workspace", workspace, workspace_bytes));
    const auto forward = [&](const auto& own) {
      return own.forward(call.cache, call.args, scratch, {stream});
    };
    return std::visit(forward, layer->layer);
  });
}

latentkv_status latentkv_layer_validate(const latentkv_layer* layer,
                                        const latentkv_layer_args* args) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("layer", layer));
    LATENTKV_ASSIGN(const ForwardArgs call, to_forward_args(*layer, args, Indices::on_host));
    return std::visit([&](const auto& own) { return own.validate(call.cache, call.args); },
                      layer->layer);
  });
}

latentkv_status latentkv_latent_attention_create(const latentkv_backend* backend,
                                                 const latentkv_shape* expanded,
                                                 int32_t kv_lora_rank,
                                                 const latentkv_layer_options* options,
                                                 latentkv_latent_attention** attention) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("backend", backend));
    LATENTKV_ASSIGN(const AttentionShape shape, to_shape(expanded));
    LATENTKV_ASSIGN(const MlaOptions choices, to_layer_options(options));
    LATENTKV_TRY(check_not_null("attention", attention));
    LATENTKV_ASSIGN(const LatentAttention made,
                    LatentAttention::create(backend->backend, shape, kv_lora_rank, choices));
    *attention = new latentkv_latent_attention{backend->backend, shape, choices.plan, made,
                                               std::string(made.kernel_name())};
    return {};
  });
}

void latentkv_latent_attention_destroy(latentkv_latent_attention* attention) {
  delete attention;
}

latentkv_status latentkv_latent_attention_get_info(const latentkv_latent_attention* attention,
                                                   latentkv_layer_info* info) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("attention", attention));
    LATENTKV_TRY(check_struct("info", info));
    fill_struct(info, {.kernel_name = attention->kernel_name.c_str(),
                       .workspace_bytes = attention->attention.workspace_bytes()});
    return {};
  });
}

latentkv_status latentkv_latent_attention_attend(const latentkv_latent_attention* attention,
                                                 const latentkv_cache_view* cache,
                                                 const latentkv_weight_view* kv_b_proj,
                                                 const latentkv_attention_args* args,
                                                 void* workspace, size_t workspace_bytes,
                                                 void* stream) {
  return guarded(__func__, [&]() -> Status {
    LATENTKV_TRY(check_not_null("attention", attention));
    LATENTKV_ASSIGN(const WeightView weights, to_weights(kv_b_proj));
    LATENTKV_ASSIGN(const Call call, to_call(attention->shape, attention->options, cache, args,
                                             indices_of(*attention->backend)));
    LATENTKV_ASSIGN(const auto scratch, to_bytes("workspace", workspace, workspace_bytes));
    return attention->attention.attend(call.cache, weights, call.args, call.tokens, scratch,
                                       {stream});
  });
}
