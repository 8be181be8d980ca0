// Every matmul is the same Job with another list of parts.
#include "cpu/job.hpp"
#include "formats/access.hpp"
#include "ops/check_matmul.hpp"
#include "tilefold/program.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* grouped_op = "grouped_matmul";

Operation describe(const Team& team, const View& a, const PackedWeights& w, const MutableView& out,
                   const MatmulOptions& options) {
  return {team, {a, options.scale_rule}, a.shape.rows, w, out, options};
}

Part whole(Index operation, const View& a) {
  return {operation, 0, 0, 0, {0, a.shape.rows}, {0, a.shape.columns}};
}

auto lay_out(const Team& team, const Operation& op, Index parts) {
  return [&team, op, parts](Arena& arena) { return Job(arena, team, op, parts); };
}

Job lay_out(Arena& arena, const Team& team, std::span<const Problem> problems, Index parts,
            Arena* buffers = nullptr) {
  const auto operation = [&](Index index) {
    const Problem& problem = problems[index];
    return describe(team, problem.a, problem.w, problem.out, problem.options);
  };
  return {arena, team, std::ssize(problems), operation, parts, buffers};
}

/// Visits the parts of a checked call, and returns the rows of `out` that they leave.
MutableView for_each_part(const View& a, const PackedWeights& w, const Groups& groups,
                          const MutableView& out, FunctionRef<void(const Part&)> visit) {
  const Index end = for_each_group(grouped_op, groups, w.shape().matrices, a.shape.rows,
                                   [&](Index expert, Range rows) {
                                     visit({0, expert, expert, 0, rows, {0, a.shape.columns}});
                                   });
  return end < a.shape.rows ? out.rows(end, a.shape.rows - end) : out.rows(0, 0);
}

/// Returns the most parts that it has.
Index check_grouped(const View& a, const PackedWeights& w, const Groups& groups,
                    const MutableView& out, const MatmulOptions& options) {
  check_matmul_shapes(grouped_op, a, w, out, options, Grouping::along_m);
  check_matmul_memory(grouped_op, a, w, out, options);
  return count_groups(grouped_op, groups, w.shape().matrices, Grouping::along_m);
}

Uses uses_of(std::span<const Problem> problems) {
  Index rows = 0;
  for (const Problem& problem : problems) rows = std::max(rows, problem.a.shape.rows);
  Uses uses = Uses::for_rows(rows);
  for (const auto& [a, w, out, options] : problems) {
    if (!options.steps.empty()) uses = Uses::alone();
    for (const std::optional<View>& input : {{a}, options.bias, options.residual}) {
      if (input) uses.read(*input);
    }
    uses.read(w);
    uses.write(out);
  }
  return uses;
}

class PreparedMatmul final : public Prepared {
 public:
  PreparedMatmul(std::span<const Problem> problems, std::vector<Part> parts)
      : problems_(problems.begin(), problems.end()), parts_(std::move(parts)) {}

  void lay_out(Arena& plans, Arena& scratch, const Team& team) override {
    job_.emplace(tilefold::lay_out(plans, team, problems_, std::ssize(parts_), &scratch));
    if (plans.only_counts()) return;
    for (const Part& part : parts_) job_->add(part);
    job_->plan();
  }
  void run() override { job_->execute(); }
  void fetch_plan() const override { job_->fetch_plan(); }
  Index foreseen_tasks() const override { return job_->tasks(); }
  FirstReads first_reads(Index task) const override { return job_->first_reads(task); }

 private:
  std::vector<Problem> problems_;
  std::vector<Part> parts_;
  std::optional<Job> job_;
};

/// In every format, zeros have codes and scales whose bytes are all zero.
void zero_rows(const Team& team, const MutableView& out) {
  const Index elements = elements_per_row(out.format, out.shape.columns);
  const Index scales = scales_per_row(out.format, out.shape.columns, out.group);
  team.run_rows("zero", out.shape.rows, conversion_cycles(elements), [&](Index, Range rows) {
    constexpr Word zero = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (elements > 0)
        copy_items(element_address(out, row), out.strides.column, &zero, 0, elements,
                   element_size(out.format));
      if (scales > 0)
        copy_items(scale_address(out, row), out.scale_strides.column, &zero, 0, scales,
                   scale_size(out.format));
    }
  });
}

