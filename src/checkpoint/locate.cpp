#include "checkpoint/locate.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/limits.hpp"

namespace tilefold::detail {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

constexpr std::size_t shard_digits = 5;

void check_file_count(std::int64_t count, const fs::path& path) {
  if (count > limits::files) {
    fail(quote(path.string()), " has ", count, " shards, and the limit is ", limits::files);
  }
}

/// All the files of the set that "stem-00001-of-00003.ext" is one of, or just `file`.
Paths shard_set(const fs::path& file) {
  constexpr std::string_view pattern = "-#####-of-#####";
  const std::string stem = file.stem().string();
  const auto fits = [](char wanted, char found) {
    return wanted == '#' ? found >= '0' && found <= '9' : found == wanted;
  };
  if (stem.size() < pattern.size()) return {file};
  const std::size_t start = stem.size() - pattern.size();
  if (!std::ranges::equal(pattern, stem.substr(start), fits)) return {file};
  const int number = std::stoi(stem.substr(start + 1, shard_digits));
  const int count = std::stoi(stem.substr(stem.size() - shard_digits));
  check_file_count(count, file);
  const auto sibling = [&](int its_number) {
    return file.parent_path() /
           shard_name(stem.substr(0, start), its_number, count, file.extension().string());
  };
  // Most tools count from 1. gpt-oss counts from 0, and names the last number instead of the count.
  Paths shards;
  if (is_present(sibling(0))) shards.push_back(sibling(0));
  for (int i = 1; i <= count; ++i) shards.push_back(sibling(i));
  return number <= count ? shards : Paths{file};
}

void require_shards(const Paths& shards) {
  std::error_code ignored;
  const auto absent = [&](const fs::path& shard) { return !fs::exists(shard, ignored); };
  const auto first = std::ranges::find_if(shards, absent);
  if (first == shards.end() || (shards.size() == 1 && is_present(*first))) return;
  fail("the shard ", quote(first->string()), " is missing (", std::ranges::count_if(shards, absent),
       " of ", shards.size(), " are): the download may be incomplete");
}

Location from_index(const fs::path& path) {
  Location location{path.parent_path(), {}, MappedFile(path).parse(parse_shard_index), path};
  std::set<std::string> names;
  for (const auto& entry : location.index) names.insert(entry.second);
  check_file_count(std::ssize(names), path);
  for (const std::string& name : names) location.files.push_back(location.folder / name);
  require_shards(location.files);
  return location;
}

Location from_file(const fs::path& path) {
  Paths files = shard_set(path);
  // A safetensors shard is whole in itself, and may hold the very layer that is wanted.
  if (path.extension() == ".safetensors") {
    std::erase_if(files, [](const fs::path& file) { return !is_present(file); });
  }
  require_shards(files);
  return {path.parent_path(), files, {}};
}

Paths ending_in(const Paths& paths, std::string_view ending) {
  Paths found;
  for (const fs::path& path : paths) {
    if (path.string().ends_with(ending)) found.push_back(path);
  }
  return found;
}

[[noreturn]] void fail_ambiguous(const fs::path& one, const fs::path& other) {
  fail("the folder holds several models, such as ", quote(one.string()), " and ",
       quote(other.string()), ": name one of them");
}

/// Files that no index lists, with all the shards that their names promise.
Location from_loose_files(const fs::path& folder, const Paths& files) {
  check_file_count(std::ssize(files), folder);
  std::set<fs::path> all;
  for (const fs::path& file : files) {
    if (all.contains(file)) continue;
    if (!all.empty() && file.extension() == ".gguf") fail_ambiguous(files.front(), file);
    const Paths shards = shard_set(file);
    require_shards(shards);
    all.insert(shards.begin(), shards.end());
  }
  return {folder, {all.begin(), all.end()}, {}};
}

[[noreturn]] void fail_no_weights(const fs::path& folder, const Paths& entries) {
  for (const char* ending : {".incomplete", ".part", ".crdownload"}) {
    for (const fs::path& file : ending_in(entries, ending)) {
      fail(quote(file.string()), " is a download that is still incomplete");
    }
  }
  const bool pickles = !ending_in(entries, ".bin").empty() || !ending_in(entries, ".pth").empty();
  fail(quote(folder.string()), " holds no .safetensors or .gguf file",
       pickles ? "; convert its PyTorch files to safetensors" : "",
       is_present(folder / "snapshots") ? "; name a folder in its snapshots" : "");
}

/// A vision encoder or a draft model that goes with the model beside it.
bool is_gguf_sidecar(const fs::path& file) {
  const std::string name = file.filename().string();
  return name.ends_with(".gguf") && (contains(name, "mmproj") || name.starts_with("mtp-"));
}

/// "owner/model", where there is no folder "owner".
bool looks_like_hub_name(const fs::path& path) {
  return std::ranges::count(path.native(), '/') == 1 && path.is_relative() && path.has_filename() &&
         !is_present(path.parent_path());
}

Location from_folder(const fs::path& folder) {
  // The order of preference is that of transformers.
  if (is_present(folder / "model.safetensors")) return from_file(folder / "model.safetensors");
  const fs::path usual_index = folder / "model.safetensors.index.json";
  if (is_present(usual_index)) return from_index(usual_index);

  const Paths entries = list_folder(folder);
  const Paths indexes = ending_in(entries, ".safetensors.index.json");
  if (indexes.size() > 1) fail_ambiguous(indexes[0], indexes[1]);
  if (!indexes.empty()) return from_index(indexes[0]);
  for (const char* ending : {".safetensors", ".gguf"}) {
    Paths files = ending_in(entries, ending);
    std::erase_if(files, is_gguf_sidecar);
    if (!files.empty()) return from_loose_files(folder, files);
  }
  // A model's folder in the Hugging Face cache, if it holds only one revision.
  std::error_code ignored;
  if (fs::is_directory(folder / "snapshots", ignored)) {
    const Paths revisions = list_folder(folder / "snapshots");
    if (revisions.size() == 1) return from_folder(revisions.front());
  }
  fail_no_weights(folder, entries);
}

}  // namespace

