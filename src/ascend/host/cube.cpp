// From L1 through L0 and the cube to FIXPIPE. A fractal is 16 rows of one block, each a run along
// K. L0A has them row by row, and L0B a step of K at a time. L0C has columns of 16 sums, one after
// another.
#include <cstring>

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr Index fractal_bytes = fractal * block_bytes;
constexpr Index sum_bytes = 4;
/// The value of the unit flag's field when it is off.
constexpr Index no_unit_flag = 0;

/// Squares of `side` elements, which take one fractal or two, each transposed or not.
Decoder load_squares(Memory to, Element element, bool always_transposed) {
  return [=](const Word* x, Registers& /*registers*/) {
    const Word target = aligned(x[0], fractal_bytes);
    const Word source = aligned(x[1]);
    const Word shape = x[2];
    const bool transposed = always_transposed || x[3] != 0;
    const Index side = block_bytes / element.bytes;
    if ((always_transposed ? field(shape, 63, 1) : Index(x[4])) != 0 ||
        (transposed && side != (always_transposed ? 2 * fractal : fractal))) {
      fail("the runner does not know this mode");
    }
    const Index fractals = always_transposed ? 2 : 1;
    const Index second = always_transposed ? 1 + field(x[3], 0, 16) : 0;
    const Index bytes = fractals * fractal_bytes;
    const Index repeats = field(shape, 16, 8);
    const auto effect = [=](Memories& memories) {
      for (Index r = 0; r < repeats; ++r) {
        const std::byte* from = memories.read(
            Memory::l1, source + (field(shape, 0, 16) + r * field(shape, 24, 16)) * bytes, bytes);
        for (Index part = 0; part < fractals; ++part) {
          const Index place = r * (1 + field(shape, 44, 16)) + part * second;
          std::byte* into = memories.write(to, target + place * fractal_bytes, fractal_bytes);
          if (!transposed) std::memcpy(into, from, fractal_bytes);
          for (Index i = 0; i < fractal * side && transposed; ++i) {
            std::memcpy(into + i * element.bytes,
                        from + (i % side * side + part * fractal + i / side) * element.bytes,
                        element.bytes);
          }
        }
      }
    };
    return Work{Op::copy, Pipe::mte1, effect};
  };
}

/// The load for convolutions, with a filter of one element: a window of pixels by channels.
Decoder load_window(Memory to, Element element) {
  return [=](const Word* x, Registers& registers) {
    const Word target = aligned(x[0], fractal_bytes);
    const Word source = aligned(x[1]);
    const Word window = x[2];
    const Word filter = x[3];
    const Word map = registers.features.at(field(filter, 47, 1));
    if (field(filter, 0, 6) > 1 || field(filter, 6, 6) > 1 || field(filter, 12, 8) > 1 ||
        field(filter, 20, 8) > 1 || field(filter, 44, 2) != 0 || field(map, 32, 24) != 0) {
      fail("the runner does not know convolutions");
    }
    const Index side = block_bytes / element.bytes;
    const Index all_pixels = field(map, 0, 16) * field(map, 16, 16);
    const Index channels = field(window, 0, 16);
    const Index pixels = field(window, 16, 16);
    // Whether K runs along the pixels.
    const bool transposed = to == Memory::l0b || field(filter, 46, 1) != 0;
    const Index strips = divide_up(transposed ? channels : pixels, fractal);
    const Index steps = transposed ? round_up(pixels, fractal) / side : divide_up(channels, side);
    const auto effect = [=](Memories& memories) {
      std::byte* into = memories.write(to, target, strips * steps * fractal_bytes);
      for (Index first = 0; first < channels; first += side) {
        const Index block =
            (field(window, 32, 16) + first) / side * all_pixels + field(window, 48, 16);
        const Index present = std::clamp<Index>(all_pixels - field(window, 48, 16), 0, pixels);
        const std::byte* from =
            memories.read(Memory::l1, source + block * block_bytes, present * block_bytes);
        for (Index i = 0; i < present * side; ++i) {
          const Index row = transposed ? first + i % side : i / side;
          const Index k = transposed ? i / side : first + i % side;
          const Index place = to == Memory::l0a ? row / fractal * steps + k / side
                                                : k / side * strips + row / fractal;
          std::memcpy(
              into + place * fractal_bytes + (row % fractal * side + k % side) * element.bytes,
              from + i * element.bytes, element.bytes);
        }
      }
    };
    return Work{Op::copy, Pipe::mte1, effect};
  };
}

