#include "checkpoint/atomic_file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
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

/// Static memory, which a signal handler may read at any moment.
struct Partial {
  std::atomic<bool> taken;
  std::atomic<bool> ready;
  std::array<char, PATH_MAX> path;
  /// How many of the folders above it were made for it.
  int parents;
};
std::array<Partial, 8> partials;

/// Returns -1 if the list is full, which no command brings about.
int list_partial(const fs::path& path, int parents = 0) {
  for (int place = 0; place < std::ssize(partials); ++place) {
    Partial& partial = partials.at(place);
    if (partial.taken.exchange(true)) continue;
    partial.path.at(path.native().copy(partial.path.data(), PATH_MAX - 1)) = 0;
    partial.parents = parents;
    partial.ready = true;
    return place;
  }
  return -1;
}

void unlist_partial(int place) {
  if (place < 0) return;
  partials.at(place).ready = false;
  partials.at(place).taken = false;
}

/// With system calls alone, which are safe in a signal handler.
void remove_flat_folder(const char* path) {
  const int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (folder < 0) return;
  alignas(dirent64) std::array<char, 4096> entries{};
  const auto fill = [&] { return syscall(SYS_getdents64, folder, entries.data(), entries.size()); };
  for (ssize_t size = fill(); size > 0; size = fill()) {
    for (ssize_t at = 0; at < size;) {
      const char* entry = entries.data() + at;
      unsigned short length = 0;
      std::memcpy(&length, entry + offsetof(dirent64, d_reclen), sizeof length);
      unlinkat(folder, entry + offsetof(dirent64, d_name), 0);
      at += length;
    }
  }
  close(folder);
  rmdir(path);
}

/// Removes that many of the folders above `path`, as far as they are empty. Also safe in a handler.
void remove_parents(const char* path, int count) {
  std::array<char, PATH_MAX> parent{};
  std::strncpy(parent.data(), path, parent.size() - 1);
  for (char* slash = nullptr; count > 0 && (slash = std::strrchr(parent.data(), '/')) != nullptr;
       --count) {
    *slash = 0;
    rmdir(parent.data());
  }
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
  listed_ = list_partial(temporary_);
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) {
    unlist_partial(listed_);
    cannot_write(destination_);
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
  unlist_partial(listed_);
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

void check_distinct(const fs::path& input, const fs::path& destination, std::string_view what) {
  std::error_code ignored;
  if (fs::equivalent(input, destination, ignored)) {
    cannot_write(destination, "it would replace " + std::string(what) + " that is being read");
  }
}

void remove_partial_files() {
  for (const Partial& partial : partials) {
    if (!partial.ready) continue;
    if (unlink(partial.path.data()) != 0) remove_flat_folder(partial.path.data());
    remove_parents(partial.path.data(), partial.parents);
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
  for (fs::path above = destination_.parent_path();
       above.has_filename() && !fs::exists(above, error); above = above.parent_path()) {
    ++parents_;
  }
  listed_ = list_partial(temporary_, parents_);
  if (!fs::create_directories(temporary_, error)) {
    remove_parents(temporary_.c_str(), parents_);
    unlist_partial(listed_);
    cannot_write(destination, error.message());
  }
}

AtomicFolder::~AtomicFolder() {
  // These take no memory, whose lack may be the reason for the failure.
  if (!temporary_.empty()) {
    remove_flat_folder(temporary_.c_str());
    remove_parents(temporary_.c_str(), parents_);
  }
  unlist_partial(listed_);
}

void AtomicFolder::commit() {
  if (rename(temporary_.c_str(), destination_.c_str()) != 0) cannot_write(destination_);
  temporary_.clear();
}

}  // namespace tilefold::detail
