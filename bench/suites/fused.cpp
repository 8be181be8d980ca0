// Grouped matmul, SwiGLU and int8 requantization in one call, against the same in two: the matmul
// with its activation to float32, and then `quantize`. Both row schedules run beside the planned
// one.
#include <algorithm>

#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"
#include "reference/matmul.hpp"

namespace tilefold::bench {
namespace {

using Counts = std::vector<std::int64_t>;

const MatmulOptions swiglu{.activation = ActivationKind::swiglu};

Rotation<Counts> rotating_counts(const Model& model, std::int64_t tokens) {
  std::vector<Counts> all;
  for (const Routes& routes :
       rotations(generate_routes(model, tokens, Skew::even), model.experts)) {
    Counts& counts = all.emplace_back(model.experts);
    for (const std::int32_t id : routes.ids) ++counts[id];
  }
  return Rotation<Counts>(all);
}

class Fused {
 public:
  Fused(const Model& model, std::int64_t tokens, const PackedWeights& w, const Context& context)
      : w_(w),
        counts_(rotating_counts(model, tokens)),
        a_(generate(Format::int8, {tokens * model.top_k, model.hidden}, {}, context)),
        floats_(Format::float32, {a_.shape().rows, model.intermediate}),
        parts_out_(Format::int8, floats_.view().shape),
        fused_out_(Format::int8, floats_.view().shape) {}

  Work work() const {
    const Counts& counts = counts_.current();
    const Shape& shape = w_.shape();
    Work work = matmul_work({a_.shape().rows, shape.rows, shape.columns}, w_.format(),
                            InputFormat::per_token);
    work.bytes *= static_cast<double>(shape.matrices - std::ranges::count(counts, 0));
    return work;
  }

  void run_fused(const Context& context) { fused(counts_.next(), context); }
  void run_parts(const Context& context) { parts(counts_.next(), context); }

  /// Under the present routing, the fused call must equal its parts.
  Fault check_bits(const Context& context) {
    fused_out_.poison();
    fused(counts_.current(), context);
    parts(counts_.current(), context);
    return bits_differ(parts_out_.view(), fused_out_.view());
  }

  /// The last row must equal the reference as well.
  Fault check(const View& weights, const Context& context) {
    if (Fault fault = check_bits(context)) return fault;
    std::int64_t expert = weights.shape.matrices - 1;
    while (counts_.current()[expert] == 0) --expert;
    const std::int64_t row = a_.shape().rows - 1;
    return reference::mismatch(
        reference::matmul(a_.view().rows(row, 1), weights.matrix(expert), swiglu, Gated::halves),
        floats_.view().rows(row, 1));
  }

 private:
  void fused(const Counts& counts, const Context& context) {
    grouped_matmul(a_, w_, Groups::counts(counts), fused_out_.view(), swiglu, context);
  }

  void parts(const Counts& counts, const Context& context) {
    grouped_matmul(a_, w_, Groups::counts(counts), floats_.view(), swiglu, context);
    quantize(floats_.view(), parts_out_.view(), {}, context);
  }

  const PackedWeights& w_;
  Rotation<Counts> counts_;
  Tensor a_;
  Output floats_;
  Output parts_out_;
  Output fused_out_;
};

Entrant enter_schedule(const char* name, RowSchedule schedule, Fused& problem, Context context) {
  context.tuning.row_schedule = schedule;
  return {{name},
          [&problem, context] { problem.run_fused(context); },
          [&problem, context] { return problem.check_bits(context); }};
}

void add_model(Runner& runner, Table& table, const Model& model) {
  const Context& context = runner.context();
  Tensor weights;
  std::optional<PackedWeights> packed;
  for (const std::int64_t tokens : runner.settings().tokens) {
    const std::string name = std::string(model.name) + "/int8/" + std::to_string(tokens) + "/even";
    if (!runner.wants(name)) continue;
    if (!packed) {
      weights = generate_experts(model, Projection::gate_up, Format::int8, context);
      packed = pack(weights, {.gated = Gated::halves}, context);
    }
    Fused problem(model, tokens, *packed, context);
    Result& result = table.results.emplace_back(runner.measure(
        name, problem.work(), std::bind_front(&Fused::run_fused, &problem),
        {{{.name = "parts"}, [&] { problem.run_parts(context); }},
         enter_schedule("row_blocks", RowSchedule::row_blocks, problem, context),
         enter_schedule("split_columns", RowSchedule::split_columns, problem, context)}));
    if (!result.fault) result.fault = problem.check(weights, context);
  }
}

}  // namespace

void run_fused(Runner& runner) {
  Table table{"Fused grouped matmul, SwiGLU and int8 output", Shown::with_floor};
  for (const Model& model : {gpt_oss_20b, qwen3_30b}) add_model(runner, table, model);
  runner.add(table);
}

}  // namespace tilefold::bench
