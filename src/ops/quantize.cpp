#include "cpu/row_codec.hpp"
#include "cpu/team.hpp"
#include "ops/check.hpp"
#include "plan/planner.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Checks what both directions have in common, and converts each row of `from` to that of `out`.
void convert(Argument input, const View& from, const MutableView& out,
             const QuantizeOptions& options, const Context& context) {
  const Argument output = {input.op, "out"};
  check_input(input, from);
  check_output(output, out);
  if (from.format == Format::int32) input.refuse(" cannot be int32");
  if (out.format == Format::int32) output.refuse(" cannot be int32");
  check_same_shape(output, out.shape, from.shape);
  check_apart(output, out, input.name, from);
  if (options.smooth_scales) check_apart(output, out, "smooth_scales", *options.smooth_scales);

  Team team(input.op, context);
  const Kernels& kernels = team.kernels();
  const Index rows = from.shape.matrices * from.shape.rows;
  const Index columns = from.shape.columns;
  if (rows == 0) return;
  const Format format = is_quantized(from.format) ? from.format : out.format;
  const auto [smooth, memory] = team.in_workspace([&](Arena& arena) {
    auto* factors = arena.take<float>(options.smooth_scales ? columns : 0);
    return std::pair(factors, WorkerMemory(arena, std::min(team.workers(), rows),
                                           scratch_size<RowCodec>(kernels, columns, format)));
  });
  if (options.smooth_scales) load_floats(kernels, *options.smooth_scales, 0, smooth);

  team.run_rows(input.op, rows, conversion_cycles(columns),
                [&, smooth = smooth, memory = memory](Index worker, Range share) {
                  Arena arena = memory.of(worker);
                  RowCodec codec(arena, kernels, columns, format);
                  for (Index index = share.begin; index < share.end; ++index) {
                    const Cell cell = row_major_order(index, from.shape.rows);
                    const View matrix = from.matrix(cell.row);
                    const float* x = options.smooth_scales ? codec.dequantize(matrix, cell.column)
                                                           : codec.read(matrix, cell.column);
                    if (options.smooth_scales)
                      kernels.row.multiply(codec.floats(), smooth, columns);
                    codec.write(x, out.matrix(cell.row), cell.column, options.scale_rule,
                                next_row(matrix, cell.column));
                  }
                });
}

}  // namespace

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options,
              const Context& context) {
  constexpr const char* op = "quantize";
  check_floats({op, "x"}, x);
  check_enum({op, "scale_rule"}, options.scale_rule);
  if (options.smooth_scales) {
    const Argument argument = {op, "smooth_scales"};
    check_input(argument, *options.smooth_scales);
    check_floats(argument, *options.smooth_scales);
    check_same_shape(argument, options.smooth_scales->shape, {x.shape.columns});
  }
  convert({op, "x"}, x, out, options, context);
}

Tensor quantize(const View& x, Format format, std::int64_t group, const QuantizeOptions& options,
                const Context& context) {
  check_input({"quantize", "x"}, x);
  check_layout({"quantize", "out"}, View(format, x.shape, nullptr, nullptr, group));
  Tensor out(format, x.shape, group);
  quantize(x, out, options, context);
  return out;
}

void dequantize(const View& q, const MutableView& out, const Context& context) {
  check_floats({"dequantize", "out"}, out);
  convert({"dequantize", "q"}, q, out, {}, context);
}

Tensor dequantize(const View& q, const Context& context) {
  check_input({"dequantize", "q"}, q);
  Tensor out(Format::float32, q.shape);
  dequantize(q, out, context);
  return out;
}

}  // namespace tilefold
