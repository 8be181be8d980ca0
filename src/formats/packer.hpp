#pragma once

#include <array>
#include <vector>

#include "formats/mx_row.hpp"
#include "formats/weights.hpp"

namespace tilefold::detail {

/// Fills the panels of a Weights. Each thread uses a Packer of its own.
class Packer {
 public:
  Packer(Weights& weights, const Tuning& tuning);

  /// Packs one panel of `source`, the `[N, K]` weights of `matrix`.
  void pack(const View& source, Index matrix, Index panel);

 private:
  void carve(Arena& arena);
  void load(const View& source, Index row, Index column, std::byte* side, PanelNotes& notes);
  void load_scales(const View& source, Index row, Index column, std::byte* side,
                   PanelNotes& notes) const;
  bool is_extreme(Index column) const;
  bool fold(PanelNotes& notes, float* units);
  void transpose(std::byte* bytes) const;

  Weights& weights_;
  bool fold_;
  Index words_per_column_;
  Pages memory_;
  std::array<Word*, panel_width> words_{};
  std::array<MxRow, panel_width> mx_;  // in the MX formats, the owners of `words_`
  std::vector<Correction> corrections_;
};

}  // namespace tilefold::detail
