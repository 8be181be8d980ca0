#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "checkpoint/json.hpp"
#include "checkpoint/limits.hpp"

namespace tilefold::detail {
namespace {

constexpr std::size_t length_bytes = 8;
constexpr const char* config_key = "tilefold.config";

/// 0 for a type from a later version of the format: such a tensor can be listed but not used.
std::int64_t element_bits(std::string_view dtype) {
  static const std::map<std::string_view, std::int64_t> bits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
      {"F8_E8M0", 8}, {"U16", 16},    {"I16", 16},    {"F16", 16},        {"BF16", 16},
      {"U32", 32},    {"I32", 32},    {"F32", 32},    {"U64", 64},        {"I64", 64},
      {"F64", 64},    {"C64", 64}};
  const auto found = bits.find(dtype);
  return found == bits.end() ? 0 : found->second;
}

std::string_view header_of(Bytes file) {
  const std::string_view text = as_text(file);
  if (text.size() <= length_bytes) fail_truncated(text.size(), length_bytes + 2);
  if (!is_safetensors(file)) {
    if (text.starts_with("PK\x03\x04") || text.starts_with("\x80\x02")) {
      fail("this is a zip archive or a PyTorch pickle: convert it to safetensors");
    }
    if (text.substr(0, length_bytes).find_first_not_of('\0') == std::string_view::npos) {
      fail("the file starts with zeros, so its download may be incomplete");
    }
    fail("this is neither a safetensors nor a GGUF file");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), length_bytes);
  if (length > limits::header_bytes) {
    fail("a safetensors header of ", length, " bytes is over the limit of ", limits::header_bytes);
  }
  if (length > text.size() - length_bytes) fail_truncated(text.size(), length_bytes + length);
  return text.substr(length_bytes, length);
}

Dimensions sizes(const std::string& name, const Json& entry, const std::string& key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  const Json& list = member(entry, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    fail("the ", key, " of ", quote(name), " must be a list of non-negative integers");
  }
  return list.get<Dimensions>();
}

struct Entry {
  StoredTensor tensor;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Entry parse_entry(const std::string& name, const Json& entry) {
  const Json& dtype = member(entry, "dtype");
  if (!dtype.is_string() || std::ssize(dtype.get<std::string>()) > limits::name_bytes) {
    fail(quote(name), " has no valid dtype");
  }
  StoredTensor tensor{name, dtype.get<std::string>(), sizes(name, entry, "shape"), {}};
  const std::int64_t bits = tensor.elements() * element_bits(tensor.dtype);
  const Dimensions offsets = sizes(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail("the data_offsets of ", quote(name), " must be a start and an end");
  }
  const std::int64_t size = offsets[1] - offsets[0];
  if (element_bits(tensor.dtype) != 0 && (bits % 8 != 0 || bits / 8 != size)) {
    fail("the header is inconsistent: ", tensor.label(), " does not take the ", size,
         " bytes that its data_offsets give it");
  }
  return {std::move(tensor), offsets[0], offsets[1]};
}

/// Sorts the entries, and returns the size of the data that they tile.
std::int64_t check_tiling(std::vector<Entry>& entries) {
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  std::int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) {
      fail("the header is inconsistent: ", quote(entry.tensor.name),
           entry.begin < end ? " overlaps another tensor" : " follows a gap in the data");
    }
    end = entry.end;
  }
  return end;
}

bool stays_in_folder(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && !path.has_root_path() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

bool is_safetensors(Bytes file) {
  // The format allows space before the header's brace.
  return file.size() > length_bytes && contains("{ \t\r\n", as_text(file).substr(length_bytes, 1));
}

Safetensors parse_safetensors(Bytes file) {
  const std::string_view header_text = header_of(file);
  const JsonDocument header(header_text, RepeatedKeys::refused);
  std::vector<Entry> entries;
  for (const auto& item : header->items()) {
    if (item.key() != "__metadata__") entries.push_back(parse_entry(item.key(), item.value()));
  }

  const std::size_t start = length_bytes + header_text.size();
  const std::uint64_t size = start + static_cast<std::uint64_t>(check_tiling(entries));
  if (size > file.size()) fail_truncated(file.size(), size);
  if (size < file.size()) {
    fail("the file is inconsistent: it has ", file.size(), " bytes, and its header says ", size);
  }
  Safetensors result;
  for (const auto& item : member(*header, "__metadata__").items()) {
    const Json& value = item.value();
    (item.key() == config_key ? result.config : result.metadata[item.key()]) =
        value.is_string() ? value.get<std::string>() : value.dump();
  }
  for (Entry& entry : entries) {
    entry.tensor.bytes = file.subspan(start + entry.begin, entry.end - entry.begin);
    result.tensors.push_back(std::move(entry.tensor));
  }
  return result;
}

ShardIndex parse_shard_index(Bytes file) {
  const JsonDocument document(as_text(file));
  const Json& map = member(*document, "weight_map");
  if (!map.is_object() || map.empty()) fail("this is no index of shards: it has no weight_map");
  ShardIndex index;
  for (const auto& item : map.items()) {
    if (!item.value().is_string()) fail("the shard of ", quote(item.key()), " is not a file name");
    const auto& shard = item.value().get_ref<const std::string&>();
    if (!stays_in_folder(shard)) {
      fail("the shard name ", quote(shard), " is refused: it must be relative and free of '..'");
    }
    index.emplace(item.key(), shard);
  }
  return index;
}

std::string shard_index_text(const ShardIndex& index, std::int64_t total_bytes) {
  return Json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", index}}.dump(2) + '\n';
}

std::int64_t TensorSpec::size_bytes() const {
  const std::int64_t bits = count_elements(name, shape) * element_bits(dtype);
  if (element_bits(dtype) == 0 || bits % 8 != 0 || !is_utf8(name)) {
    fail("safetensors cannot hold ", quote(name), " of type ", quote(dtype), ' ', to_text(shape));
  }
  return bits / 8;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<TensorSpec> tensors, std::string_view config)
    : file_(path) {
  // With the widest types first, each tensor is aligned without a gap.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorSpec& tensor) { return element_bits(tensor.dtype); });
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  if (!config.empty()) header["__metadata__"][config_key] = config;
  std::int64_t offset = 0;
  for (const TensorSpec& tensor : tensors) {
    if (header.contains(tensor.name)) fail("cannot write ", quote(tensor.name), " twice");
    const std::int64_t size = tensor.size_bytes();
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + size}}};
    unwritten_[tensor.name] = {offset, size};
    offset += size;
  }
  std::string text = header.dump();
  text.append((length_bytes - text.size() % length_bytes) % length_bytes, ' ');
  try {
    const JsonDocument readable(text);
  } catch (const Error& error) {
    fail("cannot write ", quote(path.string()), ", as readers would refuse it: ", error.what());
  }
  const std::uint64_t length = text.size();
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(text);
  data_start_ = static_cast<std::int64_t>(length_bytes + length);
}

void SafetensorsWriter::append(const std::string& name, Bytes bytes) {
  const auto found = unwritten_.find(name);
  if (found == unwritten_.end() || std::ssize(bytes) > found->second.size) {
    fail("more bytes were given for ", quote(name), " than were declared");
  }
  Unwritten& rest = found->second;
  file_.write_at(data_start_ + rest.offset, bytes);
  rest = {rest.offset + std::ssize(bytes), rest.size - std::ssize(bytes)};
}

void SafetensorsWriter::commit() {
  for (const auto& [name, rest] : unwritten_) {
    if (rest.size != 0) fail(rest.size, " bytes of ", quote(name), " were never written");
  }
  file_.commit();
}

}  // namespace tilefold::detail
