// Linked into the emulated Python extension, whose "GPU" tensors are ordinary ones.
#include "tests/cuda/emulator.hpp"

[[maybe_unused]] const bool shares_host_memory = tilefold::test::emulator().shares_host_memory =
    true;
