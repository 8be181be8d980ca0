// Weights for the operators. `pack` copies them into the order in which the kernels read them, and
// `borrow` leaves them where they are. Neither changes a value, and the result serves every
// instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// Where a gated activation finds its two inputs among the N rows of the weights.
enum class Gated : std::uint8_t {
  none,         ///< Not declared. A gated activation takes halves, at the cost of an extra pass.
  halves,       ///< Gate is the first half and up the second.
  interleaved,  ///< Gate is the even rows and up the odd rows.
};

std::string_view to_string(Gated gated);
Gated parse_gated(std::string_view name);

struct PackOptions {
  Gated gated = Gated::none;
};

namespace detail {
struct Weights;
}

/// Immutable weights, packed or borrowed. Copies share their storage, and threads may share them.
class PackedWeights {
 public:
  explicit PackedWeights(std::shared_ptr<const detail::Weights> weights);

  /// The `packs_to` of what was packed. These two describe the gate of joined weights.
  Format format() const;
  std::int64_t group() const;
  /// `[N, K]` or `[E, N, K]`.
  const Shape& shape() const;
  Gated gated() const;
  std::size_t size_bytes() const;
  /// The gate and the up that `join` was given, or else just these weights.
  std::vector<PackedWeights> parts() const;

  /// For the library's own use.
  const detail::Weights& internals() const { return *weights_; }
  const detail::Weights* up_internals() const { return up_.get(); }

 private:
  friend PackedWeights join(const PackedWeights& gate, const PackedWeights& up);

  std::shared_ptr<const detail::Weights> weights_;
  std::shared_ptr<const detail::Weights> up_;
  Shape shape_;
};

/// Packs `[N, K]` weights, or `[E, N, K]` for groups, of any strides and any format but int32. Rows
/// of ggml's types must be whole blocks, with a column stride of 1.
PackedWeights pack(const View& weights, const PackOptions& options = {},
                   const Context& context = {});

/// Packs `[count, N, K]` weights that arrive a matrix at a time, so that they need never all be in
/// memory unpacked. `matrix(i)` is called for each i in order, on the calling thread, and returns
/// `[N, K]` weights that stay valid until the next call. All have one format, shape and group.
PackedWeights pack(std::int64_t count, const std::function<View(std::int64_t)>& matrix,
                   const PackOptions& options = {}, const Context& context = {});

/// Weights that stay in the caller's memory, such as a mapped GGUF file. They may be any of ggml's
/// types or floats, at any alignment, with a column stride of 1. Nothing is read until they are
/// multiplied, and never beyond their rows' first and last byte. The memory must stay valid and
/// unchanged while a call uses it. The result and its copies keep `owner` alive.
PackedWeights borrow(const View& weights, const PackOptions& options = {},
                     std::shared_ptr<const void> owner = {});

/// Makes a gate and an up of one shape, made apart with Gated::none, act as weights of twice
/// their N with Gated::halves. It copies nothing. Their formats may differ.
PackedWeights join(const PackedWeights& gate, const PackedWeights& up);

}  // namespace tilefold
