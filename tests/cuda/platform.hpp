// What the operator tests need besides the operators. They are linked once with a real GPU
// (hopper.cpp) and once with the emulator.
#pragma once

#include <functional>
#include <string>

#include "tilefold/cuda.hpp"

namespace tilefold::test {

/// Why there is nothing to test on, or nothing.
std::string missing_gpu();

/// Not the default stream.
cuda::Stream test_stream();

/// Captures what `work` queues on `test_stream`, and returns a function that queues it again.
std::function<void()> capture(const std::function<void()>& work);

}  // namespace tilefold::test
