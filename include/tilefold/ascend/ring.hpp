// The flags of a ping-pong buffer, or of any ring of stages between two pipes of one core:
//
//   Ring ring(core, Pipe::mte2, Pipe::vector, 2);
//   for (...) {
//     const int stage = ring.acquire();  ...fill the stage...
//     ring.hand_over();                  ...use it...
//     ring.release();
//   }
//   ring.drain();
#pragma once

#include "tilefold/ascend/program.hpp"

namespace tilefold::ascend {

class Ring {
 public:
  /// Marks every stage free. Stage s uses the event `first_id + s` in both directions.
  Ring(Core core, Pipe producer, Pipe consumer, int stages, int first_id = 0,
       Line line = Line::here());

  /// The producer waits until the next stage is free. Returns that stage.
  int acquire(Line line = Line::here());
  /// The consumer waits until the producer has filled it.
  void hand_over(Line line = Line::here()) const;
  /// The consumer marks it free.
  void release(Line line = Line::here()) const;
  /// The producer waits for every stage, which leaves no flag set and ends the ring's use.
  void drain(Line line = Line::here()) const;

 private:
  Core core_;
  Pipe producer_;
  Pipe consumer_;
  int stages_;
  int first_id_;
  int stage_ = -1;
};

}  // namespace tilefold::ascend
