// The suites of the quantizers and of packing.
#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"
#include "reference/expected.hpp"
#include "reference/quantize.hpp"

namespace tilefold::bench {
namespace {

struct Target {
  const char* name;
  Format format;
  std::int64_t group = 0;
};

constexpr Target targets[] = {{"int8", Format::int8},
                              {"int8-group32", Format::int8, 32},
                              {"mxfp4", Format::mxfp4},
                              {"mxfp8_e4m3", Format::mxfp8_e4m3},
                              {"mxfp8_e5m2", Format::mxfp8_e5m2}};

Result measure_quantizer(Runner& runner, const std::string& name, const Tensor& x,
                         const Target& target) {
  Tensor q(target.format, x.shape(), target.group);
  const Work work{.bytes = static_cast<double>(x.size_bytes() + q.size_bytes())};
  Result result =
      runner.measure(name, work, [&](const Context& context) { quantize(x, q, {}, context); });
  for (const std::int64_t row : samples_of(x.shape().rows)) {
    const Tensor expected = reference::quantize(x.view().rows(row, 1), target.format, target.group);
    if (!result.fault) result.fault = reference::mismatch(expected.view(), q.view().rows(row, 1));
  }
  return result;
}

Result measure_packing(Runner& runner, const std::string& name, const MatmulCase& spec) {
  Matmul problem(spec, runner.context());
  std::optional<PackedWeights> packed;
  const Call pack_alone = [&](Context context) {
    context.threads = 1;
    packed = pack(problem.weights(), {}, context);
  };
  const double bytes = problem.work().bytes;
  Result result = runner.measure(name, {.bytes = bytes}, pack_alone);
  if (!packed) return result;
  result.figures = {{"size/checkpoint", static_cast<double>(packed->size_bytes()) / bytes}};
  problem.multiply(problem.a(), *packed, runner.context());
  result.fault = problem.check();
  return result;
}

}  // namespace

void run_quantize(Runner& runner) {
  constexpr std::int64_t columns = 4096;
  Table table{"Quantizers, counting the bytes read and written"};
  const auto bytes = static_cast<std::int64_t>(beyond_cache_bytes(runner.context().threads));
  for (const Format input : {Format::float32, Format::bfloat16}) {
    std::optional<Tensor> x;
    for (const Target& target : targets) {
      const std::string name = std::string(to_string(input)) + "/" + target.name;
      if (!runner.wants(name)) continue;
      const Shape shape{bytes / element_size(input) / columns, columns};
      if (!x) x = generate(input, shape, {}, runner.context());
      table.results.push_back(measure_quantizer(runner, name, *x, target));
    }
  }
  runner.add(table);
}

void run_pack(Runner& runner) {
  std::vector<std::pair<Encoding, Distribution>> cases = {
      {Format::int8, Distribution::normal},       {Format::mxfp4, Distribution::normal},
      {Format::mxfp4, Distribution::student_t4},  {Format::mxfp4, Distribution::student_t3},
      {Format::mxfp8_e4m3, Distribution::normal}, {Format::bfloat16, Distribution::normal}};
  for (const Format format : formats()) {
    if (is_blocks(format)) cases.emplace_back(format, Distribution::normal);
  }
  for (const Encoding scaled : {Encoding(Format::nvfp4),
                                {Format::int4, 32},
                                {Format::uint4, 128},
                                {Format::fp8_e4m3, 128}}) {
    cases.emplace_back(scaled, Distribution::normal);
  }
  const MatmulShape shape{3, 32 * 2 * qwen3_30b.intermediate, qwen3_30b.hidden};
  Table table{"Packing on one thread, into new memory", Shown::without_floor};
  for (const auto& [format, data] : cases) {
    const std::string name = label(format) + "/" + std::string(to_string(data));
    if (!runner.wants(name)) continue;
    table.results.push_back(
        measure_packing(runner, name, {shape, format, InputFormat::precise, data}));
  }
  runner.add(table);
}

}  // namespace tilefold::bench
