// Which keys a query sees.
#pragma once

#include "cpu/kernels.hpp"
#include "tilefold/attention.hpp"

namespace tilefold::detail {

/// The bias up to which a key is hidden: the lowest finite value of the format.
float hiding_bias(Format format);

/// The keys of one query of one head, among a range of them.
class Visibility {
 public:
  Visibility(const AttentionSequence& sequence, const AttentionOptions& options, Index head,
             Index query, Range among);

  /// Whether a query sees the same in every head.
  static bool is_shared_by_heads(const AttentionSequence& sequence);

  /// It sees no key outside these.
  Range keys() const { return keys_; }

  /// Whether it sees all of `keys()` without a bias, as it does under most masks.
  bool is_plain() const { return mask_ == nullptr && bias_ == nullptr; }

  /// Whether `load_bias` gives the same as the other's.
  bool has_bias_of(const Visibility& other) const {
    return mask_ == other.mask_ && bias_ == other.bias_;
  }

  /// False only if it sees none of `keys`.
  bool may_see(Range keys) const;

  /// Writes the bias of each of `keys`, or -Inf where the mask hides it.
  void load_bias(const Kernels& kernels, Range keys, float* to) const;

 private:
  template <typename Body>
  auto with_bias(const Body& body) const;

  const AttentionSequence* sequence_;
  Range keys_;
  /// The query's rows. Each is null if it has no effect within `keys_`.
  const std::byte* mask_ = nullptr;
  const std::byte* bias_ = nullptr;
};

}  // namespace tilefold::detail
