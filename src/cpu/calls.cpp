#include "cpu/calls.hpp"

#include "cpu/crew.hpp"
#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

/// A call is compared with so many earlier ones on each track, and waits for all before those.
constexpr Index lookback = 8;
/// The processor's own prefetcher has time to follow a longer stretch.
constexpr Index most_fetched_bytes = 16384;

}  // namespace

void Uses::add(const View& view, std::vector<Range>& list) {
  // Its scales lie elsewhere.
  is_alone_ |= view.scales != nullptr;
  list.push_back(address_range(view));
}

void Uses::read(const PackedWeights& weights) {
  for (const Weights* each : {&weights.internals(), weights.up_internals()}) {
    if (each != nullptr && each->is_in_rows()) read(each->rows);
  }
}

bool Uses::forbids(Range addresses, bool to_write) const {
  const auto overlaps = [=](Range ours) { return !ours.intersect(addresses).empty(); };
  return std::ranges::any_of(writes_, overlaps) ||
         (to_write && std::ranges::any_of(reads_, overlaps));
}

bool Uses::conflicts(const Uses& other) const {
  return is_alone_ || other.is_alone_ ||
         std::ranges::any_of(writes_, [&](Range ours) { return other.forbids(ours, true); }) ||
         std::ranges::any_of(reads_, [&](Range ours) { return other.forbids(ours, false); });
}

void Uses::fetch(const Uses& busy) const {
  // A call that runs alone may not have listed what it writes.
  if (busy.is_alone_) return;
  for (const bool to_write : {false, true}) {
    for (const Range addresses : to_write ? writes_ : reads_) {
      if (addresses.size() <= most_fetched_bytes && !busy.forbids(addresses, to_write))
        fetch_lines(addresses, to_write);
    }
  }
}

/// Counts the track's calls up to that one.
Index CallList::last_conflict(Index track, const Uses& uses) const {
  const std::vector<Call>& calls = tracks_[track];
  const Index earliest = std::max<Index>(std::ssize(calls) - lookback, 0);
  Index count = std::ssize(calls);
  while (count > earliest && !calls[count - 1].uses.conflicts(uses)) --count;
  return count;
}

/// It goes to the second track only if it need not wait for the end of the first.
Index CallList::add(Call call) {
  const Index on_first = last_conflict(0, call.uses);
  const Index track = on_first == std::ssize(tracks_[0]) ? 0 : 1;
  call.number = std::ssize(tracks_[0]) + std::ssize(tracks_[1]);
  call.waits_for = track == 0 ? last_conflict(1, call.uses) : on_first;
  tracks_[track].push_back(std::move(call));
  return track;
}

void CallList::add(std::unique_ptr<Prepared> prepared, Uses uses) {
  Arena plans;
  Arena scratch;
  prepared->lay_out(plans, scratch, crew_.team(0));
  const Index track =
      add({.prepared = std::move(prepared), .uses = std::move(uses), .plans = Pages(plans.size())});
  scratch_sizes_[track] = std::max(scratch_sizes_[track], scratch.size());
  laid_out_[track] = nullptr;
}

void CallList::run() {
  const CrewState::Turn turn(crew_);
  for (Index track = 0; track < track_count; ++track) {
    // Another Program may have made the Crew's scratch grow, and so move.
    const std::span<std::byte> memory = crew_.scratch(track, scratch_sizes_[track]);
    if (laid_out_[track] == memory.data()) continue;
    for (const Call& call : tracks_[track]) {
      Arena plans(call.plans.bytes());
      Arena scratch(memory);
      if (call.prepared) call.prepared->lay_out(plans, scratch, crew_.team(track));
    }
    laid_out_[track] = memory.data();
  }
  crew_.run(*this);
}

}  // namespace tilefold::detail
