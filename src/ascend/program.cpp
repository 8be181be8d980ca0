#include "tilefold/ascend/program.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ascend/recording.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

constexpr Index max_dimension = Index{1} << 28;
constexpr Index alignment = 32;

template <typename... Parts>
[[noreturn]] void fail_at(const Line& line, const Parts&... parts) {
  fail(line, ": ", parts...);
}

bool has_pipe(CoreKind kind, Pipe pipe) {
  if (pipe == Pipe::scalar || pipe == Pipe::mte2) return true;
  return (pipe == Pipe::vector || pipe == Pipe::mte3) == (kind == CoreKind::vector);
}

void require_pipe(CoreKind kind, Pipe pipe, const Line& line) {
  if (!has_pipe(kind, pipe)) fail_at(line, "a ", kind, " core has no pipe ", pipe);
}

Shape shape_of(const Buffer& buffer) { return {buffer.height, buffer.width}; }

const Allocation& allocation_of(const Recording& recording, const Buffer& buffer,
                                const Line& line) {
  if (buffer.allocation < 0 || buffer.allocation >= std::ssize(recording.allocations)) {
    fail_at(line, "the buffer was not allocated in this program");
  }
  if (std::min(buffer.height, buffer.width) < 0 ||
      std::max({buffer.height, buffer.width, buffer.first_row, buffer.first_column}) >
          max_dimension) {
    fail_at(line, "no part of '", recording[buffer].name, "' can have the shape ", shape_of(buffer),
            " at row ", buffer.first_row, " and column ", buffer.first_column);
  }
  return recording[buffer];
}

void require_memory(const Recording& recording, const Buffer& buffer, Memory memory,
                    const Line& line) {
  const Allocation& allocation = allocation_of(recording, buffer, line);
  if (allocation.memory != memory) {
    fail_at(line, "'", allocation.name, "' is in ", allocation.memory, ", and must be in ", memory);
  }
}

void append(Recording& recording, Instruction instruction, std::span<const Buffer> operands = {}) {
  const Line& line = instruction.line;
  require_pipe(recording.kind(instruction.core), instruction.pipe, line);
  if (recording.code.size() == max_instructions) {
    fail("the kernel has over ", max_instructions, " instructions, which is the model's limit");
  }
  for (const Buffer& operand : operands) {
    const Allocation& allocation = recording[operand];
    const bool direct = instruction.pipe == Pipe::fixpipe && allocation.memory == Memory::ub;
    const int owner = direct ? recording.cluster(allocation.core) : allocation.core;
    if (owner >= 0 && owner != instruction.core) {
      fail_at(line, "'", allocation.name, "' belongs to another core");
    }
  }
  if (!operands.empty() && recording[operands.front()].role == Role::input) {
    fail_at(line, "'", recording[operands.front()].name, "' is an input, and cannot be written");
  }
  instruction.first_operand = static_cast<int>(recording.operands.size());
  instruction.operand_count = static_cast<int>(operands.size());
  recording.operands.insert(recording.operands.end(), operands.begin(), operands.end());
  recording.code.push_back(instruction);
}

std::optional<Pipe> route(const Chip& chip, Memory from, Memory to) {
  if (from == Memory::global && (to == Memory::l1 || to == Memory::ub)) return Pipe::mte2;
  if (from == Memory::l1 && to >= Memory::l0a && to <= Memory::l0b_scales) return Pipe::mte1;
  if (from == Memory::ub && to == Memory::global) return Pipe::mte3;
  if (from == Memory::l0c && (to == Memory::global || (to == Memory::ub && chip.l0c_to_ub))) {
    return Pipe::fixpipe;
  }
  return std::nullopt;
}

