#include "ascend/contents.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "formats/codec.hpp"

namespace tilefold::ascend::detail {
namespace {

namespace codec = tilefold::detail;

/// Nearly the largest float32, and the largest int8.
constexpr std::byte poison{0x7f};

double decode(Format format, std::uint32_t code) {
  if (format == Format::float32) return codec::float_of(code);
  if (format == Format::bfloat16) return codec::from_bfloat16(code);
  if (format == Format::int32) return static_cast<std::int32_t>(code);
  if (format == Format::int8) return static_cast<std::int8_t>(code);
  return codec::element_type(format).decode(code);
}

template <typename Integer>
std::uint32_t saturate(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  return static_cast<Integer>(
      std::clamp<double>(std::nearbyint(value), Limits::min(), Limits::max()));
}

std::uint32_t encode(Format format, double value) {
  const auto single = static_cast<float>(value);
  if (format == Format::float32) return codec::bits_of(single);
  if (format == Format::bfloat16) return codec::to_bfloat16(single);
  if (format == Format::float16) return codec::to_float16(single);
  if (format == Format::int32) return saturate<std::int32_t>(value);
  if (format == Format::int8) return saturate<std::int8_t>(value);
  return codec::element_type(format).encode(single);
}

int nibble_shift(const Buffer& buffer, Index column) {
  return (buffer.first_column + column) % 2 == 0 ? 0 : 4;
}

}  // namespace

Contents::Contents(const Recording& recording)
    : recording_(recording), storage_(recording.allocations.size()) {
  for (const Allocation& allocation : recording.allocations) {
    if (allocation.role != Role::scratch && allocation.data == nullptr && allocation.bytes() > 0) {
      fail("execute: '", allocation.name, "' has no data");
    }
  }
}

std::byte* Contents::element(const Buffer& buffer, Index row, Index column) {
  const Allocation& allocation = recording_[buffer];
  // Recording refuses to write to an input, which is the only data that is const.
  auto* data = static_cast<std::byte*>(const_cast<void*>(allocation.data));
  Strides strides = allocation.strides;
  if (allocation.role == Role::scratch) {
    std::vector<std::byte>& bytes = storage_[buffer.allocation];
    if (bytes.empty()) bytes.assign(allocation.bytes(), poison);
    data = bytes.data();
    strides.row = elements_per_row(allocation.format, allocation.width);
  }
  const Index across =
      (buffer.first_column + column) / (allocation.format == Format::mxfp4 ? 2 : 1);
  return data + ((buffer.first_row + row) * strides.row + across * strides.column) *
                    element_size(allocation.format);
}

std::uint32_t Contents::load(const Buffer& buffer, Index row, Index column) {
  const Format format = recording_[buffer].format;
  std::uint32_t code = 0;
  std::memcpy(&code, element(buffer, row, column), element_size(format));
  return format == Format::mxfp4 ? code >> nibble_shift(buffer, column) & 15 : code;
}

void Contents::store(const Buffer& buffer, Index row, Index column, std::uint32_t code) {
  const Format format = recording_[buffer].format;
  std::byte* place = element(buffer, row, column);
  if (format == Format::mxfp4) {
    const int shift = nibble_shift(buffer, column);
    code = code << shift | (static_cast<std::uint32_t>(*place) & 0xf0U >> shift);
  }
  std::memcpy(place, &code, element_size(format));
}

std::vector<double> Contents::values(const Buffer& buffer) {
  std::vector<double> all;
  all.reserve(buffer.height * buffer.width);
  for (Index row = 0; row < buffer.height; ++row) {
    for (Index column = 0; column < buffer.width; ++column) {
      all.push_back(decode(recording_[buffer].format, load(buffer, row, column)));
    }
  }
  return all;
}

/// The operands of an MMAD are c, a and b, and then any scales of a and of b.
std::vector<double> Contents::scaled_values(std::span<const Buffer> operands, std::size_t which) {
  const Buffer& operand = operands[which];
  std::vector<double> all = values(operand);
  if (!is_mx(recording_[operand].format)) return all;
  for (Index i = 0; i < std::ssize(all); ++i) {
    const Index block = i % operand.width / mx_block;
    all[i] *= codec::decode_scale(load(operands[which + 2], i / operand.width, block));
  }
  return all;
}

void Contents::copy(const Buffer& to, const Buffer& from) {
  const Format source = recording_[from].format;
  const Format target = recording_[to].format;
  for (Index row = 0; row < to.height; ++row) {
    for (Index column = 0; column < to.width; ++column) {
      const std::uint32_t code = load(from, row, column);
      store(to, row, column, source == target ? code : encode(target, decode(source, code)));
    }
  }
}

/// One MMAD is rounded once. How the device rounds inside one is not published.
void Contents::multiply(std::span<const Buffer> operands, bool accumulate) {
  const Buffer& c = operands[0];
  const Format format = recording_[c].format;
  const Index depth = operands[1].width;
  const std::vector<double> a = scaled_values(operands, 1);
  const std::vector<double> b = scaled_values(operands, 2);
  for (Index row = 0; row < c.height; ++row) {
    const double* left = a.data() + row * depth;
    for (Index column = 0; column < c.width; ++column) {
      const double before = accumulate ? decode(format, load(c, row, column)) : 0;
      const double sum = std::transform_reduce(left, left + depth, b.data() + column * depth, 0.0);
      store(c, row, column, encode(format, before + sum));
    }
  }
}

void Contents::compute(std::span<const Buffer> operands, const Formula& formula) {
  const Buffer& out = operands.front();
  std::vector<std::vector<double>> copies;
  std::vector<Values> inputs;
  for (const Buffer& input : operands.subspan(1)) {
    inputs.push_back({input.height, input.width, copies.emplace_back(values(input))});
  }
  for (Index row = 0; row < out.height; ++row) {
    for (Index column = 0; column < out.width; ++column) {
      store(out, row, column, encode(recording_[out].format, formula(inputs, row, column)));
    }
  }
}

void Contents::apply(const Instruction& instruction) {
  const std::span<const Buffer> operands = recording_.operands_of(instruction);
  if (instruction.op == Op::mmad) {
    multiply(operands, instruction.accumulate);
  } else if (instruction.op == Op::compute) {
    compute(operands, recording_.vector_work[instruction.id].formula);
  } else {
    copy(operands[0], operands[1]);
  }
}

}  // namespace tilefold::ascend::detail
