// Checks of the operands of a matmul against each other. Like those in check.hpp, they serve every
// back end.
#pragma once

#include <array>

#include "ops/check.hpp"
#include "plan/path.hpp"
#include "support/function_ref.hpp"

namespace tilefold::detail {

/// What a check needs to know of packed weights.
struct WeightsInfo {
  struct Part {
    Format format;
    Index group;
    /// Where the weights lie, if they are in rows. That may be the caller's memory.
    const View* rows = nullptr;
  };

  Shape shape;
  /// The gate and the up of joined weights. Other weights are here twice.
  std::array<Part, 2> parts;

  WeightsInfo(const PackedWeights& w);
  template <typename Packed>
  WeightsInfo(const Packed& w)
      : shape(w.shape()), parts{{{w.format(), w.group()}, {w.format(), w.group()}}} {}
};

enum class Grouping : std::uint8_t { none, along_m, along_k };

void check_activation(const char* op, const Activation& activation);

/// That `[N, K]` or `[E, N, K]` weights can be packed.
void check_packable(const char* op, const View& weights, Gated gated);

/// Fetches, checks and then visits each matrix of weights that arrive one at a time.
void for_each_matrix(const char* op, Index count, const std::function<View(std::int64_t)>& matrix,
                     Gated gated,
                     FunctionRef<void(Index index, const View& view, const Shape& whole)> visit);

/// Formats, shapes and options, which is all that a workspace query reads.
void check_matmul_shapes(const char* op, const View& a, const WeightsInfo& w, const View& out,
                         const MatmulOptions& options, Grouping grouping);

/// Pointers, strides and overlaps.
void check_matmul_memory(const char* op, const View& a, const WeightsInfo& w, const View& out,
                         const MatmulOptions& options);

void check_apart_from_weights(Argument argument, const View& out, const char* name,
                              const WeightsInfo& w);

/// That `out` overlaps none of the inputs of a matmul. Its own residual may be the same view.
void check_apart(Argument argument, const View& out, const View& a, const WeightsInfo& w,
                 const MatmulOptions& options, bool is_own);

/// The number of groups in a list, of which there must be `expected` unless it is pairs.
Index count_groups(const char* op, const Groups& groups, Index expected, Grouping grouping);

/// Checks each group of a counted list and then visits it. Together they cover at most `total` rows
/// or columns. Returns where the last one ends.
Index for_each_group(const char* op, const Groups& groups, Index matrices, Index total,
                     FunctionRef<void(Index matrix, Range range)> visit);

/// Checks the shapes of each problem, or everything, and says which one is at fault.
template <typename AnyProblem>
void check_problems(const char* op, std::span<const AnyProblem> problems, bool with_memory) {
  if (std::ssize(problems) > max_groups)
    fail(op, ": there are ", problems.size(), " problems, but the limit is ", max_groups);
  for (const AnyProblem& problem : problems) {
    try {
      check_matmul_shapes(op, problem.a, problem.w, problem.out, problem.options, Grouping::none);
      if (!with_memory) continue;
      check_matmul_memory(op, problem.a, problem.w, problem.out, problem.options);
      for (const AnyProblem& earlier : problems.first(&problem - problems.data())) {
        check_apart({op, "out"}, problem.out, "the out of another problem", earlier.out);
        check_apart({op, "out"}, problem.out, earlier.a, earlier.w, earlier.options, false);
        check_apart({op, "the out of another problem"}, earlier.out, problem.a, problem.w,
                    problem.options, false);
      }
    } catch (const Error& error) {
      fail(error.what(), " (problem ", &problem - problems.data(), ")");
    }
  }
}

}  // namespace tilefold::detail
