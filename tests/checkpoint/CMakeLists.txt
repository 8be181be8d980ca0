# What needs the C++ interface or the sanitizers. tests/cli reads the files of other packages.
tilefold_test(checkpoint_test
  SOURCES files.cpp fuzz_test.cpp limits_test.cpp load_test.cpp write_test.cpp
  LIBRARIES tilefold_fuzz_targets)
