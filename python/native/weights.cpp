#include "weights.hpp"

#include <map>
#include <utility>

#include "array.hpp"
#include "bindings.hpp"
#include "errors.hpp"
#include "latentkv/io/checkpoint.hpp"
#include "latentkv/io/quantisation_config.hpp"
#include "latentkv/layer/module_prefix.hpp"
#include "latentkv/layer/tensor_map.hpp"

namespace latentkv::python {
namespace {

/// A Python mapping's arrays. Only those that a layer asks for are exported, so the others may be
/// of any kind.
class MappingSource final : public TensorSource {
 public:
  /// `fetch` takes a name and returns an exported array.
  MappingSource(const std::vector<std::string>& names, nb::callable fetch)
      : fetch_(std::move(fetch)) {
    for (const std::string& name : names) {
      arrays_[name];
    }
  }

  bool contains(std::string_view name) const override { return arrays_.contains(name); }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    return map_of(name).get(name, expected);
  }

  Result<StoredTensor> get_stored(std::string_view name) const override {
    return map_of(name).get_stored(name);
  }

  std::optional<std::vector<std::string>> names_with_prefix(
      std::string_view prefix) const override {
    return detail::keys_with_prefix(arrays_, prefix);
  }

 private:
  /// A map with that one tensor, or without it if it is missing.
  TensorMap map_of(std::string_view name) const {
    TensorMap map;
    const auto entry = arrays_.find(name);
    if (entry == arrays_.end()) return map;
    const nb::gil_scoped_acquire locked;
    if (entry->second == nullptr) {
      const nb::object exported = fetch_(entry->first);
      entry->second = std::make_shared<const Array>(entry->first, exported, Access::read);
    }
    const Array& array = *entry->second;
    if (!array.device().is_host()) refuse(name, " is on ", array.device().name(), ", expected cpu");
    array.expect_type({"float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz"});
    array.expect_contiguous();
    Tensor tensor{*array.float_type(), {}, array.data(), entry->second};
    for (int axis = 0; axis < array.ndim(); ++axis) {
      tensor.shape.push_back(array.size(axis));
    }
    map.set(entry->first, std::move(tensor));
    return map;
  }

  nb::callable fetch_;
  /// Filled in under the GIL.
  mutable std::map<std::string, std::shared_ptr<const Array>, std::less<>> arrays_;
};

}  // namespace

AnyWeights load_weights(const ConfigFile& config, int module, const Source& source,
                        const std::optional<std::string>& prefix, const WeightOptions& choices) {
  check(detail::check_range("module", module, 0, config.arch.num_attentions() - 1));
  WeightOptions options =
      source.is_dummy ? WeightOptions() : check(read_weight_options(config.keys));
  options.rank = choices.rank;
  options.ranks = choices.ranks;
  options.allow_unused_tensors = choices.allow_unused_tensors;
  const TensorSource& tensors = *source.tensors;
  const std::string name = prefix ? *prefix : check(module_prefix(tensors, config.arch, module));
  const AttentionConfig& attention = config.arch.attentions()[module];
  switch (attention.kind()) {
    case AttentionKind::mla: return check(MlaWeights::create(attention, tensors, name, options));
    case AttentionKind::grouped:
      return check(GqaWeights::create(attention, tensors, name, options));
    default: return check(SharedRowWeights::create(attention, tensors, name, options));
  }
}

void bind_sources(nb::module_& module) {
  const nb::class_<Source> type(module, "Source");
  module.def("open_checkpoint", [](const nb::bytes& path) {
    const std::string name(path.c_str(), path.size());
    const nb::gil_scoped_release unlocked;
    return Source{std::make_shared<Checkpoint>(check(Checkpoint::open(name)))};
  });
  module.def("dummy_source", [](std::uint64_t seed) {
    return Source{std::make_shared<DummyWeights>(DType::bf16, seed), /*is_dummy=*/true};
  });
  module.def("mapping_source", [](const std::vector<std::string>& names, nb::callable fetch) {
    return Source{std::make_shared<MappingSource>(names, std::move(fetch))};
  });
}

}  // namespace latentkv::python
