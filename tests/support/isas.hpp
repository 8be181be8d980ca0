#pragma once

#include <vector>

#include "tilefold/runtime.hpp"

namespace tilefold::test {

/// The instruction sets that TILEFOLD_TEST_ISAS lists, separated by spaces, or else all supported.
/// Using one that the processor lacks is an Error, so that no listed set is passed over.
std::vector<Isa> tested_isas();

}  // namespace tilefold::test
