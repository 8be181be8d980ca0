// Keeps account of the tensors that have found their place in a layer, so that one which has not
// can be named. A layer that ignored it would give a wrong result.
#pragma once

#include <unordered_set>

#include "checkpoint/weights.hpp"

namespace tilefold::detail {

class Ledger {
 public:
  explicit Ledger(const Store& store) : store_(store) {}

  const Store& store() const { return store_; }

  /// Returns its argument, which may be null.
  const StoredTensor* take(const StoredTensor* tensor);
  /// As `find_weights`.
  StoredWeights take_weights(const std::string& module);
  /// Takes all whose names start with `prefix`, and returns the first, or null.
  const StoredTensor* take_under(std::string_view prefix);

  bool has(const StoredTensor* tensor) const { return taken_.contains(tensor); }
  /// The first of the `ignored` tensors of the weights taken, or null.
  const StoredTensor* ignored() const { return ignored_; }
  /// The tensors whose names start with `prefix` and that have not been taken.
  std::vector<const StoredTensor*> left_under(std::string_view prefix) const;

 private:
  const Store& store_;
  std::unordered_set<const StoredTensor*> taken_;
  const StoredTensor* ignored_ = nullptr;
};

}  // namespace tilefold::detail
