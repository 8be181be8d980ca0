// The delta rule and the scan on a block of a state's rows. A token passes over the block once: it
// decays and updates each vector, multiplies it by the query, and multiplies it by the next token's
// probe.
#pragma once

#include "cpu/attention/tiles.hpp"
#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr Index step_vectors = state_step / lanes;
inline constexpr Index state_tile_rows = lanes == 16 ? 4 : 2;

/// The sixteen sums of a dot product are added at the distances 8, 4, 2 and 1. These are the
/// distances that span whole vectors.
TILEFOLD_INLINE F32 fold_vectors(F32 (&sums)[step_vectors]) {
  TILEFOLD_UNROLL
  for (Index distance = step_vectors / 2; distance > 0; distance /= 2) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < distance; ++v) sums[v] += sums[v + distance];
  }
  return sums[0];
}

template <Word Distance, Word High>
constexpr Word half_of_group(std::size_t i) {
  return i / Distance * 2 * Distance + High * Distance + i % Distance;
}

/// The totals of the lanes of every fourth vector, `Count` of them, each still in `lanes / Count`
/// parts.
template <Index Count = lanes / 4>
TILEFOLD_INLINE F32 fold_to_fours(const F32* sums) {
  if constexpr (Count == 1) {
    return *sums;
  } else {
    const F32 a = fold_to_fours<Count / 2>(sums);
    const F32 b = fold_to_fours<Count / 2>(sums + Count / 2 * 4);
    return shuffle<half_of_group<lanes / Count, 0>>(a, b) +
           shuffle<half_of_group<lanes / Count, 1>>(a, b);
  }
}

template <Word High>
constexpr Word pairs_within_fours(std::size_t i) {
  return i / 4 * 4 + High * 2 + i % 2 + i % 4 / 2 * lanes;
}

/// The totals of `lanes` vectors. The last two distances stay within fours, where shuffles are
/// cheap.
TILEFOLD_INLINE F32 fold_lanes(const F32* sums) {
  const auto two_rows = [sums](Index first) TILEFOLD_LAMBDA {
    const F32 a = fold_to_fours(sums + first);
    const F32 b = fold_to_fours(sums + first + 1);
    return shuffle<pairs_within_fours<0>>(a, b) + shuffle<pairs_within_fours<1>>(a, b);
  };
  return add_neighbours(two_rows(0), two_rows(2));
}

/// The dot product of two rows, in `lanes` parts.
TILEFOLD_INLINE F32 partial_dot(const std::byte* row, const float* other, Index width) {
  F32 sums[step_vectors] = {};
  for (Index column = 0; column < width; column += state_step) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < step_vectors; ++v) {
      const Index at = column + v * lanes;
      sums[v] =
          fused_multiply_add(load<F32>(row + at * sizeof(float)), load<F32>(other + at), sums[v]);
    }
  }
  return fold_vectors(sums);
}

/// A tiny decay becomes zero, which keeps the state clear of slow subnormals.
inline void to_decays(float* logarithms, Index width) {
  for (Index i = 0; i < width; i += lanes) {
    const F32 x = load<F32>(logarithms + i);
    store(logarithms + i, x < lowest_exponent ? F32{} : exponential(x));
  }
}

TILEFOLD_INLINE void to_unit_length(float* values, Index width, float epsilon) {
  float parts[lanes];
  store(parts, partial_dot(reinterpret_cast<const std::byte*>(values), values, width));
  TILEFOLD_UNROLL
  for (Index distance = lanes / 2; distance > 0; distance /= 2) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < distance; ++i) parts[i] += parts[i + distance];
  }
  const float factor = 1 / std::sqrt(parts[0] + epsilon);
  for (Index i = 0; i < width; i += lanes) store(values + i, load<F32>(values + i) * factor);
}

inline void prepare_keys(const TokenRows& shared, Index count, std::optional<float> epsilon) {
  // A copy, which no store can change.
  const TokenRows tokens = shared;
  const Index width = tokens.width;
  for (Index token = 0; token < count; ++token) {
    const Index first = token * width;
    if (epsilon) {
      to_unit_length(tokens.queries + first, width, *epsilon);
      to_unit_length(tokens.keys + first, width, *epsilon);
    }
    for (Index i = first; i < first + width; i += lanes) {
      const F32 decay = tokens.column_decays == nullptr ? splat(tokens.decays[token])
                                                        : load<F32>(tokens.column_decays + i);
      store(tokens.probes + i, load<F32>(tokens.keys + i) * decay);
    }
  }
}

