// The int8 kernels. The cube core leaves each tile's sums in a ring in the workspace, and its two
// vector cores take them from there in pieces, by turns. The two sides are separate loops, since
// the compiler would reorder one that had both, and drop its flags.
//
// SwiGLU's first pass stores float32 results and the maxima of each tile's rows, in a place of that
// tile's own. The second quantizes: at once if a core has whole rows, and otherwise after a
// barrier.
#include "ascend/emit/walk.hpp"

namespace tilefold::ascend::detail {
namespace {

/// The float32 values that a vector core works on at a time.
constexpr Index worked_values = 4096;
/// A transfer of 32 bytes.
constexpr Index fewest_piece_rows = 8;
constexpr Index most_maxima = 8192;

constexpr const char* cube_awaits_room =
    "hivm.hir.sync_block_wait[<CUBE>, <PIPE_MTE2>, <PIPE_S>] flag = 1";
constexpr const char* cube_announces_sums =
    "hivm.hir.sync_block_set[<CUBE>, <PIPE_FIX>, <PIPE_S>] flag = 0";
constexpr const char* vector_awaits_sums =
    "hivm.hir.sync_block_wait[<VECTOR>, <PIPE_FIX>, <PIPE_S>] flag = 0";
constexpr const char* vector_announces_room =
    "hivm.hir.sync_block_set[<VECTOR>, <PIPE_MTE2>, <PIPE_S>] flag = 1";

class Int8Kernel {
 public:
  explicit Int8Kernel(KernelSource& kernel)
      : kernel_(kernel),
        writer_(kernel.writer),
        rows_(kernel.tiling.rows),
        columns_(kernel.tile_columns()),
        piece_rows_(std::max(fewest_piece_rows, round_down(std::min(worked_values / columns_,
                                                                    rows_ / vectors_per_cube),
                                                           fewest_piece_rows))) {
    declare_arguments();
  }

  void write() {
    TileWalk walk(kernel_);
    write_cube(walk);
    write_vectors(walk);
  }

 private:
  bool is_fused() const { return kernel_.kind == KernelKind::swiglu; }
  int stages() const { return kernel_.tiling.workspace_stages; }

  void declare_arguments() {
    const auto [format, m, n, k] = kernel_.shape;
    const auto for_each_group = [&](std::vector<Index> shape) {
      if (kernel_.kind != KernelKind::matmul) shape.insert(shape.begin(), kernel_.groups);
      return shape;
    };
    a_ = kernel_.declare({"a", "int8", {m, k}}, "i8");
    a_scales_ = kernel_.declare({"a_scales", "float32", {m}}, "f32");
    w_ = kernel_.declare({"w", "int8", for_each_group({n, k})}, "i8");
    w_scales_ = kernel_.declare({"w_scales", "float32", for_each_group({n})}, "f32");
    if (is_fused()) {
      if (kernel_.tiles_across() * piece_rows_ > most_maxima) {
        fail("the maxima of ", kernel_.tiles_across(), " tiles along N do not fit UB: at most ",
             most_maxima / piece_rows_, " do, so take wider tiles");
      }
      // The device has an exponential of its own.
      out_ = kernel_.declare({"out", "int8", {m, n / 2}, Role::output, 1}, "i8");
      out_scales_ = kernel_.declare({"out_scales", "float32", {m}, Role::output, 0, 1e-5}, "f32");
      hidden_ = kernel_.declare({"hidden", "float32", {m, n / 2}, Role::scratch}, "f32");
      maxima_ =
          kernel_.declare({"maxima", "float32", {kernel_.tiles_across(), m}, Role::scratch}, "f32");
    } else {
      out_ = kernel_.declare({"out", "bfloat16", {m, n}, Role::output}, "bf16");
    }
    ring_ = kernel_.declare({"ring",
                             "int32",
                             {kernel_.cores, stages(), kernel_.halves(), rows_, columns_},
                             Role::scratch},
                            "i32");
  }

  /// The names of a tile's halves, or of the whole.
  std::vector<std::string> parts(const std::string& what) const {
    return is_fused() ? std::vector{"gate_" + what, "up_" + what} : std::vector{what};
  }

  /// The tile's first row of the weights, through all the groups.
  std::string channel(Index half) const {
    std::string sum = "first_column";
    if (half > 0) sum += concatenate(" + ", kernel_.out_columns());
    if (kernel_.kind != KernelKind::matmul) sum += concatenate(" + group * ", kernel_.shape.n);
    return sum;
  }

  /// The tile's first row in the ring.
  std::string ring_row(Index half) const {
    return concatenate("(core * ", stages(), " + tile mod ", stages(), ") * ",
                       kernel_.halves() * rows_, half > 0 ? concatenate(" + ", rows_) : "");
  }

