// safetensors: the length of a header in 8 bytes, the header as JSON, and then the tensors' bytes
// with no gaps and no promise of alignment.
#pragma once

#include <map>

#include "checkpoint/atomic_file.hpp"
#include "checkpoint/stored_tensor.hpp"

namespace tilefold::detail {

/// The format has no signature, so this only sees whether JSON could follow the length.
bool is_safetensors(Bytes file);

struct Safetensors {
  /// In the order of their data, which they point to.
  std::vector<StoredTensor> tensors;
  /// The text of a config.json, which SafetensorsWriter can keep in the metadata. Usually empty.
  std::string config;
  /// The rest of the metadata.
  std::map<std::string, std::string> metadata;
};

Safetensors parse_safetensors(Bytes file);

/// From the name of each tensor to that of its shard, which stays inside the index's folder.
using ShardIndex = std::map<std::string, std::string>;
ShardIndex parse_shard_index(Bytes file);
std::string shard_index_text(const ShardIndex& index, std::int64_t total_bytes);

struct TensorSpec {
  std::string name;
  std::string dtype;
  Dimensions shape;

  std::int64_t size_bytes() const;
};

/// Writes a file whose tensors are declared first and then arrive in pieces. Each is aligned to
/// its type. The destination changes only at `commit`.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::vector<TensorSpec> tensors,
                    std::string_view config = {});

  /// Adds the next bytes of one tensor. Tensors may take turns.
  void append(const std::string& name, Bytes bytes);
  void commit();

 private:
  struct Unwritten {
    std::int64_t offset;
    std::int64_t size;
  };

  AtomicFile file_;
  std::int64_t data_start_ = 0;
  std::map<std::string, Unwritten> unwritten_;
};

}  // namespace tilefold::detail