Location locate(const fs::path& path) {
  std::error_code ignored;
  if (!is_present(path)) {
    fail("there is no file or folder ", quote(path.string()),
         looks_like_hub_name(path) ? "; for a model on Hugging Face, name the folder that "
                                     "'hf download' prints"
                                   : "");
  }
  if (fs::is_directory(path, ignored)) return from_folder(path);
  if (path.filename() == "config.json") {
    return from_folder(path.has_parent_path() ? path.parent_path() : ".");
  }
  return path.extension() == ".json" ? from_index(path) : from_file(path);
}

void check_harmless(const fs::path& checkpoint, const fs::path& destination) {
  const Location location = locate(checkpoint);
  const fs::path folder = location.folder.empty() ? "." : location.folder;
  Paths read = location.files;
  read.insert(read.end(), {location.index_file, folder / "config.json"});
  std::ranges::move(declaration_files(folder), std::back_inserter(read));
  for (const fs::path& file : read) check_distinct(file, destination, "the checkpoint");

  std::error_code ignored;
  fs::path place = fs::absolute(destination, ignored).lexically_normal();
  if (!place.has_filename()) place = place.parent_path();
  // In a Hugging Face cache, the folder that is named is not the one that holds the files.
  if (!fs::equivalent(place.parent_path(), folder, ignored) &&
      !fs::equivalent(place.parent_path(), checkpoint, ignored)) {
    return;
  }
  const std::string name = place.filename();
  const bool settings = name == "config.json" || is_declaration_file(name);
  const bool one_file = location.files.size() == 1 && location.files.front() == checkpoint;
  const bool pinned = fs::equivalent(place.parent_path(), folder, ignored) &&
                      (is_present(folder / "model.safetensors") ||
                       is_present(folder / "model.safetensors.index.json"));
  const bool weights = name == "model.safetensors" ||
                       (!pinned && (name.ends_with(".safetensors") || name.ends_with(".gguf") ||
                                    name.ends_with(".safetensors.index.json")));
  if (settings || (weights && !one_file)) {
    fail("cannot write ", quote(destination.string()), ": it would become part of the checkpoint ",
         "that is being read, or hide it; choose another folder");
  }
}

bool is_declaration_file(std::string_view name) {
  return name.ends_with(".json") &&
         (name.starts_with("quant_model_description") || contains(name, "hadamard") ||
          (contains(name, "quant") && contains(name, "config")));
}

Paths declaration_files(const fs::path& folder) {
  Paths files = list_folder(folder.empty() ? "." : folder);
  std::erase_if(files,
                [](const fs::path& it) { return !is_declaration_file(it.filename().native()); });
  return files;
}

Paths list_folder(const fs::path& folder) {
  Paths entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; at != end; at.increment(error)) {
    if (!at->path().filename().string().starts_with('.')) entries.push_back(at->path());
  }
  if (error) fail("cannot read ", quote(folder.string()), ": ", error.message());
  std::ranges::sort(entries);
  return entries;
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

std::string shard_name(const std::string& stem, std::int64_t number, std::int64_t count,
                       const std::string& extension) {
  const auto padded = [](std::int64_t value) {
    const std::string digits = std::to_string(value);
    return std::string(shard_digits - std::min(digits.size(), shard_digits), '0') + digits;
  };
  return stem + '-' + padded(number) + "-of-" + padded(count) + extension;
}

}  // namespace tilefold::detail
