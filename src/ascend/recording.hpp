// What a Program holds: its allocations, and its instructions in the order of the calls.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "tilefold/ascend/program.hpp"

namespace tilefold::ascend::detail {

using tilefold::detail::concatenate;
using tilefold::detail::divide_up;
using tilefold::detail::fail;
using tilefold::detail::Index;
using tilefold::detail::Range;
using tilefold::detail::round_down;
using tilefold::detail::round_up;

/// About a gigabyte of the host's memory, once it is simulated.
inline constexpr std::size_t max_instructions = 12'000'000;

/// The cube works on squares of this many rows and columns.
inline constexpr Index fractal = 16;

constexpr Index bytes_of(Format format, Index height, Index width) {
  return height * elements_per_row(format, width) * element_size(format);
}

constexpr Range rows_of(const Buffer& buffer) {
  return {buffer.first_row, buffer.first_row + buffer.height};
}
constexpr Range columns_of(const Buffer& buffer) {
  return {buffer.first_column, buffer.first_column + buffer.width};
}

/// In multiply-adds of 16 bits. The cube takes whole fractals of sums a block of 32 bytes along K.
constexpr double multiply_work(Format format, Index m, Index n, Index k) {
  const Index blocks = divide_up(bytes_of(format, 1, k), 32);
  return double(round_up(m, fractal) * round_up(n, fractal) * blocks * fractal);
}

/// Throws if a chip that a user has changed could not be simulated.
void validate(const Chip& chip);

enum class Role : std::uint8_t { input, output, scratch };

struct Allocation {
  std::string name;
  Line line;
  Memory memory = Memory::global;
  Format format = Format::float32;
  Index height = 0;
  Index width = 0;
  Role role = Role::scratch;
  int core = -1;  ///< Its owner, unless it is global.
  Bank bank = Bank::lower;
  Index address = 0;  ///< Within its memory.
  Index used = 0;     ///< The bytes taken from that memory, up to and including this.
  /// The caller's, for an input or an output.
  const void* data = nullptr;
  Strides strides = {};
  /// All of a core's memory, in which a compiled kernel places its own buffers. Such a kernel works
  /// on the unwritten padding of edge tiles too.
  bool is_whole_memory = false;

  Index bytes() const { return bytes_of(format, height, width); }
  bool contains(const Buffer& part) const {
    return part.first_row >= 0 && part.first_row <= height - part.height &&
           part.first_column >= 0 && part.first_column <= width - part.width;
  }
};

enum class Op : std::uint8_t {
  copy,
  send,
  mmad,
  compute,
  set,
  wait,
  cross_core_set,
  cross_core_wait,
  pipe_barrier,
  nothing,  ///< Compiled work that touched no memory.
  drain,
  barrier,  ///< Always follows a `drain`, which is the core's arrival.
};

/// Whom a cross-core flag joins.
enum class Reach : std::uint8_t {
  cluster,  ///< A cube core and its vector cores.
  pair,     ///< Those two vector cores.
  kind,     ///< All the launched cores of one kind.
};

struct Instruction {
  Op op;
  Pipe pipe;
  int core;
  Line line;
  /// An event, the CoreKind of a barrier, or the place of a VectorWork.
  int id = 0;
  /// The other end of a flag.
  Pipe peer = Pipe::scalar;
  bool accumulate = false;
  bool unit_flag = false;
  bool bypass_l2 = false;
  /// A store that combines with what is there, and needs no order with others like it.
  bool atomic = false;
  Reach reach = Reach::cluster;
  /// The first `outputs` operands are written, and the rest are read. A compiled instruction has
  /// one for each rectangle that it touches.
  int first_operand = 0;
  int operand_count = 0;
  int outputs = 1;
  /// What MMAD, V or FIXPIPE has to get through: `multiply_work`, or elements.
  double work = 0;

  bool is_work() const { return op <= Op::compute; }
};

struct VectorWork {
  const char* name;
  Formula formula;
};

/// Cores are numbered with the cube cores first.
struct Recording {
  Chip chip;
  std::vector<Allocation> allocations = {};
  std::vector<Instruction> code = {};
  std::vector<Buffer> operands = {};
  std::vector<VectorWork> vector_work = {};
  /// The cores of each kind that take part.
  std::array<int, 2> launched = {chip.cube_cores, chip.cube_cores* vectors_per_cube};

  int cores() const { return chip.cube_cores * (1 + vectors_per_cube); }
  CoreKind kind(int core) const {
    return core < chip.cube_cores ? CoreKind::cube : CoreKind::vector;
  }
  int index(int core) const { return core < chip.cube_cores ? core : core - chip.cube_cores; }
  /// The cube core that `core` is, or belongs to.
  int cluster(int core) const {
    return core < chip.cube_cores ? core : index(core) / vectors_per_cube;
  }
  int vector_core(int cube, int which) const {
    return chip.cube_cores + cube * vectors_per_cube + which;
  }

  /// Those that the flags of `core` reach, and whose flags its waits need.
  std::vector<int> peers(int core, Reach reach) const;

  const Allocation& operator[](const Buffer& buffer) const {
    return allocations[buffer.allocation];
  }
  std::span<const Buffer> operands_of(const Instruction& instruction) const {
    return std::span(operands).subspan(instruction.first_operand, instruction.operand_count);
  }
  std::span<const Buffer> outputs_of(const Instruction& instruction) const {
    return operands_of(instruction).first(instruction.outputs);
  }
  std::span<const Buffer> inputs_of(const Instruction& instruction) const {
    return operands_of(instruction).subspan(instruction.outputs);
  }
  Index bytes(const Buffer& buffer) const {
    return bytes_of((*this)[buffer].format, buffer.height, buffer.width);
  }
  /// What a timeline and a report call a piece of work.
  const char* name_of(const Instruction& instruction) const;
};

}  // namespace tilefold::ascend::detail
