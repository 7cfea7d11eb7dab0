#include "safetensors.hpp"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>
#include <vector>

#include "file.hpp"
#include "latentkv/detail/core/math.hpp"
#include "text.hpp"

namespace latentkv {
namespace detail {
namespace {

namespace dom = simdjson::dom;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::size_t kMaxRank = 16;
constexpr std::string_view kMetadataKey = "__metadata__";

struct ElementType {
  std::string_view name;
  int bytes;
};

constexpr ElementType kElementTypes[] = {
    {"F32", 4},     {"F16", 2}, {"BF16", 2}, {"F8_E4M3", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2", 1},
    {"F8_E8M0", 1}, {"F64", 8}, {"BOOL", 1}, {"I8", 1},      {"U8", 1},          {"I16", 2},
    {"U16", 2},     {"I32", 4}, {"U32", 4},  {"I64", 8},     {"U64", 8},
};

const ElementType* element_type_named(std::string_view name) {
  const auto* found = std::find_if(std::begin(kElementTypes), std::end(kElementTypes),
                                   [&](const ElementType& type) { return type.name == name; });
  return found == std::end(kElementTypes) ? nullptr : found;
}

/// The object lives as long as `parser`.
Result<dom::object> parse_object(dom::parser& parser, std::string_view text,
                                 std::string_view what) {
  if (text.empty()) return invalid(what, " is empty, expected a JSON object");
  dom::object object;
  const simdjson::error_code error = parser.parse(text.data(), text.size()).get(object);
  if (error == simdjson::SUCCESS) return object;
  return invalid(what, " is not a JSON object: ", simdjson::error_message(error));
}

Result<TensorShape> read_sizes(dom::element entry, const char* key) {
  const auto malformed = [&] {
    return invalid(key, " is missing or malformed, expected a list of up to ", kMaxRank,
                   " whole numbers that are not negative");
  };
  dom::array list;
  if (entry[key].get(list) != simdjson::SUCCESS || list.size() > kMaxRank) return malformed();
  TensorShape sizes;
  for (const dom::element item : list) {
    std::int64_t size = 0;
    if (item.get(size) != simdjson::SUCCESS || size < 0) return malformed();
    sizes.push_back(size);
  }
  return sizes;
}

Result<TensorEntry> read_entry(dom::element entry) {
  std::string_view dtype;
  if (entry["dtype"].get(dtype) != simdjson::SUCCESS) {
    return invalid("dtype is missing or malformed, expected a string");
  }
  LATENTKV_ASSIGN(TensorShape shape, read_sizes(entry, "shape"));
  LATENTKV_ASSIGN(const TensorShape offsets, read_sizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return invalid("data_offsets is ", shape_text(offsets), ", expected [begin, end] in order");
  }
  return TensorEntry{std::string(dtype), std::move(shape), static_cast<std::uint64_t>(offsets[0]),
                     static_cast<std::uint64_t>(offsets[1])};
}

/// The format allows strings only. Other values do no harm and are left out.
NameMap<std::string> read_metadata(dom::element value) {
  NameMap<std::string> metadata;
  dom::object object;
  if (value.get(object) != simdjson::SUCCESS) return metadata;
  for (const dom::key_value_pair field : object) {
    std::string_view text;
    if (field.value.get(text) == simdjson::SUCCESS) metadata.emplace(field.key, text);
  }
  return metadata;
}

Result<std::string_view> header_text(std::string_view bytes) {
  LATENTKV_TRY(check_not_placeholder(bytes, "a safetensors file"));
  if (bytes.starts_with("GGUF")) {
    return unsupported("this is a GGUF file, expected safetensors");
  }
  if (bytes.size() < kLengthBytes) {
    return invalid("the file is truncated: it has ", bytes.size(), " bytes, expected at least ",
                   kLengthBytes);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxSafetensorsHeaderBytes) {
    return invalid("the header's length is ", length, " bytes, over the limit of ",
                   kMaxSafetensorsHeaderBytes, "; is this a safetensors file?");
  }
  if (length > bytes.size() - kLengthBytes) {
    return invalid("the file is truncated: it has ", bytes.size(),
                   " bytes, but its header ends at ", kLengthBytes + length);
  }
  return bytes.substr(kLengthBytes, length);
}

bool stays_in_folder(std::string_view path) {
  return !path.empty() && !path.starts_with('/') && path.find('\0') == std::string_view::npos &&
         concat("/", path, "/").find("/../") == std::string::npos;
}

/// Names that need no escapes in the header.
bool is_plain_name(std::string_view name) {
  return !name.empty() && name != kMetadataKey && printable(name, name.size()) == name &&
         name.find_first_of("\"\\") == std::string_view::npos;
}

Result<OutputTensor> to_output(const NamedTensor& named) {
  const Tensor& tensor = named.tensor;
  const ElementType* type = element_type_named(stored_type_name(tensor.dtype));
  const auto size = type == nullptr ? std::nullopt : byte_count(tensor.shape, type->bytes);
  if (!size || tensor.shape.size() > kMaxRank || (*size > 0 && tensor.data == nullptr)) {
    return invalid("tensor ", printable(named.name), " of shape ", shape_text(tensor.shape),
                   " has no data, or an impossible shape or type");
  }
  return OutputTensor{named.name,
                      type->name,
                      tensor.shape,
                      {static_cast<const char*>(tensor.data), static_cast<std::size_t>(*size)}};
}

}  // namespace

Result<std::string> safetensors_header(std::span<const OutputTensor> tensors,
                                       const NameMap<std::string>& metadata) {
  std::string json;
  for (const auto& [key, value] : metadata) {
    if (!is_plain_name(key) || !is_plain_name(value)) {
      return invalid("metadata '", printable(key), "' is '", printable(value),
                     "', expected printable text without quotes or backslashes");
    }
    json += concat(json.empty() ? "\"" : ",\"", key, R"(":")", value, "\"");
  }
  json = json.empty() ? "{" : concat("{\"", kMetadataKey, R"(":{)", json, "}");
  std::set<std::string_view> names;
  std::uint64_t offset = 0;
  for (const OutputTensor& tensor : tensors) {
    if (!is_plain_name(tensor.name) || !names.insert(tensor.name).second) {
      return invalid("tensor name is '", printable(tensor.name),
                     "', expected a unique printable name without quotes or backslashes");
    }
    json += concat(json == "{" ? "\"" : ",\"", tensor.name, R"(":{"dtype":")", tensor.dtype,
                   R"(","shape":)", shape_text(tensor.shape), R"(,"data_offsets":[)", offset, ",",
                   offset + tensor.bytes.size(), "]}");
    offset += tensor.bytes.size();
  }
  json += "}";
  json.resize(round_up(json.size(), kLengthBytes), ' ');  // Aligns the data.

  const std::uint64_t length = json.size();
  std::string header(kLengthBytes, '\0');
  std::memcpy(header.data(), &length, kLengthBytes);
  return header + json;
}

Result<TensorFile> parse_safetensors(std::string_view bytes) {
  LATENTKV_ASSIGN(const std::string_view text, header_text(bytes));
  dom::parser parser;
  LATENTKV_ASSIGN(const dom::object header, parse_object(parser, text, "the header"));

  TensorFile file;
  file.data = bytes.substr(kLengthBytes + text.size());
  for (const dom::key_value_pair field : header) {
    if (field.key == kMetadataKey) {
      file.metadata = read_metadata(field.value);
      continue;
    }
    Result<TensorEntry> entry = read_entry(field.value);
    if (!entry.ok()) return entry.status().with_context("tensor " + printable(field.key));
    if (!file.tensors.emplace(field.key, *std::move(entry)).second) {
      return invalid("tensor ", printable(field.key), " is in the header twice");
    }
  }
  LATENTKV_TRY(check_no_overlap(file.tensors));
  return file;
}

Result<std::string_view> tensor_bytes(const TensorFile& file, const TensorEntry& entry) {
  const std::uint64_t size = entry.end - entry.begin;
  if (const ElementType* type = element_type_named(entry.dtype)) {
    const std::optional<std::int64_t> needed = byte_count(entry.shape, type->bytes);
    if (!needed || static_cast<std::uint64_t>(*needed) != size) {
      return invalid("its data_offsets span ", size, " bytes, which is not that shape in ",
                     type->name);
    }
  }
  if (entry.end > file.data.size()) {
    return invalid("the file is truncated ", entry.end - file.data.size(),
                   " bytes before the tensor's end");
  }
  return file.data.substr(entry.begin, size);
}

Result<NameMap<std::string>> parse_shard_index(std::string_view bytes) {
  LATENTKV_TRY(check_not_placeholder(bytes, "a shard index"));
  if (bytes.size() > kMaxSafetensorsHeaderBytes) {
    return invalid("the index has ", bytes.size(), " bytes, over the limit of ",
                   kMaxSafetensorsHeaderBytes);
  }
  if (bytes.starts_with(kUtf8Bom)) bytes.remove_prefix(kUtf8Bom.size());
  dom::parser parser;
  LATENTKV_ASSIGN(const dom::object index, parse_object(parser, bytes, "the index"));
  dom::object weight_map;
  if (index["weight_map"].get(weight_map) != simdjson::SUCCESS) {
    return invalid("weight_map is missing, expected an object from tensor names to file names");
  }
  NameMap<std::string> files;
  for (const dom::key_value_pair field : weight_map) {
    std::string_view file;
    if (field.value.get(file) != simdjson::SUCCESS || !stays_in_folder(file)) {
      return invalid("weight_map puts tensor ", printable(field.key), " in '", printable(file),
                     "', expected a file inside the checkpoint's folder");
    }
    if (files.emplace(field.key, file).first->second != file) {
      return invalid("weight_map puts tensor ", printable(field.key), " in two files");
    }
  }
  return files;
}

Status write_safetensors_file(const std::string& path, std::span<const OutputTensor> tensors,
                              const NameMap<std::string>& metadata) {
  const Result<std::string> header = safetensors_header(tensors, metadata);
  if (!header.ok()) return header.status().with_context(printable_path(path));
  std::vector<std::string_view> buffers = {*header};
  for (const OutputTensor& tensor : tensors) {
    buffers.push_back(tensor.bytes);
  }
  return write_file_atomically(path, buffers).with_context(printable_path(path));
}

}  // namespace detail

Status write_safetensors(const std::string& path, std::span<const NamedTensor> tensors) {
  std::vector<detail::OutputTensor> outputs;
  for (const NamedTensor& tensor : tensors) {
    Result<detail::OutputTensor> output = detail::to_output(tensor);
    if (!output.ok()) return output.status().with_context(detail::printable_path(path));
    outputs.push_back(*std::move(output));
  }
  return detail::write_safetensors_file(path, outputs, {});
}

}  // namespace latentkv
