// Files are written under a temporary name beside their destination, and renamed when they are
// complete and on disk. Whatever goes wrong, the destination is the old file or the new one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace tilefold::detail {

/// A symbolic link at the destination is replaced, never written through: in a Hugging Face cache
/// its target belongs to other snapshots too. A device or a pipe is refused.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path destination);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  /// Removes the temporary file unless it was committed.
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void write_at(std::int64_t offset, std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  /// Its place in the list of `remove_partial_files`, or -1.
  int listed_ = -1;
  std::int64_t end_ = 0;
};

void write_file(const std::filesystem::path& destination, std::string_view text);

/// Throws if writing `destination` would replace `input`, which is `what`.
void check_distinct(const std::filesystem::path& input, const std::filesystem::path& destination,
                    std::string_view what = "a file");

/// Removes what is not yet committed of every AtomicFile and AtomicFolder, for a process that is
/// about to end. A signal handler may call it.
void remove_partial_files();

/// Like AtomicFile, for a flat folder of files, whose destination must be absent or empty. The
/// folders above it are made if need be, and removed again unless it is committed.
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& destination);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  /// Where to put the files until `commit`.
  const std::filesystem::path& path() const { return temporary_; }
  void commit();

 private:
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  /// How many of the folders above it were made for it.
  int parents_ = 0;
  int listed_ = -1;
};

}  // namespace tilefold::detail
