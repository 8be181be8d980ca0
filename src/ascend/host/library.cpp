// The functions of the 950's device library that emitted kernels call. No open LLVM reads that
// library, so these are written from the compiler's descriptions of its operations and from the
// types in the calls. They honour every size and stride of a descriptor. Where that leaves a
// choice, they do as the 910B's library does: a product goes through the two halves of L0A and L0B
// in parts of K.
#include <cmath>
#include <cstring>
#include <numeric>

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {
namespace {

/// A memref, with its strides in bytes.
struct Memref {
  Word address;
  std::array<Index, 4> sizes = {};
  std::array<Index, 4> strides = {};

  /// `descriptor` is a host address: two pointers, an offset, the sizes and the strides.
  Memref(Word descriptor, int rank, Index element_bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the hook passes every argument as a word
    const auto* words = reinterpret_cast<const Index*>(descriptor);
    address = words[1] + words[2] * element_bytes;
    for (int i = 0; i < rank; ++i) {
      sizes[i] = words[3 + i];
      strides[i] = words[3 + rank + i] * element_bytes;
    }
    // A buffer of fractals may have gaps along its first dimension only.
    Index packed = element_bytes;
    for (int i = rank - 1; i >= (rank == 1 ? 0 : 1); packed *= sizes[i--]) {
      if (strides[i] != packed) fail("the runner does not know these strides");
    }
  }

  /// Of a buffer of fractals: its rows, with their padding.
  Index rows() const { return sizes[1] * sizes[2]; }
  Word at(Index first) const { return address + first * strides[0]; }
};

/// `count` runs of `bytes` each.
Work copy_runs(Pipe pipe, Memory to, Word target, Index target_step, Memory from, Word source,
               Index source_step, Index count, Index bytes) {
  return {Op::copy, pipe, [=](Memories& memories) {
            for (Index i = 0; i < count && bytes > 0; ++i) {
              std::memcpy(memories.write(to, target + i * target_step, bytes),
                          memories.read(from, source + i * source_step, bytes), bytes);
            }
          }};
}

/// A plain transfer of a vector or a matrix. It pads nothing.
LibraryCall transfer(Pipe pipe, Memory to, Memory from, int rank, Index element_bytes) {
  return [=](const Word* x) -> std::vector<Work> {
    const Memref source(x[0], rank, element_bytes);
    const Memref target(x[1], rank, element_bytes);
    if (field(x[2], 0, 32) != 0) fail("the runner does not know padding or atomic stores");
    const Memref& local = to == Memory::global ? source : target;
    aligned(local.address);
    if (rank == 2) aligned(local.strides[0]);
    return {copy_runs(pipe, to, target.address, target.strides[0], from, source.address,
                      source.strides[0], rank == 1 ? 1 : source.sizes[0],
                      source.sizes[rank - 1] * element_bytes)};
  };
}

std::vector<const std::byte*> rows_in(Memories& memories, const Memref& matrix) {
  std::vector<const std::byte*> rows(matrix.sizes[0]);
  for (Index row = 0; row < std::ssize(rows); ++row) {
    rows[row] = memories.read(Memory::global, matrix.at(row), matrix.sizes[1]);
  }
  return rows;
}

/// Bytes, to [columns / 32][rows][32]. The last block of a row is padded with zeros.
std::vector<Work> load_in_blocks(const Word* x) {
  const Memref from(x[0], 2, 1);
  const Memref to(x[1], 4, 1);
  if (to.sizes[3] != block_bytes || from.sizes[0] > to.rows() ||
      from.sizes[1] > to.sizes[0] * block_bytes) {
    fail("the matrix does not fit its buffer");
  }
  return {{Op::copy, Pipe::mte2, [=](Memories& memories) {
             const std::vector<const std::byte*> rows = rows_in(memories, from);
             for (Index at = 0; at < from.sizes[1]; at += block_bytes) {
               std::byte* block = memories.write(Memory::l1, aligned(to.at(at / block_bytes)),
                                                 std::ssize(rows) * block_bytes);
               const Index bytes = std::min(block_bytes, from.sizes[1] - at);
               if (bytes < block_bytes) std::memset(block, 0, rows.size() * block_bytes);
               for (const std::byte* row : rows) {
                 std::memcpy(block, row + at, bytes);
                 block += block_bytes;
               }
             }
           }}};
}

/// Scales, to [rows / 16][pairs][16][2].
std::vector<Work> load_scale_pairs(const Word* x) {
  const Memref from(x[0], 2, 1);
  const Memref to(x[1], 4, 1);
  const Index pairs = from.sizes[1] / 2;
  if (from.sizes[1] % 2 != 0 || pairs > to.sizes[1] || from.sizes[0] > to.sizes[0] * fractal) {
    fail("the scales do not fit their buffer in pairs");
  }
  return {{Op::copy, Pipe::mte2, [=](Memories& memories) {
             const std::vector<const std::byte*> rows = rows_in(memories, from);
             for (Index first = 0; first < std::ssize(rows); first += fractal) {
               std::byte* strip =
                   memories.write(Memory::l1, aligned(to.at(first / fractal)), pairs * block_bytes);
               for (Index row = first; row < std::min(first + fractal, std::ssize(rows)); ++row) {
                 for (Index pair = 0; pair < pairs; ++pair) {
                   std::memcpy(strip + pair * block_bytes + (row - first) * 2, rows[row] + pair * 2,
                               2);
                 }
               }
             }
           }}};
}

/// The value of each code, by the definitions of the OCP's formats.
std::array<double, 256> values_of_codes(Format format) {
  const int exponent_bits = format == Format::mxfp4 ? 2 : format == Format::mxfp8_e4m3 ? 4 : 5;
  const int fraction_bits = (format == Format::mxfp4 ? 3 : 7) - exponent_bits;
  std::array<double, 256> values = {};
  for (int code = 0; code < 256; ++code) {
    const auto exponent = static_cast<int>(field(code, fraction_bits, exponent_bits));
    const Index fraction = field(code, 0, fraction_bits);
    double size =
        std::ldexp(double(fraction + (exponent > 0 ? 1 << fraction_bits : 0)),
                   std::max(exponent, 1) - (1 << (exponent_bits - 1)) + 1 - fraction_bits);
    if (format == Format::mxfp8_e4m3 && code % 128 == 127) size = NAN;
    if (format == Format::mxfp8_e5m2 && exponent == 31) size = fraction == 0 ? INFINITY : NAN;
    values[code] = field(code, exponent_bits + fraction_bits, 1) != 0 ? -size : size;
    if (format == Format::int8) values[code] = code < 128 ? code : code - 256;
  }
  return values;
}

/// One MMAD. L0A and L0B have their operands as L1 did, without gaps: in blocks of 32 bytes along
/// K, except that MX weights are in blocks of 32 columns.
struct PartProduct {
  Format format;
  Memref sums;
  /// Of this part's half of L0A and L0B, and of their scales.
  Word place, scale_place;
  Index m, n, bytes;
  /// The rows that L0A has.
  Index height;
  bool accumulate;

  Index depth() const { return format == Format::mxfp4 ? 2 * bytes : bytes; }
  Index width() const { return round_up(n, is_mx(format) ? block_bytes : fractal); }
  Index operand_bytes(Index rows) const { return rows * round_up(bytes, block_bytes); }
  Index scale_size(Index rows) const { return round_up(rows, fractal) * depth() / mx_block; }

  /// `count` rows of scaled values. `place_of` finds a byte of a row.
  template <typename Place>
  std::vector<double> decode(const std::byte* codes, const std::byte* scales, Index count,
                             const Place& place_of) const {
    const std::array<double, 256> table = values_of_codes(format);
    const int per_byte = format == Format::mxfp4 ? 2 : 1;
    std::vector<double> values(count * depth());
    for (Index row = 0; row < count; ++row) {
      double scale = 1;
      for (Index k = 0; k < depth(); ++k) {
        if (scales != nullptr && k % mx_block == 0) {
          const Index pair = row / fractal * (depth() / (2 * mx_block)) + k / (2 * mx_block);
          const int code =
              std::to_integer<int>(scales[(pair * fractal + row % fractal) * 2 + k / mx_block % 2]);
          scale = code == 255 ? NAN : std::ldexp(1.0, code - 127);
        }
        const int byte = std::to_integer<int>(codes[place_of(row, k / per_byte)]);
        values[row * depth() + k] = scale * table[byte >> (k % per_byte * 4)];
      }
    }
    return values;
  }

  /// One MMAD is rounded once, as on the 910B.
  void operator()(Memories& memories) const {
    const std::byte* a = memories.read(Memory::l0a, place, operand_bytes(height));
    const std::byte* b = memories.read(Memory::l0b, place, operand_bytes(width()));
    const bool mx = is_mx(format);
    const std::byte* a_scales =
        mx ? memories.read(Memory::l0a_scales, scale_place, scale_size(m)) : nullptr;
    const std::byte* b_scales =
        mx ? memories.read(Memory::l0b_scales, scale_place, scale_size(n)) : nullptr;
    std::vector<std::byte*> panels;
    for (Index first = 0; first < n; first += fractal) {
      panels.push_back(memories.write(Memory::l0c, sums.at(first / fractal), m * fractal * 4));
      if (!accumulate) std::memset(panels.back(), 0, m * fractal * 4);
    }
    if (!memories.multiplies()) return;

    const auto in_blocks = [](Index rows) {
      return [rows](Index row, Index k) {
        return (k / block_bytes * rows + row) * block_bytes + k % block_bytes;
      };
    };
    const auto by_columns = [this](Index row, Index k) {
      return (row / block_bytes * bytes + k) * block_bytes + row % block_bytes;
    };
    const std::vector<double> left = decode(a, a_scales, m, in_blocks(height));
    const std::vector<double> right =
        mx ? decode(b, b_scales, n, by_columns) : decode(b, b_scales, n, in_blocks(width()));
    for (Index row = 0; row < m; ++row) {
      for (Index column = 0; column < n; ++column) {
        const double* u = &left[row * depth()];
        const double total = std::transform_reduce(u, u + depth(), &right[column * depth()], 0.0);
        std::byte* sum = panels[column / fractal] + (row * fractal + column % fractal) * 4;
        mx ? add<float>(sum, total) : add<std::uint32_t>(sum, Index(total));
      }
    }
  }

  template <typename Sum, typename Term>
  static void add(std::byte* place, Term term) {
    Sum sum = 0;
    std::memcpy(&sum, place, sizeof sum);
    sum = static_cast<Sum>(sum + term);
    std::memcpy(place, &sum, sizeof sum);
  }
};

/// A product of two buffers in L1. `bytes` is its length along K.
struct BufferProduct {
  Format format;
  Memref sums, a, b;
  std::optional<std::array<Memref, 2>> scales;
  Index m, bytes, n;
  bool accumulate;
  /// From MTE2, the events that announce A and B; to MTE2, those that free them. -1 is none.
  const Word* events;
  bool unit_flag = false;

  std::vector<Work> instructions() const {
    // The compiler's own events between these pipes are below 8.
    constexpr int first_event = 8;
    constexpr Index half_l0 = 32 << 10;
    const bool mx = is_mx(format);
    const Index unit = mx && format != Format::mxfp4 ? 2 * block_bytes : block_bytes;
    const Index buffer_columns = mx ? b.sizes[0] * block_bytes : b.rows();
    const Index part_bytes = round_down(half_l0 / std::max(a.rows(), buffer_columns), unit);
    if (part_bytes == 0 || m > a.rows() || m > sums.rows() || n > buffer_columns ||
        n > sums.sizes[0] * fractal || bytes > a.sizes[0] * block_bytes ||
        (mx && bytes % unit != 0) || bytes > (mx ? b.rows() : b.sizes[0] * block_bytes)) {
      fail("a product of ", m, " by ", n, " over ", bytes, " bytes does not suit its buffers");
    }

    std::vector<Work> all;
    const auto flag = [&](Op op, Pipe from, Pipe to, Word event) {
      if (event == ~Word{0}) return;
      all.push_back({.op = op,
                     .pipe = op == Op::set ? from : to,
                     .effect = {},
                     .peer = op == Op::set ? to : from,
                     .event = int(event)});
    };
    for (const int half : {0, 1}) flag(Op::set, Pipe::mmad, Pipe::mte1, first_event + half);
    for (const int operand : {0, 1}) flag(Op::wait, Pipe::mte2, Pipe::mte1, events[operand]);
    for (Index first = 0; first < bytes; first += part_bytes) {
      const Index half = first / part_bytes % 2;
      const PartProduct part{format,
                             sums,
                             Word(half * half_l0),
                             Word(half * half_l0 / fractal),
                             m,
                             n,
                             std::min(part_bytes, bytes - first),
                             round_up(m, fractal),
                             accumulate || first > 0};
      flag(Op::wait, Pipe::mmad, Pipe::mte1, first_event + half);
      load(part, first, all);
      flag(Op::set, Pipe::mte1, Pipe::mmad, first_event + half);
      flag(Op::wait, Pipe::mte1, Pipe::mmad, first_event + half);
      all.push_back({Op::mmad, Pipe::mmad, part, multiply_work(format, m, n, part.depth()),
                     unit_flag, false, double(m * n * part.depth()), format});
      flag(Op::set, Pipe::mmad, Pipe::mte1, first_event + half);
    }
    for (const int operand : {2, 3}) flag(Op::set, Pipe::mte1, Pipe::mte2, events[operand]);
    for (const int half : {0, 1}) flag(Op::wait, Pipe::mmad, Pipe::mte1, first_event + half);
    return all;
  }

  /// Takes the part that begins `first` bytes along K to L0.
  void load(const PartProduct& part, Index first, std::vector<Work>& all) const {
    const auto runs = [&](Memory to, Word target, Word source, Index step, Index count,
                          Index size) {
      all.push_back(copy_runs(Pipe::mte1, to, target, size, Memory::l1, source, step, count, size));
    };
    const Index blocks = divide_up(part.bytes, block_bytes);
    runs(Memory::l0a, part.place, a.at(first / block_bytes), a.strides[0], blocks,
         part.height * block_bytes);
    if (!scales) {
      return runs(Memory::l0b, part.place, b.at(first / block_bytes), b.strides[0], blocks,
                  part.width() * block_bytes);
    }
    runs(Memory::l0b, part.place, b.address + first * block_bytes, b.strides[0],
         part.width() / block_bytes, part.bytes * block_bytes);
    const Index first_pair = first * (part.depth() / part.bytes) / (2 * mx_block);
    const Index pairs = part.depth() / (2 * mx_block);
    for (const int side : {0, 1}) {
      const Memref& from = (*scales)[side];
      if (first_pair + pairs > from.sizes[1]) fail("the product is deeper than its scales");
      runs(side == 0 ? Memory::l0a_scales : Memory::l0b_scales, part.scale_place,
           from.address + first_pair * block_bytes, from.strides[0],
           divide_up(side == 0 ? m : n, fractal), pairs * block_bytes);
    }
  }
};

LibraryCall multiply_mx(Format format) {
  return [=](const Word* x) {
    return BufferProduct{format,
                         {x[0], 4, 4},
                         {x[1], 4, 1},
                         {x[2], 4, 1},
                         std::array{Memref(x[3], 4, 1), Memref(x[4], 4, 1)},
                         Index(x[5]),
                         Index(x[6]),
                         Index(x[7]),
                         false,
                         x + 8}
        .instructions();
  };
}

std::vector<Work> multiply_int8(const Word* x) {
  return BufferProduct{Format::int8,
                       {x[6], 4, 4},
                       {x[0], 4, 1},
                       {x[1], 4, 1},
                       std::nullopt,
                       Index(x[3]),
                       Index(x[4]),
                       Index(x[5]),
                       field(x[2], 0, 1) == 0,
                       x + 7,
                       field(x[14], 0, 8) != 0}
      .instructions();
}

/// Sums as they are, to global memory, or else the upper half of the rows to one vector core and
/// the lower half to the other.
LibraryCall drain(bool to_vector_cores) {
  return [=](const Word* x) -> std::vector<Work> {
    const Memref from(x[0], 4, 4);
    const Memref to(x[1], 2, 4);
    const Index shares = to_vector_cores ? vectors_per_cube : 1;
    const Index height = to.sizes[0];
    const Index width = to.sizes[1];
    if (x[2] != 0 || x[4] != 0 || field(x[5], 0, 1) != 0 ||
        (to_vector_cores && field(x[7], 0, 8) != 1)) {
      fail("the runner knows the 950's FIXPIPE only without scales or ReLU");
    }
    const auto effect = [=](Memories& memories) {
      std::vector<const std::byte*> panels;
      for (Index first = 0; first < width; first += fractal) {
        panels.push_back(
            memories.read(Memory::l0c, from.at(first / fractal), shares * height * fractal * 4));
      }
      for (Index row = 0; row < shares * height; ++row) {
        std::byte* out = to_vector_cores ? memories.write_to_vector_core(
                                               int(row / height), to.at(row % height), width * 4)
                                         : memories.write(Memory::global, to.at(row), width * 4);
        for (Index first = 0; first < width; first += fractal) {
          std::memcpy(out + first * 4, panels[first / fractal] + row * fractal * 4,
                      std::min(fractal, width - first) * 4);
        }
      }
    };
    return {
        {Op::copy, Pipe::fixpipe, effect, double(shares * height * width), field(x[6], 0, 8) != 0}};
  };
}

}  // namespace

LibraryCall library_call(std::string_view name) {
  if (name == "mmadmxL1_int8_t_to_float_lhs_format_fp4x2_e2m1_t_rhs_format_fp4x2_e2m1_t") {
    return multiply_mx(Format::mxfp4);
  }
  if (name == "mmadmxL1_float8_e4m3_t_to_float") return multiply_mx(Format::mxfp8_e4m3);
  if (name == "mmadmxL1_float8_e5m2_t_to_float") return multiply_mx(Format::mxfp8_e5m2);
  if (name == "nd2nz_int8_t" || name.starts_with("nd2nz_float8_")) return load_in_blocks;
  if (name == "load_scale_gm_to_cbuf_2d_int8_t") return load_scale_pairs;
  if (name == "load_gm_to_cbuf_2d_int8_t")
    return transfer(Pipe::mte2, Memory::l1, Memory::global, 2, 1);
  if (name == "mma_tile_int8_t_to_int32_t_tb") return multiply_int8;
  if (name == "fixpipe_nz2nd_dual_float_to_float_4d_to_2d_ubuf") return drain(true);
  if (name == "fixpipe_nz2nd_int32_t_to_int32_t_4d_to_2d_gm") return drain(false);
  for (const auto& [type, bytes] :
       {std::pair{"float", 4}, {"int32_t", 4}, {"half", 2}, {"bfloat16_t", 2}}) {
    for (const int rank : {1, 2}) {
      if (name == concatenate("load_gm_to_ubuf_", rank, "d_", type)) {
        return transfer(Pipe::mte2, Memory::ub, Memory::global, rank, bytes);
      }
      if (name == concatenate("store_ubuf_to_gm_", rank, "d_", type)) {
        return transfer(Pipe::mte3, Memory::global, Memory::ub, rank, bytes);
      }
    }
  }
  return {};
}

}  // namespace tilefold::ascend::detail