Pipe check_copy(const Recording& recording, const Buffer& to, const Buffer& from,
                const Line& line) {
  const Allocation& source = allocation_of(recording, from, line);
  const Allocation& target = allocation_of(recording, to, line);
  const std::optional<Pipe> pipe = route(recording.chip, source.memory, target.memory);
  if (!pipe) {
    fail_at(line, recording.chip.name, " has no path from ", source.memory, " to ", target.memory);
  }
  const bool casts =
      *pipe == Pipe::fixpipe && source.format == Format::float32 && is_float(target.format);
  if (to.height != from.height || to.width != from.width ||
      (source.format != target.format && !casts)) {
    fail_at(line, *pipe, " cannot copy ", source.format, " ", shape_of(from), " of '", source.name,
            "' to ", target.format, " ", shape_of(to), " of '", target.name, "'");
  }
  return *pipe;
}

Buffer add(Recording& recording, Allocation allocation) {
  if (std::min(allocation.height, allocation.width) < 0 ||
      std::max(allocation.height, allocation.width) > max_dimension) {
    fail_at(allocation.line, "'", allocation.name, "' cannot have the shape ",
            Shape{allocation.height, allocation.width});
  }
  // The lower bank fills upwards and the upper downwards, so they are full when they meet.
  const Index capacity = recording.chip.capacity(allocation.memory);
  const Index size = round_up(allocation.bytes(), alignment);
  Index lower = 0;
  Index upper = 0;
  for (const Allocation& other : recording.allocations) {
    if (other.core != allocation.core || other.memory != allocation.memory) continue;
    (other.bank == Bank::lower ? lower : upper) += round_up(other.bytes(), alignment);
  }
  allocation.address = allocation.bank == Bank::lower ? lower : capacity - upper - size;
  allocation.used = lower + upper + size;
  if (allocation.memory == Memory::global && allocation.used > capacity) {
    fail("with '", allocation.name, "', the kernel needs ", allocation.used,
         " bytes of global memory, and the model has ", capacity);
  }
  const Buffer whole{static_cast<int>(recording.allocations.size()), 0, 0, allocation.height,
                     allocation.width};
  recording.allocations.push_back(std::move(allocation));
  return whole;
}

Buffer bind_view(Recording& recording, std::string name, const View& view, Role role,
                 const Line& line) {
  if (view.shape.matrices != 1) {
    fail_at(line, "'", name, "' has the shape ", view.shape, ", and must be one matrix");
  }
  return add(recording, {.name = std::move(name),
                         .line = line,
                         .format = view.format,
                         .height = view.shape.rows,
                         .width = view.shape.columns,
                         .role = role,
                         .data = view.data,
                         .strides = view.strides});
}

View scales_of(const View& view, const Line& line) {
  if (!is_quantized(view.format)) fail_at(line, view.format, " has no scales");
  View scales(is_mx(view.format) ? scale_bytes : Format::float32, view.shape, view.scales);
  scales.shape.columns = scales_per_row(view.format, view.shape.columns, view.group);
  scales.strides = view.scale_strides;
  return scales;
}

}  // namespace

std::vector<int> Recording::peers(int core, Reach reach) const {
  const bool is_cube = kind(core) == CoreKind::cube;
  if (reach == Reach::cluster && !is_cube) return {cluster(core)};
  const bool all = reach == Reach::kind;
  std::vector<int> others(all ? launched.at(is_cube ? 0 : 1) : vectors_per_cube);
  std::iota(others.begin(), others.end(), all ? core - index(core) : vector_core(cluster(core), 0));
  return others;
}

const char* Recording::name_of(const Instruction& instruction) const {
  if (instruction.op == Op::compute) return vector_work[instruction.id].name;
  if (instruction.op == Op::mmad) return "multiply";
  if (instruction.op == Op::send) return "send";
  return instruction.pipe == Pipe::mte2 || instruction.pipe == Pipe::mte1 ? "load" : "store";
}

}  // namespace detail

using detail::Op;
using detail::Role;

std::string to_string(const Line& line) {
  const std::string_view path = line.file;
  return std::string(path.substr(path.rfind('/') + 1)) + ":" + std::to_string(line.number);
}

