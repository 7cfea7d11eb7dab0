// Scratch files, and inputs that several of the readers' tests share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "io/config_document.hpp"
#include "io/file.hpp"
#include "support/testing.hpp"

namespace latentkv::testing {

using detail::concat;

/// A temporary folder with a space and an accent in its name. The destructor removes it
/// recursively.
class ScratchFolder {
 public:
  ScratchFolder() : path_(std::filesystem::temp_directory_path() / "latentkv modèle XXXXXX") {
    REQUIRE(::mkdtemp(path_.data()) != nullptr);
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::string& path() const { return path_; }
  std::string path(std::string_view name) const { return std::filesystem::path(path_) / name; }

  /// Returns the file's path.
  std::string write(std::string_view name, std::string_view bytes) const {
    std::filesystem::create_directories(std::filesystem::path(path(name)).parent_path());
    must(detail::write_file_atomically(path(name), {&bytes, 1}));
    return path(name);
  }

 private:
  std::string path_;
};

inline std::string read_file(const std::string& path) {
  return std::string(must(detail::map_file(path)).bytes);
}

inline std::string fixture(std::string_view name) {
  return std::filesystem::path(LATENTKV_FIXTURES) / name;
}

inline ConfigKeys parse_json(std::string_view text) {
  return must(detail::ConfigDocument::parse(text)).root();
}

template <class Integer>
std::string little_endian(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string safetensors_bytes(std::string_view header, std::string_view data = "") {
  return concat(little_endian<std::uint64_t>(header.size()), header, data);
}

inline bool is_close(double value, double expected, double tolerance = 1e-9) {
  return std::abs(value - expected) <= tolerance * std::abs(expected);
}

inline constexpr std::string_view kLfsPointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1686\n";

/// A config with DeepSeek's widths, 96 heads and no model type, then `more` keys.
inline std::string mla_json(std::string_view more = "") {
  return concat(R"({"hidden_size": 7168, "num_attention_heads": 96, "num_hidden_layers": 4,
"q_lora_rank": 1536, "kv_lora_rank": 512, "rope_theta": 10000,
"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128)",
                more.empty() ? "" : ", ", more, "}");
}

}  // namespace latentkv::testing
