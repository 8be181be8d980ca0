// Weights are rearranged once into the order in which the kernels read them. Packing never changes
// a value, and the result serves every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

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

/// Immutable packed weights. Copies share their storage, and threads may share them.
class PackedWeights {
 public:
  explicit PackedWeights(std::shared_ptr<const detail::Weights> weights);

  Format format() const;
  /// `[N, K]` or `[E, N, K]`.
  const Shape& shape() const;
  std::int64_t group() const;
  Gated gated() const;
  std::size_t size_bytes() const;

  /// For the library's own use.
  const detail::Weights& internals() const { return *weights_; }

 private:
  std::shared_ptr<const detail::Weights> weights_;
};

/// Packs `[N, K]` weights, or `[E, N, K]` for groups, of any strides and any format but int32.
PackedWeights pack(const View& weights, const PackOptions& options = {},
                   const Context& context = {});

/// Packs `[count, N, K]` weights that arrive a matrix at a time, so that they need never all be in
/// memory unpacked. `matrix(i)` is called for each i in order, on the calling thread, and returns
/// `[N, K]` weights that stay valid until the next call. All have one format, shape and group.
PackedWeights pack(std::int64_t count, const std::function<View(std::int64_t)>& matrix,
                   const PackOptions& options = {}, const Context& context = {});

}  // namespace tilefold
