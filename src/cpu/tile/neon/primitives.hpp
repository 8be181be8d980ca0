// The primitives on NEON. See ../portable/primitives.hpp for what each must do.
#pragma once

#include "cpu/tile/four_lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

constexpr Index tile_vectors(Index /*rows*/) { return 4; }

/// Four bytes, and no more, in the low lanes.
TILEFOLD_INLINE uint8x8_t load_four_bytes(const void* from) {
  return as<uint8x8_t>(vdup_n_u32(load<std::uint32_t>(from)));
}

template <typename T>
TILEFOLD_INLINE I32 load_widened(const void* from) {
  if constexpr (std::is_same_v<T, std::int8_t>) {
    return as<I32>(vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(load_four_bytes(from))))));
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return as<I32>(vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from)))));
  } else if constexpr (std::is_signed_v<T>) {
    return as<I32>(vmovl_s16(load<int16x4_t>(from)));
  } else {
    return as<I32>(vmovl_u16(load<uint16x4_t>(from)));
  }
}

template <typename T>
TILEFOLD_INLINE void store_narrowed(void* to, I32 x) {
  const int16x4_t halves = vmovn_s32(as<int32x4_t>(x));
  if constexpr (sizeof(T) == 1) {
    store(to, vget_lane_u32(as<uint32x2_t>(vmovn_s16(vcombine_s16(halves, halves))), 0));
  } else {
    store(to, halves);
  }
}

TILEFOLD_INLINE void store_low_bytes(void* to, U16 x) { store(to, vmovn_u16(as<uint16x8_t>(x))); }

TILEFOLD_INLINE U16 join_halves(U32 a, U32 b) {
  return as<U16>(vuzp1q_u16(as<uint16x8_t>(a), as<uint16x8_t>(b)));
}

TILEFOLD_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return as<U16>(vqsubq_u16(as<uint16x8_t>(a), as<uint16x8_t>(b)));
}

TILEFOLD_INLINE F32 load_float16(const void* from) {
  return as<F32>(vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from))));
}

TILEFOLD_INLINE void store_float16(void* to, F32 x) {
  store(to, vreinterpret_u16_f16(vcvt_f16_f32(as<float32x4_t>(x))));
}

TILEFOLD_INLINE F64 load_doubles(const float* from) {
  return as<F64>(vcvt_f64_f32(vld1_f32(from)));
}

TILEFOLD_INLINE F64 load_doubles(const std::int32_t* from) {
  return as<F64>(vcvtq_f64_s64(vmovl_s32(vld1_s32(from))));
}

TILEFOLD_INLINE unsigned nonzero_lanes(U32 x) {
  return vaddvq_u32(as<uint32x4_t>(as<U32>(x != 0) & U32{1, 2, 4, 8}));
}

TILEFOLD_INLINE U32 look_up(const std::uint8_t* table, U32 indices) {
  return as<U32>(vqtbl1q_u8(load<uint8x16_t>(table), as<uint8x16_t>(indices)));
}

TILEFOLD_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return as<F32>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}

TILEFOLD_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return multiply_add(a, b, c); }

TILEFOLD_INLINE F64 multiply_add(F64 a, F64 b, F64 c) {
  return as<F64>(vfmaq_f64(as<float64x2_t>(c), as<float64x2_t>(a), as<float64x2_t>(b)));
}

}  // namespace tilefold::detail::TILEFOLD_ISA
