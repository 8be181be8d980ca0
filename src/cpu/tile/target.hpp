// The first include of each instruction set's source file.
//
// Such a file is compiled for the baseline processor, and switches its instructions on between
// TILEFOLD_TARGET_BEGIN and TILEFOLD_TARGET_END. Every header that other files share is included
// here, before the switch. Otherwise the linker could pick an AVX-512 copy of an inline function
// for the whole program.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about the placeholder operands of its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif

#include "cpu/kernels.hpp"
#include "formats/access.hpp"
#include "formats/activation_constants.hpp"
#include "formats/codec.hpp"

#define TILEFOLD_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define TILEFOLD_TARGET_BEGIN(features) \
  TILEFOLD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TILEFOLD_TARGET_END TILEFOLD_PRAGMA(clang attribute pop)
#define TILEFOLD_UNROLL TILEFOLD_PRAGMA(unroll)
#define TILEFOLD_NO_UNROLL TILEFOLD_PRAGMA(nounroll)
#define TILEFOLD_INTERLEAVED [[gnu::noinline]]
#else
#define TILEFOLD_TARGET_BEGIN(features) \
  TILEFOLD_PRAGMA(GCC push_options) TILEFOLD_PRAGMA(GCC target(features))
#define TILEFOLD_TARGET_END TILEFOLD_PRAGMA(GCC pop_options)
#define TILEFOLD_UNROLL TILEFOLD_PRAGMA(GCC unroll 32)
#define TILEFOLD_NO_UNROLL TILEFOLD_PRAGMA(GCC unroll 1)
// For a loop of long, independent chains, which GCC would otherwise leave one after another.
#define TILEFOLD_INTERLEAVED [[gnu::noinline, gnu::optimize("schedule-insns", "sched-pressure")]]
#endif

// Sanitized and unoptimized builds make the same accesses without unrolling, and compile sooner.
#if defined(TILEFOLD_SANITIZED) || !defined(__OPTIMIZE__)
#undef TILEFOLD_UNROLL
#define TILEFOLD_UNROLL
#define TILEFOLD_INLINE inline
#define TILEFOLD_LAMBDA
#else
#define TILEFOLD_INLINE [[gnu::always_inline]] inline
#define TILEFOLD_LAMBDA __attribute__((always_inline))
#endif
