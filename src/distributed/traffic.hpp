// Who sends which tokens to whom in one call of a spread expert layer, and in which order this rank
// works through them. This is bookkeeping alone: no message is sent and nothing is multiplied.
//
// A token goes once to each rank that has any of its experts, with a list that says which of the
// tokens sent each of those experts takes. The tokens that a rank has form its pool: first its own,
// and then those of each other rank. Each use of a token by an expert is a row.
#pragma once

#include <span>
#include <vector>

#include "cpu/experts.hpp"

namespace tilefold::detail {

/// This rank's own slots, sorted by the expert that they go to.
class Departures {
 public:
  /// `firsts` has each rank's first expert, and then the total. The ids must have been checked.
  Departures(std::span<const Index> firsts, int rank, const Routing& routing, Index tokens);
  Departures(const Departures&) = delete;
  Departures& operator=(const Departures&) = delete;

  const SortedSlots& sorted() const { return sorted_; }
  /// Where some consecutive experts' slots lie among the sorted ones.
  Range rows_of(Range experts) const;

  /// The tokens for another rank, and then for each of its rows the place of the token among them.
  /// For this rank itself there is nothing to send, and a place is the token's own number.
  std::span<const Index> tokens_for(int rank) const;
  std::span<const Index> places_for(int rank) const;
  Index tokens_to_send() const { return std::ssize(tokens_); }

  /// A line for each rank: how many tokens it will get, and how many rows each of its experts.
  std::span<const Index> census() const { return census_; }

 private:
  std::span<const Index> firsts_;
  std::vector<std::byte> memory_;
  SortedSlots sorted_;
  std::vector<Index> tokens_;
  std::vector<Index> token_ends_ = {0};
  std::vector<Index> places_;
  std::vector<Index> census_;
};

/// The rows that one expert computes for one rank.
struct Errand {
  Index expert;
  int rank;
  Range rows;
};

/// The rows that this rank's experts compute. They are numbered in the order of their admission.
class Arrivals {
 public:
  /// `census` has the line that each rank has sent here.
  Arrivals(std::span<const Index> census, int ranks, int rank, Index experts, Index own_tokens,
           std::span<const Index> own_places);

  Index pool_size() const { return pool_ends_.back(); }
  Range pool_of(int rank) const;
  /// Where to receive another rank's list of places.
  std::span<Index> places_from(int rank);

  Index rows() const { return std::ssize(token_of_row_); }
  Index own_rows(Index expert) const { return count(rank_, expert); }
  Index foreign_rows(Index expert) const;

  /// Gives an expert's rows for a rank their numbers, unless they have them or there are none.
  void admit(Index expert, int rank);
  Index admitted() const { return errands_.empty() ? 0 : errands_.back().rows.end; }
  std::span<const Errand> errands() const { return errands_; }
  /// In the pool, for the rows that have been admitted.
  const Index* token_of_row() const { return token_of_row_.data(); }

 private:
  Index count(int rank, Index expert) const;

  int ranks_;
  int rank_;
  Index experts_;
  std::vector<Index> pool_ends_;
  /// By rank and then by expert, like `places_`.
  std::vector<Index> place_ends_ = {0};
  std::vector<bool> is_admitted_;
  std::vector<Index> places_;
  std::vector<Index> token_of_row_;
  std::vector<Errand> errands_;
};

}  // namespace tilefold::detail
