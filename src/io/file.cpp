#include "file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

namespace latentkv::detail {
namespace {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

/// Converts errno to a Status.
Status system_error(std::string_view action) {
  const int error = errno;
  StatusCode code = StatusCode::io_error;
  if (error == ENOENT || error == ENOTDIR) code = StatusCode::not_found;
  if (error == ENOMEM) code = StatusCode::out_of_memory;
  return {code, concat("cannot ", action, ": ", std::generic_category().message(error))};
}

Status open_error(const std::string& path) {
  Status error = system_error("open");
  if (error.code() != StatusCode::not_found || !has_entry(path)) return error;
  return {StatusCode::not_found, "cannot open: it is a symbolic link to a file that is missing"};
}

Result<FileBytes> read_stream(const std::string& path, std::size_t limit) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.is_open()) return open_error(path);
  auto text = std::make_shared<std::string>();
  std::array<char, 4096> block{};
  while (text->size() <= limit) {
    const ssize_t count = ::read(file.number(), block.data(), block.size());
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return system_error("read");
    if (count > 0) text->append(block.data(), static_cast<std::size_t>(count));
  }
  return FileBytes{*text, text};
}

Status write_buffers(const Descriptor& file, std::span<const std::string_view> buffers) {
  for (std::string_view buffer : buffers) {
    while (!buffer.empty()) {
      const ssize_t count = ::write(file.number(), buffer.data(), buffer.size());
      if (count < 0 && errno != EINTR) return system_error("write");
      if (count > 0) buffer.remove_prefix(static_cast<std::size_t>(count));
    }
  }
  return {};
}

bool exists_but_is_not_regular(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  return std::filesystem::exists(status) && !std::filesystem::is_regular_file(status);
}

}  // namespace

Result<FileBytes> map_file(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.is_open()) return open_error(path);
  struct stat info {};
  if (::fstat(file.number(), &info) != 0) return system_error("read");
  if (!S_ISREG(info.st_mode)) return Status(StatusCode::io_error, "this is not a regular file");
  const auto size = static_cast<std::size_t>(info.st_size);
  if (size == 0) return FileBytes{};

  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) return system_error("map");  // NOLINT(performance-no-int-to-ptr)
  const std::shared_ptr<void> owner(start, [size](void* mapping) { ::munmap(mapping, size); });
  return FileBytes{{static_cast<const char*>(start), size}, owner};
}

std::optional<FileIdentity> identify_file(const std::string& path) {
  struct stat info {};
  if (::stat(path.c_str(), &info) != 0) return std::nullopt;
  return FileIdentity(info.st_dev, info.st_ino);
}

Result<FileBytes> map_or_read_file(const std::string& path, std::size_t stream_limit) {
  return exists_but_is_not_regular(path) ? read_stream(path, stream_limit) : map_file(path);
}

Status write_file_atomically(const std::string& path, std::span<const std::string_view> buffers) {
  if (exists_but_is_not_regular(path)) {
    // A device or a pipe is written to: a rename would replace it.
    const Descriptor stream(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    return stream.is_open() ? write_buffers(stream, buffers) : system_error("write");
  }
  static std::atomic<unsigned> next_serial{0};
  const std::string temporary = concat(path, ".", ::getpid(), ".", next_serial++, ".tmp");
  constexpr mode_t kReadWriteForAll = 0666;
  const Descriptor file(
      ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kReadWriteForAll));
  if (!file.is_open()) return system_error("write");

  Status status = write_buffers(file, buffers);
  if (status.ok() && ::fsync(file.number()) != 0) status = system_error("write");
  if (status.ok() && std::rename(temporary.c_str(), path.c_str()) != 0) {
    status = system_error("write");
  }
  if (!status.ok()) ::unlink(temporary.c_str());
  return status;
}

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool has_entry(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace latentkv::detail