struct Product {
  Element element;
  Word c, a, b;
  Index m, k, n;
  Index a_steps;
  bool accumulate;
  /// What each column starts from instead, if anything.
  const Word* biases;

  /// `count` rows of K values, as `Value`. The steps are in fractals.
  template <typename Value>
  std::vector<Value> unpack(const std::byte* fractals, Index count, Index row_step,
                            Index k_step) const {
    const Index side = block_bytes / element.bytes;
    const Index padded = round_up(k, block_bytes);
    std::vector<Value> values(count * padded);
    for (Index row = 0; row < count; ++row) {
      for (Index first = 0; first < k; first += side) {
        const std::byte* block = fractals + row % fractal * block_bytes +
                                 (row / fractal * row_step + first / side * k_step) * fractal_bytes;
        for (Index i = 0; i < std::min(side, k - first); ++i) {
          if constexpr (std::is_integral_v<Value>) {
            values[row * padded + first + i] = Value(std::to_integer<int>(block[i]) ^ 0x80) - 0x80;
          } else {
            values[row * padded + first + i] =
                element.decode(element.load(block + i * element.bytes));
          }
        }
      }
    }
    return values;
  }

  /// One MMAD is rounded once. How the device rounds inside one is not published.
  template <typename Value, typename Total, typename Sum>
  void run(Memories& memories) const {
    if (m == 0 || k == 0 || n == 0) return;
    const Index down = divide_up(m, fractal);
    const Index across = divide_up(n, fractal);
    const Index steps = divide_up(k * element.bytes, block_bytes);
    const std::byte* l0a =
        memories.read(Memory::l0a, a, ((down - 1) * a_steps + steps) * fractal_bytes);
    const std::byte* l0b = memories.read(Memory::l0b, b, steps * across * fractal_bytes);
    std::byte* sums = memories.write(Memory::l0c, c, down * across * fractal * fractal * sum_bytes);
    if (!memories.multiplies()) {
      if (!accumulate) std::memset(sums, 0, down * across * fractal * fractal * sum_bytes);
      return;
    }
    const auto left = unpack<Value>(l0a, m, a_steps, 1);
    const auto right = unpack<Value>(l0b, n, 1, across);
    const Index padded = round_up(k, block_bytes);
    for (Index row = 0; row < m; ++row) {
      for (Index column = 0; column < n; ++column) {
        Total total = 0;
        for (Index first = 0; first < padded; first += block_bytes) {
          const Value* u = &left[row * padded + first];
          const Value* v = &right[column * padded + first];
          for (Index i = 0; i < block_bytes; ++i) total += u[i] * v[i];
        }
        std::byte* place =
            sums +
            ((column / fractal * down * fractal + row) * fractal + column % fractal) * sum_bytes;
        Sum sum = 0;
        if (accumulate) {
          std::memcpy(&sum, biases != nullptr ? static_cast<const void*>(biases + column) : place,
                      sizeof sum);
        }
        sum = static_cast<Sum>(sum + total);
        std::memcpy(place, &sum, sizeof sum);
      }
    }
  }
};

