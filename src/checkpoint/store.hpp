// All the tensors of a checkpoint by name, whatever files they are in, and the model's settings.
#pragma once

#include <list>
#include <map>

#include "checkpoint/config.hpp"
#include "checkpoint/locate.hpp"
#include "checkpoint/stored_tensor.hpp"

namespace tilefold::detail {

struct Store {
  using Tensors = std::map<std::string, StoredTensor, std::less<>>;
  struct Range {
    Tensors::const_iterator first;
    Tensors::const_iterator last;
    auto begin() const { return first; }
    auto end() const { return last; }
  };

  std::filesystem::path folder;
  bool gguf = false;
  Config config;
  /// What `config` was parsed from. Empty for GGUF, and if there is no config.json.
  std::string config_text;
  std::list<MappedFile> files;
  Tensors tensors;

  void add(StoredTensor tensor);
  /// Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  /// The first that exists of `stem` with each of the suffixes.
  const StoredTensor* find(const std::string& stem,
                           std::span<const std::string_view> suffixes) const;
  /// Those whose names start with `prefix`.
  Range under(std::string_view prefix) const;
};

/// `settings` replace the checkpoint's own.
Store open_store(const Location& location, const std::map<std::string, std::string>& settings = {});

}  // namespace tilefold::detail
