// The resources of one call: an instruction set, workers and a workspace.
#pragma once

#include <chrono>

#include "cpu/kernels.hpp"
#include "support/arena.hpp"
#include "support/function_ref.hpp"
#include "support/pages.hpp"

namespace tilefold::detail {

/// How a panel was multiplied, as a TraceEvent reports it.
struct Route {
  const char* kernel = "";
  bool expanded = false;
  bool stepwise = false;
  bool widened = false;

  /// Makes this the route of the later work too.
  void then(const Route& later) {
    *this = {later.kernel, later.expanded, stepwise || later.stepwise, widened || later.widened};
  }
};

class Track;
struct Weights;

class Team {
 public:
  /// Checks the context, which must outlive the Team. `op` names the operator in errors.
  Team(const char* op, const Context& context);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  Isa isa() const { return isa_; }
  const Kernels& kernels() const { return *kernels_; }
  const Tuning& tuning() const { return context_.tuning; }
  Index workers() const { return workers_; }
  /// How many of them are worth having for so many cycles of work on activations.
  Index workers_for(double cycles) const;
  /// The NUMA nodes that the workers are on, in equal runs. Only a Crew knows of more than one.
  Index nodes() const;
  /// Moves each node's slice of the weights there.
  void place(const Weights& weights) const;
  Hardware hardware(const TileShape& tile) const { return {tile, host_caches(), workers_}; }

  /// Calls `lay_out(arena)` twice, to count and then to carve, and returns its second result. The
  /// memory is the context's, its Crew's or the calling thread's, and lasts as long as the Team.
  template <typename LayOut>
  auto in_workspace(const LayOut& lay_out) {
    Arena arena(workspace(workspace_size(lay_out)));
    return lay_out(arena);
  }

  template <typename LayOut>
  static std::size_t workspace_size(const LayOut& lay_out) {
    Arena counter;
    lay_out(counter);
    return counter.size();
  }

  /// One parallel phase: calls `task(0)` to `task(count - 1)`, which must not wait for each other.
  /// If any throws, so does this, once all have returned.
  void run(Index count, FunctionRef<void(Index)> task) const;

  /// A phase in which each worker gets a run of `rows` rows that cost `cycles` each.
  void run_rows(const char* phase, Index rows, double cycles,
                FunctionRef<void(Index worker, Range rows)> task) const;

  /// Calls `work`, and reports it if the context asks for a trace. `route` is read afterwards.
  template <typename Work>
  void traced(const char* phase, Index worker, Index group, Range rows, Range columns,
              const Work& work, const Route& route = {}) const {
    if (!context_.trace) return work();
    const auto begin = std::chrono::steady_clock::now();
    work();
    context_.trace({phase, int(worker), group, rows.begin, rows.size(), columns.begin,
                    columns.size(), begin, std::chrono::steady_clock::now(), route.kernel,
                    route.expanded, route.stepwise, route.widened});
  }

 private:
  std::span<std::byte> workspace(std::size_t size);
  Pages& home() const;

  const char* op_;
  const Context& context_;
  Isa isa_;
  const Kernels* kernels_;
  Index workers_;
  /// The executor, if it is a Crew's.
  Track* track_;
  Pages borrowed_;
};

/// The kernels of an instruction set. Fails if this processor lacks it.
const Kernels& require_kernels(const char* op, Isa isa);

}  // namespace tilefold::detail
