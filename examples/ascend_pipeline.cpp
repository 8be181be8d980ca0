// A pipeline of your own on the model of the Ascend AI core: one vector core quantizes rows to
// int8. It is written twice, first with a fault that would compile cleanly for the device.
#include <cstdio>
#include <vector>

#include "tilefold/ascend.hpp"

namespace {

using namespace tilefold;
using namespace tilefold::ascend;

constexpr int rows = 8;
constexpr int columns = 1024;

double times_ten(std::span<const Values> inputs, std::int64_t row, std::int64_t column) {
  return 10 * inputs[0].at(row, column);
}

Program write_kernel(const View& x, const MutableView& y, bool with_fault) {
  Program program(find_chip("ascend910b1"));
  const Buffer in = program.input("x", x);
  const Buffer out = program.output("y", y);
  const Core core = program.vector(0);
  const Buffer values = core.allocate("values", Memory::ub, Format::float32, 2, columns);
  const Buffer codes = core.allocate("codes", Memory::ub, Format::int8, rows, columns);

  Ring loads(core, Pipe::mte2, Pipe::vector, 2);
  for (int row = 0; row < rows; ++row) {
    const Buffer stage = values.rows(loads.acquire(), 1);
    core.copy(stage, in.rows(row, 1));
    loads.hand_over();
    core.compute("quantization", codes.rows(row, 1), {stage}, 2, times_ten);
    loads.release();
    if (with_fault) {
      core.pipe_barrier(Pipe::vector);
    } else {
      core.set_flag(Pipe::vector, Pipe::mte3, 0);
      core.wait_flag(Pipe::vector, Pipe::mte3, 0);
    }
    core.copy(out.rows(row, 1), codes.rows(row, 1));
  }
  loads.drain();
  return program;
}

}  // namespace

int main() {
  const std::vector<float> x(rows * columns, 4.2F);
  std::vector<std::int8_t> y(x.size());
  for (const bool with_fault : {true, false}) {
    const Program program = write_kernel(View(x.data(), {rows, columns}),
                                         {Format::int8, {rows, columns}, y.data()}, with_fault);
    const std::vector<Fault> faults = check(program);
    for (const Fault& fault : faults) std::puts(to_string(fault).c_str());
    const double time_us = execute(program).time_us;
    std::printf("%s: %.2f us, y = %d\n", with_fault ? "faulty" : "mended", time_us, y.back());
    if (faults.empty() == with_fault || (y.back() == 42) == with_fault) return 1;
  }
  return 0;
}
