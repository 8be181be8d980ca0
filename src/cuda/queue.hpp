// An operator is one function that takes scratch memory from a Queue and launches kernels on it.
// The function runs twice: first on a Queue that only counts, which also answers `workspace_size`.
// That one hands out null, so no size may depend on a pointer.
#pragma once

#include <stdexcept>

#include "cuda/kernels/kernel.hpp"
#include "cuda/kernels/wide_product.hpp"
#include "support/arena.hpp"
#include "support/function_ref.hpp"

namespace tilefold::detail::gpu {

class Queue {
 public:
  using Work = FunctionRef<void(Queue&)>;

  static Index workspace_size(Work work);
  static void run(const char* op, const cuda::Context& context, Work work);

  cuda::Status* status() const { return status_; }

  template <typename T>
  T* take(Index count) {
    T* memory = arena_.take<T>(count);
    if (!counts_ && arena_.size() > peak_) throw std::logic_error("a workspace was miscounted");
    peak_ = std::max(peak_, arena_.size());
    return memory;
  }

  /// A matrix whose rows are aligned, with room for whole blocks in each of its `planes`.
  MutableView take_matrix(Format format, Index rows, Index columns, int planes = 1,
                          Index group = 0);

  /// What `work` takes is free again afterwards, since the stream keeps kernels in order.
  void with_scratch(FunctionRef<void()> work);

  template <typename AnyKernel>
  void launch(const AnyKernel& kernel) const {
    if (!counts_) gpu::launch(kernel, stream_);
  }

 private:
  bool counts_ = true;
  cuda::Stream stream_ = nullptr;
  cuda::Status* status_ = nullptr;
  Arena arena_;
  Index peak_ = 0;
};

}  // namespace tilefold::detail::gpu
