#include "latentkv/io/config_file.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "attention_rules.hpp"
#include "config_document.hpp"
#include "field_reader.hpp"
#include "file.hpp"
#include "gguf_config.hpp"
#include "layer_rules.hpp"
#include "text.hpp"
#include "unread_keys.hpp"

namespace latentkv {
namespace detail {
namespace {

constexpr std::string_view kConfigFiles[] = {"config.json", "params.json"};
/// Keys under which a multimodal model keeps its text model.
constexpr std::string_view kTextConfigKeys =
    "text_config language_config llm_config thinker_config";
/// Keys that hold the model only where the object around them has no attention of its own.
constexpr std::string_view kWrapperKeys =
    "decoder generator text_encoder model transformer_layer_config";
constexpr int kMaxAttentionsPerLayer = 8;
/// Each kind is resolved once and holds its own RoPE lists, so this bounds time and memory.
constexpr std::size_t kMaxLayerKinds = 64;

/// A safetensors file starts with a 64-bit length whose upper half is zero, and then a brace.
bool is_safetensors(std::string_view bytes) {
  using namespace std::string_view_literals;
  constexpr std::size_t kLowerHalf = 4;
  return bytes.size() > kLowerHalf && bytes.substr(kLowerHalf).starts_with("\0\0\0\0{"sv);
}

Result<TranslatedConfig> read_document(std::string_view bytes) {
  if (bytes.starts_with(kGgufMagic)) return GgufTranslator::translate(bytes);
  if (is_safetensors(bytes)) {
    return invalid("this is a safetensors file, expected a config; give the checkpoint's folder");
  }
  LATENTKV_ASSIGN(ConfigDocument document, ConfigDocument::parse(bytes));
  return TranslatedConfig{std::move(document)};
}

std::optional<ConfigKeys> first_object(const ConfigKeys& keys, std::string_view candidates) {
  for (const std::string_view key : words(candidates)) {
    if (keys.is_object(key) && !keys.get_object(key)->names().empty()) return *keys.get_object(key);
  }
  return std::nullopt;
}

/// The file's root, then each object on the way down to the text model's.
std::vector<ConfigKeys> descend_to_text_config(const ConfigKeys& root) {
  const std::vector<std::string_view> head_keys = spellings_of("num_attention_heads");
  std::vector<ConfigKeys> levels = {root};
  while (true) {
    const ConfigKeys keys = levels.back();
    const bool has_heads = std::any_of(head_keys.begin(), head_keys.end(),
                                       [&](std::string_view key) { return keys.has(key); });
    std::optional<ConfigKeys> inner = first_object(keys, kTextConfigKeys);
    if (!inner && !has_heads) inner = first_object(keys, kWrapperKeys);
    if (!inner) return levels;
    levels.push_back(*inner);
  }
}

struct Overrides {
  KeySet keys;
  KeySet new_keys;  ///< The overridden keys that the file did not have.
};

/// The RoPE block has two names. An override of a key inside it goes to whichever name the file
/// uses.
std::string in_existing_rope_block(std::string_view key, const ConfigKeys& text_config) {
  const std::string_view block = key.substr(0, key.find('.'));
  const std::string_view other = block == "rope_scaling" ? "rope_parameters" : "rope_scaling";
  const bool is_inside = block != key && (block == "rope_scaling" || block == "rope_parameters");
  const bool moves = is_inside && !text_config.has(block) && text_config.is_object(other);
  return moves ? concat(other, key.substr(block.size())) : std::string(key);
}

/// `prefix` is the text config's path, which a key may or may not repeat.
Result<Overrides> apply_overrides(std::span<const std::string> assignments,
                                  const std::string& prefix, ConfigDocument& document) {
  Overrides overrides;
  for (const std::string_view assignment : assignments) {
    const std::size_t equals = assignment.find('=');
    std::string_view given = trimmed(assignment.substr(0, equals));
    if (given.starts_with(prefix)) given.remove_prefix(prefix.size());
    if (equals == std::string_view::npos || given.empty()) {
      return invalid("override is '", printable(assignment), "', expected key=value");
    }
    const std::string key =
        in_existing_rope_block(given, document.keys_with_parent_fallback(prefix));
    const std::string path = concat(prefix, key);
    const bool is_new = !document.root().has(path) && !document.root().is_null(path);
    if (is_new) overrides.new_keys.emplace(key);
    overrides.keys.emplace(key);
    LATENTKV_TRY(document.set(path, trimmed(assignment.substr(equals + 1)))
                     .with_context("override of " + printable(key)));
  }
  return overrides;
}

/// The innermost model_type, or empty.
std::string model_type_of(const std::vector<ConfigKeys>& levels) {
  std::string type;
  for (const ConfigKeys& keys : levels) {
    const Result<std::string> own = keys.get_string("model_type");
    if (own.ok() && !own->empty()) type = printable(trimmed(*own));
  }
  return type;
}

Result<FamilyKeys> family_of(const std::vector<ConfigKeys>& levels) {
  std::vector<std::string> names;
  for (const ConfigKeys& keys : levels) {
    const Result<std::string> type = keys.get_string("model_type");
    if (type.ok()) names.push_back(lower_case(trimmed(*type)));
    const Result<std::vector<std::string>> classes = keys.get_strings("architectures");
    if (classes.ok() && !classes->empty()) names.push_back(lower_case(classes->front()));
  }
  return FamilyKeys::matching(names, levels.back());
}

Status check_needed_keys(FieldReader& reader, const std::string& model_type) {
  for (const RequiredKeys& row : kNeededKeys) {
    const std::vector<std::string_view> types = words(row.model_types);
    if (std::count(types.begin(), types.end(), lower_case(model_type)) == 0) continue;
    const std::vector<std::string_view> keys = words(row.keys);
    const auto is_given = [&](std::string_view key) {
      return reader.has(key) || (!row.decides_kind && reader.is_overridden(key));
    };
    if (std::any_of(keys.begin(), keys.end(), is_given)) continue;
    const std::string gap = concat(reader.name(keys.front()), " is missing; for ", model_type,
                                   " transformers then takes ", row.fallback);
    if (row.decides_kind) return invalid(gap, ", whose sizes the config must give");
    reader.warn(gap + ", which is not assumed here");
  }
  return {};
}

Result<ModelArchConfig> resolve_model(FieldReader& reader) {
  const AttentionKind kind = detect_kind(reader);
  // An MLA family with its MLA switched off runs Llama's attention.
  if (kind != AttentionKind::mla && reader.family_sets("kv_lora_rank")) reader.forget_family();
  const int per_layer = reader.size("attentions_per_layer", 1, kMaxAttentionsPerLayer, 1);
  // LongCat makes one selection for every cli_factor attentions.
  const int per_selection = reader.size("cli_factor", 1, kMaxLayers, 1);
  const std::vector<LayerSpec> specs = LayerRules::specs_of(reader, per_layer);
  LATENTKV_TRY(reader.status());

  std::vector<LayerSpec> kinds;
  std::vector<AttentionConfig> resolved;
  std::vector<ModelArchConfig::Layer> layers(specs.size());
  int num_attentions = 0;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    for (int slot = 0; slot < per_layer && specs[i].role != LayerRole::no_cache; ++slot) {
      LayerSpec spec = specs[i];
      if (num_attentions++ % per_selection != 0) spec.shares_selection = true;
      const std::size_t index = std::find(kinds.begin(), kinds.end(), spec) - kinds.begin();
      if (index == kMaxLayerKinds) {
        return invalid("the layers have more kinds of attention than the limit of ",
                       kMaxLayerKinds);
      }
      if (index == kinds.size()) {
        LATENTKV_ASSIGN(AttentionConfig attention, AttentionRules::resolve(reader, kind, spec));
        kinds.push_back(std::move(spec));
        resolved.push_back(std::move(attention));
      }
      layers[i].push_back(resolved[index]);
    }
  }
  return ModelArchConfig::create(std::move(layers));
}

/// Warns of what only the code of a model without a row in `kFamilies` could tell.
void report_unknown_family(FieldReader& reader, const std::string& model_type,
                           const ModelArchConfig& arch) {
  if (model_type.empty()) return;
  const AttentionConfig& module = arch.attentions().front();
  const std::string start = concat("model_type '", model_type, "' is not known");
  const bool mentions_rope =
      reader.has("rope_theta") || reader.has("rope_scaling") || reader.has("rope_parameters");
  if (module.kind() == AttentionKind::mla) {
    reader.warn(start +
                "; where no key says otherwise, its attention is taken to be DeepSeek-V3's");
  } else if (module.rope().layout != RopeLayout::none && !mentions_rope) {
    reader.warn(concat(start, ", and no key gives RoPE's base; assuming RoPE with base ",
                       module.rope().theta));
  }
}

/// Warns of what the rules have not read, or could not know.
void report_gaps(FieldReader& reader, const std::vector<ConfigKeys>& levels,
                 const FamilyKeys& family, const Overrides& overrides,
                 const ModelArchConfig& arch) {
  if (!family.is_known) report_unknown_family(reader, model_type_of(levels), arch);
  reader.ignore_keys("max_position_embeddings rms_norm_eps");
  // In a draft it counts the proposed tokens; in a diffusion model it shapes the mask.
  if (levels.back().has("target_layer_ids")) reader.ignore_keys("block_size");
  const KeySet reported = UnreadKeys::report(reader, levels, arch);
  for (const std::string& key : overrides.new_keys) {
    if (reader.was_looked_up(key) || reported.contains(key)) continue;
    reader.warn(concat("the override of ", printable(key), " sets a key that the config lacks ",
                       "and that does not bear on its attention"));
  }
}

Result<std::string> find_config_file(const std::string& path) {
  if (!is_folder(path)) return path;
  const std::filesystem::path folder = path;
  for (const std::string_view name : kConfigFiles) {
    std::string file = folder / name;
    if (has_entry(file)) return file;
  }
  const char* advice = is_folder(folder / "snapshots")
                           ? "; this is a Hugging Face cache, so give a folder under snapshots/"
                           : "; for a GGUF model give the file itself";
  return Status(StatusCode::not_found, concat(printable_path(path), ": the folder has no ",
                                              kConfigFiles[0], " or ", kConfigFiles[1], advice));
}

}  // namespace
}  // namespace detail

