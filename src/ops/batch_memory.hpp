// Checks that no output of a batch of sequences overlaps another operand.
#pragma once

#include <limits>

#include "formats/access.hpp"
#include "ops/check.hpp"

namespace tilefold::detail {

/// The outputs of a call, for each of which `for_each(visit)` calls `visit(name, view)`. Views are
/// compared in pairs only if they lie among the outputs, which in a large batch is rare.
template <typename ForEach>
class Outputs {
 public:
  /// Checks each output, and that they lie apart.
  Outputs(const char* op, const ForEach& for_each) : op_(op), for_each_(for_each) {
    for_each([this](const char* name, const MutableView& view) {
      check_output({op_, name}, view);
      check_unwritten("another output", view);
      const Range range = address_range(view);
      hull_ = {std::min(hull_.begin, range.begin), std::max(hull_.end, range.end)};
      ++checked_;
    });
  }

  /// For a checked view. The output `except` may overlap it.
  void check_unwritten(const char* name, const View& view,
                       const MutableView* except = nullptr) const {
    const Range range = address_range(view);
    if (hull_.intersect(range).empty()) return;
    Index index = 0;
    for_each_([&](const char* output, const MutableView& written) {
      if (index++ < checked_ && &written != except &&
          !address_range(written).intersect(range).empty()) {
        check_apart({op_, output}, written, name, view);
      }
    });
  }

 private:
  const char* op_;
  ForEach for_each_;
  Index checked_ = 0;
  Range hull_ = {std::numeric_limits<Index>::max(), std::numeric_limits<Index>::min()};
};

}  // namespace tilefold::detail
