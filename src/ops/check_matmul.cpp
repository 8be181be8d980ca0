#include "ops/check_matmul.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "formats/weights.hpp"

namespace tilefold::detail {
namespace {

void check_nesting(const char* op, const Path& path) {
  const Index a = path.a == Format::mxfp4 && path.on_integers() ? mx_block : path.a_group;
  const Index w = path.w == Format::mxfp4 && path.on_integers() ? mx_block : path.w_group;
  if (a > 0 && w > 0 && a % w != 0 && w % a != 0) {
    fail(op, ": a has a scale per ", a, " values and w one per ", w,
         ", but one size must divide the other");
  }
}

void check_raw_sums(Argument argument, bool has_raw_sums) {
  if (has_raw_sums) return;
  argument.refuse(
      " is int32, which needs int8 or per_token activations and int8 weights, both without groups");
}

void check_bias(const char* op, const View& bias, bool has_raw_sums, Index groups, Index n) {
  const Argument argument = {op, "bias"};
  check_layout(argument, bias);
  if (bias.format == Format::int32) {
    check_raw_sums(argument, has_raw_sums);
  } else {
    check_floats(argument, bias);
  }
  check_same_shape(argument, bias.shape,
                   bias.shape.rows == 1 || groups == 1 ? Shape{n} : Shape{groups, n});
}

void check_options(const char* op, const MatmulOptions& options) {
  check_enum({op, "input_format"}, options.input_format);
  check_enum({op, "scale_rule"}, options.scale_rule);
  if (options.scale_rule == ScaleRule::search) {
    fail(op, ": scale_rule cannot be search, which is only for quantizing weights");
  }
  check_activation(op, options.activation);
  for (const Step& step : options.steps) {
    if (!step.apply) fail(op, ": a step has no function");
    if (step.after > Stage::residual)
      fail(op, ": a step follows the unknown stage ", int(step.after));
  }
}

const char* name_of(Groups::Kind kind) {
  return kind == Groups::Kind::counts ? "counts" : kind == Groups::Kind::ends ? "ends" : "pairs";
}

[[noreturn]] void refuse_total(const char* op, const Groups& groups, Index total) {
  const std::size_t step = groups.kind == Groups::Kind::pairs ? 2 : 1;
  long double sum = 0;
  for (std::size_t i = step - 1; i < groups.list.size(); i += step) sum += groups.list[i];
  const bool cumulative =
      step == 1 && std::ranges::is_sorted(groups.list) && groups.list.back() <= total;
  fail(op, ": the ", name_of(groups.kind), " add up to ", std::setprecision(20), sum,
       ", but a has only ", total,
       cumulative ? "; if the list is cumulative, pass it as ends" : "");
}

}  // namespace

WeightsInfo::WeightsInfo(const PackedWeights& w) : shape(w.shape()) {
  const Weights& gate = w.internals();
  const Weights& up = w.up_internals() == nullptr ? gate : *w.up_internals();
  const auto part_of = [](const Weights& it) {
    return Part{it.format, it.group, it.is_in_rows() ? &it.rows : nullptr};
  };
  parts = {part_of(gate), part_of(up)};
}

void check_activation(const char* op, const Activation& activation) {
  check_enum({op, "activation"}, activation.kind);
  if (activation.kind != ActivationKind::swiglu_clamped &&
      activation.kind != ActivationKind::swiglu_capped) {
    return;
  }
  if (!std::isfinite(activation.alpha))
    fail(op, ": the activation's alpha must be finite, not ", activation.alpha);
  if (!std::isfinite(activation.shift)) {
    fail(op, ": the activation's shift must be finite, not ", activation.shift);
  }
  if (!(activation.limit >= 0))
    fail(op, ": the activation's limit must be at least 0, not ", activation.limit);
}

void check_packable(const char* op, const View& weights, Gated gated) {
  const Argument argument = {op, "weights", true};
  const Shape& shape = weights.shape;
  check_input(argument, weights);
  check_enum({op, "gated"}, gated);
  if (weights.format == Format::int32) argument.refuse(" cannot be int32");
  if (shape.rank < 2) argument.refuse(" must be [N, K] or [E, N, K], not ", shape);
  if (shape.columns > max_k)
    argument.refuse(" have K = ", shape.columns, ", but the limit is ", max_k);
  if (shape.matrices > max_groups)
    argument.refuse(" have ", shape.matrices, " matrices, but the limit is ", max_groups);
  if (gated != Gated::none && shape.rows % 2 != 0)
    argument.refuse(" are gated, but have an odd N = ", shape.rows);
}

void for_each_matrix(const char* op, Index count, const std::function<View(std::int64_t)>& matrix,
                     Gated gated, FunctionRef<void(Index, const View&, const Shape&)> visit) {
  if (count < 1 || count > max_groups)
    fail(op, ": count must be from 1 to ", max_groups, ", not ", count);
  if (!matrix) fail(op, ": there is no function to give the matrices");
  View first;
  for (Index index = 0; index < count; ++index) {
    const View view = matrix(index);
    check_packable(op, view, gated);
    if (view.shape.matrices != 1) fail(op, ": matrix ", index, " must be [N, K], not ", view.shape);
    if (index == 0) first = view;
    if (view.format != first.format || view.shape != first.shape || view.group != first.group) {
      fail(op, ": matrix ", index, " is ", view.format, " ", view.shape, " with group ", view.group,
           ", but the first is ", first.format, " ", first.shape, " with group ", first.group);
    }
    const Shape whole = {count, view.shape.rows, view.shape.columns};
    check_shape({op, "weights"}, whole);
    visit(index, view, whole);
  }
}

void check_matmul_shapes(const char* op, const View& a, const WeightsInfo& w, const View& out,
                         const MatmulOptions& options, Grouping grouping) {
  check_layout({op, "a"}, a);
  check_layout({op, "out"}, out);
  check_options(op, options);
  if (a.format == Format::int32) fail(op, ": a cannot be int32");
  if (a.shape.rank > 2) fail(op, ": a must be [M, K], not ", a.shape);
  if (grouping != Grouping::along_m && w.shape.matrices != 1)
    fail(op, ": w must be one matrix, not ", w.shape);
  if (a.shape.columns != w.shape.columns)
    fail(op, ": a is ", a.shape, " and w is ", w.shape, ", but they must agree in K");
  const Index n = w.shape.rows;
  const bool gated = is_gated(options.activation.kind);
  if (gated && n % 2 != 0)
    fail(op, ": ", options.activation.kind, " needs an even N, but w is ", w.shape);

  const Index groups = grouping == Grouping::along_k ? out.shape.matrices : w.shape.matrices;
  if (groups > max_groups)
    fail(op, ": out has ", groups, " matrices, but the limit is ", max_groups);
  const Index columns = gated ? n / 2 : n;
  const Shape expected = grouping == Grouping::along_k ? Shape{groups, a.shape.rows, columns}
                                                       : Shape{a.shape.rows, columns};
  check_same_shape({op, "out"}, out.shape, expected);

  bool has_raw_sums = true;
  for (const WeightsInfo::Part& part : w.parts) {
    const Path path(a.format, a.group, options.input_format, part.format, part.group);
    check_nesting(op, path);
    has_raw_sums = has_raw_sums && path.has_raw_sums();
  }
  if (options.bias) check_bias(op, *options.bias, has_raw_sums, groups, n);
  if (options.residual) {
    check_layout({op, "residual"}, *options.residual);
    check_floats({op, "residual"}, *options.residual);
    check_same_shape({op, "residual"}, options.residual->shape, expected);
  }
  if (out.format != Format::int32) return;
  check_raw_sums({op, "out"}, has_raw_sums);
  if ((options.bias && options.bias->format != Format::int32) || options.residual ||
      options.activation.kind != ActivationKind::none || !options.steps.empty()) {
    fail(op, ": out is int32, which takes no float bias, activation, residual or steps");
  }
}

void check_matmul_memory(const char* op, const View& a, const WeightsInfo& w, const View& out,
                         const MatmulOptions& options) {
  check_input({op, "a"}, a);
  check_output({op, "out"}, out);
  if (options.bias) check_input({op, "bias"}, *options.bias);
  if (options.residual) check_input({op, "residual"}, *options.residual);
  check_apart({op, "out"}, out, a, w, options, true);
}

void check_apart_from_weights(Argument argument, const View& out, const char* name,
                              const WeightsInfo& w) {
  for (const WeightsInfo::Part& part : w.parts) {
    if (part.rows != nullptr) check_apart(argument, out, name, *part.rows);
  }
}

void check_apart(Argument argument, const View& out, const View& a, const WeightsInfo& w,
                 const MatmulOptions& options, bool is_own) {
  check_apart(argument, out, "a", a);
  check_apart_from_weights(argument, out, "w", w);
  if (options.bias) check_apart(argument, out, "bias", *options.bias);
  if (options.residual && !(is_own && same_view(out, *options.residual))) {
    check_apart(argument, out, "residual", *options.residual);
  }
}

Index count_groups(const char* op, const Groups& groups, Index expected, Grouping grouping) {
  const Index size = std::ssize(groups.list);
  if (groups.kind > Groups::Kind::pairs)
    fail(op, ": the group list has the unknown kind ", int(groups.kind));
  if (groups.kind != Groups::Kind::pairs) {
    if (size == expected) return size;
    fail(op, ": there are ", size, " ", name_of(groups.kind), ", but ",
         grouping == Grouping::along_k ? "out" : "w", " has ", expected, " matrices");
  }
  if (grouping == Grouping::along_k) fail(op, ": groups along K are counts or ends, not pairs");
  if (size % 2 != 0) fail(op, ": pairs need an even number of entries, not ", size);
  if (size / 2 > max_groups)
    fail(op, ": there are ", size / 2, " pairs, but the limit is ", max_groups);
  return size / 2;
}

Index for_each_group(const char* op, const Groups& groups, Index matrices, Index total,
                     FunctionRef<void(Index, Range)> visit) {
  const bool pairs = groups.kind == Groups::Kind::pairs;
  Index begin = 0;
  for (Index index = 0; index < std::ssize(groups.list) / (pairs ? 2 : 1); ++index) {
    const Index matrix = pairs ? groups.list[2 * index] : index;
    Index entry = groups.list[pairs ? 2 * index + 1 : index];
    if (matrix < 0 || matrix >= matrices)
      fail(op, ": pair ", index, " names expert ", matrix, ", but w has ", matrices);
    if (groups.kind == Groups::Kind::ends) {
      if (entry < begin)
        fail(op, ": ends must not fall, but entry ", index, " is ", entry, " after ", begin);
      if (entry > total)
        fail(op, ": entry ", index, " of the ends is ", entry, ", but a has only ", total);
      entry -= begin;
    }
    if (entry < 0) fail(op, ": group ", index, " has the negative count ", entry);
    if (entry > total - begin) refuse_total(op, groups, total);
    visit(matrix, {begin, begin + entry});
    begin += entry;
  }
  return begin;
}

}  // namespace tilefold::detail
