#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "checkpoint/text.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {

using Bytes = std::span<const std::byte>;

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// A regular file, mapped read-only. Symbolic links are followed.
class MappedFile {
 public:
  /// Refuses what a download leaves in place of a file: a Git LFS pointer, a web page, nothing.
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  Bytes bytes() const { return mapping_.bytes; }

  /// Takes the pages around `part` out of the process's memory. They stay readable.
  void release(Bytes part) const;

  /// Returns `parser(bytes())`, and puts the file's name before the message of an Error.
  template <typename Parser>
  auto parse(const Parser& parser) const {
    try {
      return parser(bytes());
    } catch (const Error& error) {
      fail(quote(path_.string()), ": ", error.what());
    }
  }

 private:
  struct Mapping {
    Bytes bytes;
    ~Mapping();
  };

  std::filesystem::path path_;
  Mapping mapping_;
};

}  // namespace tilefold::detail
