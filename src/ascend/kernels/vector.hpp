// The vector cores' side of the kernels: double buffers in UB, and the ring that brings them the
// cube's sums.
#pragma once

#include <array>

#include "ascend/kernels/cube.hpp"

namespace tilefold::ascend::detail {

/// Two buffers in UB that one pipe fills and another empties, in turn.
class PingPong {
 public:
  PingPong(Core core, const std::string& name, Format format, Index height, Index width,
           Pipe producer, Pipe consumer, int first_event, Line line = Line::here());

  /// The next buffer, once it is free.
  Buffer acquire(Index height, Index width, Line line = Line::here());
  /// Acquires a buffer, stacks `parts` in it, and hands it over.
  Buffer load(std::span<const Buffer> parts, Line line = Line::here());
  Buffer load(const Buffer& from, Line line = Line::here()) { return load({&from, 1}, line); }
  /// Hands the buffer over, stores it, and releases it.
  void store(const Buffer& to, Line line = Line::here());
  void release(Line line = Line::here()) const;
  /// Frees the events for other code. The next `acquire` takes them back.
  void drain(Line line = Line::here());

 private:
  Core core_;
  Pipe producer_;
  Pipe consumer_;
  int first_event_;
  std::array<Buffer, 2> buffers_;
  Buffer current_;
  std::optional<Ring> ring_;
};

/// A few rows of int32 sums in UB, with the scales of their rows and of their columns.
struct Sums {
  Range rows;  ///< In the output.
  Buffer values;
  Buffer row_scales;
  Buffer column_scales;
};

/// For a Formula whose inputs are the three buffers of Sums: rounded as the library rounds it.
float dequantized(std::span<const Values> sums, Index row, Index column);
/// The Formula that clears a buffer.
double zero(std::span<const Values> inputs, Index row, Index column);

/// A cube core and its two vector cores, joined by a ring of tiles in the workspace. Each stage has
/// one cross-core flag for "stored" and one for "consumed".
class Cluster {
 public:
  /// Works on the Sums of vector core 0 or 1.
  using Epilogue = std::function<void(int which, const Sums&)>;

  Cluster(Program& program, int index, Index k, const Tiling& tiling);

  /// The most rows in one Sums.
  static Index piece_rows(const Tiling& tiling);
  /// The rows of a tile that go to vector core `which`.
  static Range share(Range rows, int which) { return rows.share(which, vectors_per_cube); }

  /// Multiplies the rows `rows` of `a` by the stacked parts of `b`.
  void run_tile(const Matrix& a, Range rows, std::span<const Matrix> b, const Epilogue& epilogue);
  void finish();

 private:
  struct Reader {
    Core core;
    PingPong sums;
    PingPong row_scales;
    PingPong column_scales;
  };

  int stored_flag(Index tile) const { return static_cast<int>(tile % tiling_.workspace_stages); }
  int consumed_flag(Index tile) const { return tiling_.workspace_stages + stored_flag(tile); }

  const Tiling& tiling_;
  CubeLoop cube_;
  Buffer ring_;
  std::vector<Reader> readers_;
  Index tiles_ = 0;
};

/// A cluster whose vector cores scale the sums and store them as floats.
class ScalingCluster {
 public:
  /// A tile's result is the total of `terms` products, each with scales of its own.
  ScalingCluster(Program& program, int index, Index k, const Tiling& tiling, Format out_format,
                 Index terms = 1);

  /// Adds the product of the rows `rows` of `a` and `w`. The last term stores the tile, in those
  /// rows of `out`.
  void add_term(const Matrix& a, Range rows, const Matrix& w, const Buffer& out);
  void store_zeros(Range rows, const Buffer& out);
  void finish();

 private:
  struct Scaler {
    Core core;
    PingPong results;
    Buffer totals;
  };

  Cluster cluster_;
  Index piece_rows_;
  Index terms_;
  Index added_ = 0;
  std::vector<Scaler> scalers_;
};

}  // namespace tilefold::ascend::detail
