// The vector instructions that work lane by lane. Functions such as exp are the host's.
#include <cmath>
#include <map>

#include "ascend/host/lanes.hpp"

namespace tilefold::ascend::detail {
namespace {

using LaneFunction = std::function<Word(Word, Word)>;

/// Where the second operand comes from.
enum class Second : std::uint8_t { none, vector, scalar };

/// The operands of an instruction, whose configuration follows its pointers and its scalar.
struct Operands {
  Word configuration;
  Repeats repeats;
  Operand result;
  Operand left;
  std::optional<Operand> right;
  Word scalar;

  Operands(const Word* x, const Registers& registers, Element to, Element from, Second second)
      : configuration(x[second == Second::none ? 2 : 3]),
        repeats(registers, configuration, std::max(to.bytes, from.bytes)),
        result(Operand::result(to, x[0], configuration)),
        left(Operand::source(from, x[1], configuration)),
        scalar(x[2]) {
    if (second != Second::vector) return;
    result = Operand::of_three(to, x[0], configuration, 0);
    left = Operand::of_three(from, x[1], configuration, 1);
    right = Operand::of_three(from, x[2], configuration, 2);
  }

  Lanes apply(Memories& memories, Index repeat, const LaneMask& mask,
              const LaneFunction& function) const {
    Lanes a = left.load(memories, repeat, mask);
    const Lanes b = right ? right->load(memories, repeat, mask) : Lanes();
    for (Index i = 0; i < repeats.lanes(); ++i) {
      if (mask[i]) a[i] = function(a[i], right ? b[i] : scalar);
    }
    return a;
  }
};

Decoder lanewise(Element to, Element from, Second second, const LaneFunction& function) {
  return [=](const Word* x, Registers& registers) {
    const Operands it(x, registers, to, from, second);
    return it.repeats.work([=](Memories& memories) {
      for (Index r = 0; r < it.repeats.count(); ++r) {
        const LaneMask mask = it.repeats.active(r);
        it.result.store(memories, r, mask, it.apply(memories, r, mask, function));
      }
    });
  };
}

/// Unlike the others, VCOPY keeps its repeats when the mask is a count. That is then the length of
/// each repeat, which may be any number of blocks.
Decoder copying(Element element) {
  const Decoder masked = lanewise(element, element, Second::none, [](Word a, Word) { return a; });
  return [=](const Word* x, Registers& registers) {
    if (field(registers.control, count_mode_bit, 1) == 0) return masked(x, registers);
    const Operands it(x, registers, element, element, Second::none);
    const Index rows = field(it.configuration, 56, 8);
    return vector_work(rows * it.repeats.count(), [=](Memories& memories) {
      for (Index row = 0; row < rows; ++row) {
        const auto in_row = [row](Operand operand) {
          operand.address += row * operand.repeat_stride * block_bytes;
          operand.repeat_stride = operand.block_stride * repeat_bytes / block_bytes;
          return operand;
        };
        for (Index r = 0; r < it.repeats.count(); ++r) {
          const LaneMask mask = it.repeats.active(r);
          in_row(it.result).store(memories, r, mask, in_row(it.left).load(memories, r, mask));
        }
      }
    });
  };
}

/// A bit for every lane, masked or not, and the repeats' bits in a row.
Decoder comparison(Element element, Second second, const LaneFunction& function) {
  return [=](const Word* x, Registers& registers) {
    const Operands it(x, registers, element, element, second);
    return it.repeats.work([=](Memories& memories) {
      const Index lanes = it.repeats.lanes();
      for (Index r = 0; r < it.repeats.count(); ++r) {
        const Lanes truths = it.apply(memories, r, it.repeats.first(lanes), function);
        std::byte* bits = memories.write(Memory::ub, it.result.address + r * lanes / 8, lanes / 8);
        std::fill_n(bits, lanes / 8, std::byte{});
        for (Index i = 0; i < lanes; ++i) bits[i / 8] |= static_cast<std::byte>(truths[i] << i % 8);
      }
    });
  };
}

/// The comparison register holds the bits (mode 0), the second value (1), or the bits' address (2).
Decoder selection(Element element) {
  return [=](const Word* x, Registers& registers) {
    const Operands it(x, registers, element, element, Second::vector);
    const Index mode = field(it.configuration, 48, 2);
    return it.repeats.work([=, &registers](Memories& memories) {
      const std::array<Word, 2> held = registers.comparison;
      const Index lanes = it.repeats.lanes();
      for (Index r = 0; r < it.repeats.count(); ++r) {
        const LaneMask mask = it.repeats.active(r);
        const auto* bits = reinterpret_cast<const std::byte*>(held.data());
        if (mode != 0) {
          const Word address = mode == 1 ? it.scalar : field(held[0], 0, 32);
          bits = memories.read(Memory::ub, address + r * lanes / 8, lanes / 8);
        }
        Lanes a = it.left.load(memories, r, mask);
        Lanes b;
        b.fill(held[0]);
        if (mode != 1 && it.right) b = it.right->load(memories, r, mask);
        for (Index i = 0; i < lanes; ++i) {
          if (std::to_integer<int>(bits[i / 8] >> i % 8) % 2 == 0) a[i] = b[i];
        }
        it.result.store(memories, r, mask, a);
      }
    });
  };
}

Decoder filling(Element element) {
  return [=](const Word* x, Registers& registers) {
    const Repeats repeats(registers, x[2], element.bytes);
    const Operand result = Operand::result(element, x[0], x[2]);
    return repeats.work([=, value = x[1]](Memories& memories) {
      Lanes lanes;
      lanes.fill(value);
      for (Index r = 0; r < repeats.count(); ++r)
        result.store(memories, r, repeats.active(r), lanes);
    });
  };
}

/// `types` is as in "f322bf16r".
Decoder conversion(std::string types) {
  auto rounding = Rounding::even;
  if (std::string_view("rafczo").find(types.back()) != std::string_view::npos) {
    rounding = static_cast<Rounding>(types.back());
    types.pop_back();
  }
  for (std::size_t at = types.find('2'); at != types.npos; at = types.find('2', at + 1)) {
    const auto from = Element::named(types.substr(0, at));
    const auto to = Element::named(types.substr(at + 1));
    if (!from || !to) continue;
    const bool to_whole = types == "f322f32";
    const auto convert = [=, source = *from, target = *to](Word a, Word /*b*/) {
      const double value = source.decode(a);
      return target.encode(to_whole ? round_to_integer(value, rounding) : value, rounding);
    };
    Decoder saturating = lanewise(*to, *from, Second::none, convert);
    if (!to->is_integer()) return saturating;
    const auto wrap = [=, source = *from](Word a, Word /*b*/) {
      constexpr Element widest{Element::Kind::signed_integer, sizeof(Word)};
      return source.is_integer() ? Word(source.integer(a))
                                 : widest.encode(source.decode(a), rounding);
    };
    return [=, wrapping = lanewise(*to, *from, Second::none, wrap)](const Word* x,
                                                                    Registers& registers) {
      return (field(registers.control, wrapping_bit, 1) != 0 ? wrapping : saturating)(x, registers);
    };
  }
  return {};
}

using Real = double (*)(double, double);
using Integer = Word (*)(Index, Index);

/// Empty if the instruction does not exist for this kind of element.
LaneFunction lane_function(Element element, Real real, Integer integer) {
  if (element.is_integer() ? integer == nullptr : real == nullptr) return {};
  if (element.is_integer()) {
    return [=](Word a, Word b) { return integer(element.integer(a), element.integer(b)); };
  }
  return [=](Word a, Word b) { return element.encode(real(element.decode(a), element.decode(b))); };
}

struct Arithmetic {
  Second second;
  Real real;
  Integer integer = nullptr;
};

const std::map<std::string, Arithmetic>& arithmetic() {
  using enum Second;
  static const std::map<std::string, Arithmetic> all = {
      {"VADD",
       {vector, [](double a, double b) { return a + b; },
        [](Index a, Index b) { return Word(a + b); }}},
      {"VSUB",
       {vector, [](double a, double b) { return a - b; },
        [](Index a, Index b) { return Word(a - b); }}},
      {"VMUL",
       {vector, [](double a, double b) { return a * b; },
        [](Index a, Index b) { return Word(a) * b; }}},
      {"VDIV", {vector, [](double a, double b) { return a / b; }}},
      {"VMAX",
       {vector, [](double a, double b) { return a > b || std::isnan(a) ? a : b; },
        [](Index a, Index b) { return Word(std::max(a, b)); }}},
      {"VMIN",
       {vector, [](double a, double b) { return a < b || std::isnan(a) ? a : b; },
        [](Index a, Index b) { return Word(std::min(a, b)); }}},
      {"VAND", {vector, nullptr, [](Index a, Index b) { return Word(a & b); }}},
      {"VOR", {vector, nullptr, [](Index a, Index b) { return Word(a | b); }}},
      {"VSHL", {scalar, nullptr, [](Index a, Index b) { return Word(a) << (b & 63); }}},
      {"VSHR", {scalar, nullptr, [](Index a, Index b) { return Word(a >> (b & 63)); }}},
      {"VNOT", {none, nullptr, [](Index a, Index) { return Word(~a); }}},
      {"VRELU",
       {none, [](double a, double) { return a < 0 ? 0 : a; },
        [](Index a, Index) { return Word(a < 0 ? 0 : a); }}},
      {"VABS", {none, [](double a, double) { return std::abs(a); }}},
      {"VEXP", {none, [](double a, double) { return std::exp(a); }}},
      {"VLN", {none, [](double a, double) { return std::log(a); }}},
      {"VSQRT", {none, [](double a, double) { return std::sqrt(a); }}},
      {"VRSQRT", {none, [](double a, double) { return 1 / std::sqrt(a); }}},
      {"VREC", {none, [](double a, double) { return 1 / a; }}},
  };
  return all;
}

LaneFunction relation(const std::string& name, Element element) {
  // Whether it holds for less, equal, greater and unordered operands.
  static const std::map<std::string, std::string_view> truths = {{"LT", "1000"}, {"LE", "1100"},
                                                                 {"EQ", "0100"}, {"GE", "0110"},
                                                                 {"GT", "0010"}, {"NE", "1011"}};
  const auto found = truths.find(name);
  if (found == truths.end()) return {};
  return [=, truth = found->second](Word left, Word right) {
    const double a = element.decode(left);
    const double b = element.decode(right);
    return Word(truth[a < b ? 0 : a == b ? 1 : a > b ? 2 : 3] == '1');
  };
}

}  // namespace

Decoder vector_decoder(Mnemonic name) {
  if (name.size() < 2) return {};
  if (name[0] == "VCONV") return conversion(name[1]);
  if (name[0] == "VCMPV" || name[0] == "VCMPVS") {
    const auto element = Element::named(name.back());
    const LaneFunction holds = element ? relation(name[1], *element) : LaneFunction();
    if (!element || !holds) return {};
    return comparison(*element, name[0] == "VCMPV" ? Second::vector : Second::scalar, holds);
  }
  const auto element = Element::named(name[1]);
  if (element && name[0] == "VSEL") return selection(*element);
  if (element && name[0] == "VCOPY") return copying(*element);
  if (element && name[0] == "MOVEV") return filling(*element);
  // VADDS is VADD with a scalar.
  const bool with_scalar = !arithmetic().contains(name[0]) && name[0].ends_with('S');
  const auto found = arithmetic().find(name[0].substr(0, name[0].size() - int(with_scalar)));
  if (!element || found == arithmetic().end()) return across_lanes_decoder(name);
  const auto [second, real, integer] = found->second;
  const LaneFunction function = lane_function(*element, real, integer);
  if (!function) return {};
  return lanewise(*element, *element, with_scalar ? Second::scalar : second, function);
}

}  // namespace tilefold::ascend::detail
