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

  void read(std::span<const std::byte> bytes) { add(bytes, false); }
  void write(std::span<const std::byte> bytes) { add(bytes, true); }
  void read(const View& view) { add(view, false); }
  void write(const View& view) { add(view, true); }
  void read(const PackedWeights& weights);

  bool is_alone() const { return is_alone_; }
  bool conflicts(const Uses& other) const;

 private:
  struct Use {
    Range addresses;
    bool is_written;
  };

  explicit Uses(bool is_alone) : is_alone_(is_alone) { uses_.reserve(is_alone ? 0 : 16); }
  void add(std::span<const std::byte> bytes, bool is_written);
  void add(const View& view, bool is_written);

  bool is_alone_ = false;
  std::vector<Use> uses_;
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

  /// How many tasks begin with weights that are known before the run, and those of one of them.
  virtual Index foreseen_tasks() const { return 0; }
  virtual FirstReads first_reads(Index /*task*/) const { return {}; }
};

struct Call {
  /// One of these two.
  std::unique_ptr<Prepared> prepared;
  std::function<void(const Context&)> function;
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
  void add(std::function<void(const Context&)> function, Uses uses);
  void run();

  std::span<const Call> on_track(Index track) const { return tracks_[track]; }

 private:
  Index add(Call call);
  Index last_conflict(Index track, const Uses& uses) const;

  CrewState& crew_;
  std::array<std::vector<Call>, track_count> tracks_;
  std::array<Index, track_count> scratch_sizes_{};
  /// The scratch that each track's calls are laid out in, if they all are.
  std::array<const std::byte*, track_count> laid_out_{};
};

}  // namespace tilefold::detail
