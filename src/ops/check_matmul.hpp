// Checks of the operands of a matmul against each other. Like those in check.hpp, they serve every
// back end.
#pragma once

#include "ops/check.hpp"
#include "plan/path.hpp"
#include "support/function_ref.hpp"

namespace tilefold::detail {

/// What a check needs to know of packed weights.
struct WeightsInfo {
  Format format;
  Shape shape;
  Index group;

  template <typename Packed>
  WeightsInfo(const Packed& w) : format(w.format()), shape(w.shape()), group(w.group()) {}
};

enum class Grouping : std::uint8_t { none, along_m, along_k };

void check_activation(const char* op, const Activation& activation);

/// That `[N, K]` or `[E, N, K]` weights can be packed.
void check_packable(const char* op, const View& weights, Gated gated);

/// Formats, shapes and options, which is all that a workspace query reads.
void check_matmul_shapes(const char* op, const View& a, const WeightsInfo& w, const View& out,
                         const MatmulOptions& options, Grouping grouping);

/// Pointers, strides and overlaps.
void check_matmul_memory(const char* op, const View& a, const View& out,
                         const MatmulOptions& options);

/// That `out` overlaps none of the inputs of a matmul. Its own residual may be the same view.
void check_apart(Argument argument, const View& out, const View& a, const MatmulOptions& options,
                 bool is_own);

/// The number of groups in a list, of which there must be `expected` unless it is pairs.
Index count_groups(const char* op, const Groups& groups, Index expected, Grouping grouping);

/// Checks each group of a counted list and then visits it. Together they cover at most `total` rows
/// or columns. Returns where the last one ends.
Index for_each_group(const char* op, const Groups& groups, Index matrices, Index total,
                     FunctionRef<void(Index matrix, Range range)> visit);

}  // namespace tilefold::detail
