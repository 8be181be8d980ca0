// The constants of the library's own activations, shared by every back end. The polynomials are
// least-squares fits, listed from the highest power down.
#pragma once

#include <array>

namespace tilefold::detail {

inline constexpr float exp_lowest = -87.0F;
inline constexpr float exp_highest = 89.0F;
inline constexpr float log2_e = 1.44269504F;
/// ln 2 in two parts, the first short enough that its products with the exponent are exact.
inline constexpr float ln2_high = 0x1.62e4p-1F;
inline constexpr float ln2_low = 1.42860682e-6F;

/// (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
inline constexpr std::array<float, 5> exp_terms = {0.0013933658F, 0.008363186F, 0.041666463F,
                                                   0.16666576F, 0.5F};

/// The logarithm of the normal distribution's tail beyond x, for x from 0 to `normal_tail_end`.
inline constexpr std::array<float, 9> log_normal_tail_terms = {
    -4.4315658e-07F, 7.691772e-06F, -2.9249946e-05F, -0.00035185463F, 0.0052523827F,
    -0.03665035F,    -0.31820408F,  -0.797899F,      -0.6931467F};
inline constexpr float normal_tail_end = 6.0F;

/// (1 + tanh(u)) / 2 is sigmoid(2u), and these are the terms of 2u.
inline constexpr float gelu_tanh_linear = 1.59576912F;
inline constexpr float gelu_tanh_cubic = 0.0713548163F;

}  // namespace tilefold::detail
