// Every rank runs every test. Data is seeded, so each rank can make that of all the others and work
// out in one process what it should get. Use EXPECT and never ASSERT: a rank that leaves a test
// early leaves the others waiting.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "reference/elements.hpp"
#include "reference/expected.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tilefold/distributed.hpp"
#include "tilefold/error.hpp"

namespace tilefold::test {

int rank();
int ranks();
inline bool on_last_rank() { return rank() == ranks() - 1; }

/// MPI_COMM_WORLD again, without anything that earlier tests have left on it.
class FreshWorld {
 public:
  FreshWorld() { MPI_Comm_dup(MPI_COMM_WORLD, &comm_); }
  FreshWorld(const FreshWorld&) = delete;
  FreshWorld& operator=(const FreshWorld&) = delete;
  ~FreshWorld() { MPI_Comm_free(&comm_); }

  operator MPI_Comm() const { return comm_; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
};

void expect_same_bits(const View& expected, const Array& got);

/// Expects that `call` throws an Error that holds all of `words`, and the same one on every rank.
void expect_shared_error(const std::function<void()>& call, const std::vector<std::string>& words);

/// Collects a trace.
class Recorder {
 public:
  Context context();
  std::vector<TraceEvent> events(std::string_view phase) const;

 private:
  std::mutex mutex_;
  std::vector<TraceEvent> events_;
};

}  // namespace tilefold::test
