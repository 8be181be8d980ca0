#include "checkpoint/gguf.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/limits.hpp"

namespace tilefold::detail {
namespace {

struct TensorType {
  std::uint32_t code;
  std::string_view name;
  std::int64_t block_values;
  std::int64_t block_bytes;
};

// Types that cannot run are here too, so that a refusal names them and truncation is noticed.
constexpr TensorType tensor_types[] = {
    {0, "F32", 1, 4},         {1, "F16", 1, 2},         {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},      {6, "Q5_0", 32, 22},      {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},      {9, "Q8_1", 32, 36},      {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},   {12, "Q4_K", 256, 144},   {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},   {15, "Q8_K", 256, 292},   {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},  {18, "IQ3_XXS", 256, 98}, {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},   {21, "IQ3_S", 256, 110},  {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136}, {24, "I8", 1, 1},         {25, "I16", 1, 2},
    {26, "I32", 1, 4},        {27, "I64", 1, 8},        {28, "F64", 1, 8},
    {29, "IQ1_M", 256, 56},   {30, "BF16", 1, 2},       {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},   {39, "MXFP4", 32, 17},    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},    {42, "Q2_0", 64, 18},     {43, "F8_E4M3", 1, 1}};

// NOLINTNEXTLINE(performance-enum-size): its size in the file
enum class ValueType : std::uint32_t {
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  float32,
  boolean,
  string,
  array,
  uint64,
  int64,
  float64,
};

/// Reads the header from its start. Every read takes at least a byte, so the limit on the header's
/// size also bounds the time.
class Cursor {
 public:
  explicit Cursor(Bytes file) : file_(file) {}

  std::size_t position() const { return position_; }

  template <typename T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view read_string() { return as_text(take(read<std::uint64_t>())); }

  std::string read_name(std::string_view of, std::int64_t limit) {
    const std::string_view name = read_string();
    if (std::ssize(name) > limit)
      fail(of, " has ", name.size(), " bytes, and the limit is ", limit);
    return std::string(name);
  }

  double read_number(ValueType type) {
    switch (type) {
      case ValueType::boolean:
      case ValueType::uint8:
        return read<std::uint8_t>();
      case ValueType::int8:
        return read<std::int8_t>();
      case ValueType::uint16:
        return read<std::uint16_t>();
      case ValueType::int16:
        return read<std::int16_t>();
      case ValueType::uint32:
        return read<std::uint32_t>();
      case ValueType::int32:
        return read<std::int32_t>();
      case ValueType::uint64:
        return static_cast<double>(read<std::uint64_t>());
      case ValueType::int64:
        return static_cast<double>(read<std::int64_t>());
      case ValueType::float32:
        return read<float>();
      case ValueType::float64:
        return read<double>();
      default:
        fail("the GGUF metadata has a value of the unknown type ", static_cast<unsigned>(type));
    }
  }

  /// Returns its numbers, unless there are too many.
  std::vector<double> read_array(std::int64_t depth) {
    constexpr std::uint64_t most_kept = 1024;
    if (depth > limits::nesting) {
      fail("GGUF arrays are nested deeper than the limit of ", limits::nesting);
    }
    const auto type = read<ValueType>();
    const std::uint64_t count = read_count("array elements", limits::header_bytes);
    std::vector<double> numbers;
    for (std::uint64_t i = 0; i < count; ++i) {
      if (type == ValueType::string) {
        read_string();
      } else if (type == ValueType::array) {
        read_array(depth + 1);
      } else {
        const double number = read_number(type);
        if (count <= most_kept) numbers.push_back(number);
      }
    }
    return numbers;
  }

  template <typename T = std::uint64_t>
  T read_count(std::string_view of, std::uint64_t limit) {
    const T count = read<T>();
    if (count > limit) fail("the header declares ", count, ' ', of, ", and the limit is ", limit);
    return count;
  }

 private:
  Bytes take(std::uint64_t size) {
    if (size > limits::header_bytes - position_) {
      fail("the GGUF header is over the limit of ", limits::header_bytes, " bytes");
    }
    if (position_ + size > file_.size()) fail_truncated(file_.size(), position_ + size);
    position_ += size;
    return file_.subspan(position_ - size, size);
  }