Result<ConfigFile> parse_config(std::string_view bytes, std::span<const std::string> overrides) {
  LATENTKV_ASSIGN(detail::TranslatedConfig config, detail::read_document(bytes));
  detail::ConfigDocument& document = config.document;
  const std::string prefix = detail::descend_to_text_config(document.root()).back().path("");
  LATENTKV_ASSIGN(const detail::Overrides applied,
                  detail::apply_overrides(overrides, prefix, document));

  const std::vector<ConfigKeys> levels = detail::descend_to_text_config(document.root());
  LATENTKV_ASSIGN(const detail::FamilyKeys family, detail::family_of(levels));
  detail::FieldReader reader(levels.back(), family, applied.keys, std::move(config.file_names));
  for (std::string& warning : config.warnings) {
    reader.warn(std::move(warning));
  }
  LATENTKV_TRY(detail::check_needed_keys(reader, detail::model_type_of(levels)));
  LATENTKV_ASSIGN(ModelArchConfig arch, detail::resolve_model(reader));
  detail::report_gaps(reader, levels, family, applied, arch);
  return ConfigFile{std::move(arch), document.keys_with_parent_fallback(levels.back().path("")),
                    detail::model_type_of(levels), reader.origins(), reader.warnings()};
}

Result<ConfigFile> load_config(const std::string& path, std::span<const std::string> overrides) {
  LATENTKV_ASSIGN(const std::string file, detail::find_config_file(path));
  const Result<detail::FileBytes> contents =
      detail::map_or_read_file(file, detail::kMaxConfigBytes);
  Result<ConfigFile> config = contents.ok() ? parse_config(contents->bytes, overrides)
                                            : Result<ConfigFile>(contents.status());
  if (!config.ok()) return config.status().with_context(detail::printable_path(file));
  return config;
}

}  // namespace latentkv
