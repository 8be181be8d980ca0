#include "tilefold/ascend/ring.hpp"

#include "support/fail.hpp"

namespace tilefold::ascend {

Ring::Ring(Core core, Pipe producer, Pipe consumer, int stages, int first_id, Line line)
    : core_(core), producer_(producer), consumer_(consumer), stages_(stages), first_id_(first_id) {
  if (stages < 1) tilefold::detail::fail(line, ": a ring cannot have ", stages, " stages");
  for (int s = 0; s < stages; ++s) core.set_flag(consumer, producer, first_id + s, line);
}

int Ring::acquire(Line line) {
  stage_ = (stage_ + 1) % stages_;
  core_.wait_flag(consumer_, producer_, first_id_ + stage_, line);
  return stage_;
}

void Ring::hand_over(Line line) const {
  core_.set_flag(producer_, consumer_, first_id_ + stage_, line);
  core_.wait_flag(producer_, consumer_, first_id_ + stage_, line);
}

void Ring::release(Line line) const {
  core_.set_flag(consumer_, producer_, first_id_ + stage_, line);
}

void Ring::drain(Line line) const {
  for (int s = 0; s < stages_; ++s) core_.wait_flag(consumer_, producer_, first_id_ + s, line);
}

}  // namespace tilefold::ascend
