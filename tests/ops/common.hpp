// What every operator test includes.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"
#include "reference/experts.hpp"
#include "reference/matmul.hpp"
#include "reference/quantize.hpp"
#include "tests/ops/layer.hpp"
#include "tests/ops/trial.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"
