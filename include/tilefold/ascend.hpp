// A model of the Ascend AI core. Write a kernel as a Program, or take one from kernels.hpp. Then
// `check` its synchronization, `simulate` its timing, or `execute` it on real bytes. Nothing here
// runs on an Ascend device. Link tilefold::ascend, and see docs/ascend.md.
#pragma once

#include "tilefold/ascend/check.hpp"
#include "tilefold/ascend/chip.hpp"
#include "tilefold/ascend/emit.hpp"
#include "tilefold/ascend/kernels.hpp"
#include "tilefold/ascend/program.hpp"
#include "tilefold/ascend/ring.hpp"
#include "tilefold/ascend/simulate.hpp"
#include "tilefold/ascend/tiling.hpp"
