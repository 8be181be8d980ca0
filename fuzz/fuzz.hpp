// What the fuzz targets share. Each defines one function, which may throw Error and nothing else.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/store.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::fuzz {

using detail::Bytes;

void safetensors(Bytes input);
void gguf(Bytes input);
void npy(Bytes input);
void config(Bytes input);
void layers(Bytes input);
void operators(Bytes input);
void attention(Bytes input);
void recurrent(Bytes input);
void borrowed(Bytes input);
void program(Bytes input);
void c_header(Bytes input);

/// Throws std::logic_error, which no target catches, unless the claim holds.
void require(bool holds, const std::string& claim);

inline void require_match(const std::optional<std::string>& mismatch) {
  require(!mismatch, "the result is right: " + mismatch.value_or(""));
}

/// Whether `work` ends without an Error. An Error's message must be fit for a terminal.
template <typename Work>
bool succeeds(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    require(!message.empty() && detail::printable(message) == message, "a printable message");
    return false;
  }
}

/// Finds every layer, reads all its weights, and plans to quantize them.
void read_everything(const detail::Store& store);

/// Reads the input as a series of decisions, a byte each. Past its end they take the first choice.
class Choices {
 public:
  explicit Choices(Bytes input) : rest_(input) {}

  bool empty() const { return rest_.empty(); }
  Bytes rest() const { return rest_; }

  std::int64_t below(std::int64_t count) {
    if (empty()) return 0;
    const auto byte = static_cast<std::int64_t>(rest_.front());
    rest_ = rest_.subspan(1);
    return byte % count;
  }

  bool one_in(std::int64_t count) { return below(count) == count - 1; }

  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  template <typename Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(below(static_cast<std::int64_t>(last) + 1));
  }

  Isa isa() {
    const std::vector<Isa> isas = supported_isas();
    return isas[below(std::ssize(isas))];
  }

  std::uint64_t seed() {
    std::uint64_t seed = 0;
    for (int i = 0; i < 4; ++i) seed = seed << 8 | below(256);
    return seed;
  }

  /// A number at which sums and products overflow.
  std::int64_t extreme() {
    using Limits = std::numeric_limits<std::int64_t>;
    return among<std::int64_t>({-1, -32, 1 << 17, 0x7FFF'FFFF, 0x8000'0000, 0x1'0000'0001,
                                Limits::max() / 2 + 1, Limits::max(), Limits::min()});
  }

 private:
  Bytes rest_;
};

/// Changes a view so that it is still true to its memory, or else has to be refused. With
/// `checked`, another operand states the shape too, so it may grow beyond the memory.
template <typename Void>
void spoil(Choices& choose, BasicView<Void>& view, bool checked = true) {
  std::int64_t& dimension =
      *choose.among({&view.shape.columns, &view.shape.rows, &view.shape.matrices});
  switch (choose.below(9)) {
    case 0:
      dimension = checked ? choose.extreme() : -1;
      break;
    case 1:
      dimension /= 2;
      break;
    case 2:
      view.shape.rank = static_cast<int>(choose.below(6)) - 1;
      break;
    case 3:
      view.data = nullptr;
      break;
    case 4:
      view.scales = nullptr;
      break;
    case 5:
      view.group = choose.extreme();
      break;
    case 6:
      *choose.among({&view.strides.column, &view.strides.row, &view.scale_strides.row}) = 0;
      break;
    case 7:
      view.extras = nullptr;
      break;
    default:
      view.format = static_cast<Format>(255 - choose.below(256 - formats().size()));
  }
}

}  // namespace tilefold::fuzz
