// Sums over keys whose bits do not depend on the order of the keys, at one multiply-add a term.
//
// Each term, a weight times a value, is rounded to a multiple of the query's grid spacing g, and
// the rounded terms are added exactly. A running sum is a float32 that starts at 1.5 * 2^23 * g.
// While it stays within 2^22 * g of that, its last bit is worth g, so a fused multiply-add rounds
// the term to the grid whatever came before. There are no ties: a weight's last bit is 1, so a
// product below 2^22 * g has a bit below g / 2.
//
// Before the running sums could leave that range they are emptied into float64, which holds
// 2^53 * g exactly. The few keys that are too heavy for the range go to float64 directly. When
// either happens changes only the time.
#pragma once

#include "cpu/attention/values.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

TILEFOLD_INLINE float running_start(const SumGrid& grid) { return float(grid.spacing * 0x1.8p23); }

/// The margin covers the rounding of one chunk's terms, and that of the bounds.
TILEFOLD_INLINE double capacity(const SumGrid& grid) { return grid.spacing * (0.99 * 0x1p22); }

inline void clear_sums(const ValueSums& sums, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    const auto [width, grid, running, exact, held] = sums.from(row);
    const F32 start = splat(running_start(*grid));
    for (Index i = 0; i < width; i += lanes) {
      store(running + i, start);
      store(exact + i, F64{});
      store(exact + i + lanes / 2, F64{});
    }
  }
}

inline void settle_sums(const ValueSums& sums, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    const auto [width, grid, running, exact, held] = sums.from(row);
    const float start = running_start(*grid);
    for (Index i = 0; i < width; i += lanes) {
      TILEFOLD_UNROLL
      for (Index half = 0; half < lanes; half += lanes / 2) {
        const F64 gained = load_doubles(running + i + half) - double{start};
        store(exact + i + half, load<F64>(exact + i + half) + gained);
      }
      store(running + i, splat(start));
    }
    grid->load = 0;
  }
}

inline void add_exactly(const float* value, Index width, float weight, double spacing,
                        double* exact) {
  const F64 rounder = spacing * 0x1.8p52 + F64{};
  const F64 weights = double{weight} + F64{};
  for (Index i = 0; i < width; i += lanes / 2) {
    // The product is exact.
    const F64 term = multiply_add(weights, load_doubles(value + i), rounder) - rounder;
    store(exact + i, load<F64>(exact + i) + term);
  }
}

/// Adds the heaviest keys of one query's chunk exactly, and sets their weights to zero, until the
/// rest fit the running sums. Returns the load of the rest.
[[gnu::noinline]] inline double add_heavy_keys(const ChunkRows& values, float bound, float* weights,
                                               float* scratch, const ValueSums& sums) {
  const auto room = float(capacity(*sums.grids) / bound);
  float limit = room;
  float mass = 0;
  do {
    limit /= 3;
    F32 light = {};
    for (Index i = 0; i < chunk_keys; i += lanes) {
      const F32 weight = load<F32>(weights + i);
      light += weight <= limit ? weight : F32{};
    }
    mass = totals_of(light)[0];
  } while (mass > room);
  for (Index i = 0; i < chunk_keys; i += lanes) {
    const F32 weight = load<F32>(weights + i);
    for (unsigned heavy = nonzero_lanes(as<U32>(weight > limit)); heavy != 0; heavy &= heavy - 1) {
      const Index key = i + std::countr_zero(heavy);
      Upcoming nothing;
      decode(values.from(key, 1), scratch, nothing);
      add_exactly(scratch, values.width, weights[key], sums.grids->spacing, sums.exact);
    }
    store(weights + i, weight > limit ? F32{} : weight);
  }
  return double{mass} * bound;
}

inline float add_values(const ChunkRows& values, float* weights, const float* masses, Index rows,
                        float* scratch, const ValueSums& sums, Upcoming& upcoming) {
  constexpr Index weight_bytes = chunk_keys * sizeof(float);
  // A heavy key is converted before the strips.
  float* strips = scratch + values.width;
  const float bound = begin_chunk(values, rows, strips, upcoming);
  if (!std::isfinite(bound)) return bound;
  bool any_held = false;
  for (Index row = 0; row < rows; ++row) {
    SumGrid& grid = sums.grids[row];
    double load = double{masses[row]} * bound;
    if (load > capacity(grid)) {
      float* its = weights + row * chunk_keys;
      std::memcpy(sums.held + row * chunk_keys, its, weight_bytes);
      any_held = grid.is_held = true;
      load = add_heavy_keys(values, bound, its, scratch, sums.from(row));
    }
    if (grid.load + load > capacity(grid)) settle_sums(sums.from(row), 1);
    grid.load += load + grid.spacing * (chunk_keys / 2.0);
  }
  add_to_running_sums(values, weights, rows, strips, sums.running, upcoming);
  for (Index row = 0; any_held && row < rows; ++row) {
    if (std::exchange(sums.grids[row].is_held, false)) {
      std::memcpy(weights + row * chunk_keys, sums.held + row * chunk_keys, weight_bytes);
    }
  }
  return bound;
}

inline void normalize(const double* exact, Index width, double factor, float* out) {
  for (Index i = 0; i < width; i += lanes / 2) {
    store(out + i, __builtin_convertvector(load<F64>(exact + i) * factor, HalfF32));
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
