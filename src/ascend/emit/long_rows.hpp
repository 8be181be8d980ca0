// The 910B's library loads a matrix row by row if its rows are 65,535 bytes apart or more, and each
// row then pays a latency. So the vector cores copy such operands into panels of shorter rows, and
// the cube loads from those.
//
// A is copied whole, before anything else. So are weights that many strips of rows will read. Other
// weights would be written out to memory and read back for a single use, so they pass instead
// through a ring of two panels for each core, which stays in L2.
#pragma once

#include "ascend/emit/walk.hpp"

namespace tilefold::ascend::detail {

class LongRows {
 public:
  using Body = std::function<Writer::Values(const Stretch&, const Writer::Values&)>;

  static bool are_in(const KernelSource& kernel);
  /// Declares the workspaces. Weights in the NZ layout need none.
  LongRows(KernelSource& kernel, const Array& a, const Array& w);

  // The vector cores' side: at their start, before each tile's sums, and at their end.
  void copy_whole();
  void copy_for_tile();
  void end_copies();

  // The cube core's side.
  void await_whole();
  /// Carries values through the slices of `part`, each once its weights are there.
  Writer::Values along_k(const Stretch& part, const Writer::Values& carried, const Body& body);
  Writer::Window a_window(const Stretch& slice, const std::vector<Extent>& extents);
  Writer::Window w_window(const Stretch& slice, const std::vector<Extent>& extents);

 private:
  /// Of the value `k` of a row, in a whole copy of `rows` rows.
  std::string place_in_whole(Index rows, const std::string& row, const std::string& k) const;
  /// The same for a row of the tile's weights, in the ring.
  std::string place_in_ring(const std::string& row, const std::string& k) const;
  /// Copies a few rows from `top` up to `bottom`, and a panel's width of them from `left`.
  void copy(const Array& from, const std::string& top, const std::string& bottom,
            const std::string& left, const Array& to, const std::string& place);

  KernelSource& kernel_;
  Writer& writer_;
  /// Of a panel. No slice of K lies in two.
  Index width_;
  Index panels_;
  bool has_ring_;
  Array a_, w_, a_copy_, w_copy_;
};

}  // namespace tilefold::ascend::detail
