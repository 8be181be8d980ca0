#include "checkpoint/ledger.hpp"

namespace tilefold::detail {

const StoredTensor* Ledger::take(const StoredTensor* tensor) {
  taken_.insert(tensor);
  return tensor;
}

StoredWeights Ledger::take_weights(const std::string& module) {
  StoredWeights weights = find_weights(store_, module);
  taken_.insert(weights.tensors.begin(), weights.tensors.end());
  taken_.insert(weights.ignored.begin(), weights.ignored.end());
  if (ignored_ == nullptr && !weights.ignored.empty()) ignored_ = weights.ignored.front();
  return weights;
}

const StoredTensor* Ledger::take_under(std::string_view prefix) {
  const Store::Range range = store_.under(prefix);
  for (const auto& entry : range) take(&entry.second);
  return range.begin() == range.end() ? nullptr : &range.begin()->second;
}

std::vector<const StoredTensor*> Ledger::left_under(std::string_view prefix) const {
  std::vector<const StoredTensor*> left;
  for (const auto& entry : store_.under(prefix)) {
    if (!taken_.contains(&entry.second)) left.push_back(&entry.second);
  }
  return left;
}

}  // namespace tilefold::detail
