// The three steps of an expert layer: sort the slots, run each row through its expert, and add up.
#pragma once

#include "cpu/job.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::detail {

/// Float32 of `[rows, columns]`, with padded rows.
MutableView take_floats(Arena& arena, Index rows, Index columns, const Tuning& tuning);

/// The slots of a Routing in order of expert. Each slot that is not skipped becomes a row.
class SortedSlots {
 public:
  static constexpr Index skipped = -1;

  SortedSlots(Arena& arena, Index experts, Index slots);

  /// The ids must have been checked.
  void sort(const Routing& routing);

  /// Where each expert's rows end.
  std::span<const Index> ends() const { return {ends_, std::size_t(experts_)}; }
  const Index* token_of_row() const { return token_of_row_; }
  const Index* row_of_slot() const { return row_of_slot_; }

 private:
  Index experts_;
  Index* ends_;
  Index* token_of_row_;
  Index* row_of_slot_;
};

/// Both matmuls of a layer, for at most `rows` rows of `x`.
class ExpertRows {
 public:
  /// Without `results`, they are kept in the arena. So are the plans, unless `plans` is given.
  ExpertRows(Arena& arena, const Team& team, const Experts& layer, const Source& x, Index rows,
             const std::optional<MutableView>& results = {}, Arena* plans = nullptr);
  ExpertRows(const ExpertRows&) = delete;
  ExpertRows& operator=(const ExpertRows&) = delete;

  /// Runs the rows from `first_row` on, where `ends` has the end of each expert's.
  void run(std::span<const Index> ends, Index first_row = 0);
  void fetch_plan() const { gate_up_.fetch_plan(), down_.fetch_plan(); }

  /// Float32 of `[rows, H]`.
  const MutableView& results() const { return results_; }

 private:
  const Experts& layer_;
  MatmulOptions gate_up_options_;
  MatmulOptions down_options_;
  MutableView hidden_;
  MutableView results_;
  Job gate_up_;
  Job down_;
};

/// For `ExpertsOptions::weigh_inputs`: every slot becomes a token of its own, with the weight 1.
class WeightedInputs {
 public:
  WeightedInputs(Arena& arena, Index slots, Index hidden_size);

  /// Fills `tokens()`, and returns `routing` with weights of 1.
  Routing fill(const Team& team, const View& x, const Routing& routing) const;

  /// Float32 of `[slots, H]`.
  const MutableView& tokens() const { return tokens_; }

 private:
  MutableView tokens_;
  float* ones_;
};

class WeightedSum {
 public:
  WeightedSum(Arena& arena, const Team& team, Index hidden_size);

  /// For each token, adds up its slots' rows of `results` in slot order.
  void run(const View& results, const Index* row_of_slot, const Routing& routing,
           const MutableView& out) const;

 private:
  const Team& team_;
  WorkerMemory memory_;
};

}  // namespace tilefold::detail
