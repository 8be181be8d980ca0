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

/// The name in safetensors of a type such as "<f4".
std::string npy_dtype(std::string_view type) {
  constexpr std::pair<std::string_view, const char*> known[] = {
      {"f2", "F16"}, {"f4", "F32"}, {"f8", "F64"}, {"V2", "BF16"}, {"b1", "BOOL"},
      {"i1", "I8"},  {"i2", "I16"}, {"i4", "I32"}, {"i8", "I64"},  {"u1", "U8"},
      {"u2", "U16"}, {"u4", "U32"}, {"u8", "U64"}};
  for (const auto& [code, dtype] : known) {
    if (type.find_first_of("<>|") == 0 && type.substr(1) == code) return dtype;
  }
  fail("the array has the type ", quote(type), ", which is not a plain float or integer");
}

/// The place in C order of an element's place in Fortran order.
std::int64_t from_fortran_order(std::int64_t index, const Dimensions& shape) {
  std::int64_t place = 0;
  for (const std::int64_t size : shape) {
    place = place * size + index % size;
    index /= size;
  }
  return place;
}

}  // namespace

bool is_npy(Bytes file) { return as_text(file).starts_with(magic); }

NpyTensor parse_npy_tensor(Bytes file) {
  if (!is_npy(file)) fail("this is not a .npy file");
  const std::string_view header = npy_header_of(file);
  std::string_view type = value_of(header, "descr");
  type = type.substr(0, type.find_first_of("'\""));
  StoredTensor tensor{"array", npy_dtype(type), {}, {}};
  tensor.shape = parse_shape(value_of(header, "shape"));
  const std::int64_t count = tensor.elements();
  const std::size_t width = type.back() - '0';
  const std::size_t start = header.data() + header.size() - as_text(file).data();
  const std::size_t size = count * width;
  if (start + size > file.size()) fail_truncated(file.size(), start + size);
  tensor.bytes = file.subspan(start, size);

  const bool fortran = value_of(header, "fortran_order").starts_with("True");
  const std::size_t swap = type.front() == '>' ? width - 1 : 0;
  if (!fortran && swap == 0) return {std::move(tensor), nullptr};
  auto storage = std::make_unique<std::byte[]>(size);
  for (std::int64_t from = 0; from < count; ++from) {
    const std::int64_t to = fortran ? from_fortran_order(from, tensor.shape) : from;
    for (std::size_t i = 0; i < width; ++i) {
      storage[to * width + i] = tensor.bytes[from * width + (i ^ swap)];
    }
  }
  tensor.bytes = {storage.get(), size};
  return {std::move(tensor), std::move(storage)};
}

FloatArray parse_npy(Bytes file) { return parse_npy_tensor(file).tensor.to_floats(); }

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