/// What one token reads and leaves, with an entry for each row of the block.
struct TokenSums {
  float changes[state_block_rows];
  F32 outs[state_block_rows];
  F32 recalls[state_block_rows];
};

/// If it `Probes`, the next token follows. Otherwise it fetches the memory that lies `ahead`.
template <bool Probes, bool ColumnDecays>
[[gnu::noinline]] void pass_token(const TokenRows& tokens, Index token, Index rows,
                                  const FloatRows<const std::byte> from,
                                  const FloatRows<std::byte> to, Index ahead, TokenSums& sums) {
  const Index width = tokens.width;
  const float* query = tokens.queries + token * width;
  const float* key = tokens.keys + token * width;
  const float* probe = Probes ? tokens.probes + (token + 1) * width : nullptr;
  const float* decays = ColumnDecays ? tokens.column_decays + token * width : nullptr;
  F32 decay = ColumnDecays ? F32{} : splat(tokens.decays[token]);
  for (Index first = 0; first < rows; first += state_tile_rows) {
    F32 changes[state_tile_rows];
    F32 outs[state_tile_rows][step_vectors] = {};
    F32 recalls[state_tile_rows][step_vectors] = {};
    TILEFOLD_UNROLL
    for (Index r = 0; r < state_tile_rows; ++r) changes[r] = splat(sums.changes[first + r]);
    const std::byte* source = from.from(first).data;
    std::byte* target = to.from(first).data;
    for (Index column = 0; column < width; column += state_step) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < step_vectors; ++v) {
        const Index at = column + v * lanes;
        const F32 k = load<F32>(key + at);
        const F32 q = load<F32>(query + at);
        const F32 p = Probes ? load<F32>(probe + at) : F32{};
        if constexpr (ColumnDecays) decay = load<F32>(decays + at);
        TILEFOLD_UNROLL
        for (Index r = 0; r < state_tile_rows; ++r) {
          const std::byte* old = source + r * from.stride + at * sizeof(float);
          if (!Probes && v == 0) fetch_ahead(old, ahead);
          const F32 s = fused_multiply_add(k, changes[r], load<F32>(old) * decay);
          store(target + r * to.stride + at * sizeof(float), s);
          outs[r][v] = fused_multiply_add(s, q, outs[r][v]);
          if constexpr (Probes) recalls[r][v] = fused_multiply_add(s, p, recalls[r][v]);
        }
      }
    }
    TILEFOLD_UNROLL
    for (Index r = 0; r < state_tile_rows; ++r) {
      sums.outs[first + r] = fold_vectors(outs[r]);
      if constexpr (Probes) sums.recalls[first + r] = fold_vectors(recalls[r]);
    }
  }
}

inline void advance(const TokenRows& tokens, Range which, Range rows,
                    FloatRows<const std::byte> from, FloatRows<std::byte> to) {
  const Index count = rows.size();
  const bool is_delta = tokens.probes != nullptr;
  TokenSums sums;
  for (Index row = 0; is_delta && row < count; ++row) {
    sums.recalls[row] =
        partial_dot(from.from(row).data, tokens.probes + which.begin * tokens.width, tokens.width);
  }
  for (Index token = which.begin; token < which.end; ++token) {
    const float* values = tokens.values + token * tokens.value_width + rows.begin;
    float* outs = tokens.outs + token * tokens.value_width + rows.begin;
    for (Index row = 0; row < count; row += lanes) {
      F32 change = load<F32>(values + row);
      if (is_delta) change -= fold_lanes(sums.recalls + row);
      store(sums.changes + row, change * tokens.strengths[token]);
    }
    const bool is_last = token + 1 == which.end;
    const bool probes = is_delta && !is_last;
    const auto pass = tokens.column_decays != nullptr
                          ? (probes ? pass_token<true, true> : pass_token<false, true>)
                          : (probes ? pass_token<true, false> : pass_token<false, false>);
    pass(tokens, token, count, from, to, is_last ? count * from.stride : 0, sums);
    from = {to.data, to.stride};
    for (Index row = 0; row < count; row += lanes) {
      const F32 out = fold_lanes(sums.outs + row) * tokens.scale;
      store(outs + row, tokens.skip == 0 ? out : out + load<F32>(values + row) * tokens.skip);
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
