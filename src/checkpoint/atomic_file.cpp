#include "checkpoint/atomic_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "checkpoint/text.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_write(const fs::path& path, const std::string& cause) {
  fail("cannot write ", quote(path.string()), ": ", cause);
}

[[noreturn]] void cannot_write(const fs::path& path) {
  cannot_write(path, std::generic_category().message(errno));
}

fs::path temporary_beside(const fs::path& destination) {
  constexpr std::size_t longest_stem = 200;  // leaves room for the suffix in a name of 255 bytes
  const std::string stem = destination.filename().string().substr(0, longest_stem);
  return destination.parent_path() / (stem + ".partial-" + std::to_string(std::random_device()()));
}

bool is_mount_point(const fs::path& folder) {
  struct stat inner = {};
  struct stat outer = {};
  return stat(folder.c_str(), &inner) == 0 && stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

}  // namespace

AtomicFile::AtomicFile(fs::path destination)
    : destination_(std::move(destination)), temporary_(temporary_beside(destination_)) {
  struct stat old = {};
  const bool replaces = stat(destination_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) cannot_write(destination_, "it is not a regular file");
  const mode_t mode = replaces ? old.st_mode & 0777 : 0666;
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) cannot_write(destination_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) { write_at(end_, bytes); }

void AtomicFile::write_at(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) cannot_write(destination_);
    bytes = bytes.subspan(written);
    offset += written;
  }
  end_ = std::max(end_, offset);
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0 ||
      rename(temporary_.c_str(), destination_.c_str()) != 0) {
    cannot_write(destination_);
  }
  temporary_.clear();
}

void write_file(const fs::path& destination, std::string_view text) {
  AtomicFile file(destination);
  file.write(text);
  file.commit();
}

void check_distinct(const fs::path& input, const fs::path& destination) {
  std::error_code ignored;
  if (fs::equivalent(input, destination, ignored)) {
    cannot_write(destination, "it would replace the checkpoint that is being read");
  }
}

AtomicFolder::AtomicFolder(const fs::path& destination) {
  std::error_code error;
  destination_ = fs::weakly_canonical(fs::absolute(destination, error), error);
  if (error) cannot_write(destination, error.message());
  if (!destination_.has_filename()) destination_ = destination_.parent_path();
  if (fs::exists(destination_, error) &&
      !(fs::is_directory(destination_, error) && fs::is_empty(destination_, error))) {
    cannot_write(destination, "it exists, and is not an empty folder");
  }
  if (is_mount_point(destination_)) {
    cannot_write(destination, "it is a mount point, which cannot be replaced: name a folder in it");
  }
  temporary_ = temporary_beside(destination_);
  if (!fs::create_directories(temporary_, error)) cannot_write(destination, error.message());
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  if (!temporary_.empty()) fs::remove_all(temporary_, ignored);
}

void AtomicFolder::commit() {
  if (rename(temporary_.c_str(), destination_.c_str()) != 0) cannot_write(destination_);
  temporary_.clear();
}

}  // namespace tilefold::detail
