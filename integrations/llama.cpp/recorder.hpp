// Turns the pieces of a graph into the calls of a Program, once for all the runs of that graph.
#pragma once

#include <array>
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

  /// Adds a call of `work()`, whose own memory counts as read, so that it is fetched in time.
  template <typename Work>
  void call(Work work, const Accesses& accesses) {
    auto kept = std::make_shared<Work>(std::move(work));
    std::vector reads = {std::as_bytes(std::span(kept.get(), 1))};
    reads.insert(reads.end(), accesses.reads.begin(), accesses.reads.end());
    program_.call([own = kept.get()] { (*own)(); }, {reads, accesses.writes});
    keep(std::move(kept));
  }

  /// Adds calls of `work(first, end)` that cover `count` items, which each cost as much as so many
  /// elements of a sum. Little work is done by one worker, beside any call that uses other memory.
  template <typename Work>
  void share(std::int64_t count, std::int64_t cost, const Work& work, const Accesses& accesses) {
    const std::int64_t most = std::min(count, count * cost / work_for_a_task);
    if (most < 2) return call([=] { work(0, count); }, accesses);
    program_.call([=](const Context& context) {
      const auto tasks = int(std::min<std::int64_t>(most, context.threads));
      const auto task = [&](int index) {
        work(count * index / tasks, count * (index + 1) / tasks);
      };
      context.executor->run(tasks, std::cref(task));
    });
  }

  /// The tensor's elements in order: its own, or a copy that is made at this point of each run.
  template <typename T>
  std::span<const T> elements_of(const ggml_tensor& tensor) {
    const std::size_t count = ggml_nelements(&tensor);
    if (ggml_is_contiguous(&tensor)) return {static_cast<const T*>(tensor.data), count};
    const std::span to(reinterpret_cast<T*>(take_buffer(count * sizeof(T))), count);
    // A copy of the description, whose data is what it is now.
    call([from = tensor, to] { gather(from, to.data()); },
         {std::array{bytes_of(tensor)}, std::array{std::as_bytes(to)}});
    return to;
  }

  /// Keeps something alive for as long as the Program.
  void keep(std::shared_ptr<const void> object) { kept_.push_back(std::move(object)); }

  /// As `float_rows`.
  View rows_of(const ggml_tensor& tensor);

 private:
  static constexpr std::int64_t work_for_a_task = 1 << 13;

  std::byte* take_buffer(std::size_t size);
  std::byte* set_aside(const ggml_tensor& tensor);

  Program& program_;
  Resources& resources_;
  Kept& kept_;
  std::size_t shared_buffers_ = 0;
};

}  // namespace tilefold::ggml
