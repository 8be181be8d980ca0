#include "checkpoint/npy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

namespace tilefold::detail {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::size_t longest_header = 65'535;

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

std::string_view npy_header_of(Bytes file) {
  constexpr std::size_t length_at = magic.size() + 2;
  if (file.size() < length_at) fail_truncated(file.size(), length_at);
  const auto version = static_cast<int>(file[magic.size()]);
  if (version < 1 || version > 3) fail(".npy version ", version, " is not supported");
  const std::size_t start = length_at + (version == 1 ? 2 : 4);
  if (file.size() < start) fail_truncated(file.size(), start);
  std::uint32_t length = 0;
  std::memcpy(&length, file.data() + length_at, start - length_at);
  if (length > longest_header) {
    fail("a .npy header of ", length, " bytes is over the limit of ", longest_header);
  }
  if (file.size() < start + length) fail_truncated(file.size(), start + length);
  return as_text(file).substr(start, length);
}

/// The rest of the header from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  if (at == std::string_view::npos) fail("the .npy header has no ", key);
  return skip(header.substr(at + key.size()), "'\": ");
}

Dimensions parse_shape(std::string_view text) {
  if (!text.starts_with('(')) fail("the .npy header has no valid shape");
  Dimensions shape;
  for (text = skip(text.substr(1), " "); !text.starts_with(')');) {
    const auto [end, error] =
        std::from_chars(text.data(), text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) fail("the .npy header has no valid shape");
    text = skip(text.substr(end - text.data()), "L, ");
  }
  return shape;
}

std::size_t width_of(std::string_view type) {
  for (const std::string_view known : {"<f2", "<f4", "<f8", ">f2", ">f4", ">f8"}) {
    if (type == known) return type.back() - '0';
  }
  fail("the array has the type ", quote(type), ", and must be float16, float32 or float64");
}

std::vector<std::byte> swap_bytes(Bytes bytes, std::size_t width) {
  std::vector<std::byte> swapped(bytes.size());
  for (std::size_t i = 0; i < bytes.size(); ++i) swapped[i] = bytes[i ^ (width - 1)];
  return swapped;
}

std::vector<float> from_fortran_order(const FloatArray& array) {
  std::vector<float> values(array.values.size());
  for (std::int64_t from = 0; from < std::ssize(values); ++from) {
    std::int64_t rest = from;
    std::int64_t to = 0;
    for (const std::int64_t size : array.shape) {
      to = to * size + rest % size;
      rest /= size;
    }
    values[to] = array.values[from];
  }
  return values;
}

}  // namespace

bool is_npy(Bytes file) { return as_text(file).starts_with(magic); }

FloatArray parse_npy(Bytes file) {
  if (!is_npy(file)) fail("this is not a .npy file");
  const std::string_view header = npy_header_of(file);
  std::string_view type = value_of(header, "descr");
  type = type.substr(0, type.find_first_of("'\""));
  const std::size_t width = width_of(type);
  StoredTensor stored{"array", 'F' + std::to_string(width * 8), {}, {}};
  stored.shape = parse_shape(value_of(header, "shape"));

  const std::size_t start = header.data() + header.size() - as_text(file).data();
  const std::size_t size = stored.elements() * width;
  if (start + size > file.size()) fail_truncated(file.size(), start + size);
  stored.bytes = file.subspan(start, size);
  std::vector<std::byte> swapped;
  if (type.front() == '>') stored.bytes = swapped = swap_bytes(stored.bytes, width);

  FloatArray array{stored.shape, std::vector<float>(stored.elements())};
  stored.read_floats(0, array.values);
  if (value_of(header, "fortran_order").starts_with("True")) {
    array.values = from_fortran_order(array);
  }
  return array;
}

std::string npy_header(const Dimensions& shape) {
  constexpr std::size_t alignment = 64;
  std::string text = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (const std::int64_t size : shape) text += std::to_string(size) + ", ";
  text += "), }";
  text.append(alignment - 1 - (magic.size() + 4 + text.size()) % alignment, ' ') += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size() & 0xFF),
                                          static_cast<char>(text.size() >> 8)};
  return std::string(magic) + version_and_length + text;
}

}  // namespace tilefold::detail
