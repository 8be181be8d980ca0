// Where the rows of A come from, and how each becomes the integers or floats that a path
// multiplies.
#pragma once

#include <span>

#include "cpu/row_codec.hpp"

namespace tilefold::detail {

/// A row on an integer path, in one piece of memory: a flag, the scales, and the values as int16,
/// padded with zeros to whole blocks.
class EncodedRow {
 public:
  EncodedRow(std::byte* memory, const Path& path, Index k);
  static Index bytes(const Path& path, Index k);

  /// For MXFP4 and `precise`: whether all the blocks have one scale, and their int32 sums cannot
  /// overflow.
  bool& folded() const { return *reinterpret_cast<bool*>(memory_); }
  /// One for the row, or one for each group or block. A `precise` row that is not folded has a 1
  /// for the row, and then one for each block.
  float* scales() const { return reinterpret_cast<float*>(memory_) + 1; }
  std::int16_t* values() const { return values_; }

 private:
  std::byte* memory_;
  std::int16_t* values_;
};

struct Source {
  View view;
  ScaleRule scale_rule = ScaleRule::floor;
  /// Row i of A is row `row_map[i]` of the view, if there is a map.
  const Index* row_map = nullptr;
  /// If not null, all the rows of the view as consecutive EncodedRows. The view then gives only its
  /// format and shape.
  std::byte* encoded = nullptr;
  /// If not empty, A is these views side by side, each of whole blocks or groups. The view then
  /// gives only its format, shape and group.
  std::span<const View> slices = {};
  /// Whether rows that the map does not name may still be on their way, and must not be read.
  bool incomplete = false;

  Index row(Index index) const { return row_map == nullptr ? index : row_map[index]; }
};

/// Reads rows of a Source's view. Each worker has its own.
class RowReader {
 public:
  /// Without `fold`, MXFP4 rows keep a scale for each block.
  RowReader(Arena& arena, const Kernels& kernels, const Path& path, Index k, bool fold);

  /// On an integer path.
  void encode(const Source& source, Index row, const EncodedRow& out);
  /// The source's own encoding of the row, or else a new one that lasts until the next call.
  EncodedRow integers(const Source& source, Index row);

  struct Floats {
    /// With MX scales but without those of int8, padded with zeros to whole blocks.
    const float* values;
    const float* scales;
    /// Whether a scale is beyond what `values` can hold.
    bool extreme;
  };

  /// On a float path. The result lasts until the next call, and has no scales if it `applies_all`.
  Floats floats(const Source& source, Index row, bool applies_all = false);
  /// The values of `floats`, exactly.
  void exact_values(const Source& source, Index row, double* values);

 private:
  const Source& joined(const Source& source, Index row);
  void read_int8(const View& view, Index row, Index group, float* scales);
  MxRow& read_mx(const Source& source, Index row);
  void encode_mxfp4(MxRow& mx, const EncodedRow& out) const;

  const Kernels& kernels_;
  Path path_;
  Index k_;
  Index blocks_;
  bool fold_;
  RowCodec codec_;
  std::int8_t* codes_;
  float* scales_;
  std::byte* encoded_;
  /// One row of a Source that has slices, as every row of a view.
  Source joined_;
  Word* joined_elements_;
  Word* joined_scales_;
};

}  // namespace tilefold::detail
