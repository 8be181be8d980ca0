// Turns the pieces of a graph into the calls of a Program, once for all the runs of that graph.
#pragma once

#include <memory>

#include "plan.hpp"
#include "tilefold/program.hpp"

namespace tilefold::ggml {

class Recorder {
 public:
  using Kept = std::vector<std::shared_ptr<const void>>;

  Recorder(Program& program, Resources& resources, Kept& kept)
      : program_(program), resources_(resources), kept_(kept) {}

  /// Adds one piece, which has an Op.
  void add(const Piece& piece) &&;

  Program& program() const { return program_; }
  Resources& resources() const { return resources_; }

  /// A copy of the tensor's elements in order, which is made at this point of each run.
  template <typename T>
  std::span<const T> copy_of(const ggml_tensor& tensor) {
    const std::size_t count = ggml_nelements(&tensor);
    const auto gather_all = [&tensor](std::byte* to) { gather(tensor, reinterpret_cast<T*>(to)); };
    return {reinterpret_cast<const T*>(add_copy(tensor, count * sizeof(T), gather_all)), count};
  }

  /// Keeps something alive for as long as the Program.
  void keep(std::shared_ptr<const void> object) { kept_.push_back(std::move(object)); }

  /// As `float_rows`.
  View rows_of(const ggml_tensor& tensor);

 private:
  std::byte* take_buffer(std::size_t size);
  std::byte* add_copy(const ggml_tensor& tensor, std::size_t size,
                      const std::function<void(std::byte*)>& fill);
  std::byte* set_aside(const ggml_tensor& tensor);

  Program& program_;
  Resources& resources_;
  Kept& kept_;
  std::size_t shared_buffers_ = 0;
};

}  // namespace tilefold::ggml
