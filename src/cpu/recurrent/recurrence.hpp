// The delta rule and the Mamba-2 scan are one recurrence: each token decays a head's state, adds an
// outer product to it, and multiplies it by a query. The delta rule first subtracts from the value
// what the state already holds for the key.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/team.hpp"
#include "tilefold/recurrent.hpp"

namespace tilefold::detail {

/// The options of either operator. The scan's c, b, x and step are the query, key, value and gate
/// of a DeltaSequence without a beta.
struct RecurrenceRule {
  bool is_delta;
  DeltaOptions delta = {};
  std::optional<View> skip = {};
  bool softplus = true;
  float least_step = -std::numeric_limits<float>::infinity();
  float most_step = std::numeric_limits<float>::infinity();
};

/// One worker's memory, and its pass through a sequence for some rows of one head's state.
class HeadPass {
 public:
  HeadPass(Arena& arena, const Team& team, Index rows, Index width);

  void run(const DeltaSequence& sequence, const RecurrenceRule& rule, Index head, Range rows);

 private:
  void load_scalars(Range tokens);
  void load_rows(Range tokens);
  void advance_block(Range tokens, Range block);
  void load_state();
  void store_state(const MutableView& state, Range block) const;
  bool is_usable_in_place(const View& state) const;
  template <typename Void>
  BasicView<Void> part_of(const BasicView<Void>& state) const {
    return state.matrix(head_).rows(rows_.begin, rows_.size());
  }

  const Kernels& codecs_;
  const AttentionKernels& floats_;
  const RecurrentKernels& kernels_;
  TokenRows memory_;
  float* own_state_;

  const DeltaSequence* sequence_ = nullptr;
  const RecurrenceRule* rule_ = nullptr;
  Index head_ = 0;
  Range rows_;
  TokenRows tokens_ = {};
  /// Where the state lies before the first token, and from then on.
  FloatRows<const std::byte> first_state_ = {};
  FloatRows<std::byte> state_ = {};
};

/// For a checked batch that is not empty.
void run_recurrence(Team& team, Index sequences, FunctionRef<DeltaSequence(Index)> sequence_at,
                    const RecurrenceRule& rule);

}  // namespace tilefold::detail
