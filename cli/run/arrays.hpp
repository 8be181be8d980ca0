// The files of --input and --output: .npy, or safetensors with one tensor.
#pragma once

#include <string>

#include "checkpoint/npy.hpp"

namespace tilefold::cli {

using detail::FloatArray;

/// Tells the kind of file from its contents.
FloatArray read_array(const std::string& path);

/// Throws if `write_array` would, or if it would harm the checkpoint or the input, where named.
void check_output(const std::string& path, const std::string& checkpoint, const std::string& input);

/// Writes safetensors if the name ends so, and otherwise .npy.
void write_array(const std::string& path, const FloatArray& array);

}  // namespace tilefold::cli
