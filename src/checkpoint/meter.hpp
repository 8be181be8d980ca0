#pragma once

#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

/// Counts bytes toward a total, and tells the caller's Progress if there is one.
class Meter {
 public:
  Meter(const Progress& progress, std::int64_t total) : progress_(progress), total_(total) {
    advance(0);
  }

  void advance(std::int64_t bytes) {
    done_ += bytes;
    if (progress_) progress_(done_, total_);
  }

 private:
  const Progress& progress_;
  std::int64_t total_;
  std::int64_t done_ = 0;
};

}  // namespace tilefold::detail
