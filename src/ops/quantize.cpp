#include "ops/quantize.hpp"

#include "cpu/row_codec.hpp"
#include "cpu/team.hpp"
#include "formats/weight_quantizer.hpp"
#include "ops/check_quantize.hpp"
#include "plan/planner.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// What a worker needs to convert rows.
struct RowConverter {
  RowConverter(Arena& arena, const Kernels& kernels, const View& from, Format to, ScaleRule rule,
               std::optional<float> shared_amax)
      : codec(arena, kernels, from.shape.columns, is_quantized(from.format) ? from.format : to) {
    if (needs_weight_quantizer(to, rule)) {
      weights.emplace(arena, from.shape.columns, from.format, rule, shared_amax);
    }
  }

  RowCodec codec;
  std::optional<WeightQuantizer> weights;
};

/// Converts each row of `from` to that of `out`.
void convert(const char* op, const View& from, const MutableView& out,
             const QuantizeOptions& options, std::optional<float> shared_amax,
             const Context& context) {
  Team team(op, context);
  const Kernels& kernels = team.kernels();
  const Index rows = from.shape.matrices * from.shape.rows;
  const Index columns = from.shape.columns;
  if (rows == 0) return;
  const ScaleRule rule = options.scale_rule;
  const auto [smooth, memory] = team.in_workspace([&](Arena& arena) {
    auto* factors = arena.take<float>(options.smooth_scales ? columns : 0);
    return std::pair(factors, WorkerMemory(arena, std::min(team.workers(), rows),
                                           scratch_size<RowConverter>(kernels, from, out.format,
                                                                      rule, shared_amax)));
  });
  if (options.smooth_scales) load_floats(kernels, *options.smooth_scales, 0, smooth);

  const auto convert_rows = [&, smooth = smooth, memory = memory](Index worker, Range share) {
    Arena arena = memory.of(worker);
    auto [codec, weights] = RowConverter(arena, kernels, from, out.format, rule, shared_amax);
    for (Index index = share.begin; index < share.end; ++index) {
      const auto [matrix, row] = row_major_order(index, from.shape.rows);
      const View source = from.matrix(matrix);
      float* floats = options.smooth_scales || weights ? codec.dequantize(source, row) : nullptr;
      if (options.smooth_scales) kernels.row.multiply(floats, smooth, columns);
      if (weights) {
        weights->write(floats, out.matrix(matrix), row);
      } else {
        codec.write(floats != nullptr ? FloatRow{floats} : codec.read(source, row),
                    out.matrix(matrix), row, rule, next_row(source, row));
      }
    }
  };
  constexpr double weight_cycles = 4;  // for each value, and more in a search
  const double cycles = needs_weight_quantizer(out.format, rule) ? weight_cycles * double(columns)
                                                                 : conversion_cycles(columns);
  team.run_rows(op, rows, cycles, convert_rows);
}

}  // namespace

void detail::quantize_part(const View& x, const MutableView& out, const QuantizeOptions& options,
                           std::optional<float> shared_amax, const Context& context) {
  check_quantize(x, out, options);
  convert("quantize", x, out, options, shared_amax, context);
}

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options,
              const Context& context) {
  quantize_part(x, out, options, std::nullopt, context);
}

Tensor quantize(const View& x, Format format, std::int64_t group, const QuantizeOptions& options,
                const Context& context) {
  check_input({"quantize", "x"}, x);
  check_layout({"quantize", "out", true}, View(format, x.shape, nullptr, nullptr, group));
  Tensor out(format, x.shape, group);
  quantize(x, out, options, context);
  return out;
}

void dequantize(const View& q, const MutableView& out, const Context& context) {
  check_dequantize(q, out);
  convert("dequantize", q, out, {}, std::nullopt, context);
}

Tensor dequantize(const View& q, const Context& context) {
  check_input({"dequantize", "q", true}, q);
  Tensor out(Format::float32, q.shape);
  dequantize(q, out, context);
  return out;
}

}  // namespace tilefold
