// Work that repeats, such as a model's decode step. A Program checks and plans its operators once.
// A Crew then runs all of it in one parallel region, in which no worker waits for another to
// arrive. The results are those of making the same calls one after another. docs/threads.md has an
// example.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "tilefold/experts.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold {
namespace detail {
class CallList;
class CrewState;
}  // namespace detail

/// The workers and the workspace of any number of Programs, of which one runs at a time.
class Crew {
 public:
  /// The workers are the context's, and so is all else but the workspace, which must be empty.
  explicit Crew(const Context& context = {});
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  int workers() const;

  /// How many NUMA nodes the workers were on when the Crew was made.
  int nodes() const;

 private:
  friend class Program;

  std::unique_ptr<detail::CrewState> state_;
};

/// The memory that a function of the host's reads, and the memory that it writes.
struct Accesses {
  std::span<const std::span<const std::byte>> reads = {};
  std::span<const std::span<const std::byte>> writes = {};
};

/// A list of calls. Adding an operator checks its arguments, and throws as the operator would. The
/// Crew, the memory of all views, and any `Experts` and `Step`s must outlive the Program.
class Program {
 public:
  explicit Program(Crew& crew);
  ~Program();
  Program(Program&& other) noexcept;
  Program& operator=(Program&& other) noexcept;

  void matmul(const View& a, const PackedWeights& w, const MutableView& out,
              const MatmulOptions& options = {});
  void matmul(std::span<const Problem> problems);

  /// The list of `groups` is read only now.
  void grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                      const MutableView& out, const MatmulOptions& options = {});

  /// The ids and weights of `routing` are read at each run.
  void experts(const Experts& layer, const View& x, const Routing& routing, const MutableView& out);

  void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                    const MutableView& out);

  /// Any worker calls `function`, after all earlier calls and before all later ones. An operator
  /// that it passes the Context to runs on the Crew. No thread that it starts may use the Context.
  void call(std::function<void(const Context&)> function);

  /// The same for a function without operators. Calls that use other memory may run meanwhile.
  void call(std::function<void()> function, const Accesses& accesses);

  /// If a call throws, so does this, and some of the later calls have not run.
  void run();

 private:
  std::unique_ptr<detail::CallList> calls_;
};

}  // namespace tilefold
