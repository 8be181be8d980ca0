#include "cuda/queue.hpp"

#include "cuda/initialize.hpp"
#include "cuda/memory.hpp"
#include "support/fail.hpp"

namespace tilefold::detail::gpu {

Index Queue::workspace_size(Work work) {
  Queue counter;
  work(counter);
  return counter.peak_;
}

void Queue::run(const char* op, const cuda::Context& context, Work work) {
  const Index needed = workspace_size(work);
  std::span<std::byte> workspace = context.workspace;
  const auto give_back = [&](void* memory) { release_in_order(memory, context.stream); };
  std::unique_ptr<void, decltype(give_back)> own(nullptr, give_back);
  if (workspace.empty() && needed > 0) {
    own.reset(allocate_in_order(needed, context.stream));
    if (!own) fail_for_memory(op, needed);
    workspace = {static_cast<std::byte*>(own.get()), std::size_t(needed)};
  } else if (std::ssize(workspace) < needed) {
    fail(op, ": the workspace has ", workspace.size(), " bytes, but needs ", needed);
  }

  Queue queue;
  queue.counts_ = false;
  queue.stream_ = context.stream;
  queue.status_ =
      context.status != nullptr ? context.status : ready_device(op, context.stream).status;
  queue.arena_ = Arena(workspace);
  queue.peak_ = needed;
  work(queue);
}

MutableView Queue::take_matrix(Format format, Index rows, Index columns, int planes, Index group) {
  const Index pitch = planes * elements_per_row(format, round_up(columns, k_padding));
  // A row of a TMA tile is 128 bytes, and would otherwise lie across two lines of the L2 cache.
  constexpr Index line = 128;
  auto* data = take<std::byte>(rows * pitch * element_size(format) + line);
  if (data != nullptr) data += -reinterpret_cast<std::uintptr_t>(data) % line;
  void* scales =
      take<std::byte>(rows * scales_per_row(format, columns, group) * scale_size(format));
  MutableView view(format, {rows, columns}, data, scales, group);
  view.strides.row = pitch;
  return view;
}

void Queue::with_scratch(FunctionRef<void()> work) {
  const Arena before = arena_;
  work();
  arena_ = before;
}

}  // namespace tilefold::detail::gpu
