#include "recorder.hpp"

#include <algorithm>
#include <utility>

namespace tilefold::ggml {
namespace {

/// A smaller copy gets memory of its own, so that no other call has to wait for it.
constexpr std::size_t large_copy = 1 << 17;

/// While this lives, the data of some tensors are their copies.
class Redirection {
 public:
  using Places = std::vector<std::pair<ggml_tensor*, void*>>;

  explicit Redirection(Places& places) : places_(places) { swap(); }
  Redirection(const Redirection&) = delete;
  Redirection& operator=(const Redirection&) = delete;
  ~Redirection() { swap(); }

 private:
  void swap() const {
    for (auto& [tensor, data] : places_) std::swap(tensor->data, data);
  }

  Places& places_;
};

}  // namespace

void Recorder::add(const Piece& piece) && {
  Redirection::Places copies;
  for (ggml_tensor* input : piece.overwritten) copies.emplace_back(input, set_aside(*input));
  if (piece.match.record) {
    const Redirection redirection(copies);
    return piece.match.record(*this);
  }
  program_.call(
      [copies, run = piece.match.run, &resources = resources_](const Context& context) mutable {
        const Redirection redirection(copies);
        resources.context = &context;
        run(resources);
      });
}

View Recorder::rows_of(const ggml_tensor& tensor) {
  if (const std::optional<View> rows = even_rows(tensor)) return *rows;
  return {elements_of<float>(tensor).data(), {ggml_nrows(&tensor), tensor.ne[0]}};
}

/// Large buffers serve every piece. One that is too small lives on with the Programs that use it.
std::byte* Recorder::take_buffer(std::size_t size) {
  Resources::Buffer own;
  if (size >= large_copy && resources_.buffers.size() == shared_buffers_)
    resources_.buffers.emplace_back();
  Resources::Buffer& buffer = size >= large_copy ? resources_.buffers[shared_buffers_++] : own;
  if (buffer.size < size) buffer = {std::shared_ptr<std::byte[]>(new std::byte[size]), size};
  keep(buffer.bytes);
  return buffer.bytes.get();
}

std::byte* Recorder::set_aside(const ggml_tensor& tensor) {
  constexpr std::size_t line = 64;
  const std::span<const std::byte> from = bytes_of(tensor);
  const std::span to(take_buffer(from.size()), from.size());
  const auto copy = [=](std::size_t first, std::size_t end) {
    std::memcpy(&to[first * line], &from[first * line],
                std::min(end * line, to.size()) - first * line);
  };
  share(std::int64_t((to.size() + line - 1) / line), 4, copy,
        {std::array{from}, std::array{std::as_bytes(to)}});
  return to.data();
}

}  // namespace tilefold::ggml