  void write_cube(TileWalk& walk) {
    writer_.comment("The cube core multiplies.");
    walk.row_blocks([&] {
      Writer::Values resident;
      if (kernel_.tiling.resident_a) {
        writer_.comment("These rows of A stay in L1 for all their tiles.");
        for (const Slice& slice : every_slice(kernel_)) resident.push_back(load_a(slice));
      }
      walk.tiles([&] {
        Writer::Values sums;
        for (const std::string& name : parts("sums")) {
          sums.push_back(writer_.filled(name, {{}, {rows_, columns_}, "i32"}, "0"));
        }
        sums = resident.empty() ? multiply_streamed(sums) : multiply_resident(resident, sums);
        writer_.line(cube_awaits_room);
        for (Index half = 0; half < kernel_.halves(); ++half) {
          writer_.store(sums[half], ring_, concatenate("(", ring_row(half), ") * ", columns_),
                        {{rows_, "rows"}, {columns_, "columns"}});
        }
        writer_.line(cube_announces_sums);
      });
    });
    for (int stage = 0; stage < stages(); ++stage) writer_.line(cube_awaits_room);
  }

  Value load_a(const Slice& slice) {
    return writer_.load("a_slice", a_,
                        concatenate("first_row * ", a_.row_length, " + ", slice.begin),
                        {{rows_, "rows"}, {slice.depth}});
  }

  /// The name of the number of columns that the cube multiplies.
  ///
  /// The device library of ascendnpu-ir 1.2.0 has a fault in `load_l1_to_l0b_with_trans`. If a tile
  /// is narrower than its buffer, and has at least as many fractals along N as the buffer has along
  /// K, it copies the whole slice where it should copy one part. That overflows L0B and reads past
  /// the buffer in L1. Such a tile is therefore multiplied at the buffer's full width, which takes
  /// another branch. The columns that this adds are neither loaded nor stored.
  std::string multiplied_columns(const Slice& slice) {
    const Index fractals_along_k = divide_up(slice.depth, 2 * fractal);
    const std::string widened =
        writer_.least("widened", concatenate("((columns ceildiv ", fractal, ") floordiv ",
                                             fractals_along_k, ") * ", columns_, ", ", columns_));
    return writer_.greatest("multiplied", "columns, " + widened);
  }

  Writer::Values load_w(const Slice& slice) {
    const std::string multiplied = multiplied_columns(slice);
    Writer::Values halves;
    for (Index half = 0; half < kernel_.halves(); ++half) {
      halves.push_back(
          writer_.load(parts("w_slice")[half], w_,
                       concatenate("(", channel(half), ") * ", w_.row_length, " + ", slice.begin),
                       {{columns_, "columns", multiplied}, {slice.depth}}));
    }
    return halves;
  }

  Writer::Values multiply(const Value& a, const Writer::Values& halves, Writer::Values sums) {
    for (Index half = 0; half < kernel_.halves(); ++half) {
      const Value& w = halves[half];
      const Value b = writer_.structured(w.name + "_t", "linalg.transpose", {w},
                                         writer_.empty(w.name, {w.sizes[1], w.sizes[0]}, "i8"),
                                         "permutation = [1, 0]");
      sums[half] = writer_.structured(parts("product")[half], "linalg.matmul", {a, b}, sums[half]);
    }
    return sums;
  }

  Writer::Values multiply_streamed(const Writer::Values& sums) {
    return along_k(kernel_, sums, [&](const Slice& slice, const Writer::Values& so_far) {
      const Value a = load_a(slice);
      return multiply(a, load_w(slice), so_far);
    });
  }

  /// The compiler would double A along with the weights, so here it doubles neither. Loading each
  /// slice before the previous one is used makes it give them different places in L1.
  Writer::Values multiply_resident(const Writer::Values& a, Writer::Values sums) {
    const std::vector<Slice> slices = every_slice(kernel_);
    std::vector<Writer::Values> w;
    for (std::size_t i = 0; i < slices.size(); ++i) {
      while (w.size() < std::min(slices.size(), i + kernel_.tiling.l1_stages)) {
        w.push_back(load_w(slices[w.size()]));
      }
      sums = multiply(a[i], w[i], sums);
    }
    return sums;
  }

  void write_vectors(TileWalk& walk) {
    writer_.comment("Its two vector cores scale the sums.");
    writer_.define("vector_i64", "hivm.hir.get_sub_block_idx -> i64");
    writer_.define("vector", "arith.index_cast %vector_i64 : i64 to index");
    for (int stage = 0; stage < stages(); ++stage) writer_.line(vector_announces_room);
    walk.row_blocks([&] {
      walk.tiles([&] { write_epilogue(); });
      if (!is_fused() || !kernel_.whole_rows) return;
      writer_.comment("This core has these rows' maxima, once its stores have ended.");
      writer_.line("hivm.hir.pipe_barrier[<PIPE_ALL>]");
      own_pieces([&] { quantize(piece_rows_); });
    });
    if (!is_fused() || kernel_.whole_rows) return;
    writer_.comment("Once all the vector cores have their maxima, they share the rows afresh.");
    writer_.line("hivm.hir.sync_block[<ALL_VECTOR>, 2 : i64] tvector_pipe = <PIPE_ALL>");
    writer_.loop(
        "piece_row", concatenate("(core * ", vectors_per_cube, " + vector) * ", fewest_piece_rows),
        grouped_rows, kernel_.cores * vectors_per_cube * fewest_piece_rows, [&] {
          writer_.least("height", concatenate(grouped_rows, " - piece_row, ", fewest_piece_rows));
          quantize(fewest_piece_rows);
        });
  }

