// The kernels on random data, each with the library's result beside it.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/data.hpp"
#include "tilefold/ascend.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::ascend {

/// A chip with few cores, so that small shapes take several rounds.
Chip small_chip(const char* name, int cube_cores);

/// The reports of `check`, one after another.
std::string reports(const Program& program);

/// What `action` throws.
std::string error_of(const std::function<void()>& action);

class KernelCase {
 public:
  static KernelCase matmul(const Chip& chip, const MatmulShape& shape, const Tiling& tiling);
  static KernelCase all_to_all(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                               const Exchange& exchange);
  static KernelCase grouped(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                            const std::vector<std::int64_t>& counts, RowSchedule schedule);
  static KernelCase grouped_k(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                              const std::vector<std::int64_t>& counts);
  static KernelCase swiglu(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                           const std::vector<std::int64_t>& counts, RowSchedule schedule);

  Program& program() { return program_; }
  View out() const { return out_; }
  View expected() const { return expected_; }

  /// Poisons the output, executes `program`, and counts the values that are not the library's:
  /// bit for bit, except that SwiGLU may be one int8 step off.
  std::int64_t wrong_values(const Program& program);
  std::int64_t wrong_values() { return wrong_values(program_); }

 private:
  KernelCase(const Chip& chip, const MatmulShape& shape, const Shape& weights, Format out_format,
             const Shape& out, std::int64_t group = 0);

  Tensor a_;
  Tensor w_;
  Tensor out_;
  Tensor expected_;
  Program program_;
};

}  // namespace tilefold::ascend