double Values::at(std::int64_t row, std::int64_t column) const {
  if (row < 0 || row >= height || column < 0 || column >= width) {
    detail::fail("a formula reads row ", row, " and column ", column, " of an input of ",
                 Shape{height, width});
  }
  return all[row * width + column];
}

CoreKind Core::kind() const { return recording_->kind(number_); }
int Core::index() const { return recording_->index(number_); }

Buffer Core::allocate(std::string name, Memory memory, Format format, std::int64_t height,
                      std::int64_t width, Bank bank, Line line) const {
  if (memory == Memory::global || (memory == Memory::ub) != (kind() == CoreKind::vector)) {
    detail::fail_at(line, "a ", kind(), " core cannot allocate '", name, "' in ", memory);
  }
  return detail::add(*recording_, {std::move(name), line, memory, format, height, width,
                                   Role::scratch, number_, bank});
}

void Core::copy(const Buffer& to, const Buffer& from, const CopyOptions& options, Line line) const {
  detail::Instruction copy{Op::copy, detail::check_copy(*recording_, to, from, line), number_,
                           line};
  copy.bypass_l2 = options.bypass_l2 && copy.pipe == Pipe::mte2;
  copy.unit_flag = options.unit_flag && copy.pipe == Pipe::fixpipe;
  copy.work = double(to.height * to.width);
  detail::append(*recording_, copy, std::array{to, from});
}

void Core::send(const Buffer& to, const Buffer& from, Line line) const {
  detail::require_memory(*recording_, from, Memory::ub, line);
  if (!(recording_->chip.link_bandwidth > 0)) {
    detail::fail_at(line, "send needs a chip whose link_bandwidth is positive");
  }
  detail::append(*recording_,
                 {Op::send, detail::check_copy(*recording_, to, from, line), number_, line},
                 std::array{to, from});
}

void Core::mmad(const Buffer& c, const Buffer& a, const Buffer& b, const MmadOptions& options,
                Line line) const {
  detail::Recording& recording = *recording_;
  detail::require_memory(recording, c, Memory::l0c, line);
  detail::require_memory(recording, a, Memory::l0a, line);
  detail::require_memory(recording, b, Memory::l0b, line);
  const Format format = recording[a].format;
  const Format sums = format == Format::int8 ? Format::int32 : Format::float32;
  if (recording.chip.multiply_adds(format) == 0 || recording[b].format != format ||
      recording[c].format != sums || a.width != b.width || c.height != a.height ||
      c.width != b.height) {
    detail::fail_at(line, recording.chip.name, " cannot multiply ", format, " ",
                    detail::shape_of(a), " by ", recording[b].format, " ", detail::shape_of(b),
                    " into ", recording[c].format, " ", detail::shape_of(c));
  }
  const auto checked = [&](const std::optional<Buffer>& scales, const Buffer& of, Memory memory) {
    if (!scales) detail::fail_at(line, format, " operands need scales in ", memory);
    detail::require_memory(recording, *scales, memory, line);
    const Shape needed{of.height, scales_per_row(format, of.width)};
    if (detail::shape_of(*scales) != needed || recording[*scales].format != scale_bytes) {
      detail::fail_at(line, "'", recording[*scales].name, "' must be ", needed, " scale bytes");
    }
    return *scales;
  };
  detail::Instruction mmad{Op::mmad, Pipe::mmad, number_, line};
  mmad.accumulate = options.accumulate;
  mmad.unit_flag = options.unit_flag;
  mmad.work = detail::multiply_work(format, c.height, c.width, a.width);
  if (is_mx(format)) {
    return detail::append(recording, mmad,
                          std::array{c, a, b, checked(options.a_scales, a, Memory::l0a_scales),
                                     checked(options.b_scales, b, Memory::l0b_scales)});
  }
  if (options.a_scales || options.b_scales) {
    detail::fail_at(line, format, " operands take no MX scales");
  }
  detail::append(recording, mmad, std::array{c, a, b});
}