std::size_t size_for(const View& a, const PackedWeights& w, const View& out,
                     const MatmulOptions& options, const Context& context, const Groups* groups) {
  constexpr const char* op = "workspace_size";
  const Grouping grouping = out.shape.matrices == 1 ? Grouping::along_m : Grouping::along_k;
  check_matmul_shapes(op, a, w, out, options, grouping);
  Index parts = std::max(w.shape().matrices, out.shape.matrices);
  if (groups != nullptr) parts = std::max(parts, count_groups(op, *groups, parts, grouping));
  const Team team(op, context);
  const MutableView shape_only(out.format, out.shape, nullptr, nullptr, out.group);
  return Team::workspace_size(lay_out(team, describe(team, a, w, shape_only, options), parts));
}

}  // namespace

void matmul(const View& a, const PackedWeights& w, const MutableView& out,
            const MatmulOptions& options, const Context& context) {
  constexpr const char* op = "matmul";
  check_matmul_shapes(op, a, w, out, options, Grouping::none);
  check_matmul_memory(op, a, w, out, options);
  Team team(op, context);
  Job job = team.in_workspace(lay_out(team, describe(team, a, w, out, options), 1));
  job.add(whole(0, a));
  job.run();
}

void matmul(std::span<const Problem> problems, const Context& context) {
  constexpr const char* op = "matmul";
  check_problems(op, problems, true);
  Team team(op, context);
  const Index count = std::ssize(problems);
  Job job = team.in_workspace([&](Arena& arena) { return lay_out(arena, team, problems, count); });
  for (Index index = 0; index < count; ++index) job.add(whole(index, problems[index].a));
  job.run();
}

void Program::matmul(const View& a, const PackedWeights& w, const MutableView& out,
                     const MatmulOptions& options) {
  check_matmul_shapes("matmul", a, w, out, options, Grouping::none);
  check_matmul_memory("matmul", a, w, out, options);
  matmul(std::array{Problem{a, w, out, options}});
}

void Program::matmul(std::span<const Problem> problems) {
  check_problems("matmul", problems, true);
  std::vector<Part> parts;
  parts.reserve(problems.size());
  for (const Problem& problem : problems) parts.push_back(whole(std::ssize(parts), problem.a));
  calls_->add(std::make_unique<PreparedMatmul>(problems, std::move(parts)), uses_of(problems));
}

void grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                    const MutableView& out, const MatmulOptions& options, const Context& context) {
  const Index parts = check_grouped(a, w, groups, out, options);
  Team team(grouped_op, context);
  Job job = team.in_workspace(lay_out(team, describe(team, a, w, out, options), parts));
  const MutableView rest =
      for_each_part(a, w, groups, out, [&](const Part& part) { job.add(part); });
  job.run();
  zero_rows(team, rest);
}

void Program::grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                             const MutableView& out, const MatmulOptions& options) {
  std::vector<Part> parts;
  parts.reserve(check_grouped(a, w, groups, out, options));
  const MutableView rest =
      for_each_part(a, w, groups, out, [&](const Part& part) { parts.push_back(part); });
  const std::array problem = {Problem{a, w, out, options}};
  calls_->add(std::make_unique<PreparedMatmul>(problem, std::move(parts)), uses_of(problem));
  if (rest.shape.rows > 0)
    call([rest](const Context& context) { zero_rows(Team(grouped_op, context), rest); });
}

void grouped_matmul_k(const View& a, const PackedWeights& w, const Groups& groups,
                      const MutableView& out, const MatmulOptions& options,
                      const Context& context) {
  constexpr const char* op = "grouped_matmul_k";
  check_matmul_shapes(op, a, w, out, options, Grouping::along_k);
  check_matmul_memory(op, a, w, out, options);
  const Index parts = count_groups(op, groups, out.shape.matrices, Grouping::along_k);
  Team team(op, context);
  Job job = team.in_workspace(lay_out(team, describe(team, a, w, out, options), parts));
  for_each_group(op, groups, parts, a.shape.columns, [&](Index group, Range k) {
    job.add({0, group, 0, group, {0, a.shape.rows}, k});
  });
  job.run();
}

std::size_t workspace_size(const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options, const Context& context) {
  return size_for(a, w, out, options, context, nullptr);
}

std::size_t workspace_size(const View& a, const PackedWeights& w, const Groups& groups,
                           const View& out, const MatmulOptions& options, const Context& context) {
  return size_for(a, w, out, options, context, &groups);
}

std::size_t workspace_size(std::span<const Problem> problems, const Context& context) {
  constexpr const char* op = "workspace_size";
  check_problems(op, problems, false);
  const Team team(op, context);
  return Team::workspace_size(
      [&](Arena& arena) { return lay_out(arena, team, problems, std::ssize(problems)); });
}

}  // namespace tilefold
