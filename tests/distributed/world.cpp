#include "tests/distributed/world.hpp"

#include <algorithm>

namespace tilefold::test {

int rank() {
  int value = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &value);
  return value;
}

int ranks() {
  int value = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &value);
  return value;
}

void expect_same_bits(const View& expected, const Array& got) {
  EXPECT_EQ(reference::mismatch(expected, got).value_or(""), "") << "on rank " << rank();
  EXPECT_TRUE(got.gaps_untouched());
}

void expect_shared_error(const std::function<void()>& call, const std::vector<std::string>& words) {
  std::string message = "no Error";
  try {
    call();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& word : words) EXPECT_PRED_FORMAT2(testing::IsSubstring, word, message);
  message.resize(1000);
  std::string first = message;
  MPI_Bcast(first.data(), int(first.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  EXPECT_STREQ(message.c_str(), first.c_str());
}

Context Recorder::context() {
  return {.trace = [this](const TraceEvent& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
  }};
}

std::vector<TraceEvent> Recorder::events(std::string_view phase) const {
  std::vector<TraceEvent> found;
  std::ranges::copy_if(events_, std::back_inserter(found),
                       [phase](const TraceEvent& event) { return event.phase == phase; });
  return found;
}

}  // namespace tilefold::test

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  testing::InitGoogleTest(&argc, argv);
  tilefold::set_threads(1);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
