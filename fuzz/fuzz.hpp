// What the fuzz targets share. Each defines one function, which may throw Error and nothing else.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <string>

#include "checkpoint/store.hpp"

namespace tilefold::fuzz {

using detail::Bytes;

void safetensors(Bytes input);
void gguf(Bytes input);
void npy(Bytes input);
void config(Bytes input);
void layers(Bytes input);
void operators(Bytes input);
void attention(Bytes input);
void c_header(Bytes input);

/// Throws std::logic_error, which no target catches, unless the claim holds.
void require(bool holds, const std::string& claim);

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

  /// A number at which sums and products overflow.
  std::int64_t extreme() {
    using Limits = std::numeric_limits<std::int64_t>;
    return among<std::int64_t>({-1, -32, 1 << 17, 0x7FFF'FFFF, 0x8000'0000, 0x1'0000'0001,
                                Limits::max() / 2 + 1, Limits::max(), Limits::min()});
  }

 private:
  Bytes rest_;
};

}  // namespace tilefold::fuzz
