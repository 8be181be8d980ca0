#include "distributed/exchange.hpp"

#include <algorithm>

namespace tilefold::detail {
namespace {

/// Asking a socket for news takes about a microsecond.
constexpr std::chrono::microseconds poll_interval{100};

/// Past its eager limit, which is 64 KiB on TCP in Open MPI, a message waits for a handshake and
/// then takes turns with the others. Pieces below that limit leave at once and in order. Only a
/// huge message gets longer ones.
constexpr Index piece_bytes = Index{60} << 10;
constexpr Index most_pieces = 1024;

}  // namespace

Lane::Lane(const Communicator& communicator, int index, Delivery delivery)
    : communicator_(&communicator), tag_(index / 2), delivery_(delivery) {
  event_.worker = -1 - index;
  requests_.reserve(2 * std::size_t(communicator.size()));
}

void Lane::open(const char* phase, Range rows) {
  event_.phase = phase;
  event_.first_row = rows.begin;
  event_.rows = rows.size();
}

template <typename Byte, typename Start>
void Lane::post(const Start& start, int peer, Byte* address, Index bytes) {
  if (requests_.empty()) event_.begin = std::chrono::steady_clock::now();
  const Index piece =
      delivery_ == Delivery::in_turn ? std::max(piece_bytes, divide_up(bytes, most_pieces)) : bytes;
  const Index limit = std::min(piece, communicator_->message_limit);
  for (Index done = 0; done < bytes; done += limit) {
    start(address + done, int(std::min(limit, bytes - done)), MPI_BYTE, peer, tag_,
          communicator_->handle(), &requests_.emplace_back(MPI_REQUEST_NULL));
  }
}

void Lane::send(int peer, const void* from, Index bytes) {
  post(MPI_Isend, peer, static_cast<const std::byte*>(from), bytes);
}

void Lane::receive(int peer, void* to, Index bytes) {
  post(MPI_Irecv, peer, static_cast<std::byte*>(to), bytes);
}

Exchange::Exchange(Communicator& communicator, const Context& context, Index lanes,
                   Delivery delivery)
    : communicator_(communicator), callers_(context), context_(context) {
  context_.trace = [this](const TraceEvent& event) { after_tile(event); };
  context_.workspace = {};  // its size depends on the other ranks, so no caller could know it
  // Otherwise a worker may take a whole chunk as one tile, and no message would move meanwhile.
  RowSchedule& schedule = context_.tuning.row_schedule;
  if (communicator.size() > 1 && schedule == RowSchedule::automatic) {
    schedule = RowSchedule::split_columns;
  }
  lanes_.reserve(lanes);
  for (int index = 0; index < lanes; ++index) lanes_.emplace_back(communicator, index, delivery);
}

bool Exchange::ended(Lane& lane) {
  if (lane.requests_.empty()) return true;
  int done = 0;
  MPI_Testall(int(lane.requests_.size()), lane.requests_.data(), &done, MPI_STATUSES_IGNORE);
  if (done == 0) return false;
  lane.requests_.clear();
  lane.event_.end = Clock::now();
  report(lane.event_);
  return true;
}

void Exchange::wait(Lane& lane) {
  if (ended(lane)) return;
  TraceEvent idle = lane.event_;
  idle.phase = "wait";
  idle.worker = 0;
  idle.begin = Clock::now();
  MPI_Waitall(int(lane.requests_.size()), lane.requests_.data(), MPI_STATUSES_IGNORE);
  idle.end = Clock::now();
  ended(lane);
  report(idle);
}

void Exchange::work(Index first_row, FunctionRef<void(const Context&)> job) {
  first_row_ = first_row;
  attempt([&] { job(context_); });
}

void Exchange::attempt(FunctionRef<void()> job) {
  if (failure_) return;
  try {
    job();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Exchange::run(std::string_view operation, FunctionRef<void()> schedule) {
  try {
    schedule();
  } catch (const std::exception& error) {
    communicator_.abort(error.what());
  }
  for (Lane& lane : lanes_) wait(lane);
  communicator_.agree(operation, [this] {
    if (failure_) std::rethrow_exception(failure_);
    return Terms{};
  });
}

void Exchange::after_tile(TraceEvent event) {
  event.first_row += first_row_;
  if (callers_.trace) callers_.trace(event);
  if (std::this_thread::get_id() != caller_ || event.end < next_poll_) return;
  next_poll_ = event.end + poll_interval;
  // Testing one lane advances them all. Only a trace needs to know at once when the others end.
  for (Lane& lane : lanes_) {
    if (!ended(lane) && !callers_.trace) return;
  }
}

void Exchange::report(const TraceEvent& event) {
  if (callers_.trace) attempt([&] { callers_.trace(event); });
}

}  // namespace tilefold::detail
