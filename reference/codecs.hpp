// The element types as numbers. Every float type is one row of a table of field widths, and one
// pair of functions converts them all through float64, which holds each of their values exactly.
#pragma once

#include <cstdint>

#include "tilefold/tensor.hpp"

namespace tilefold::reference {

/// The value of an element's bits, without its scale.
double decode(Format format, std::uint32_t code);

/// The bits of the nearest element, ties to even. The plain float types overflow to Inf. Integers
/// and FP4 and FP8 elements saturate, and `value` must not be NaN for them.
std::uint32_t encode(Format format, double value);

/// The value of the nearest element.
inline double round_to(Format format, double value) {
  return decode(format, encode(format, value));
}

/// The value of an E8M0 scale byte.
double decode_scale(std::uint8_t byte);

/// The fraction bits of a float type or an MX element.
int fraction_bits(Format format);

/// The largest finite value of a float type or an MX element.
double largest(Format format);

}  // namespace tilefold::reference