void Core::compute(const char* name, const Buffer& out, std::initializer_list<Buffer> inputs,
                   int passes, Formula formula, Line line) const {
  if (name == nullptr || passes < 1 || !formula) {
    detail::fail_at(line, "compute needs a name, at least one pass and a formula");
  }
  std::vector<Buffer> operands = {out};
  operands.insert(operands.end(), inputs);
  std::int64_t elements = 0;
  for (const Buffer& operand : operands) {
    detail::require_memory(*recording_, operand, Memory::ub, line);
    elements = std::max(elements, operand.height * operand.width);
  }
  const auto work = static_cast<int>(recording_->vector_work.size());
  detail::Instruction compute{Op::compute, Pipe::vector, number_, line, work};
  const double lanes = recording_->chip.vector_elements;
  compute.work = passes * std::ceil(double(elements) / lanes) * lanes;
  detail::append(*recording_, compute, operands);
  recording_->vector_work.push_back({name, std::move(formula)});
}

void Core::set_flag(Pipe from, Pipe to, int id, Line line) const {
  detail::require_pipe(kind(), to, line);
  detail::append(*recording_, {Op::set, from, number_, line, id, to});
}

void Core::wait_flag(Pipe from, Pipe to, int id, Line line) const {
  detail::require_pipe(kind(), from, line);
  detail::append(*recording_, {Op::wait, to, number_, line, id, from});
}

void Core::set_cross_core_flag(Pipe after, int id, Line line) const {
  detail::append(*recording_, {Op::cross_core_set, after, number_, line, id});
}

void Core::wait_cross_core_flag(Pipe before, int id, Line line) const {
  detail::append(*recording_, {Op::cross_core_wait, before, number_, line, id});
}

void Core::pipe_barrier(Pipe pipe, Line line) const {
  detail::append(*recording_, {Op::pipe_barrier, pipe, number_, line});
}

void Core::pipe_barrier_all(Line line) const {
  detail::append(*recording_, {Op::drain, Pipe::scalar, number_, line});
}

void Core::cross_core_barrier(CoreKind among, Line line) const {
  pipe_barrier_all(line);
  detail::append(*recording_, {Op::barrier, Pipe::scalar, number_, line, static_cast<int>(among)});
}

Program::Program(const Chip& chip) : recording_(new detail::Recording{chip}) {
  detail::validate(chip);
}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

const Chip& Program::chip() const { return recording_->chip; }

Core Program::cube(int index) {
  if (index < 0 || index >= chip().cube_cores) {
    detail::fail(chip().name, " has no cube core ", index);
  }
  return {*recording_, index};
}

Core Program::vector(int index) {
  if (index < 0 || index >= chip().cube_cores * vectors_per_cube) {
    detail::fail(chip().name, " has no vector core ", index);
  }
  return {*recording_, chip().cube_cores + index};
}

Buffer Program::input(std::string name, const View& view, Line line) {
  return detail::bind_view(*recording_, std::move(name), view, Role::input, line);
}

Buffer Program::output(std::string name, const MutableView& view, Line line) {
  return detail::bind_view(*recording_, std::move(name), view, Role::output, line);
}

Buffer Program::input_scales(std::string name, const View& view, Line line) {
  return input(std::move(name), detail::scales_of(view, line), line);
}

Buffer Program::output_scales(std::string name, const MutableView& view, Line line) {
  return detail::bind_view(*recording_, std::move(name), detail::scales_of(view, line),
                           Role::output, line);
}

Buffer Program::workspace(std::string name, Format format, std::int64_t height, std::int64_t width,
                          Line line) {
  return detail::add(*recording_, {std::move(name), line, Memory::global, format, height, width});
}

}  // namespace tilefold::ascend
