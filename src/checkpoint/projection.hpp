// One of a layer's two multiplications as `[E, N, K]`, however many tensors hold it.
#pragma once

#include "checkpoint/ledger.hpp"
#include "checkpoint/naming.hpp"

namespace tilefold::detail {

class Projection {
 public:
  /// The rows of the `leaves` follow each other; an empty leaf is left out. `numbered_experts` is 0
  /// if one module holds all the experts.
  Projection(Ledger& ledger, const Block& block, std::initializer_list<std::string_view> leaves,
             std::int64_t numbered_experts);

  /// Itself, or the gate and the up if their formats differ.
  std::vector<Projection> by_format() const;
  /// The first of its tensors.
  const StoredWeights& first() const { return parts_.front().front().weights; }
  std::vector<StoredWeights> all() const;
  Shape shape() const;
  std::int64_t size_bytes() const;
  bool has_bias() const;

  void transpose();
  /// Gives every expert the same bias, of `[N]`.
  void share_bias(const StoredTensor& bias);
  /// Throws unless each bias has a value for each row.
  void check_biases() const;

  /// Fills `out`, which is contiguous `[N, K]`, as StoredWeights::read does. It must have one
  /// format.
  void read(std::int64_t expert, const MutableView& out, ScaleRule rule,
            const Context& context) const;
  /// Float32 `[count, N]`, if there is a bias.
  std::optional<Tensor> read_bias(std::int64_t first_expert, std::int64_t count) const;

 private:
  struct Module {
    StoredWeights weights;
    const StoredTensor* bias = nullptr;
  };
  /// A module for each expert, or one for all.
  using Part = std::vector<Module>;

  std::vector<Part> parts_;
  const StoredTensor* common_bias_ = nullptr;
};

/// Null if the module has none.
const StoredTensor* find_bias(const Store& store, const std::string& module);
void check_bias(const StoredTensor& bias, const StoredWeights& weights);

}  // namespace tilefold::detail
