// The messages of one operator call, and the work that is done while they travel.
//
// MPI moves large messages only while it is being called, so the kernels call it: Context::trace
// runs after every tile, and on the calling thread it lets the messages advance.
//
// Once the ranks have agreed to start, each sends and receives everything, even if its own work has
// failed. That way no rank is left waiting, and all learn of the failure at the end.
#pragma once

#include <chrono>
#include <thread>
#include <vector>

#include "distributed/communicator.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::detail {

/// How messages that are posted together share the link. Taking turns costs a little more.
enum class Delivery : std::uint8_t { side_by_side, in_turn };

/// Messages that are waited for together. Between two ranks, those of one tag arrive in order.
class Lane {
 public:
  Lane(const Communicator& communicator, int index, Delivery delivery);

  /// Names the messages that follow, for the trace. The earlier ones must have ended.
  void open(const char* phase, Range rows = {});
  void send(int peer, const void* from, Index bytes);
  void receive(int peer, void* to, Index bytes);

 private:
  friend class Exchange;

  template <typename Byte, typename Start>
  void post(const Start& start, int peer, Byte* address, Index bytes);

  const Communicator* communicator_;
  int tag_;
  Delivery delivery_;
  std::vector<MPI_Request> requests_;
  TraceEvent event_;
};

class Exchange {
 public:
  /// Lanes come in pairs that share a tag, so what is sent in lane 1 is received in lane 0 or 1.
  Exchange(Communicator& communicator, const Context& context, Index lanes,
           Delivery delivery = Delivery::side_by_side);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Lane& lane(Index index) { return lanes_[index]; }

  /// Whether all of a lane's messages have ended.
  bool ended(Lane& lane);
  void wait(Lane& lane);

  /// The caller's, changed so that the kernels keep the messages moving.
  const Context& context() const { return context_; }
  /// Runs `job` unless an earlier one has failed. The trace counts its rows from `first_row`.
  void work(Index first_row, FunctionRef<void(const Context&)> job);
  bool failed() const { return bool(failure_); }

  /// Calls `schedule`, which posts the messages and does the work. Then waits for every lane, and
  /// throws on all the ranks if any work failed. If `schedule` itself throws, the job ends.
  void run(std::string_view operation, FunctionRef<void()> schedule);

 private:
  using Clock = std::chrono::steady_clock;

  void attempt(FunctionRef<void()> job);
  void after_tile(TraceEvent event);
  void report(const TraceEvent& event);

  Communicator& communicator_;
  const Context& callers_;
  Context context_;
  std::vector<Lane> lanes_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_poll_;
  Index first_row_ = 0;
  std::exception_ptr failure_;
};

/// Calls `visit` with each other rank. All start with their next neighbour, so that they do not all
/// turn to the same rank at once.
template <typename Visit>
void for_each_peer(const Communicator& communicator, const Visit& visit) {
  for (int step = 1; step < communicator.size(); ++step) {
    visit((communicator.rank() + step) % communicator.size());
  }
}

}  // namespace tilefold::detail
