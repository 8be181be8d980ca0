// llama.cpp gathers the states of a recurrent layer from its cache, passes them through a node, and
// copies them back. A StateRoute lets an operator read and write the cache itself instead.
#pragma once

#include <vector>

#include "graph.hpp"
#include "tilefold/recurrent.hpp"

namespace tilefold::ggml {

/// Evenly spaced states, from an offset into a tensor. The distances are in bytes.
struct StatePlaces {
  const ggml_tensor* tensor = nullptr;
  std::size_t offset = 0;
  std::size_t stride = 0;

  float* at(std::int64_t index) const {
    return reinterpret_cast<float*>(static_cast<char*>(tensor->data) + offset + index * stride);
  }
};

class StateRoute {
 public:
  /// Takes the GET_ROWS that gathers states, and the CPY that moves those of sequences which are
  /// not in the batch. Returns the first, or null if there is no such pair.
  const ggml_tensor* take_gather(Cursor& cursor);

  /// The states of the batch's sequences. They last until `end`.
  std::span<const RecurrentState> begin(std::vector<float>& scratch);
  void end() const;

  Shape shape;
  std::int64_t sequences = 0;
  StatePlaces source;
  /// The place in `source` of each sequence, or null if they are in order.
  const ggml_tensor* source_ids = nullptr;
  /// Of slot 0, which gets the final states. Slot i gets those without the last i tokens.
  StatePlaces target;
  std::int64_t slots = 1;
  std::size_t slot_stride = 0;
  /// If present, the slots to use instead, with the earliest state's first.
  const ggml_tensor* slot_ids = nullptr;

 private:
  std::int64_t size() const { return shape.matrices * shape.rows * shape.columns; }
  bool is_overwritten_by_another(std::int64_t sequence, const float* state) const;

  /// The CPY of `take_gather`, if it moves any state, and their copies meanwhile.
  const ggml_tensor* bystanders_ = nullptr;
  const float* bystander_copies_ = nullptr;
  std::vector<MutableView> targets_;
  std::vector<RecurrentState> states_;
};

}  // namespace tilefold::ggml
