// From the path that a user gave to the files of one checkpoint.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace tilefold::detail {

struct Location {
  /// Where config.json is looked for.
  std::filesystem::path folder;
  std::vector<std::filesystem::path> files;
  /// Empty unless the files came from an index.
  ShardIndex index;
  std::filesystem::path index_file = {};
};

Location locate(const std::filesystem::path& path);

/// Throws if writing `destination` would replace a file that opening `checkpoint` reads, or add one
/// that it would read instead or besides.
void check_harmless(const std::filesystem::path& checkpoint,
                    const std::filesystem::path& destination);

/// Whether a file of this name, beside the weights, declares how they are quantized.
bool is_declaration_file(std::string_view name);
std::vector<std::filesystem::path> declaration_files(const std::filesystem::path& folder);

/// The entries of a folder, sorted, without the hidden ones.
std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

/// Whether there is such an entry, even if it is a broken link.
bool is_present(const std::filesystem::path& path);

/// As in "model-00002-of-00003.safetensors".
std::string shard_name(const std::string& stem, std::int64_t number, std::int64_t count,
                       const std::string& extension);

}  // namespace tilefold::detail
