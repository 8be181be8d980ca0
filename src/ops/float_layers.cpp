#include "ops/float_layers.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "ops/check_floats.hpp"

namespace tilefold::detail {
namespace {

/// Passes each row through `change(values, row_of_gains)`, both padded with zeros.
template <typename Change>
void change_rows(const char* op, const View& x, const std::optional<View>& gains, float shift,
                 const MutableView& out, const Context& context, const Change& change) {
  const Shape shape = {x.shape.rows, x.shape.columns};
  check_float_output(op, out, shape);
  check_float_input({op, "x"}, x, shape, out);
  if (gains) check_float_input({op, "gains"}, *gains, {shape.columns}, out);
  Team team(op, context);
  if (shape.columns == 0) return;
  const Index width = kernel_width(shape.columns);
  float* memory = team.in_workspace(
      [&](Arena& arena) { return arena.take<float>(team.workers() * 2 * width); });
  team.run_rows(op, shape.rows, double(width), [&](Index worker, Range rows) {
    float* values = memory + worker * 2 * width;
    float* factors = values + width;
    if (gains) {
      load_padded(team.kernels(), *gains, 0, factors);
      for (Index i = 0; shift != 0 && i < shape.columns; ++i) factors[i] += shift;
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      load_padded(team.kernels(), x, row, values);
      change(attention_kernels(team.isa()), values, factors, width);
      store_floats(team.kernels(), values, out, row);
    }
  });
}

}  // namespace

void pointwise(Pointwise function, const View& x, const MutableView& out, const Context& context) {
  change_rows("pointwise", x, {}, 0, out, context,
              [&](const AttentionKernels& kernels, float* values, const float*, Index width) {
                kernels.apply_pointwise(function, values, width);
              });
}

void rms_norm(const View& x, const View& gains, float shift, float epsilon, const MutableView& out,
              const Context& context) {
  change_rows(
      "rms_norm", x, gains, shift, out, context,
      [&](const AttentionKernels& kernels, float* values, const float* factors, Index width) {
        kernels.divide_by_rms(values, factors, width, float(x.shape.columns), epsilon);
      });
}

}  // namespace tilefold::detail
