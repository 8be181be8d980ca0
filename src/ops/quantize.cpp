#include "cpu/row_codec.hpp"
#include "cpu/team.hpp"
#include "ops/check_quantize.hpp"
#include "plan/planner.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Converts each row of `from` to that of `out`.
void convert(const char* op, const View& from, const MutableView& out,
             const QuantizeOptions& options, const Context& context) {
  Team team(op, context);
  const Kernels& kernels = team.kernels();
  const Index rows = from.shape.matrices * from.shape.rows;
  const Index columns = from.shape.columns;
  if (rows == 0) return;
  const Format format = traits(is_quantized(from.format) ? from.format : out.format).packs_to;
  const auto [smooth, memory] = team.in_workspace([&](Arena& arena) {
    auto* factors = arena.take<float>(options.smooth_scales ? columns : 0);
    return std::pair(factors, WorkerMemory(arena, std::min(team.workers(), rows),
                                           scratch_size<RowCodec>(kernels, columns, format)));
  });
  if (options.smooth_scales) load_floats(kernels, *options.smooth_scales, 0, smooth);

  const auto convert_rows = [&, smooth = smooth, memory = memory](Index worker, Range share) {
    Arena arena = memory.of(worker);
    RowCodec codec(arena, kernels, columns, format);
    for (Index index = share.begin; index < share.end; ++index) {
      const auto [matrix, row] = row_major_order(index, from.shape.rows);
      const View source = from.matrix(matrix);
      if (options.smooth_scales)
        kernels.row.multiply(codec.dequantize(source, row), smooth, columns);
      codec.write(options.smooth_scales ? FloatRow{codec.floats()} : codec.read(source, row),
                  out.matrix(matrix), row, options.scale_rule, next_row(source, row));
    }
  };
  team.run_rows(op, rows, conversion_cycles(columns), convert_rows);
}

}  // namespace

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options,
              const Context& context) {
  check_quantize(x, out, options);
  convert("quantize", x, out, options, context);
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
  check_dequantize(q, out);
  convert("dequantize", q, out, {}, context);
}

Tensor dequantize(const View& q, const Context& context) {
  check_input({"dequantize", "q", true}, q);
  Tensor out(Format::float32, q.shape);
  dequantize(q, out, context);
  return out;
}

}  // namespace tilefold
