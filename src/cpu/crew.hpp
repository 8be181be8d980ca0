// Runs a Program in one parallel region. Every member does the same: it helps with any posted
// phase, leads any call that is ready, and otherwise fetches the weights that it will need next.
// There is no main thread, so the run goes on as long as any one member has a core.
#pragma once

#include <exception>
#include <optional>

#include "cpu/calls.hpp"
#include "cpu/track.hpp"

namespace tilefold::detail {

class CrewState {
 public:
  /// `node_of` gives the NUMA node of the calling thread, which is running that task of a region.
  explicit CrewState(const Context& context, std::function<int(Index task)> node_of = nullptr);

  Index workers() const { return host_.workers(); }
  const Nodes& nodes() const { return nodes_; }
  const Team& team(Index track) const { return lines_[track].team; }

  /// While this lives, no other Program may use the Crew.
  class Turn {
   public:
    explicit Turn(CrewState& crew);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { crew_.is_running_ = false; }

   private:
    CrewState& crew_;
  };

  /// For the prepared calls of a track: at least `size` bytes.
  std::span<std::byte> scratch(Index track, std::size_t size);

  void run(const CallList& calls);

 private:
  struct Line {
    Line(const Context& context, Nodes& nodes);

    /// Twice the calls that are done, plus one while a member leads the next.
    alignas(cache_line) std::atomic<Index> progress = 0;
    Track track;
    Team team;
    Pages scratch;
  };

  /// The latest run in which a member has taken a rank.
  struct alignas(cache_line) Rank {
    std::atomic<std::uint64_t> run = 0;
  };

  class Shift;

  std::vector<int> call_roll() const;
  Context settled() const;
  Index take_rank(Index task);

  Context context_;
  Team host_;
  std::function<int(Index)> node_of_;
  Nodes nodes_;
  std::vector<Rank> ranks_;
  Seats seats_;
  std::array<Line, track_count> lines_;

  std::atomic<bool> is_running_ = false;
  std::uint64_t runs_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace tilefold::detail
