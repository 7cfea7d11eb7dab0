#include "latentkv/io/sequence_file.hpp"

#include <charconv>
#include <string_view>

#include "file.hpp"
#include "safetensors.hpp"

namespace latentkv {
namespace {

using detail::concat;
using detail::invalid;
using detail::printable;
using Metadata = detail::NameMap<std::string>;

constexpr std::string_view kFormat = "latentkv.sequence";
constexpr int kVersion = 1;

struct Contents {
  std::vector<detail::OutputTensor> tensors;
  Metadata metadata;
};

std::string description_key(std::string_view array) {
  return concat("rows.", array);
}

/// Points into `saved`.
Result<Contents> contents_of(const SavedSequence& saved) {
  Contents contents{.metadata = {{"format", std::string(kFormat)},
                                 {"version", concat(kVersion)},
                                 {"length", concat(saved.length)},
                                 {"min_length", concat(saved.min_length)}}};
  for (const SavedRows& rows : saved.arrays) {
    if (rows.row_bytes < 1 || std::ssize(rows.bytes) % rows.row_bytes != 0) {
      return invalid("array ", printable(rows.name), " has ", rows.bytes.size(),
                     " bytes, expected whole rows of ", rows.row_bytes);
    }
    contents.metadata[description_key(rows.name)] = rows.description;
    contents.tensors.push_back(
        {rows.name,
         "U8",
         {std::ssize(rows.bytes) / rows.row_bytes, rows.row_bytes},
         {reinterpret_cast<const char*>(rows.bytes.data()), rows.bytes.size()}});
  }
  return contents;
}

Result<std::string> text_of(const Metadata& metadata, std::string_view key) {
  const auto found = metadata.find(key);
  if (found == metadata.end())
    return invalid("the metadata has no ", printable(key), "; is this a saved sequence?");
  // A description is quoted in messages.
  return printable(found->second, found->second.size());
}

Result<int> number_of(const Metadata& metadata, std::string_view key) {
  LATENTKV_ASSIGN(const std::string text, text_of(metadata, key));
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size()) return number;
  return invalid(key, " is '", printable(text), "', expected a whole number");
}

Status check_format(const Metadata& metadata) {
  LATENTKV_ASSIGN(const std::string format, text_of(metadata, "format"));
  if (format != kFormat) return invalid("format is '", printable(format), "', expected ", kFormat);
  LATENTKV_ASSIGN(const int version, number_of(metadata, "version"));
  if (version == kVersion) return {};
  return detail::unsupported("version is ", version, ", but this release reads only ", kVersion);
}

Result<SavedRows> read_rows(const detail::TensorFile& file, const std::string& name,
                            const detail::TensorEntry& entry) {
  if (entry.dtype != "U8" || entry.shape.size() != 2) return invalid("it is not a matrix of U8");
  LATENTKV_ASSIGN(std::string description, text_of(file.metadata, description_key(name)));
  LATENTKV_ASSIGN(const std::string_view stored, detail::tensor_bytes(file, entry));
  const std::span bytes = std::as_bytes(std::span(stored));
  return SavedRows{name, std::move(description), entry.shape[1], {bytes.begin(), bytes.end()}};
}

}  // namespace

Status write_sequence(const std::string& path, const SavedSequence& saved) {
  LATENTKV_ASSIGN(const Contents contents, contents_of(saved));
  return detail::write_safetensors_file(path, contents.tensors, contents.metadata);
}

Result<SavedSequence> read_sequence(const std::string& path) {
  const Result<detail::FileBytes> file = detail::map_file(path);
  if (!file.ok()) return file.status().with_context(detail::printable_path(path));
  Result<SavedSequence> saved = decode_sequence(std::as_bytes(std::span(file->bytes)));
  if (!saved.ok()) return saved.status().with_context(detail::printable_path(path));
  return saved;
}

Result<std::vector<std::byte>> encode_sequence(const SavedSequence& saved) {
  LATENTKV_ASSIGN(const Contents contents, contents_of(saved));
  LATENTKV_ASSIGN(const std::string header,
                  detail::safetensors_header(contents.tensors, contents.metadata));
  const std::span header_bytes = std::as_bytes(std::span(header));
  std::vector<std::byte> bytes(header_bytes.begin(), header_bytes.end());
  for (const SavedRows& rows : saved.arrays) {
    bytes.insert(bytes.end(), rows.bytes.begin(), rows.bytes.end());
  }
  return bytes;
}

Result<SavedSequence> decode_sequence(std::span<const std::byte> bytes) {
  LATENTKV_ASSIGN(
      const detail::TensorFile file,
      detail::parse_safetensors({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  LATENTKV_TRY(check_format(file.metadata));
  SavedSequence saved;
  LATENTKV_ASSIGN(saved.length, number_of(file.metadata, "length"));
  LATENTKV_ASSIGN(saved.min_length, number_of(file.metadata, "min_length"));
  for (const auto& [name, entry] : file.tensors) {
    Result<SavedRows> rows = read_rows(file, name, entry);
    if (!rows.ok()) return rows.status().with_context("tensor " + printable(name));
    saved.arrays.push_back(*std::move(rows));
  }
  return saved;
}

}  // namespace latentkv
