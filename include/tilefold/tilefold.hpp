// The whole core library. Checkpoints and the optional back ends have headers of their own.
#pragma once

#include "tilefold/attention.hpp"
#include "tilefold/epilogue.hpp"
#include "tilefold/error.hpp"
#include "tilefold/experts.hpp"
#include "tilefold/float_linear.hpp"
#include "tilefold/matmul.hpp"
#include "tilefold/pack.hpp"
#include "tilefold/program.hpp"
#include "tilefold/quantize.hpp"
#include "tilefold/recurrent.hpp"
#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"
#include "tilefold/tuning.hpp"
