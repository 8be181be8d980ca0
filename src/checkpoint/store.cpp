#include "checkpoint/store.hpp"

#include "checkpoint/declarations.hpp"
#include "checkpoint/limits.hpp"

namespace tilefold::detail {
namespace {

namespace fs = std::filesystem;

std::vector<StoredTensor> read_gguf(Bytes bytes, std::size_t file_count, Store& store,
                                    Declarations& declarations) {
  Gguf gguf = parse_gguf(bytes);
  const auto* parts = find_value<double>(gguf.metadata, "split.count");
  if (parts != nullptr && *parts > static_cast<double>(file_count)) {
    fail("this is one shard of ", *parts, ", and the others are missing: they are found by names ",
         "such as 'model-00001-of-00002.gguf'");
  }
  if (store.files.size() == 1) {
    store.config = config_from_gguf(gguf.metadata);
    store.config.source = store.files.back().path();
  }
  declarations.add_metadata(gguf.metadata, store.config.model_type, store.files.back().path());
  return std::move(gguf.tensors);
}

void read_config(std::string_view text, const fs::path& source, Store& store,
                 Declarations& declarations) {
  store.config = parse_config(text);
  store.config.source = source;
  store.config_text = text;
  declarations.add_config(text, source);
}

std::vector<StoredTensor> read_safetensors(Bytes bytes, Store& store, Declarations& declarations) {
  Safetensors contents = parse_safetensors(bytes);
  const fs::path& path = store.files.back().path();
  if (!contents.config.empty()) read_config(contents.config, path, store, declarations);
  declarations.add_metadata(contents, path);
  return std::move(contents.tensors);
}

void add_file(const fs::path& path, const Location& location, Store& store,
              Declarations& declarations) {
  const MappedFile& file = store.files.emplace_back(path);
  if (store.files.size() == 1) store.gguf = is_gguf(file.bytes());
  std::vector<StoredTensor> tensors = file.parse([&](Bytes bytes) {
    return store.gguf ? read_gguf(bytes, location.files.size(), store, declarations)
                      : read_safetensors(bytes, store, declarations);
  });
  // So that an index cannot have one file parsed again under thousands of names.
  if (tensors.empty() && !location.index.empty()) {
    fail("the index is inconsistent: its shard ", quote(path.string()), " holds no tensor");
  }
  for (StoredTensor& tensor : tensors) {
    tensor.file = &file;
    store.add(std::move(tensor));
  }
  file.release(file.bytes());
}

void read_settings(Store& store, Declarations& declarations) {
  const fs::path config = store.folder / "config.json";
  if (is_present(config)) {
    MappedFile(config).parse(
        [&](Bytes bytes) { read_config(as_text(bytes), config, store, declarations); });
  }
  for (const fs::path& path : declaration_files(store.folder)) {
    MappedFile(path).parse([&](Bytes bytes) { declarations.add_side_file(as_text(bytes), path); });
  }
}

}  // namespace

void Store::add(StoredTensor tensor) {
  if (std::ssize(tensors) >= limits::tensors) {
    fail("the checkpoint has more tensors than the limit of ", limits::tensors);
  }
  if (const StoredTensor* other = find(tensor.name)) {
    const auto place = [](const MappedFile* file) {
      return file == nullptr ? "memory" : quote(file->path().string());
    };
    fail("the tensor ", quote(tensor.name), " occurs twice, in ", place(other->file), " and in ",
         place(tensor.file));
  }
  std::string name = tensor.name;
  tensors.emplace(std::move(name), std::move(tensor));
}

const StoredTensor* Store::find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

const StoredTensor* Store::find(const std::string& stem,
                                std::span<const std::string_view> suffixes) const {
  for (const std::string_view suffix : suffixes) {
    if (const StoredTensor* tensor = find(stem + std::string(suffix))) return tensor;
  }
  return nullptr;
}

Store::Range Store::under(std::string_view prefix) const {
  auto end = tensors.lower_bound(prefix);
  const auto begin = end;
  while (end != tensors.end() && end->first.starts_with(prefix)) ++end;
  return {begin, end};
}

Store open_store(const Location& location, const std::map<std::string, std::string>& settings) {
  Store store;
  Declarations declarations;
  store.folder = location.folder;
  for (const fs::path& file : location.files) add_file(file, location, store, declarations);
  for (const auto& [name, shard] : location.index) {
    if (store.find(name) == nullptr) {
      fail("the index is inconsistent: it puts ", quote(name), " in ", quote(shard),
           ", which does not hold it");
    }
  }
  // A file that holds its own settings has nothing to do with the files beside it.
  if (!store.gguf && store.config_text.empty()) read_settings(store, declarations);
  store.config.supply(settings);
  declarations.settle(store.config);
  return store;
}

}  // namespace tilefold::detail
