// What the cores share: the contents of L2, and bandwidth.
#pragma once

#include <queue>
#include <vector>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

/// Fully associative and write-back, evicting the least recently used. It starts empty.
class L2Cache {
 public:
  enum class Use : std::uint8_t { read, read_once, write };

  struct Traffic {
    double missed = 0;        ///< The share of the access that was not in the cache.
    double written_back = 0;  ///< Bytes that it pushed out to memory.
  };

  explicit L2Cache(const Recording& recording);

  Traffic access(const Buffer& buffer, Use use);

 private:
  /// A cell is a fractal: 16 rows of 32 bytes. Those present form a ring through cell 0.
  static constexpr Index cell_width = 32;
  static constexpr Index cell_bytes = fractal * cell_width;

  enum class State : std::uint8_t { absent, clean, dirty };

  struct Neighbours {
    int older = 0;
    int newer = 0;
  };

  void unlink(int cell);
  void make_newest(int cell);

  const Recording& recording_;
  std::vector<Index> first_cell_;
  std::vector<State> states_;
  std::vector<Neighbours> ring_;
  Index room_;
};

/// Bandwidth that the transfers under way share equally, each up to a limit of its own. They all
/// progress at one rate, so one running total tells when each will end.
class Channel {
 public:
  /// In bytes per microsecond.
  Channel(double bandwidth, double limit) : bandwidth_(bandwidth), limit_(limit) {}

  void start(double now, double bytes, int owner);
  /// Infinity if nothing is under way.
  double next_end() const;
  /// Ends that transfer, and returns its owner.
  int finish();
  double total_bytes() const { return total_; }

 private:
  using Transfer = std::pair<double, int>;  // the progress at which it ends, and its owner

  double rate() const { return std::min(limit_, bandwidth_ / static_cast<double>(active_.size())); }

  double bandwidth_;
  double limit_;
  double time_ = 0;
  double progress_ = 0;
  double total_ = 0;
  std::priority_queue<Transfer, std::vector<Transfer>, std::greater<>> active_;
};

}  // namespace tilefold::ascend::detail
