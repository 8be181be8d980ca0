#include "tilefold/ascend/chip.hpp"

#include <array>
#include <cmath>

#include "ascend/recording.hpp"

namespace tilefold::ascend {
namespace {

// The constants marked as fitted are what `tilefold simulate --refit` prints.

Chip ascend950() {
  Chip chip{"ascend950", 32, 1650};
  chip.l0_scales = 4 << 10;
  chip.l0c = 256 << 10;
  chip.ub = 248 << 10;
  chip.l2 = 128 << 20;
  chip.l0c_to_ub = true;
  chip.vector_overlaps = false;  // Its compiler puts no barriers between vector functions.
  chip.l0b_bytes = 256;
  chip.l0_scale_bytes = 32;
  chip.memory_bandwidth = 1.6e12;
  chip.l2_bandwidth = 5.2e12;
  // Fitted.
  chip.launch_us = 4.55;
  chip.memory_efficiency = 0.897;
  chip.l2_latency_us = 0.217;
  chip.memory_latency_us = 0.412;
  chip.setup_cycles = 99.7;
  chip.bank_penalty = 1.06;
  return chip;
}

Chip ascend910b(const char* name, int cube_cores, double megahertz) {
  Chip chip{name, cube_cores, megahertz};
  chip.l0c = 128 << 10;
  chip.ub = 192 << 10;
  chip.l2 = 192 << 20;
  chip.l0b_bytes = 128;
  chip.memory_bandwidth = 1.6e12;
  // Nothing published tells these apart on a 910B, so they are those of the 950.
  const Chip newer = ascend950();
  chip.l2_latency_us = newer.l2_latency_us;
  chip.memory_latency_us = newer.memory_latency_us;
  chip.bank_penalty = newer.bank_penalty;
  // Fitted on the 910B1.
  chip.launch_us = 20.1;
  chip.memory_efficiency = 1;
  chip.l2_bandwidth = 3.85e12;
  return chip;
}

}  // namespace

void detail::validate(const Chip& chip) {
  constexpr int most_cores = 1024;
  if (chip.cube_cores < 1 || chip.cube_cores > most_cores) {
    fail(chip.name, " has ", chip.cube_cores, " cube cores, and must have 1 to ", most_cores);
  }
  for (const double rate :
       {chip.megahertz, chip.multiply_adds_16bit, chip.l0a_bytes, chip.l0b_bytes,
        chip.l0_scales == 0 ? 1 : chip.l0_scale_bytes, chip.fixpipe_elements, chip.vector_elements,
        chip.port_bytes, chip.memory_bandwidth, chip.l2_bandwidth, chip.memory_efficiency}) {
    if (!std::isfinite(rate) || rate <= 0) fail(chip.name, " has a rate of ", rate);
  }
  for (const double cost :
       {chip.link_bandwidth, chip.launch_us, chip.l2_latency_us, chip.memory_latency_us,
        chip.setup_cycles, chip.bank_penalty, static_cast<double>(chip.l2)}) {
    if (!std::isfinite(cost) || cost < 0) fail(chip.name, " has a constant of ", cost);
  }
}

std::string_view to_string(CoreKind kind) { return kind == CoreKind::cube ? "cube" : "vector"; }

std::string_view to_string(Pipe pipe) {
  constexpr std::array names = {"S", "MTE2", "MTE1", "MMAD", "FIXPIPE", "V", "MTE3"};
  return names.at(static_cast<std::size_t>(pipe));
}

std::string_view to_string(Memory memory) {
  constexpr std::array names = {"global memory", "L1",         "L0A", "L0B",
                                "L0A scales",    "L0B scales", "L0C", "UB"};
  return names.at(static_cast<std::size_t>(memory));
}

std::int64_t Chip::capacity(Memory memory) const {
  constexpr std::int64_t global = std::int64_t{32} << 30;
  const std::array sizes = {global, l1, l0a, l0b, l0_scales, l0_scales, l0c, ub};
  return sizes.at(static_cast<std::size_t>(memory));
}

double Chip::multiply_adds(Format format) const {
  if (format == Format::bfloat16 || format == Format::float16) return multiply_adds_16bit;
  if (is_mx(format) ? l0_scales == 0 : format != Format::int8) return 0;
  return multiply_adds_16bit * (format == Format::mxfp4 ? 4 : 2);
}

std::span<const Chip> chips() {
  static const std::array all = {ascend910b("ascend910b1", 24, 1850),
                                 ascend910b("ascend910b3", 20, 1800), ascend950()};
  return all;
}

const Chip& find_chip(std::string_view name) {
  std::string names;
  for (const Chip& chip : chips()) {
    if (chip.name == name) return chip;
    names += (names.empty() ? "" : ", ") + chip.name;
  }
  detail::fail("unknown chip '", name, "'; the chips are ", names);
}

}  // namespace tilefold::ascend
