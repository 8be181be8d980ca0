// The int8 kernels. The cube core leaves each tile's sums in a ring in the workspace, and its two
// vector cores take them from there in pieces, by turns. The two sides are separate loops, since
// the compiler would reorder one that had both, and drop its flags.
//
// A stage of the ring holds a tile's two halves for SwiGLU, and the sums of every rank in an
// all-to-all, since each rank has its own scales. Each group along K takes a stage by itself.
//
// SwiGLU's first pass stores float32 results and the maxima of each tile's rows, in a place of that
// tile's own. The second quantizes: at once if a core has whole rows, and otherwise after a
// barrier.
#include "ascend/emit/int8_cube.hpp"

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
        cube_(kernel),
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
  bool is_fused() const { return kernel_.is(KernelKind::swiglu); }
  bool splits_k() const { return kernel_.is(KernelKind::grouped_k); }
  int stages() const { return kernel_.tiling.workspace_stages; }
  /// The sums in one stage of the ring.
  Index layers() const { return kernel_.halves() * kernel_.ranks(); }

  void declare_arguments() {
    const auto [format, m, n, k] = kernel_.shape;
    const Index groups = kernel_.options.groups;
    if (kernel_.options.bias) {
      const bool is_grouped = kernel_.has_experts() || splits_k();
      bias_ = kernel_.declare(
          {"bias", "float32", is_grouped ? std::vector{groups, n} : std::vector{n}}, "f32");
    }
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
      out_ = kernel_.declare_output(splits_k() ? std::vector{groups, m, n} : std::vector{m, n});
    }
    ring_ = kernel_.declare(
        {"ring", "int32", {kernel_.cores(), stages(), layers(), rows_, columns_}, Role::scratch},
        "i32");
    cube_.declare_copies();
  }

  /// The names of a tile's halves, or of the whole.
  std::vector<std::string> halves(const std::string& what) const {
    return is_fused() ? std::vector{"gate_" + what, "up_" + what} : std::vector{what};
  }

  /// The first row in the ring of one `layer` of the tile's sums, which is an expression.
  std::string ring_row(const std::string& layer) const {
    const std::string turn =
        splits_k() ? concatenate("(tile * ", kernel_.options.groups, " + part)") : "tile";
    return concatenate("((core * ", stages(), " + ", turn, " mod ", stages(), ") * ", layers(),
                       " + ", layer, ") * ", rows_);
  }

  void write_cube(TileWalk& walk) {
    writer_.comment("The cube core multiplies.");
    if (auto& copies = cube_.copies()) copies->await_whole();
    const bool exchanges = kernel_.exchange.has_value();
    walk.row_blocks([&] {
      cube_.begin_rows();
      walk.tiles([&] {
        if (exchanges) writer_.line(cube_awaits_room);
        walk.parts([&](const Stretch& part) {
          const Writer::Values sums = cube_.multiply(part);
          if (!exchanges) writer_.line(cube_awaits_room);
          for (Index half = 0; half < kernel_.halves(); ++half) {
            const Writer::Window to =
                writer_.window("ring", ring_,
                               concatenate("(", ring_row(exchanges ? "part" : concatenate(half)),
                                           ") * ", columns_),
                               {{rows_, "rows"}, {columns_, "columns"}});
            writer_.line("hivm.hir.fixpipe {dma_mode = #hivm.dma_mode<nz2nd>} ins(%",
                         sums[half].name, " : ", sums[half].type(), ") outs(%", to.name, " : ",
                         to.type, ")");
          }
          if (!exchanges) writer_.line(cube_announces_sums);
        });
        if (exchanges) writer_.line(cube_announces_sums);
      });
    });
    for (int stage = 0; stage < stages(); ++stage) writer_.line(cube_awaits_room);
  }

  void write_vectors(TileWalk& walk) {
    writer_.comment("Its two vector cores scale the sums.");
    name_vector_core(writer_);
    std::optional<LongRows>& copies = cube_.copies();
    if (copies) copies->copy_whole();
    for (int stage = 0; stage < stages(); ++stage) writer_.line(vector_announces_room);
    walk.row_blocks([&] {
      walk.tiles([&] {
        if (copies) copies->copy_for_tile();
        if (!splits_k()) return write_epilogue("rows");
        walk.parts([&](const Stretch& part) {
          write_epilogue(writer_.least("summed_rows", concatenate("(", part.end, " - ", part.begin,
                                                                  ") * ", rows_, ", rows")));
        });
      });
      if (!is_fused() || !kernel_.whole_rows) return;
      writer_.comment("This core has these rows' maxima, once its stores have ended.");
      writer_.line("hivm.hir.pipe_barrier[<PIPE_ALL>]");
      own_pieces("rows", [&] { quantize(piece_rows_); });
    });
    if (copies) copies->end_copies();
    if (!is_fused() || kernel_.whole_rows) return;
    writer_.comment("Once all the vector cores have their maxima, they share the rows afresh.");
    writer_.line("hivm.hir.sync_block[<ALL_VECTOR>, 2 : i64] tvector_pipe = <PIPE_ALL>");
    writer_.loop(
        "piece_row", concatenate("(core * ", vectors_per_cube, " + vector) * ", fewest_piece_rows),
        grouped_rows, kernel_.cores() * vectors_per_cube * fewest_piece_rows, [&] {
          writer_.least("height", concatenate(grouped_rows, " - piece_row, ", fewest_piece_rows));
          quantize(fewest_piece_rows);
        });
  }

  /// `body` sees `piece_row` and `height`, and `piece`, the same row within the block.
  void own_pieces(const std::string& end, const std::function<void()>& body) {
    writer_.loop("piece", concatenate("vector * ", piece_rows_), end,
                 vectors_per_cube * piece_rows_, [&] {
                   writer_.let("piece_row", "first_row + piece");
                   writer_.least("height", concatenate("rows - piece, ", piece_rows_));
                   body();
                 });
  }

  std::vector<Extent> piece() const { return {{piece_rows_, "height"}, {columns_, "columns"}}; }

  /// A value for each column of each half of the tile, from `shift` places later in `array`.
  Writer::Values load_channels(const std::string& name, const Array& array,
                               const std::string& shift) {
    // Zeros keep the columns past an edge out of the maxima.
    const bool is_padded = is_fused() && kernel_.out_columns() % columns_ != 0;
    Writer::Values values;
    for (Index half = 0; half < kernel_.halves(); ++half) {
      values.push_back(writer_.load(halves(name)[half], array, channel_of(kernel_, half) + shift,
                                    {{columns_, "columns"}},
                                    is_padded ? Padding::zeros : Padding::none));
    }
    return values;
  }

  /// One layer of a piece's sums, times the scales of its columns and then of its rows.
  Value scaled(const std::string& layer, const Value& channel_scales, const Value& token_scales) {
    const Value sums = writer_.load(
        "sums", ring_, concatenate("(", ring_row(layer), " + piece) * ", columns_), piece());
    Value value = writer_.convert("floats", "arith.sitofp", sums, "f32");
    value = writer_.apply("by_channel", "arith.mulf",
                          {value, writer_.broadcast(channel_scales, value, 0)});
    return writer_.apply("values", "arith.mulf",
                         {value, writer_.broadcast(token_scales, value, 1)});
  }

  Value zeros() { return writer_.filled("zeros", {{}, {piece_rows_, columns_}, "f32"}, "0.0"); }

  /// The values of a piece before the bias, for each half of the tile.
  Writer::Values products(const Writer::Values& channel_scales) {
    const auto token_scales = [&](const std::string& row) {
      return writer_.load("token_scales", cube_.a_scales(), row, {piece()[0]});
    };
    if (kernel_.exchange) {
      return writer_.loop(
          "part", "0", concatenate(kernel_.ranks()), 1, {zeros()},
          [&](const Writer::Values& total) {
            const Value term =
                scaled("part", channel_scales[0],
                       token_scales(concatenate("part * ", kernel_.shape.m, " + piece_row")));
            return Writer::Values{writer_.apply("total", "arith.addf", {total[0], term})};
          });
    }
    const Value scales = token_scales("piece_row");
    Writer::Values values;
    for (Index half = 0; half < kernel_.halves(); ++half) {
      values.push_back(scaled(concatenate(half), channel_scales[half], scales));
    }
    return values;
  }

  /// `summed_rows` is `rows`, or 0 for an empty group along K, whose results are zero whatever the
  /// scales are.
  void write_epilogue(const std::string& summed_rows) {
    const Writer::Values channel_scales = load_channels("channel_scales", cube_.w_scales(), "");
    Writer::Values bias;
    if (bias_) {
      bias = load_channels("channel_bias", *bias_,
                           splits_k() ? concatenate(" + part * ", kernel_.shape.n) : "");
    }
    writer_.line(vector_awaits_sums);
    own_pieces(summed_rows, [&] { store(products(channel_scales), bias); });
    if (splits_k()) own_pieces("rows - " + summed_rows, [&] { store({zeros()}, bias); });
    writer_.line(vector_announces_room);
  }

  void store(Writer::Values values, const Writer::Values& bias) {
    for (std::size_t half = 0; half < bias.size(); ++half) {
      values[half] = writer_.apply("biased", "arith.addf",
                                   {values[half], writer_.broadcast(bias[half], values[half], 0)});
    }
    const std::string row =
        splits_k() ? concatenate("(part * ", kernel_.shape.m, " + piece_row)") : "piece_row";
    const std::string place = concatenate(row, " * ", out_.row_length, " + first_column");
    if (!is_fused()) {
      return writer_.store(writer_.convert("result", "arith.truncf", values[0], out_.element), out_,
                           place, piece());
    }
    const Value result = swiglu(values[0], values[1]);
    writer_.store(result, hidden_, place, piece());
    writer_.store(writer_.maximum("largest", writer_.apply("magnitudes", "math.absf", {result}), 1),
                  maxima_, concatenate("across * ", maxima_.row_length, " + piece_row"),
                  {piece()[0]});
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
  Int8Cube cube_;
  Index rows_;
  Index columns_;
  Index piece_rows_;
  std::optional<Array> bias_;
  Array out_, out_scales_, hidden_, maxima_, ring_;
};

}  // namespace

void write_int8_kernel(KernelSource& kernel) { Int8Kernel(kernel).write(); }

}  // namespace tilefold::ascend::detail
