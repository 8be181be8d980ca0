// The published measurements that the model is compared with, and the fit of its constants to them.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tilefold/ascend.hpp"

namespace tilefold::ascend::detail {

enum class Quantity : std::uint8_t {
  time_us,
  mte2_us,  ///< Busy time, as the mean over the cores.
  cube_us,
  load_cycles,        ///< The mean MTE1 load of elements.
  scale_load_cycles,  ///< From the start of that load to the end of the load of its scales.
};

std::string_view to_string(Quantity quantity);

struct Figure {
  Quantity quantity;
  double value;
};

/// One kernel on one shape. Runs come in pairs, before and after a change.
struct PublishedRun {
  const char* chip;
  MatmulShape shape;
  int step;
  std::vector<Figure> figures;
  /// The source ran one core, so the tail is not split.
  bool one_tile = false;
};

std::span<const PublishedRun> published_runs();

/// With no data, and a bfloat16 output.
Program shape_only_matmul(const Chip& chip, const MatmulShape& shape, const Tiling& tiling);
Program program_of(const PublishedRun& run, const Chip& chip);

/// The model's value for each figure of `run`.
std::vector<double> measure(const PublishedRun& run, const Program& program);

struct Constant {
  const char* name;
  double Chip::*member;
  /// A round number that owes nothing to the fit. A constant that the data leave free stays here.
  double guess;
  bool is_rate = false;
  /// The least that a cost, or the inverse of a rate, may become, as a share of its guess.
  double least_cost = 0.05;
};

/// Those fitted for this chip: none if it has no published times.
std::vector<Constant> fitted_constants(std::string_view chip);

struct Refit {
  Chip chip;
  /// The relative error of each figure of the chip's runs, under a fit that did not see its run,
  /// and under one that saw neither run of its pair.
  std::vector<double> without_run;
  std::vector<double> without_pair;
};

/// Least squares on the relative errors, every figure with the same weight.
Refit refit(const Chip& chip);

}  // namespace tilefold::ascend::detail
