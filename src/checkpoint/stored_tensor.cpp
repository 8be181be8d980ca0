#include "checkpoint/stored_tensor.hpp"

#include <algorithm>
#include <cstring>

#include "checkpoint/limits.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

std::string to_text(const Dimensions& dimensions) {
  std::string text;
  for (const std::int64_t size : dimensions) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return '[' + text + ']';
}

std::int64_t count_elements(std::string_view name, const Dimensions& dimensions) {
  if (std::ssize(name) > limits::name_bytes) {
    fail("a tensor's name has ", name.size(), " bytes, and the limit is ", limits::name_bytes);
  }
  if (std::ssize(dimensions) > limits::rank) {
    fail(quote(name), " has ", dimensions.size(), " dimensions, and the limit is ", limits::rank);
  }
  std::int64_t extent = 1;
  for (const std::int64_t size : dimensions) {
    if (size < 0 || size > limits::elements / extent) {
      fail(quote(name), " has the shape ", to_text(dimensions),
           ", which is negative or over the limit of 2^48 elements");
    }
    extent *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::count(dimensions, 0) > 0 ? 0 : extent;
}

std::optional<Format> float_format(std::string_view dtype) {
  if (dtype == "F32") return Format::float32;
  if (dtype == "BF16") return Format::bfloat16;
  if (dtype == "F16") return Format::float16;
  return std::nullopt;
}

void fail_truncated(std::size_t has, std::uint64_t needs) {
  fail("the file is truncated: it has ", has, " bytes and needs at least ", needs,
       ", so its download may be incomplete");
}

std::string StoredTensor::label() const {
  return quote(name) + " (" + printable(dtype) + ' ' + to_text(shape) + ')';
}

void StoredTensor::read_floats(std::int64_t first, std::span<float> out) const {
  if (const std::optional<Format> format = float_format(dtype)) {
    const Shape row = {1, std::ssize(out)};
    quantize(View(*format, row, bytes.data() + first * element_size(*format)),
             MutableView(out.data(), row), {}, {.threads = 1});
    return;
  }
  for (float& value : out) {
    double wide = 0;
    std::memcpy(&wide, bytes.data() + first++ * sizeof wide, sizeof wide);
    value = static_cast<float>(wide);
  }
}

bool StoredTensor::is_zero() const {
  const bool zero =
      float_format(dtype)
          ? std::ranges::all_of(to_floats().values, [](float value) { return value == 0; })
          : std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{0}; });
  release(bytes);
  return zero;
}

FloatArray StoredTensor::to_floats() const {
  if (!float_format(dtype) && dtype != "F64") {
    fail(label(), " must be bfloat16, float16, float32 or float64");
  }
  FloatArray array{shape, std::vector<float>(elements())};
  read_floats(0, array.values);
  return array;
}

}  // namespace tilefold::detail
