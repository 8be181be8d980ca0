// The code books of ggml's IQ formats, in the form that the kernels look up.
#pragma once

#include <array>
#include <cstdint>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// An entry has 16 bits, which hold the levels of four or eight weights. The digits number the
/// weights, from the highest bit to the lowest:
///
///   four weights     .000 .111 .222 .333     three bits for each level
///   eight weights    5577 1133 4466 0022     two bits for each level
template <Index Size>
struct alignas(cache_line) CodeBook {
  std::array<std::uint16_t, Size> entries;
  /// The low and the high bytes of the entries, for instruction sets that permute bytes.
  std::array<std::array<std::uint8_t, Size>, 2> planes;
};

/// All 0x8421. Compilers would replace a product with a constant that they know by six operations.
extern const std::array<std::uint16_t, 32> spreaders;

extern const CodeBook<2048> iq1_grid;
extern const CodeBook<256> iq2_xxs_grid, iq3_xxs_grid;
extern const CodeBook<512> iq2_xs_grid, iq3_s_grid;
extern const CodeBook<1024> iq2_s_grid;

}  // namespace tilefold::detail
