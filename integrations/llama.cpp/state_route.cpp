#include "state_route.hpp"

#include <algorithm>
#include <utility>

namespace tilefold::ggml {
namespace {

std::int64_t id_at(const ggml_tensor* ids, std::int64_t index, std::int64_t otherwise) {
  return ids == nullptr ? otherwise : static_cast<const std::int32_t*>(ids->data)[index];
}

}  // namespace

const ggml_tensor* StateRoute::take_gather(Cursor& cursor) {
  const ggml_tensor* gather = cursor.take(GGML_OP_GET_ROWS);
  if (gather == nullptr || !has_float_rows(*gather->src[0]) || !ggml_is_matrix(gather) ||
      !ggml_is_contiguous(gather->src[1])) {
    return nullptr;
  }
  const ggml_tensor* copy = cursor.peek(GGML_OP_CPY);
  if (copy == nullptr || &owner_of(*copy->src[0]) != gather) return gather;
  const ggml_tensor& moved = *copy->src[0];
  if (moved.ne[0] != gather->ne[0] || !ggml_is_contiguous(&moved) ||
      moved.view_offs % gather->nb[1] != 0 || !ggml_are_same_shape(&moved, copy) ||
      !has_float_rows(*copy)) {
    return nullptr;
  }
  bystanders_ = cursor.take(GGML_OP_CPY);
  return gather;
}

bool StateRoute::is_overwritten_by_another(std::int64_t sequence, const float* state) const {
  for (std::int64_t i = 0; i < std::ssize(targets_); ++i) {
    if (targets_[i].data == state && i / slots != sequence) return true;
  }
  return false;
}

std::span<const RecurrentState> StateRoute::begin(std::vector<float>& scratch) {
  targets_.clear();
  for (std::int64_t sequence = 0; sequence < sequences; ++sequence) {
    for (std::int64_t back = 0; back < slots; ++back) {
      StatePlaces slot = target;
      slot.offset += id_at(slot_ids, slots - 1 - back, back) * slot_stride;
      targets_.emplace_back(slot.at(sequence), shape);
    }
  }
  const auto source_of = [&](std::int64_t sequence) {
    return source.at(id_at(source_ids, sequence, sequence));
  };
  std::int64_t copies = bystanders_ == nullptr ? 0 : bystanders_->ne[1];
  for (std::int64_t i = 0; i < sequences; ++i)
    copies += is_overwritten_by_another(i, source_of(i)) ? 1 : 0;
  if (std::ssize(scratch) < copies * size()) scratch.resize(copies * size());

  float* next = scratch.data();
  const auto copy_of = [&](const float* state) {
    return std::exchange(next, std::copy_n(state, size(), next));
  };
  bystander_copies_ = next;
  for (std::int64_t i = 0; bystanders_ != nullptr && i < bystanders_->ne[1]; ++i) {
    const ggml_tensor& gather = owner_of(*bystanders_->src[0]);
    const auto first = std::int64_t(bystanders_->src[0]->view_offs / gather.nb[1]);
    copy_of(
        StatePlaces{gather.src[0], 0, gather.src[0]->nb[1]}.at(id_at(gather.src[1], first + i, 0)));
  }
  states_.clear();
  for (std::int64_t i = 0; i < sequences; ++i) {
    const float* before =
        is_overwritten_by_another(i, source_of(i)) ? copy_of(source_of(i)) : source_of(i);
    const auto its = std::span(targets_).subspan(i * slots, slots);
    states_.push_back({View(before, shape), its[0], its.subspan(1)});
  }
  return states_;
}

void StateRoute::end() const {
  for (std::int64_t i = 0; bystanders_ != nullptr && i < bystanders_->ne[1]; ++i) {
    std::copy_n(bystander_copies_ + i * size(), size(),
                StatePlaces{bystanders_, 0, bystanders_->nb[1]}.at(i));
  }
}

}  // namespace tilefold::ggml
