#include "ops/float_layers.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "ops/check_floats.hpp"
#include "tilefold/recurrent.hpp"

namespace tilefold::detail {
namespace {

/// Passes each row through `change(team, row, values, gains, spare_row, width)`. The values and
/// the gains are padded with zeros.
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
  float* memory =
      team.in_workspace([&](Arena& arena) { return take_row_memory(arena, team, width); });
  team.run_rows(op, shape.rows, double(width), [&](Index worker, Range rows) {
    float* values = memory + worker * 3 * width;
    float* factors = values + width;
    if (gains) {
      load_padded(team.kernels(), *gains, 0, factors);
      for (Index i = 0; shift != 0 && i < shape.columns; ++i) factors[i] += shift;
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      load_padded(team.kernels(), x, row, values);
      change(team, row, values, factors, factors + width, width);
      store_floats(team.kernels(), values, out, row);
    }
  });
}

}  // namespace

float* take_row_memory(Arena& arena, const Team& team, Index columns) {
  return arena.take<float>(team.workers() * 3 * kernel_width(columns));
}

void pointwise(Pointwise function, const View& x, const MutableView& out, const Context& context) {
  change_rows("pointwise", x, {}, 0, out, context,
              [&](const Team& team, Index, float* values, const float*, float*, Index width) {
                attention_kernels(team.isa()).apply_pointwise(function, values, width);
              });
}

void rms_norm(const View& x, const View& gains, float shift, float epsilon, const MutableView& out,
              const Context& context) {
  change_rows(
      "rms_norm", x, gains, shift, out, context,
      [&](const Team& team, Index, float* values, const float* factors, float*, Index width) {
        attention_kernels(team.isa())
            .divide_by_rms(values, factors, width, float(x.shape.columns), epsilon);
      });
}

}  // namespace tilefold::detail

void tilefold::gated_rms_norm(const View& x, const View& gains, const View& gate, float epsilon,
                              const MutableView& out, const Context& context) {
  using namespace detail;
  constexpr const char* op = "gated_rms_norm";
  if (!(epsilon >= 0)) fail(op, ": epsilon must be at least 0, not ", epsilon);
  check_float_output(op, out, {x.shape.rows, x.shape.columns});
  check_float_input({op, "gate"}, gate, out.shape, out);
  change_rows(op, x, gains, 0, out, context,
              [&](const Team& team, Index row, float* values, const float* factors, float* gates,
                  Index width) {
                const AttentionKernels& kernels = attention_kernels(team.isa());
                load_padded(team.kernels(), gate, row, gates);
                kernels.divide_by_rms(values, factors, width, float(x.shape.columns), epsilon);
                kernels.multiply_by_silu(values, gates, width);
              });
}
