// Linked into every GoogleTest program. It appends each test that starts or skips to the file that
// TILEFOLD_LEDGER names, for scripts/check_ledger.py. It also refuses a filter of which a part
// selects nothing, as after a test has been renamed.
#include <fnmatch.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

namespace tilefold::test {
namespace {

std::string name_of(const testing::TestInfo& test) {
  return std::string(test.test_suite_name()) + '.' + test.name();
}

bool selects_a_test(const std::string& pattern, const testing::UnitTest& all) {
  for (int i = 0; i < all.total_test_suite_count(); ++i) {
    const testing::TestSuite& suite = *all.GetTestSuite(i);
    for (int j = 0; j < suite.total_test_count(); ++j) {
      if (fnmatch(pattern.c_str(), name_of(*suite.GetTestInfo(j)).c_str(), 0) == 0) return true;
    }
  }
  return false;
}

class Ledger : public testing::EmptyTestEventListener {
 public:
  void OnTestProgramStart(const testing::UnitTest& all) override {
    const std::string filter = testing::GTEST_FLAG(filter);
    std::istringstream patterns(filter.substr(0, filter.find('-')));
    for (std::string pattern; std::getline(patterns, pattern, ':');) {
      if (selects_a_test(pattern, all)) continue;
      std::cerr << "No test matches '" << pattern << "'\n";
      std::_Exit(1);
    }
  }

  // Some tests end their process, so it is the start that counts.
  void OnTestStart(const testing::TestInfo& test) override { write("started", test); }

  void OnTestEnd(const testing::TestInfo& test) override {
    if (test.result()->Skipped()) write("skipped", test);
  }

 private:
  static void write(const char* event, const testing::TestInfo& test) {
    if (const char* path = std::getenv("TILEFOLD_LEDGER")) {
      std::ofstream(path, std::ios::app) << event << ' ' << name_of(test) << '\n';
    }
  }
};

[[maybe_unused]] const bool listening =
    (testing::UnitTest::GetInstance()->listeners().Append(new Ledger), true);

}  // namespace
}  // namespace tilefold::test