Decoder multiply(Element element) {
  return [=](const Word* x, Registers& registers) {
    const Word shape = x[3];
    // The upper half of the sums' address is that of their biases.
    const std::size_t first_bias = field(x[0], 32, 32) / sum_bytes;
    const bool biased = field(shape, 62, 2) == 1;
    if (biased && first_bias + field(shape, 24, 12) > registers.biases.size()) {
      fail("the bias table overflows");
    }
    if (field(registers.control, 46, 1) != 0) fail("the runner does not know HF32");
    const Index k = field(shape, 12, 12);
    const Index stored_k = field(shape, 58, 1) != 0 ? round_up(k, fractal) : k;
    const Product product{element,
                          aligned(field(x[0], 0, 32), 2 * fractal_bytes),
                          aligned(x[1], fractal_bytes),
                          aligned(x[2], fractal_bytes),
                          field(shape, 0, 12),
                          k,
                          field(shape, 24, 12),
                          divide_up(stored_k * element.bytes, block_bytes),
                          field(shape, 63, 1) == 0,
                          biased ? &registers.biases.at(first_bias) : nullptr};
    const auto effect = [product](Memories& memories) {
      product.element.is_integer()
          ? product.run<std::int16_t, std::int32_t, std::uint32_t>(memories)
          : product.run<double, double, float>(memories);
    };
    // float32 is taken to cost four times as much as float16.
    const Format format = element.is_integer() ? Format::int8 : Format::float16;
    return Work{Op::mmad,
                Pipe::mmad,
                effect,
                multiply_work(format, product.m, product.n, element.bytes == 4 ? 4 * k : k),
                field(shape, 55, 2) != no_unit_flag,
                false,
                double(product.m * product.n * k),
                format};
  };
}

/// `conversion` is the value of the field that goes with these types.
Decoder store_sums(Element from, Element to, Index conversion) {
  return [=](const Word* x, Registers& registers) {
    const GlobalStore store(registers);
    const Word target = x[0];
    const Word source = aligned(x[1], fractal * sum_bytes);
    const Word shape = x[2];
    const Word mode = x[3];
    const Index relu = field(mode, 39, 3);
    if (field(mode, 34, 5) != conversion || relu > 1 || field(mode, 42, 2) != 2 ||
        field(registers.matrices, 0, 16) != 1) {
      fail("the runner knows FIXPIPE only for one matrix to ND, without scales");
    }
    const Index n = field(shape, 4, 12);
    const Index m = field(shape, 16, 16);
    const auto effect = [=](Memories& memories) {
      std::vector<const std::byte*> panels;
      for (Index panel = 0; panel * fractal < n; ++panel) {
        panels.push_back(memories.read(Memory::l0c,
                                       source + panel * field(mode, 0, 16) * fractal * sum_bytes,
                                       m * fractal * sum_bytes));
      }
      std::vector<std::byte> out(n * to.bytes);
      for (Index row = 0; row < m; ++row) {
        for (Index column = 0; column < n; ++column) {
          Word bits =
              from.load(panels[column / fractal] + (row * fractal + column % fractal) * sum_bytes);
          if (relu != 0 && from.decode(bits) < 0) bits = 0;
          to.store(&out[column * to.bytes], conversion == 0 ? bits : to.encode(from.decode(bits)));
        }
        store(memories, target + row * field(shape, 32, 32) * to.bytes, out);
      }
    };
    return Work{
        Op::copy,         Pipe::fixpipe, effect, double(m * n), field(mode, 32, 2) != no_unit_flag,
        store.is_atomic()};
  };
}

}  // namespace

Decoder cube_decoder(Mnemonic name) {
  using Kind = Element::Kind;
  constexpr Element single{Kind::ieee, 4};
  constexpr Element half{Kind::ieee, 2};
  constexpr Element bfloat{Kind::bfloat, 2};
  constexpr Element integer{Kind::signed_integer, 4};
  if (name[0] == "MAD") {
    if (name.back() == "s8") return multiply({Kind::signed_integer, 1});
    if (name.back() == "f162f32") return multiply(half);
    if (name.back() == "bf162f32") return multiply(bfloat);
    if (name.back() == "f322f32") return multiply(single);
  }
  if (name[0] == "FIX") {
    if (name.back() == "s32") return store_sums(integer, integer, 0);
    if (name.back() == "f32") return store_sums(single, single, 0);
    if (name.back() == "f2h") return store_sums(single, half, 1);
    if (name.back() == "f322bf16") return store_sums(single, bfloat, 16);
  }
  if (name[0] != "LOAD" || name.size() < 6) return {};
  const Memory to = name[3] == "L0A" ? Memory::l0a : Memory::l0b;
  const auto element = Element::named(name.back() == "addr" ? name[name.size() - 2] : name.back());
  if (!element) return {};
  if (name[4] == "3DV2") return load_window(to, *element);
  return name[4] == "2D" ? load_squares(to, *element, name[5] == "TRANSPOSE") : Decoder();
}

}  // namespace tilefold::ascend::detail
