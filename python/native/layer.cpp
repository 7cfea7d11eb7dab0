// Layer.forward. Python's layers have no back end, formats or capacities: the library's layers are
// made from the same weights as steps need them.
#include <map>
#include <mutex>

#include "bindings.hpp"
#include "call.hpp"
#include "errors.hpp"
#include "paged_cache.hpp"
#include "settings.hpp"
#include "weights.hpp"

namespace latentkv::python {
namespace {

using AnyLayer = std::variant<MlaLayer, GqaLayer, SharedRowLayer>;

AnyLayer make_layer(const BackendPtr& backend, const MlaWeights& weights,
                    const MlaOptions& options) {
  return check(MlaLayer::create(backend, weights, options));
}
AnyLayer make_layer(const BackendPtr& backend, const GqaWeights& weights,
                    const MlaOptions& options) {
  return check(GqaLayer::create(backend, weights, options.plan));
}
AnyLayer make_layer(const BackendPtr& backend, const SharedRowWeights& weights,
                    const MlaOptions& options) {
  return check(SharedRowLayer::create(backend, weights, options.plan));
}

/// Gives a layer with an indexer the step's selection, to write or, if it shares one, to read.
Status lend_selection(const MlaLayer& layer, const Backend& backend, Buffer& selection,
                      LayerArgs& args) {
  const std::size_t entries = args.positions.size() * layer.selection_width();
  if (entries == 0) return {};
  if (selection.size != entries * sizeof(std::int32_t)) {
    if (layer.config().fields().indexer->shared) {
      return detail::invalid("this module shares an earlier module's selection, but no module ",
                             "with such an indexer has run the step");
    }
    LATENTKV_ASSIGN(selection, backend.allocate(entries * sizeof(std::int32_t)));
  }
  args.selection = {reinterpret_cast<std::int32_t*>(selection.data.get()), entries};
  return {};
}

class LayerSet {
 public:
  LayerSet(AnyWeights weights, int module, const MlaOptions& options)
      : weights_(std::move(weights)), module_(module), options_(options) {
    if (options.form != MlaForm::automatic && config().kind() != AttentionKind::mla) {
      refuse("form is given, but the module's kind is ", to_string(config().kind()));
    }
  }

  void forward(OpenStep& open, const nb::dict& arrays, Queue queue) {
    check(detail::check_range("the layer's module (the cache's modules bound it)", module_, 0,
                              std::ssize(open.cache->views()) - 1));
    const int tokens = open.step.tokens();
    Call call(arrays, &open.cache->backend(), std::move(queue));
    const InputView input = call.take("hidden").rows(tokens, 1, config().fields().input_width());
    const OutputView output =
        call.take("out", Access::write).rows(tokens, 1, config().dims().hidden_size);

    const AnyLayer& layer = layer_for(open, call.is_host() ? DType::f32 : input.dtype);
    const std::span<std::byte> workspace =
        call.workspace(std::visit([](const auto& own) { return own.workspace_bytes(); }, layer));
    const auto run = [&](PagedCache& cache) -> Status {
      LayerArgs args = open.step.args(module_, input, output);
      args.prompt_lengths = {reinterpret_cast<const std::int32_t*>(open.prompt_lengths.data.get()),
                             open.prompt_lengths.size / sizeof(std::int32_t)};
      Buffer selection = open.selection;
      if (const auto* const mla = std::get_if<MlaLayer>(&layer)) {
        LATENTKV_TRY(lend_selection(*mla, *call.backend(), selection, args));
      }
      const auto forward_own = [&](const auto& own) {
        return own.forward(cache.views()[module_], args, workspace, call.stream());
      };
      LATENTKV_TRY(std::visit(forward_own, layer));
      open.selection = selection;
      return {};
    };
    call.run([&] { return open.cache->locked(run); });
  }

 private:
  using Key =
      std::tuple<const Backend*, CacheFormat, std::optional<CacheFormat>, DType, int, int, int>;

  /// A layer's workspace grows little with the context, so short ones all share a layer.
  static constexpr int kMinKvLength = 4096;

  const AttentionConfig& config() const {
    return std::visit([](const auto& own) -> const AttentionConfig& { return own.config(); },
                      weights_);
  }

  /// Releases the GIL, since making a layer may upload its weights. No layer is ever removed.
  const AnyLayer& layer_for(OpenStep& open, DType activation_type) {
    const nb::gil_scoped_release unlocked;
    MlaOptions options = options_;
    PlanOptions& plan = options.plan;
    plan.activation_type = activation_type;
    plan.cache_format = open.cache->views()[module_].layout.format();
    const auto compressed =
        open.cache->locked([&](PagedCache&) { return open.step.args(module_).compressed; });
    if (compressed) plan.extra_cache_format = compressed->entries.layout.format();
    plan.max_sequences = capacity_for("the sequence count", open.sequences);
    plan.max_query_tokens = capacity_for("the step's token count", open.step.tokens());
    plan.max_kv_length = capacity_for("a sequence's length", std::max(open.longest, kMinKvLength));

    const BackendPtr& backend = open.cache->backend().backend;
    const Key key{backend.get(),     plan.cache_format,  plan.extra_cache_format,
                  activation_type,   plan.max_sequences, plan.max_query_tokens,
                  plan.max_kv_length};
    const std::scoped_lock lock(mutex_);
    if (const auto entry = layers_.find(key); entry != layers_.end()) return entry->second;
    const auto make = [&](const auto& own) { return make_layer(backend, own, options); };
    return layers_.emplace(key, std::visit(make, weights_)).first->second;
  }

  AnyWeights weights_;
  int module_;
  MlaOptions options_;
  std::mutex mutex_;
  std::map<Key, AnyLayer> layers_;
};

std::shared_ptr<LayerSet> load_layer(const ConfigFile& config, int module, const Source& source,
                                     const std::optional<std::string>& prefix,
                                     const OptionFields& fields, int rank, int ranks,
                                     bool allow_unused_tensors) {
  const MlaOptions options = to_options(fields);
  const WeightOptions choices{
      .rank = rank, .ranks = ranks, .allow_unused_tensors = allow_unused_tensors};
  return std::make_shared<LayerSet>(load_weights(config, module, source, prefix, choices), module,
                                    options);
}

}  // namespace

void bind_layer(nb::module_& module) {
  bind_sources(module);
  nb::class_<LayerSet>(module, "Layer")
      .def("forward", &LayerSet::forward, nb::arg(), nb::arg(), nb::arg().none());
  module.def("load_layer", &load_layer, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace latentkv::python
