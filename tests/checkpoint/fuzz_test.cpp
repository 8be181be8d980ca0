// A short, seeded run of the fuzz targets that make up their own structure.
#include "fuzz/fuzz.hpp"

#include <gtest/gtest.h>

#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

/// Returns the number of inputs that were not refused at once.
int feed(void (*target)(fuzz::Bytes), int count) {
  int accepted = 0;
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<std::byte> input(128);
    for (std::byte& byte : input) byte = static_cast<std::byte>(random.bits());
    EXPECT_NO_THROW(accepted += fuzz::succeeds([&] { target(input); }) ? 1 : 0);
  }
  return accepted;
}

TEST(Fuzz, Layers) {
  EXPECT_GT(feed(fuzz::layers, 500), 0);
  set_threads(0);
}

TEST(Fuzz, Operators) { EXPECT_GT(feed(fuzz::operators, 300), 100); }

TEST(Fuzz, Attention) { EXPECT_EQ(feed(fuzz::attention, 60), 60); }

TEST(Fuzz, Borrowed) { EXPECT_EQ(feed(fuzz::borrowed, 300), 300); }

TEST(Fuzz, Recurrent) { EXPECT_EQ(feed(fuzz::recurrent, 150), 150); }

TEST(Fuzz, Program) { EXPECT_EQ(feed(fuzz::program, 100), 100); }

TEST(Fuzz, CHeader) { EXPECT_GT(feed(fuzz::c_header, 150), 40); }

}  // namespace
}  // namespace tilefold::test