  Bytes file_;
  std::size_t position_ = 0;
};

void check_version(std::uint32_t version) {
  if (version == 2 || version == 3) return;
  if (version == 2U << 24 || version == 3U << 24) fail("big-endian GGUF is not supported");
  fail("GGUF version ", version, " is not supported, only 2 and 3");
}

GgufMetadata read_metadata(Cursor& cursor, std::uint64_t count) {
  GgufMetadata metadata;
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::string key = cursor.read_name("a metadata key", limits::gguf_key_bytes);
    const auto [entry, is_new] = metadata.try_emplace(key);
    if (!is_new) fail("the GGUF metadata has the key ", quote(key), " twice");
    const auto type = cursor.read<ValueType>();
    if (type == ValueType::string) {
      entry->second = std::string(cursor.read_string());
    } else if (type != ValueType::array) {
      entry->second = cursor.read_number(type);
    } else if (std::vector<double> numbers = cursor.read_array(1); !numbers.empty()) {
      entry->second = std::move(numbers);
    }
  }
  return metadata;
}

std::uint64_t alignment_of(const GgufMetadata& metadata) {
  if (!metadata.contains("general.alignment")) return 32;
  // The specification asks for a multiple of 8 and ggml for a power of two, so both exist.
  const auto* stated = find_value<double>(metadata, "general.alignment");
  if (stated == nullptr || !(*stated >= 1 && *stated <= 0x1p30) || *stated != std::floor(*stated)) {
    fail("general.alignment must be a whole number from 1 to 2^30");
  }
  return static_cast<std::uint64_t>(*stated);
}

struct GgufEntry {
  StoredTensor tensor;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

GgufEntry read_entry(Cursor& cursor) {
  GgufEntry entry;
  StoredTensor& tensor = entry.tensor;
  tensor.name = cursor.read_name("a tensor's name", limits::name_bytes);
  tensor.shape.resize(cursor.read_count<std::uint32_t>("dimensions", limits::rank));
  for (std::int64_t& size : tensor.shape) size = cursor.read<std::int64_t>();
  const std::int64_t columns = tensor.shape.empty() ? 1 : tensor.shape.front();
  std::ranges::reverse(tensor.shape);
  const std::int64_t elements = tensor.elements();
  const auto code = cursor.read<std::uint32_t>();
  entry.offset = cursor.read_count("bytes before a tensor", limits::elements);

  const auto* type = std::ranges::find(tensor_types, code, &TensorType::code);
  if (type == std::end(tensor_types)) {
    tensor.dtype = "type " + std::to_string(code);
    return entry;
  }
  tensor.dtype = type->name;
  if (columns % type->block_values != 0) {
    fail("the header is inconsistent: the rows of ", tensor.label(), " are not whole blocks of ",
         type->block_values);
  }
  entry.size = elements / type->block_values * type->block_bytes;
  return entry;
}

/// Sorts the entries, and returns the size of the data that they span.
std::uint64_t check_offsets(std::vector<GgufEntry>& entries, std::uint64_t alignment) {
  std::ranges::sort(entries, {}, [](const GgufEntry& e) { return std::pair(e.offset, e.size); });
  std::uint64_t end = 0;
  for (const GgufEntry& entry : entries) {
    if (entry.offset < end || entry.offset % alignment != 0) {
      fail("the header is inconsistent: ", quote(entry.tensor.name),
           entry.offset < end ? " overlaps another tensor" : " is not aligned as the file says");
    }
    end = entry.offset + entry.size;
  }
  return end;
}

}  // namespace

bool is_gguf(Bytes file) { return as_text(file).starts_with("GGUF"); }

Gguf parse_gguf(Bytes file) {
  if (!is_gguf(file)) fail("this is not a GGUF file");
  Cursor cursor(file);
  cursor.read<std::uint32_t>();
  check_version(cursor.read<std::uint32_t>());
  const std::uint64_t tensor_count = cursor.read_count("tensors", limits::tensors);
  const std::uint64_t key_count = cursor.read_count("metadata keys", limits::gguf_keys);
  Gguf gguf{read_metadata(cursor, key_count), {}};
  std::vector<GgufEntry> entries;
  while (entries.size() < tensor_count) entries.push_back(read_entry(cursor));

  const std::uint64_t alignment = alignment_of(gguf.metadata);
  const std::uint64_t start = (cursor.position() + alignment - 1) / alignment * alignment;
  const std::uint64_t size = start + check_offsets(entries, alignment);
  if (!entries.empty() && size > file.size()) fail_truncated(file.size(), size);
  for (GgufEntry& entry : entries) {
    entry.tensor.bytes = file.subspan(start + entry.offset, entry.size);
    gguf.tensors.push_back(std::move(entry.tensor));
  }
  return gguf;
}

}  // namespace tilefold::detail
