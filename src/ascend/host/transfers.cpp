// Transfers to and from global memory, but for FIXPIPE's, and copies within UB.
#include <cstring>

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {
namespace {

/// Bursts of whole blocks, with gaps.
Decoder bursts(Pipe pipe, Memory to, Memory from) {
  return [=](const Word* x, Registers& /*registers*/) {
    const Word target = to == Memory::global ? x[0] : aligned(x[0]);
    const Word source = from == Memory::global ? x[1] : aligned(x[1]);
    const Index count = field(x[2], 4, 12);
    const Index bytes = field(x[2], 16, 16) * block_bytes;
    const Index source_step = bytes + field(x[2], 32, 16) * block_bytes;
    const Index target_step = bytes + field(x[2], 48, 16) * block_bytes;
    const auto effect = [=](Memories& memories) {
      for (Index i = 0; i < count; ++i) {
        const std::byte* burst = memories.read(from, source + i * source_step, bytes);
        std::memmove(memories.write(to, target + i * target_step, bytes), burst, bytes);
      }
    };
    return pipe == Pipe::vector ? vector_work(count * divide_up(bytes, repeat_bytes), effect)
                                : Work{Op::copy, pipe, effect};
  };
}

/// Each burst fills whole blocks of UB: with the pad value if it has any padding, and otherwise
/// with its own first element.
Decoder load_padded(Element element) {
  return [=](const Word* x, Registers& registers) {
    const Word target = aligned(x[0]);
    const Word source = x[1];
    const Word shape = x[2];
    const Word gaps = x[3];
    const Word pad_value = registers.pad_value;
    return Work{
        Op::copy, Pipe::mte2, [=](Memories& memories) {
          const Index bytes = field(shape, 16, 21);
          const Index left = field(shape, 48, 6) * element.bytes;
          const Index right = field(shape, 54, 6) * element.bytes;
          const Index filled = round_up(left + bytes + right, block_bytes);
          for (Index i = 0; i < field(shape, 4, 12) && bytes > 0; ++i) {
            const std::byte* from =
                memories.read(Memory::global, source + i * (bytes + field(gaps, 0, 32)), bytes);
            std::byte* to = memories.write(
                Memory::ub, target + i * (filled + field(gaps, 32, 32) * block_bytes), filled);
            Word filler = pad_value;
            if (left + right == 0) std::memcpy(&filler, from, std::min(bytes, element.bytes));
            for (Index at = 0; at < filled && filled > bytes; at += element.bytes) {
              element.store(to + at, filler);
            }
            std::memcpy(to + left, from, bytes);
          }
        }};
  };
}

Work store_unpadded(const Word* x, Registers& registers) {
  const GlobalStore store(registers);
  const Word target = x[0];
  const Word source = aligned(x[1]);
  const Index count = field(x[2], 4, 12);
  const Index bytes = field(x[2], 16, 21);
  const Index source_step = round_up(bytes, block_bytes) + field(x[3], 0, 32) * block_bytes;
  const Index target_step = bytes + field(x[3], 32, 32);
  const auto effect = [=](Memories& memories) {
    for (Index i = 0; i < count && bytes > 0; ++i) {
      store(memories, target + i * target_step,
            {memories.read(Memory::ub, source + i * source_step, bytes), std::size_t(bytes)});
    }
  };
  return {.op = Op::copy, .pipe = Pipe::mte3, .effect = effect, .atomic = store.is_atomic()};
}

/// Rows are cut into blocks, the last padded with zeros, and laid out a column of blocks at a time.
Decoder load_as_nz(Element element) {
  return [=](const Word* x, Registers& /*registers*/) {
    const Word target = aligned(x[0]);
    const Word source = x[1];
    const Word shape = x[2];
    const Word strides = x[3];
    return Work{
        Op::copy, Pipe::mte2, [=](Memories& memories) {
          const Index bytes = field(shape, 32, 16) * element.bytes;
          std::vector<const std::byte*> rows(field(shape, 16, 16));
          for (Index matrix = 0; matrix < field(shape, 4, 12); ++matrix) {
            const Word from = source + matrix * field(shape, 48, 16) * element.bytes;
            const Word to = target + matrix * field(strides, 48, 16) * element.bytes;
            for (Index row = 0; row < std::ssize(rows); ++row) {
              rows[row] = memories.read(Memory::global,
                                        from + row * field(strides, 0, 16) * element.bytes, bytes);
            }
            for (Index at = 0; at < bytes; at += block_bytes) {
              for (Index row = 0; row < std::ssize(rows); ++row) {
                std::byte* block = memories.write(
                    Memory::l1,
                    to + at * field(strides, 16, 16) + row * field(strides, 32, 16) * block_bytes,
                    block_bytes);
                std::memset(block, 0, block_bytes);
                std::memcpy(block, rows[row] + at, std::min(block_bytes, bytes - at));
              }
            }
          }
        }};
  };
}

/// Fills bursts of L1 with a value of 16 bits.
Work fill_l1(const Word* x, Registers& /*registers*/) {
  const Word target = aligned(x[0]);
  const Word shape = x[1];
  const auto value = static_cast<std::uint16_t>(x[2]);
  return {Op::copy, Pipe::mte2, [=](Memories& memories) {
            const Index bytes = field(shape, 16, 15) * block_bytes;
            for (Index i = 0; i < field(shape, 0, 15); ++i) {
              std::byte* to = memories.write(
                  Memory::l1, target + i * (bytes + field(shape, 32, 15) * block_bytes), bytes);
              for (Index at = 0; at < bytes; at += sizeof value) {
                std::memcpy(to + at, &value, sizeof value);
              }
            }
          }};
}

/// Into the bias table, as sums of 32 bits. It may widen float16 on the way.
Work load_biases(const Word* x, Registers& registers) {
  constexpr Element half{Element::Kind::ieee, 2};
  constexpr Element single{Element::Kind::ieee, 4};
  if (field(x[2], 4, 12) != 1) fail("the runner does not know several bursts of biases");
  const Element element = field(x[2], 3, 1) != 0 ? half : single;
  const Index bytes = field(x[2], 16, 16) * 2 * block_bytes;
  return {Op::copy, Pipe::mte1,
          [=, &registers, first = x[0] / single.bytes, source = aligned(x[1])](Memories& memories) {
            if (first + bytes / element.bytes > registers.biases.size())
              fail("the bias table overflows");
            const std::byte* from = memories.read(Memory::l1, source, bytes);
            for (Index i = 0; i < bytes / element.bytes; ++i) {
              const Word bits = element.load(from + i * element.bytes);
              registers.biases[first + i] =
                  element.bytes == 2 ? single.encode(half.decode(bits)) : bits;
            }
          }};
}

}  // namespace

void GlobalStore::operator()(Memories& memories, Word address,
                             std::span<const std::byte> bytes) const {
  std::byte* to = memories.write(Memory::global, address, std::ssize(bytes));
  if (!is_atomic()) {
    std::ranges::copy(bytes, to);
    return;
  }
  constexpr std::array types = {"", "f32", "f16", "s16", "s32", "s8", "bf16", ""};
  const std::optional<Element> element = Element::named(types.at(field(control_, 6, 3)));
  const Index operation = field(control_, 9, 2);
  if (!element || operation > 2) fail("the runner does not know this atomic operation");
  for (Index at = 0; at + element->bytes <= std::ssize(bytes); at += element->bytes) {
    const Word old = element->load(to + at);
    const Word given = element->load(&bytes[at]);
    const double a = element->decode(old);
    const double b = element->decode(given);
    const Word sum = element->is_integer() ? old + given : element->encode(a + b);
    element->store(to + at, operation == 0 ? sum : (operation == 1) == (b > a) ? given : old);
  }
}

Decoder transfer_decoder(Mnemonic name) {
  if (name[0] == "MOV" && name.back() == "BT") return load_biases;
  if (name.size() < 5) return {};
  if (name[0] == "CREATE" && name[1] == "CBUF") return fill_l1;
  if (name[0] != "MOV") return {};
  const std::string path = concatenate(name[1], " ", name[3], " ", name[4]);
  if (path == "UB UB v220") return bursts(Pipe::vector, Memory::ub, Memory::ub);
  if (path == "OUT L1 v220") return bursts(Pipe::mte2, Memory::l1, Memory::global);
  if (path == "UB OUT ALIGN") return store_unpadded;
  if (name.size() < 7) return {};
  if (const auto element = Element::named(name[5]); element && path == "OUT UB ALIGN") {
    return load_padded(*element);
  }
  // Those of 32 bits are named as "f32s".
  const std::string type = name[6].ends_with("32s") ? name[6].substr(0, 3) : name[6];
  if (const auto element = Element::named(type); element && path == "OUT L1 MULTI") {
    return load_as_nz(*element);
  }
  return {};
}

}  // namespace tilefold::ascend::detail
