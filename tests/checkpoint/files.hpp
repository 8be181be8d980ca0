// Small checkpoints in a folder of the test's own.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "tilefold/checkpoint.hpp"

namespace tilefold::test {

class Files : public ::testing::Test {
 protected:
  static constexpr std::int64_t experts = 3;
  static constexpr std::int64_t hidden = 64;
  static constexpr std::int64_t inner = 96;

  Files();
  ~Files() override;

  std::filesystem::path write(const std::string& name, std::string_view contents) const;
  static std::string read(const std::filesystem::path& path);
  /// The names in the folder, with spaces between.
  std::string listing() const;

  /// Writes layer 0 with `gate_up` and `down`, and its config.json. Returns the model's folder.
  std::filesystem::path write_model() const;

  std::filesystem::path folder;
  Tensor gate_up;
  Tensor down;
};

/// The bytes of a safetensors file.
std::string safetensors_file(const std::string& header, std::size_t data_bytes = 0);

/// Whether `work` throws an Error whose message holds `cause`.
::testing::AssertionResult refuses(const std::function<void()>& work, std::string_view cause);

}  // namespace tilefold::test
