// The short convolution. Channels are independent, so a task takes a strip of them through all the
// tokens of a sequence.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/team.hpp"
#include "tilefold/recurrent.hpp"

namespace tilefold::detail {

/// One worker's memory, and its pass through a sequence for one strip.
class StripPass {
 public:
  /// So many channels' weights and latest inputs stay in L1.
  static constexpr Index most_channels = 512;

  StripPass(Arena& arena, const Team& team, Index taps);

  void load_weights(const ConvolutionOptions& options, Range channels);
  void run(const ConvolutionSequence& sequence);

 private:
  /// Points `rows_` at the rows of `array`, from row `first` on and around the ring.
  void choose_rows(float* array, Index first);
  void load_columns(const View& matrix);
  void store_columns(const MutableView& matrix);

  const Kernels& codecs_;
  const RecurrentKernels& kernels_;
  float* weights_;
  float* bias_;
  float* inputs_;
  float* out_;
  float** rows_;
  ConvolutionWindow window_;
  Range channels_;
};

/// For a checked batch.
void run_convolution(Team& team, std::span<const ConvolutionSequence> batch,
                     const ConvolutionOptions& options);

}  // namespace tilefold::detail
