// One libFuzzer entry point for each reader; the linker selects one per program. An input fails if
// a sanitizer fires, or if it yields unprintable text or an unusable config.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "io/safetensors.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/io/config_file.hpp"

namespace {

using namespace latentkv;

void require(bool condition) {
  if (!condition) std::abort();
}

void require_printable(std::string_view text) {
  for (const char byte : text) {
    require(static_cast<unsigned char>(byte) >= ' ' && byte != '\x7f');
  }
}

void use_module(const AttentionConfig& module) {
  for (const ExpectedTensor& tensor : expected_tensors(module)) {
    for (const std::int64_t extent : tensor.shape) {
      require(extent > 0);
    }
  }
  const RopeConfig& rope = module.rope();
  for (const double frequency : rope.inverse_frequencies(module.dims().rope_dim(), 1)) {
    require(std::isfinite(frequency));
  }
  require(rope.cos_sin_scale() > 0 && rope.query_scale(1'000'000) >= 1);
  for (const std::string& feature : module.fields().undescribed) {
    require_printable(feature);
  }
}

void read_config(std::string_view bytes) {
  const Result<ConfigFile> config = parse_config(bytes);
  require_printable(config.status().message());
  if (!config.ok()) return;
  require_printable(config->model_type);
  for (const std::string& warning : config->warnings) {
    require_printable(warning);
  }
  for (const ValueOrigin& origin : config->origins) {
    require_printable(origin.origin);
  }
  use_module(config->arch.attentions().front());
  use_module(config->arch.attentions().back());
  require(config->arch.shard(1).ok());
  const Result<CacheFootprint> footprint = CacheFootprint::create(config->arch, CacheFormat::f32);
  if (footprint.ok()) require(footprint->bytes(1) <= footprint->bytes_per_token());
}

std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" int fuzz_json(const std::uint8_t* data, std::size_t size) {
  read_config(as_text(data, size));
  return 0;
}

extern "C" int fuzz_gguf(const std::uint8_t* data, std::size_t size) {
  if (as_text(data, size).starts_with("GGUF")) read_config(as_text(data, size));
  return 0;
}

extern "C" int fuzz_safetensors(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes = as_text(data, size);
  require_printable(detail::parse_shard_index(bytes).status().message());
  const Result<detail::TensorFile> file = detail::parse_safetensors(bytes);
  require_printable(file.status().message());
  if (!file.ok()) return 0;
  for (const auto& tensor : file->tensors) {
    const Result<std::string_view> stored = detail::tensor_bytes(*file, tensor.second);
    require_printable(stored.status().message());
    if (!stored.ok()) continue;
    require(stored->size() == tensor.second.end - tensor.second.begin);
    require(stored->data() >= bytes.data() &&
            stored->data() + stored->size() <= bytes.data() + size);
  }
  return 0;
}
