#include "ascend/shared.hpp"

#include <limits>

namespace tilefold::ascend::detail {

L2Cache::L2Cache(const Recording& recording)
    : recording_(recording), room_(recording.chip.l2 / cell_bytes) {
  Index cells = 1;
  for (const Allocation& it : recording.allocations) {
    first_cell_.push_back(cells);
    if (it.memory != Memory::global) continue;
    cells +=
        divide_up(it.height, fractal) * divide_up(bytes_of(it.format, 1, it.width), cell_width);
  }
  states_.resize(cells);
  ring_.resize(cells);
}

void L2Cache::unlink(int cell) {
  const auto [older, newer] = ring_[cell];
  ring_[older].newer = newer;
  ring_[newer].older = older;
}

void L2Cache::make_newest(int cell) {
  ring_[cell] = {ring_[0].older, 0};
  ring_[ring_[0].older].newer = cell;
  ring_[0].older = cell;
}

L2Cache::Traffic L2Cache::access(const Buffer& buffer, Use use) {
  const Allocation& allocation = recording_[buffer];
  const auto byte = [&](Index column) { return bytes_of(allocation.format, 1, column); };
  const Index stride = divide_up(byte(allocation.width), cell_width);
  const Range rows{buffer.first_row / fractal, divide_up(rows_of(buffer).end, fractal)};
  const Range columns{byte(buffer.first_column) / cell_width,
                      divide_up(byte(columns_of(buffer).end), cell_width)};
  Index missed = 0;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index column = columns.begin; column < columns.end; ++column) {
      const auto cell = static_cast<int>(first_cell_[buffer.allocation] + row * stride + column);
      if (states_[cell] == State::absent) {
        ++missed;
        if (use == Use::read_once) continue;
        states_[cell] = State::clean;
        --room_;
      } else {
        unlink(cell);
      }
      make_newest(cell);
      if (use == Use::write) states_[cell] = State::dirty;
    }
  }
  Traffic traffic;
  if (missed > 0) traffic.missed = double(missed) / double(rows.size() * columns.size());
  for (; room_ < 0; ++room_) {
    const int oldest = ring_[0].newer;
    if (states_[oldest] == State::dirty) traffic.written_back += cell_bytes;
    states_[oldest] = State::absent;
    unlink(oldest);
  }
  return traffic;
}

void Channel::start(double now, double bytes, int owner) {
  if (!active_.empty()) progress_ += (now - time_) * rate();
  time_ = now;
  total_ += bytes;
  active_.emplace(progress_ + bytes, owner);
}

double Channel::next_end() const {
  if (active_.empty()) return std::numeric_limits<double>::infinity();
  return time_ + std::max(0.0, active_.top().first - progress_) / rate();
}

int Channel::finish() {
  time_ = next_end();
  const auto [end, owner] = active_.top();
  progress_ = std::max(progress_, end);
  active_.pop();
  return owner;
}

}  // namespace tilefold::ascend::detail
