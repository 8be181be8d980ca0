// The modelled chips, as data. Copy one and change it to ask "what if".
//
//   cube core:    global -MTE2-> L1 -MTE1-> L0A, L0B -MMAD-> L0C -FIXPIPE-> global
//   vector core:  global -MTE2-> UB -V-> UB -MTE3-> global
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tilefold/tensor.hpp"

namespace tilefold::ascend {

enum class CoreKind : std::uint8_t { cube, vector };

inline constexpr int vectors_per_cube = 2;

/// `scalar` issues the instructions, so a wait there holds up all that follow.
enum class Pipe : std::uint8_t { scalar, mte2, mte1, mmad, fixpipe, vector, mte3 };

inline constexpr int pipe_count = 7;

enum class Memory : std::uint8_t { global, l1, l0a, l0b, l0a_scales, l0b_scales, l0c, ub };

std::string_view to_string(CoreKind kind);
/// As the hardware's manuals spell them: "MTE2", "V", "L0A".
std::string_view to_string(Pipe pipe);
std::string_view to_string(Memory memory);

/// Sizes are in bytes, and bandwidths in bytes per second. docs/ascend.md says which figures are
/// published, which are assumed and which are fitted.
struct Chip {
  std::string name;
  int cube_cores = 0;
  double megahertz = 0;

  std::int64_t l1 = 512 << 10;  ///< Two banks: its lower and its upper half.
  std::int64_t l0a = 64 << 10;
  std::int64_t l0b = 64 << 10;
  std::int64_t l0_scales = 0;  ///< Beside each of L0A and L0B. 0 on a chip without MX formats.
  std::int64_t l0c = 0;
  std::int64_t ub = 0;
  std::int64_t l2 = 0;
  bool l0c_to_ub = false;  ///< Whether FIXPIPE can write straight to a vector core.

  // Per cycle and core.
  double multiply_adds_16bit = 4096;  ///< Twice as many at 8 bits, and four times at 4.
  double l0a_bytes = 256;
  double l0b_bytes = 0;
  double l0_scale_bytes = 0;
  double fixpipe_elements = 64;
  double vector_elements = 64;
  double port_bytes = 128;  ///< The most that one pipe moves to or from global memory.

  // Shared by all the cores.
  double memory_bandwidth = 0;
  double l2_bandwidth = 0;
  double link_bandwidth = 0;  ///< To the other ranks. Set it before using `Core::send`.

  double launch_us = 0;          ///< Added once to every kernel.
  double l2_latency_us = 0;      ///< Before the first byte of any transfer, or a cross-core flag.
  double memory_latency_us = 0;  ///< Further, for a read that misses L2.
  double memory_efficiency = 1;  ///< The share of `memory_bandwidth` that transfers reach.
  double setup_cycles = 0;  ///< Before each load from L1, and an MMAD that finds the cube idle.
  double bank_penalty = 0;  ///< Cycles that an L1 read loses per cycle of writes to its bank.

  /// Whether an instruction on V may start before the one ahead of it has ended. If so, two that
  /// share data need PipeBarrier<V> between them.
  bool vector_overlaps = true;

  std::int64_t capacity(Memory memory) const;
  /// Per cycle and core, or 0 if the cube does not multiply `format`.
  double multiply_adds(Format format) const;
};

/// ascend910b1, ascend910b3 and ascend950.
std::span<const Chip> chips();
/// Throws Error, listing the names, for any other text.
const Chip& find_chip(std::string_view name);

}  // namespace tilefold::ascend
