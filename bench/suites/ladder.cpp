// The real kernels with every Tuning switch off, and then with one more on at each rung. The rungs
// of a shape run in one race, and each must give the bits of the top one.
#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"

namespace tilefold::bench {
namespace {

bool is_read_by_pack(const Switch& step) {
  return step.member == &Tuning::merged_scale_loads || step.member == &Tuning::fold;
}

struct Setup {
  std::string name;
  Context context;
  bool repacks = true;
};

/// The switches that `pack` reads concern MX weights alone.
std::vector<Setup> setups_for(Format weights, Context context) {
  for (const Switch& step : switches) context.tuning.*step.member = false;
  std::vector<Setup> setups = {{"baseline", context}};
  for (const Switch& step : switches) {
    if (is_read_by_pack(step) && !is_mx(weights)) continue;
    context.tuning.*step.member = true;
    setups.push_back({"+ " + std::string(step.name), context, is_read_by_pack(step)});
  }
  return setups;
}

void climb(Runner& runner, Ladder& ladder, const std::vector<Setup>& setups,
           const MatmulCase& spec) {
  Matmul problem(spec, runner.context());
  problem.run(runner.context());
  const Fault fault = problem.check();
  const Tensor expected = quantize(problem.out().view(), Format::bfloat16, 0, {}, runner.context());

  problem.out().poison();
  std::vector<Fault> rung_faults;
  const auto check_rung = [&] {
    rung_faults.push_back(fault ? fault : bits_differ(expected, problem.out().view()));
    problem.out().poison();
  };
  std::vector<Contender> contenders;
  std::vector<PackedWeights> packed;
  for (const Setup& setup : setups) {
    if (setup.repacks) packed.push_back(pack(problem.weights(), {}, setup.context));
    contenders.push_back(
        {.call = [&, w = packed.back()] { problem.multiply(problem.a(), w, setup.context); },
         .after_first_turn = check_rung});
  }
  const Measurement measurement = runner.race(contenders, static_cast<double>(setups.size()) / 3);
  for (std::size_t rung = 0; rung < setups.size(); ++rung) {
    Result result{label(spec.shape), problem.work(), measurement.ceilings,
                  measurement.timings[rung]};
    result.fault = rung_faults[rung];
    ladder.rungs[rung].results.push_back(result);
  }
}

void run_shapes(Runner& runner, const char* title, std::span<const MatmulShape> shapes,
                MatmulCase spec) {
  const std::vector<Setup> setups = setups_for(spec.weights.format, runner.context());
  Ladder ladder{title};
  for (const Setup& setup : setups) ladder.rungs.push_back({setup.name});
  for (const MatmulShape& shape : shapes) {
    spec.shape = shape;
    if (runner.wants(label(spec))) climb(runner, ladder, setups, spec);
  }
  runner.add(ladder);
}

}  // namespace

void run_ladder(Runner& runner) {
  run_shapes(runner, "Ladder: W8A8", w8a8_shapes, {.shape = {}, .activations = Format::int8});
  run_shapes(runner, "Ladder: MXFP4 x MXFP4", mx_shapes, {{}, Format::mxfp4, InputFormat::mxfp4});
}

}  // namespace tilefold::bench
