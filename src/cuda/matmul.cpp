#include "cuda/check.hpp"
#include "cuda/multiply.hpp"

namespace tilefold::cuda {
namespace {

using namespace detail;
using namespace detail::gpu;

/// The product writes a plain output itself. Anything more takes float32 rows and a second pass.
void enqueue_matmul(Queue& queue, const Problem& problem, Grouping grouping = Grouping::none,
                    const GroupList& groups = {}) {
  const auto& [a, w, out, options] = problem;
  const bool second_pass = is_quantized(out.format) || options.residual ||
                           options.activation.kind != ActivationKind::none;
  const MutableView products =
      second_pass
          ? queue.take_matrix(Format::float32, out.shape.matrices * a.shape.rows, w.shape().rows)
          : out;
  Index* valid_rows = grouping == Grouping::none ? nullptr : queue.take<Index>(1);
  multiply(queue, {.a = {a},
                   .rows = a.shape.rows,
                   .input_format = options.input_format,
                   .scale_rule = options.scale_rule,
                   .w = w.internals(),
                   .grouping = grouping,
                   .groups = groups,
                   .epilogue = {options.bias.value_or(View()), products},
                   .valid_rows = valid_rows});
  if (second_pass) {
    const RowSource source{.values = products,
                           .valid_rows = valid_rows,
                           .activation = options.activation,
                           .interleaved = w.gated() == Gated::interleaved,
                           .residual = options.residual.value_or(View())};
    queue.launch(ConvertRows{source, out, options.scale_rule});
  } else if (grouping != Grouping::none) {
    queue.launch(ClearRows{out, valid_rows});
  }
}

void enqueue_problems(Queue& queue, std::span<const Problem> problems) {
  for (const Problem& problem : problems) {
    queue.with_scratch([&] { enqueue_matmul(queue, problem); });
  }
}

void check_limits(const char* op, const Problem& problem) {
  check_format(op, "a", problem.a);
  check_format(op, "out", problem.out);
  check_input_format(op, problem.options.input_format);
  if (!problem.options.steps.empty()) fail(op, ": steps are host code, and cannot run on the GPU");
  if (problem.a.shape.rows > max_rows) {
    fail(op, ": a has ", problem.a.shape.rows, " rows, but the GPU's limit is ", max_rows);
  }
}

void check_operands(const DeviceCheck& check, const Problem& problem) {
  check.weights(problem.w);
  check.view("a", problem.a);
  check.view("out", problem.out);
  check.view("bias", problem.options.bias);
  check.view("residual", problem.options.residual);
}

GroupList describe_groups(const char* op, const Problem& problem, const Groups& groups,
                          Grouping grouping) {
  const bool along_k = grouping == Grouping::along_k;
  const Index matrices = along_k ? problem.out.shape.matrices : problem.w.shape().matrices;
  return {groups.kind, groups.list.data(), count_groups(op, groups, matrices, grouping), matrices,
          along_k ? problem.a.shape.columns : problem.a.shape.rows};
}

void run_matmul(const char* op, const Problem& problem, Grouping grouping, const Groups& groups,
                const Context& context) {
  const auto& [a, w, out, options] = problem;
  check_matmul_shapes(op, a, w, out, options, grouping);
  check_matmul_memory(op, a, w, out, options);
  check_limits(op, problem);
  const DeviceCheck check(op, context);
  check_operands(check, problem);
  GroupList list;
  if (grouping != Grouping::none) {
    list = describe_groups(op, problem, groups, grouping);
    check.list("the group list", groups.list);
    // Unlike the CPU, kernels may read the list after some of the output has been written.
    check_apart({op, "out"}, out, "the group list",
                View(Format::int32, {2 * std::ssize(groups.list)}, groups.list.data()));
  }
  Queue::run(op, context, [&](Queue& queue) { enqueue_matmul(queue, problem, grouping, list); });
}

/// An output of one matrix does not say which operator is meant, so this allows for both.
std::size_t size_for_groups(const View& a, const PackedWeights& w, const View& out,
                            const MatmulOptions& options, const Groups* groups) {
  constexpr const char* op = "workspace_size";
  const Problem problem{a, w, {out.format, out.shape, nullptr, nullptr, out.group}, options};
  const Grouping grouping = out.shape.matrices == 1 ? Grouping::along_m : Grouping::along_k;
  check_matmul_shapes(op, a, w, out, options, grouping);
  check_limits(op, problem);
  GroupList list{.count = std::max(w.shape().matrices, out.shape.matrices)};
  if (groups != nullptr) list = describe_groups(op, problem, *groups, grouping);
  const auto size = [&](Grouping along) {
    return Queue::workspace_size(
        [&](Queue& queue) { enqueue_matmul(queue, problem, along, list); });
  };
  return std::max(size(grouping), size(Grouping::along_k));
}

}  // namespace

void matmul(const View& a, const PackedWeights& w, const MutableView& out,
            const MatmulOptions& options, const Context& context) {
  run_matmul("matmul", {a, w, out, options}, Grouping::none, {}, context);
}

void matmul(std::span<const Problem> problems, const Context& context) {
  constexpr const char* op = "matmul";
  check_problems(op, problems, true);
  const DeviceCheck check(op, context);
  for (const Problem& problem : problems) {
    check_limits(op, problem);
    check_operands(check, problem);
  }
  Queue::run(op, context, [&](Queue& queue) { enqueue_problems(queue, problems); });
}

void grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                    const MutableView& out, const MatmulOptions& options, const Context& context) {
  run_matmul("grouped_matmul", {a, w, out, options}, Grouping::along_m, groups, context);
}

void grouped_matmul_k(const View& a, const PackedWeights& w, const Groups& groups,
                      const MutableView& out, const MatmulOptions& options,
                      const Context& context) {
  run_matmul("grouped_matmul_k", {a, w, out, options}, Grouping::along_k, groups, context);
}

std::size_t workspace_size(const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options) {
  return size_for_groups(a, w, out, options, nullptr);
}

std::size_t workspace_size(const View& a, const PackedWeights& w, const Groups& groups,
                           const View& out, const MatmulOptions& options) {
  return size_for_groups(a, w, out, options, &groups);
}

std::size_t workspace_size(std::span<const Problem> problems) {
  constexpr const char* op = "workspace_size";
  check_problems(op, problems, false);
  for (const Problem& problem : problems) check_limits(op, problem);
  return Queue::workspace_size([&](Queue& queue) { enqueue_problems(queue, problems); });
}

}  // namespace tilefold::cuda
