// A kernel for the model. Calls on a Core record instructions, each with its source line, and run
// nothing. As on the device, each pipe later works through its own queue, in no order with the
// other pipes but that which flags and barriers impose.
//
// A call that no device could encode, such as a copy along a path that does not exist, throws Error
// at once. Faults that would compile are left for `check` to find.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tilefold/ascend/chip.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::ascend {

namespace detail {
struct Recording;
}

/// A place in the source. As a default argument, `Line::here()` is the line of the call.
struct Line {
  const char* file = "";
  int number = 0;

  static constexpr Line here(const char* file = __builtin_FILE(), int number = __builtin_LINE()) {
    return {file, number};
  }
};

/// As in "kernel.cpp:42".
std::string to_string(const Line& line);

/// The element type of a buffer of MX scales: a byte each.
inline constexpr Format scale_bytes = Format::int8;

/// A rectangle of one allocation, counted in values. The format of an allocation gives the type of
/// its elements only; scales are buffers of their own.
struct Buffer {
  int allocation = -1;
  std::int64_t first_row = 0;
  std::int64_t first_column = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;

  Buffer rows(std::int64_t first, std::int64_t count) const {
    return {allocation, first_row + first, first_column, count, width};
  }
  Buffer columns(std::int64_t first, std::int64_t count) const {
    return {allocation, first_row, first_column + first, height, count};
  }
  /// The part at the top left.
  Buffer corner(std::int64_t its_height, std::int64_t its_width) const {
    return {allocation, first_row, first_column, its_height, its_width};
  }
};

/// The end of a memory from which an allocation is taken. In L1 these are the two banks.
enum class Bank : std::uint8_t { lower, upper };

struct CopyOptions {
  /// A read from global memory leaves nothing in L2.
  bool bypass_l2 = false;
  /// FIXPIPE follows the MMAD before it piece by piece, as the next MMAD follows FIXPIPE, with no
  /// flags between them. Those MMADs need the option too.
  bool unit_flag = false;
};

struct MmadOptions {
  bool accumulate = false;
  bool unit_flag = false;
  /// For MX operands: a column per 32 values.
  std::optional<Buffer> a_scales = {};
  std::optional<Buffer> b_scales = {};
};

/// The contents of a buffer that a vector instruction reads.
struct Values {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::span<const double> all;

  /// Throws Error outside the buffer.
  double at(std::int64_t row, std::int64_t column) const;
};

/// One element of a vector instruction's result. It is then rounded to nearest even, and integers
/// saturate.
using Formula =
    std::function<double(std::span<const Values> inputs, std::int64_t row, std::int64_t column)>;

/// A handle to one core of a Program, which must outlive it.
class Core {
 public:
  CoreKind kind() const;
  /// Among the cores of its kind. Vector cores 2i and 2i + 1 belong to cube core i.
  int index() const;

  Buffer allocate(std::string name, Memory memory, Format format, std::int64_t height,
                  std::int64_t width, Bank bank = Bank::lower, Line line = Line::here()) const;

  /// The two memories choose the pipe. Only FIXPIPE converts, from float32 to any float format.
  void copy(const Buffer& to, const Buffer& from, const CopyOptions& options = {},
            Line line = Line::here()) const;
  /// As `copy` from UB to global memory, but over the link between ranks.
  void send(const Buffer& to, const Buffer& from, Line line = Line::here()) const;
  /// `c = a @ b.T`, in L0C, L0A and L0B. `c` is int32 for int8 operands, and otherwise float32.
  void mmad(const Buffer& c, const Buffer& a, const Buffer& b, const MmadOptions& options = {},
            Line line = Line::here()) const;
  /// Work on pipe V that takes `passes` sweeps over its largest operand. `name` is a literal.
  void compute(const char* name, const Buffer& out, std::initializer_list<Buffer> inputs,
               int passes, Formula formula, Line line = Line::here()) const;

  /// SetFlag and WaitFlag count like a semaphore: the nth wait passes after the nth set.
  void set_flag(Pipe from, Pipe to, int id, Line line = Line::here()) const;
  void wait_flag(Pipe from, Pipe to, int id, Line line = Line::here()) const;
  /// A cube core's flag reaches both of its vector cores, and its wait needs the flags of both.
  void set_cross_core_flag(Pipe after, int id, Line line = Line::here()) const;
  void wait_cross_core_flag(Pipe before, int id, Line line = Line::here()) const;

  /// PipeBarrier<P>, which orders that pipe and no other.
  void pipe_barrier(Pipe pipe, Line line = Line::here()) const;
  /// PipeBarrier<ALL>, which drains this core.
  void pipe_barrier_all(Line line = Line::here()) const;
  /// Drains this core, and waits until every core of the kind `among` has done so.
  void cross_core_barrier(CoreKind among, Line line = Line::here()) const;

 private:
  friend class Program;
  Core(detail::Recording& recording, int number) : recording_(&recording), number_(number) {}

  detail::Recording* recording_;
  int number_;
};

class Program {
 public:
  explicit Program(const Chip& chip);
  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  const Chip& chip() const;
  Core cube(int index);
  Core vector(int index);

  /// A matrix in global memory. Only `execute` touches its data, which may be null otherwise.
  Buffer input(std::string name, const View& view, Line line = Line::here());
  Buffer output(std::string name, const MutableView& view, Line line = Line::here());
  /// The scales of a quantized matrix, with a row for each of its rows.
  Buffer input_scales(std::string name, const View& view, Line line = Line::here());
  Buffer output_scales(std::string name, const MutableView& view, Line line = Line::here());
  /// Global memory that starts unwritten, as the buffers of the cores do.
  Buffer workspace(std::string name, Format format, std::int64_t height, std::int64_t width,
                   Line line = Line::here());

  /// For the library's own use.
  const detail::Recording& internals() const { return *recording_; }
  detail::Recording& internals() { return *recording_; }

 private:
  std::unique_ptr<detail::Recording> recording_;
};

}  // namespace tilefold::ascend
