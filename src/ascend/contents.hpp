// The bytes in every buffer while a program is executed, and what each instruction does to them.
#pragma once

#include <vector>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

class Contents {
 public:
  /// Throws if an input or an output has no data.
  explicit Contents(const Recording& recording);

  /// The instruction's operands lie within their allocations.
  void apply(const Instruction& instruction);

 private:
  std::byte* element(const Buffer& buffer, Index row, Index column);
  std::uint32_t load(const Buffer& buffer, Index row, Index column);
  void store(const Buffer& buffer, Index row, Index column, std::uint32_t code);
  std::vector<double> values(const Buffer& buffer);
  std::vector<double> scaled_values(std::span<const Buffer> operands, std::size_t which);

  void copy(const Buffer& to, const Buffer& from);
  void multiply(std::span<const Buffer> operands, bool accumulate);
  void compute(std::span<const Buffer> operands, const Formula& formula);

  const Recording& recording_;
  /// Of the allocations that the caller does not own, once they are touched.
  std::vector<std::vector<std::byte>> storage_;
};

}  // namespace tilefold::ascend::detail
