// One of a layer's two multiplications as `[E, N, K]`, however many tensors hold it.
#pragma once

#include "checkpoint/naming.hpp"
#include "checkpoint/weights.hpp"

namespace tilefold::detail {

class Projection {
 public:
  /// The rows of the `leaves` follow each other; an empty leaf is left out. `numbered_experts` is 0
  /// if one module holds all the experts.
  Projection(const Store& store, const Block& block, std::initializer_list<std::string_view> leaves,
             std::int64_t numbered_experts);

  /// The first of its tensors, whose format and group they all have.
  const StoredWeights& first() const { return parts_.front().front().weights; }
  Shape shape() const;
  std::int64_t size_bytes() const;
  bool has_bias() const;

  void transpose();
  /// Throws unless each bias has a value for each row.
  void check_biases() const;

  /// Fills `out`, which is contiguous `[N, K]`, as StoredWeights::read does.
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
};

/// Null if the module has none.
const StoredTensor* find_bias(const Store& store, const std::string& module);
void check_bias(const StoredTensor& bias, const StoredWeights& weights);

}  // namespace tilefold::detail
