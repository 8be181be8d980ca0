// The calls of a Program, dealt to two tracks. A track runs its calls in order, and a call waits
// for the last one on the other track that it shares memory with. So a shared expert runs beside
// the router and the routed experts, and fills the gaps between their phases.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "cpu/team.hpp"
#include "formats/weights.hpp"
#include "support/fetch.hpp"

namespace tilefold::detail {

class CrewState;

inline constexpr Index track_count = 2;

/// The memory that a call uses. One that is `alone` runs beside no other.
class Uses {
 public:
  static Uses alone() { return Uses(true); }
  /// For an operator on so many rows. With many, it keeps the workers busy by itself.
  static Uses for_rows(Index rows) { return Uses(rows > 32); }
  Uses() : Uses(false) {}

  void read(std::span<const std::byte> bytes) {
    reads_.push_back(addresses_of(bytes.data(), std::ssize(bytes)));
  }
  void write(std::span<const std::byte> bytes) {
    writes_.push_back(addresses_of(bytes.data(), std::ssize(bytes)));
  }
  void read(const View& view) { add(view, reads_); }
  void write(const View& view) { add(view, writes_); }
  void read(const PackedWeights& weights);

  bool conflicts(const Uses& other) const;

  /// Brings the small stretches to this core, except those that a running call is `busy` with.
  void fetch(const Uses& busy) const;

 private:
  explicit Uses(bool is_alone) : is_alone_(is_alone) {}
  void add(const View& view, std::vector<Range>& list);
  bool forbids(Range addresses, bool to_write) const;

  bool is_alone_ = false;
  std::vector<Range> reads_;
  std::vector<Range> writes_;
};

/// The stretches of weights that a worker's share begins with.
using FirstReads = std::array<std::span<const std::byte>, 2 * strands>;

/// An operator whose arguments have been checked.
class Prepared {
 public:
  virtual ~Prepared() = default;

  /// Plans it for a team. What is in `plans` lasts, and `scratch` only during a run. If the arenas
  /// only count, it cannot run yet.
  virtual void lay_out(Arena& plans, Arena& scratch, const Team& team) = 0;
  virtual void run() = 0;

  /// Brings the plan to this core.
  virtual void fetch_plan() const {}

  /// How many tasks begin with weights that are known before the run, and those of one of them.
  virtual Index foreseen_tasks() const { return 0; }
  virtual FirstReads first_reads(Index /*task*/) const { return {}; }
};

struct Call {
  /// One of these three.
  std::unique_ptr<Prepared> prepared = nullptr;
  std::function<void(const Context&)> with_operators = nullptr;
  std::function<void()> function = nullptr;
  /// Its place in the Program.
  Index number = 0;
  /// How many calls of the other track must be done first.
  Index waits_for = 0;
  Uses uses = {};
  Pages plans = {};
};

class CallList {
 public:
  explicit CallList(CrewState& crew) : crew_(crew) {}

  void add(std::unique_ptr<Prepared> prepared, Uses uses);
  /// Returns its track.
  Index add(Call call);
  void run();

  std::span<const Call> on_track(Index track) const { return tracks_[track]; }

 private:
  Index last_conflict(Index track, const Uses& uses) const;

  CrewState& crew_;
  std::array<std::vector<Call>, track_count> tracks_;
  std::array<Index, track_count> scratch_sizes_{};
  /// The scratch that each track's calls are laid out in, if they all are.
  std::array<const std::byte*, track_count> laid_out_{};
};

}  // namespace tilefold::detail