  /// `body` sees `piece_row` and `height`, and `piece`, the same row within the block.
  void own_pieces(const std::function<void()>& body) {
    writer_.loop("piece", concatenate("vector * ", piece_rows_), "rows",
                 vectors_per_cube * piece_rows_, [&] {
                   writer_.let("piece_row", "first_row + piece");
                   writer_.least("height", concatenate("rows - piece, ", piece_rows_));
                   body();
                 });
  }

  void write_epilogue() {
    // Zero scales keep the columns past an edge out of the maxima.
    const bool has_edge = kernel_.out_columns() % columns_ != 0;
    Writer::Values channel_scales;
    for (Index half = 0; half < kernel_.halves(); ++half) {
      channel_scales.push_back(writer_.load(
          parts("channel_scales")[half], w_scales_, channel(half), {{columns_, "columns"}},
          is_fused() && has_edge ? Padding::zeros : Padding::none));
    }
    writer_.line(vector_awaits_sums);
    own_pieces([&] {
      const std::vector<Extent> piece = {{piece_rows_, "height"}, {columns_, "columns"}};
      const Value token_scales = writer_.load("token_scales", a_scales_, "piece_row", {piece[0]});
      Writer::Values values;
      for (Index half = 0; half < kernel_.halves(); ++half) {
        const Value sums =
            writer_.load(parts("sums")[half], ring_,
                         concatenate("(", ring_row(half), " + piece) * ", columns_), piece);
        Value value = writer_.convert(parts("floats")[half], "arith.sitofp", sums, "f32");
        value = writer_.apply(parts("by_channel")[half], "arith.mulf",
                              {value, writer_.broadcast(channel_scales[half], value, 0)});
        values.push_back(writer_.apply(parts("values")[half], "arith.mulf",
                                       {value, writer_.broadcast(token_scales, value, 1)}));
      }
      const std::string place = concatenate("piece_row * ", out_.row_length, " + first_column");
      if (!is_fused()) {
        return writer_.store(writer_.convert("result", "arith.truncf", values[0], "bf16"), out_,
                             place, piece);
      }
      const Value result = swiglu(values[0], values[1]);
      writer_.store(result, hidden_, place, piece);
      writer_.store(
          writer_.maximum("largest", writer_.apply("magnitudes", "math.absf", {result}), 1),
          maxima_, concatenate("across * ", maxima_.row_length, " + piece_row"), {piece[0]});
    });
    writer_.line(vector_announces_room);
  }

  Value swiglu(const Value& gate, const Value& up) {
    const Value power =
        writer_.apply("power", "math.exp", {writer_.apply("negated", "arith.negf", {gate})});
    const Value divisor =
        writer_.apply("divisor", "arith.addf", {power, writer_.filled("one", gate, "1.0")});
    return writer_.apply("result", "arith.mulf",
                         {writer_.apply("silu", "arith.divf", {gate, divisor}), up});
  }

  /// The `height` rows from `piece_row`, of at most `rows`.
  void quantize(Index rows) {
    const Extent height{rows, "height"};
    const Value partial =
        writer_.load("partial", maxima_, "piece_row", {{kernel_.tiles_across()}, height});
    const Value largest = writer_.maximum("largest", partial, 0);
    const Value scales = writer_.apply("scales", "arith.divf",
                                       {largest, writer_.filled("top_code", largest, "127.0")});
    writer_.store(scales, out_scales_, "piece_row", {height});
    // A row of zeros has the scale 0.
    const Value divisors = writer_.apply(
        "divisors", "arith.maximumf", {scales, writer_.filled("tiny", scales, "1.17549435e-38")});
    const Index n = kernel_.out_columns();
    const Index width =
        std::min(round_down(worked_values / rows, panel_columns), round_up(n, panel_columns));
    writer_.loop("column", "0", concatenate(n), width, [&] {
      const std::vector<Extent> piece = {
          height, {width, writer_.least("width", concatenate(n, " - column, ", width))}};
      const std::string place = concatenate("piece_row * ", n, " + column");
      const Value values = writer_.load("values", hidden_, place, piece);
      Value codes =
          writer_.apply("ratios", "arith.divf", {values, writer_.broadcast(divisors, values, 1)});
      // The only way to int8 is through float16, which must not round a second time.
      for (const char* element : {"f32", "f16", "i8"}) {
        const std::string name = concatenate("codes_", element);
        codes = writer_.structured(
            name, "hfusion.cast {enable_overflow = false, round_mode = #hfusion.round_mode<rint>}",
            {codes}, writer_.empty(name, codes.sizes, element));
      }
      writer_.store(codes, out_, place, piece);
    });
  }

  KernelSource& kernel_;
  Writer& writer_;
  Index rows_;
  Index columns_;
  Index piece_rows_;
  Array a_, a_scales_, w_, w_scales_, out_, out_scales_, hidden_, maxima_, ring_;
};

}  // namespace

void write_int8_kernel(KernelSource& kernel) { Int8Kernel(kernel).write(); }

}  // namespace tilefold::ascend::detail
