// One libFuzzer entry point for each reader; the linker selects one per program. An input fails if
// a sanitizer fires, or if it yields unprintable text or an unusable config.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/gguf_blocks.hpp"
#include "io/gguf_tensors.hpp"
#include "io/safetensors.hpp"
#include "latentkv/cache/footprint.hpp"
#include "latentkv/config/tensor_shapes.hpp"
#include "latentkv/detail/layer/matrix_reader.hpp"
#include "latentkv/io/config_file.hpp"
#include "latentkv/io/quantisation_config.hpp"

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
  require_printable(read_weight_options(config->keys).status().message());
  require(config->arch.shard(1).ok());
  const Result<CacheFootprint> footprint = CacheFootprint::create(config->arch, CacheFormat::f32);
  if (footprint.ok()) require(footprint->bytes(1) <= footprint->bytes_per_token());
}

/// A parsed file's tensors.
class FileSource final : public TensorSource {
 public:
  explicit FileSource(const detail::TensorFile& file) : file_(file) {}

  bool contains(std::string_view name) const override { return file_.tensors.contains(name); }

  Result<StoredTensor> get_stored(std::string_view name) const override {
    const auto entry = file_.tensors.find(name);
    if (entry == file_.tensors.end()) return detail::invalid("missing");
    LATENTKV_ASSIGN(const std::string_view bytes, detail::tensor_bytes(file_, entry->second));
    return StoredTensor{entry->second.dtype, entry->second.shape, std::as_bytes(std::span(bytes))};
  }

  Result<Tensor> get(std::string_view name, const TensorShape& expected) const override {
    LATENTKV_ASSIGN(const StoredTensor stored, get_stored(name));
    const std::optional<DType> type = detail::to_dtype(stored.dtype);
    if (!type || stored.shape != expected) return detail::invalid("another type or shape");
    return Tensor{*type, stored.shape, stored.bytes.data()};
  }

 private:
  const detail::TensorFile& file_;
};

/// Reads the matrix that the quantised fixtures call o_proj, under both kinds of config.
void read_matrix(const detail::TensorFile& file) {
  for (const QuantMethod method : {QuantMethod::from_tensors, QuantMethod::gptq}) {
    require_printable(detail::MatrixReader::read(FileSource(file),
                                                 "model.layers.0.self_attn.o_proj", {32, 96}, {},
                                                 {method})
                          .status()
                          .message());
  }
}

void read_gguf_tensors(std::string_view bytes) {
  const Result<detail::GgufFile> gguf = detail::parse_gguf(bytes);
  require_printable(gguf.status().message());
  if (!gguf.ok()) return;
  const FileSource source(gguf->file);
  for (const auto& [name, entry] : gguf->file.tensors) {
    const Result<StoredTensor> stored = source.get_stored(name);
    if (!stored.ok()) continue;
    const detail::GgufType* const blocks = detail::readable_block_type(entry.dtype);
    const Result<Tensor> tensor = blocks != nullptr ? detail::dequantise_blocks(*blocks, *stored)
                                                    : source.get(name, entry.shape);
    if (tensor.ok()) require_printable(gguf->row_order.restore(name, *tensor).status().message());
  }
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

extern "C" int fuzz_gguf_tensors(const std::uint8_t* data, std::size_t size) {
  read_gguf_tensors(as_text(data, size));
  return 0;
}

extern "C" int fuzz_safetensors(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes = as_text(data, size);
  require_printable(detail::parse_shard_index(bytes).status().message());
  const Result<detail::TensorFile> file = detail::parse_safetensors(bytes);
  require_printable(file.status().message());
  if (!file.ok()) return 0;
  read_matrix(*file);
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
