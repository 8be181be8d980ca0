#include "checkpoint/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace tilefold::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_read(const fs::path& path) {
  const int cause = errno;
  std::error_code ignored;
  if (cause == ENOENT && fs::is_symlink(path, ignored)) {
    fail(quote(path.string()), " is a symbolic link to a file that does not exist");
  }
  fail("cannot read ", quote(path.string()), ": ", std::generic_category().message(cause));
}

Bytes map(const fs::path& path) {
  struct Descriptor {
    int number;
    ~Descriptor() {
      if (number >= 0) close(number);
    }
  };
  // O_NONBLOCK, or opening a pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status = {};
  if (file.number < 0 || fstat(file.number, &status) != 0) cannot_read(path);
  if (!S_ISREG(status.st_mode)) fail(quote(path.string()), " is not a regular file");
  if (status.st_size == 0) fail(quote(path.string()), " is empty: its download may be incomplete");
  const auto size = static_cast<std::size_t>(status.st_size);
  const void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (start == MAP_FAILED) cannot_read(path);
  return {static_cast<const std::byte*>(start), size};
}

}  // namespace

MappedFile::Mapping::~Mapping() { munmap(const_cast<std::byte*>(bytes.data()), bytes.size()); }

MappedFile::MappedFile(fs::path path) : path_(std::move(path)), mapping_{map(path_)} {
  const std::string_view text = as_text(bytes());
  if (text.starts_with("version https://git-lfs")) {
    fail(quote(path_.string()), " is a Git LFS pointer, not the file itself: run 'git lfs pull'");
  }
  if (text.starts_with("<!DOCTYPE") || text.starts_with("<!doctype") || text.starts_with("<html")) {
    fail(quote(path_.string()), " is a web page, not the file itself: download it again");
  }
}

void MappedFile::release(Bytes part) const {
  // One fault may map this much around its address.
  constexpr std::size_t reach = std::size_t{2} << 20;
  if (part.empty()) return;
  const auto offset = static_cast<std::size_t>(part.data() - bytes().data());
  const std::size_t begin = offset / reach * reach;
  const std::size_t end = std::min((offset + part.size()) / reach * reach + reach, bytes().size());
  madvise(const_cast<std::byte*>(bytes().data()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace tilefold::detail
