// out = epilogue(a @ w.T), with `a` of [M, K] and `w` of [N, K]. A row of the result depends on
// that row of `a` and on the weights alone, bit for bit. docs/numerics.md defines the arithmetic.
//
// `out` is [M, N], or [M, N / 2] after a gated activation, and its format chooses the last step: a
// float cast, raw int32 sums, or quantization. It must not overlap an input, except that it may be
// the residual itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tilefold/epilogue.hpp"
#include "tilefold/pack.hpp"
#include "tilefold/quantize.hpp"
#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// K is at most this, so that int32 sums cannot overflow.
inline constexpr std::int64_t max_k = (1 << 17) - 1;
inline constexpr std::int64_t max_groups = 1 << 16;

/// What becomes of float activations. Quantized activations are used as they are.
enum class InputFormat : std::uint8_t {
  precise,    ///< At least about as accurate as int8 with a scale per 32 values.
  per_token,  ///< int8 with one scale per row: classic W8A8.
  bfloat16,   ///< No 8-bit step: W8A16 and W4A16.
  mxfp4,
  mxfp8_e4m3,
  mxfp8_e5m2,
};

std::string_view to_string(InputFormat format);
InputFormat parse_input_format(std::string_view name);

struct MatmulOptions {
  InputFormat input_format = InputFormat::precise;
  /// For an MX `input_format` and an MX output.
  ScaleRule scale_rule = ScaleRule::floor;
  /// `[N]`, or `[groups, N]`. Floats are added after the scales, and int32 to the raw sums.
  std::optional<View> bias = {};
  Activation activation = {};
  /// Floats of the output's shape, added after the activation.
  std::optional<View> residual = {};
  std::span<const Step> steps = {};
};

/// The sizes of consecutive groups. The constructor's name says how to read the list, which must
/// outlive the call that uses it. Groups may be empty.
struct Groups {
  enum class Kind : std::uint8_t { counts, ends, pairs };

  Kind kind;
  std::span<const std::int64_t> list;

  /// The size of each group.
  static Groups counts(std::span<const std::int64_t> list) { return {Kind::counts, list}; }
  /// The cumulative end of each group.
  static Groups ends(std::span<const std::int64_t> list) { return {Kind::ends, list}; }
  /// `expert, count, expert, count, ...`: experts in any order, left out or repeated. Along M only.
  static Groups pairs(std::span<const std::int64_t> list) { return {Kind::pairs, list}; }
};

/// One of several unrelated multiplications.
struct Problem {
  View a;
  PackedWeights w;
  MutableView out;
  MatmulOptions options = {};
};

void matmul(const View& a, const PackedWeights& w, const MutableView& out,
            const MatmulOptions& options = {}, const Context& context = {});

/// Runs unrelated problems, each with its own shape and formats, as one job.
void matmul(std::span<const Problem> problems, const Context& context = {});

/// Consecutive rows of `a` meet consecutive matrices of `w`, which is `[E, N, K]`. Rows past the
/// last group come out zero.
void grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                    const MutableView& out, const MatmulOptions& options = {},
                    const Context& context = {});

/// Group g multiplies its own slice of K into matrix g of `out`, which is `[G, M, N]`. The sums of
/// an empty group are zero.
void grouped_matmul_k(const View& a, const PackedWeights& w, const Groups& groups,
                      const MutableView& out, const MatmulOptions& options = {},
                      const Context& context = {});

/// Row s of `out`, floats of `[S, N]`, comes from matrix `ids[s]` of `w`, or is zero if that id is
/// -1 or E. `a` is `[T, K]` for any T that divides S, and each of its rows serves S / T consecutive
/// slots. The bits are those of `grouped_matmul`. It takes no residual or steps.
void indexed_matmul(const View& a, const PackedWeights& w, std::span<const std::int32_t> ids,
                    const MutableView& out, const MatmulOptions& options = {},
                    const Context& context = {});

/// The bytes of `Context::workspace` that suffice for `matmul`, `grouped_matmul` or
/// `grouped_matmul_k` on these operands, under any list of at most one group per matrix of `w` or
/// of `out`. Only formats and shapes are read.
std::size_t workspace_size(const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options = {}, const Context& context = {});

/// The same for `grouped_matmul` under any list as long as `groups`, as pairs may be.
std::size_t workspace_size(const View& a, const PackedWeights& w, const Groups& groups,
                           const View& out, const MatmulOptions& options = {},
                           const Context& context = {});

std::size_t workspace_size(std::span<const Problem> problems, const Context& context = {});

/// The same for `indexed_matmul` under any ids.
std::size_t indexed_workspace_size(const View& a, const PackedWeights& w, const View& out,
                                   const MatmulOptions& options = {}, const Context& context = {});

}  // namespace tilefold
