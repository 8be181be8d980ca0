// An emitted kernel, taken through Huawei's compiler and loaded, with sample data.
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "ascend/host/launches.hpp"
#include "ascend/host/sample.hpp"
#include "tilefold/ascend.hpp"

namespace tilefold::ascend::detail {

struct Case {
  KernelKind kind;
  MatmulShape shape;
  std::vector<Index> counts = {};
  RowSchedule schedule = RowSchedule::automatic;
  TilingOptions tiling = {};
  /// The options that are not above.
  EmitOptions others = {};

  EmitOptions options() const {
    EmitOptions all = others;
    all.kind = kind;
    all.groups = std::max<Index>(1, std::ssize(counts));
    all.schedule = schedule;
    all.tiling = tiling;
    return all;
  }
};

/// A few cores make a small shape take several rounds.
inline Chip with_cores(int cores, const char* name = "ascend910b1") {
  Chip chip = find_chip(name);
  chip.cube_cores = cores;
  return chip;
}

/// An emitted kernel in a folder, and what the compiler makes of it.
struct Emitted {
  std::map<std::string, std::string> files;
  Manifest manifest;
  Lowered lowered;

  Emitted(const Chip& chip, const Case& it) {
    const Workshop folder;
    for (const auto& [name, contents] : emit(chip, it.shape, it.options())) {
      std::ofstream(folder / name) << (files[name] = contents);
    }
    manifest = read_manifest(folder / "");
    lowered = lower(folder / "", manifest);
  }

  bool has(const std::string& text) const { return lowered.text.find(text) != std::string::npos; }

  /// For each argument, its file of that kind, or nothing.
  std::vector<std::string> contents(std::string (Argument::*name)() const = &Argument::file) {
    std::vector<std::string> all;
    all.reserve(manifest.arguments.size());
    for (const Argument& it : manifest.arguments) all.push_back(files[(it.*name)()]);
    return all;
  }
};

class Loaded {
 public:
  Loaded(const Chip& chip, const Case& it)
      : chip_(chip), case_(it), emitted_(chip, it), kernel_(emitted_.manifest, emitted_.lowered) {
    regroup(it.counts);
  }

  void regroup(const std::vector<Index>& counts) {
    for (const auto& [name, contents] : sample_data(case_.shape, case_.options(), counts)) {
      emitted_.files[name] = contents;
    }
  }
  std::string& file(const std::string& name) { return emitted_.files[name]; }
  const Emitted& emitted() const { return emitted_; }

  HostRun run(const RunOptions& options = {}) {
    return run_on_host(kernel_, chip_, emitted_.contents(), options);
  }

  Index wrong_values(std::span<const std::string> contents) {
    Agreement agreement;
    agreement.add(emitted_.manifest, contents, emitted_.contents(&Argument::expected_file));
    EXPECT_GE(agreement.values, case_.shape.m * case_.shape.n / 2);
    return agreement.wrong;
  }

  /// Returns the model's account of the last launch.
  Simulation expect_right(int orders = 3) {
    SCOPED_TRACE(emitted_.manifest.description);
    EXPECT_EQ(emitted_.lowered.notes, std::vector<std::string>());
    for (int seed = 1; seed < orders; ++seed) {
      EXPECT_EQ(wrong_values(run_launches(kernel_, chip_, emitted_.contents(), {Word(seed)})), 0);
    }
    Simulation last;
    const auto examine = [&](const HostRun& run) {
      EXPECT_TRUE(run.ended);
      for (const Fault& fault : check(run.program)) ADD_FAILURE() << to_string(fault);
      last = simulate(run.program);
    };
    EXPECT_EQ(wrong_values(run_launches(kernel_, chip_, emitted_.contents(), {}, examine)), 0);
    return last;
  }

 private:
  Chip chip_;
  Case case_;
  Emitted emitted_;
  HostKernel kernel_;
};

}  // namespace tilefold::ascend::detail
