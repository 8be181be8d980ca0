#include "distributed/traffic.hpp"

#include <algorithm>

namespace tilefold::detail {
namespace {

SortedSlots sort_slots(std::vector<std::byte>& memory, Index experts, const Routing& routing) {
  memory.resize(scratch_size<SortedSlots>(experts, std::ssize(routing.ids)) + cache_line);
  Arena arena(memory);
  SortedSlots sorted(arena, experts, std::ssize(routing.ids));
  sorted.sort(routing);
  return sorted;
}

}  // namespace

Departures::Departures(std::span<const Index> firsts, int rank, const Routing& routing,
                       Index tokens)
    : firsts_(firsts), sorted_(sort_slots(memory_, firsts.back(), routing)) {
  const int ranks = int(firsts.size()) - 1;
  Index line = 1;
  for (int to = 0; to < ranks; ++to) line = std::max(line, 1 + firsts[to + 1] - firsts[to]);
  census_.resize(ranks * line);

  // Each token's latest place in `tokens_`, which tells whether the present rank has it already.
  std::vector<Index> latest(tokens, -1);
  for (int to = 0; to < ranks; ++to) {
    const Index first = std::ssize(tokens_);
    const Range rows = rows_of({firsts[to], firsts[to + 1]});
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index token = sorted_.token_of_row()[row];
      if (to != rank && latest[token] < first) {
        latest[token] = std::ssize(tokens_);
        tokens_.push_back(token);
      }
      places_.push_back(to == rank ? token : latest[token] - first);
    }
    token_ends_.push_back(std::ssize(tokens_));
    Index* entry = &census_[to * line];
    *entry = std::ssize(tokens_) - first;
    for (Index expert = firsts[to]; expert < firsts[to + 1]; ++expert) {
      *++entry = rows_of({expert, expert + 1}).size();
    }
  }
}

Range Departures::rows_of(Range experts) const {
  const auto start = [this](Index expert) { return expert == 0 ? 0 : sorted_.ends()[expert - 1]; };
  return {start(experts.begin), start(experts.end)};
}

std::span<const Index> Departures::tokens_for(int rank) const {
  return std::span(tokens_).first(token_ends_[rank + 1]).subspan(token_ends_[rank]);
}

std::span<const Index> Departures::places_for(int rank) const {
  const Range rows = rows_of({firsts_[rank], firsts_[rank + 1]});
  return std::span(places_).subspan(rows.begin, rows.size());
}

Arrivals::Arrivals(std::span<const Index> census, int ranks, int rank, Index experts,
                   Index own_tokens, std::span<const Index> own_places)
    : ranks_(ranks),
      rank_(rank),
      experts_(experts),
      pool_ends_{own_tokens},
      is_admitted_(ranks * experts) {
  for (int from = 0; from < ranks; ++from) {
    const std::span<const Index> line = census.subspan(from * (census.size() / ranks), 1 + experts);
    pool_ends_.push_back(pool_ends_.back() + line.front());
    for (const Index rows : line.subspan(1)) place_ends_.push_back(place_ends_.back() + rows);
  }
  places_.resize(place_ends_.back());
  std::ranges::copy(own_places, places_from(rank).begin());
  token_of_row_.resize(places_.size());
  errands_.reserve(ranks * experts);
}

Range Arrivals::pool_of(int rank) const {
  return rank == rank_ ? Range{0, pool_ends_[0]} : Range{pool_ends_[rank], pool_ends_[rank + 1]};
}

std::span<Index> Arrivals::places_from(int rank) {
  return std::span(places_)
      .first(place_ends_[(rank + 1) * experts_])
      .subspan(place_ends_[rank * experts_]);
}

Index Arrivals::count(int rank, Index expert) const {
  return place_ends_[rank * experts_ + expert + 1] - place_ends_[rank * experts_ + expert];
}

Index Arrivals::foreign_rows(Index expert) const {
  Index rows = 0;
  for (int from = 0; from < ranks_; ++from) rows += from == rank_ ? 0 : count(from, expert);
  return rows;
}

void Arrivals::admit(Index expert, int rank) {
  const Index index = rank * experts_ + expert;
  if (is_admitted_[index] || count(rank, expert) == 0) return;
  is_admitted_[index] = true;
  const Range rows = {admitted(), admitted() + count(rank, expert)};
  for (Index i = 0; i < rows.size(); ++i) {
    token_of_row_[rows.begin + i] = pool_of(rank).begin + places_[place_ends_[index] + i];
  }
  errands_.push_back({expert, rank, rows});
}

}  // namespace tilefold::detail
