#include "cpu/recurrent/convolution.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "plan/planner.hpp"

namespace tilefold::detail {
namespace {

/// Whether `split_columns` and `join_columns` take it.
bool is_interleaved(const View& matrix) {
  const Index count = matrix.shape.columns;
  return matrix.format == Format::float32 && count >= 2 && count <= 4 &&
         matrix.strides.column == 1 && matrix.strides.row == count &&
         matrix.shape.rows % state_step == 0;
}

template <typename Void>
BasicView<Void> transposed(BasicView<Void> matrix) {
  std::swap(matrix.shape.rows, matrix.shape.columns);
  std::swap(matrix.strides.row, matrix.strides.column);
  return matrix;
}

}  // namespace

StripPass::StripPass(Arena& arena, const Team& team, Index taps)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa()).recurrent),
      weights_(arena.take<float>(taps * most_channels)),
      bias_(arena.take<float>(most_channels)),
      inputs_(arena.take<float>(taps * most_channels)),
      out_(arena.take<float>(most_channels)),
      rows_(arena.take<float*>(taps)),
      window_{0, taps, weights_, bias_, inputs_, false} {}

void StripPass::choose_rows(float* array, Index first) {
  for (Index i = 0; i < window_.taps; ++i)
    rows_[i] = array + (first + i) % window_.taps * window_.width;
}

void StripPass::load_columns(const View& matrix) {
  const View strip = matrix.rows(channels_.begin, channels_.size());
  if (is_interleaved(strip)) {
    return kernels_.split_columns(element_address(strip, 0), window_.width, strip.shape.columns,
                                  rows_);
  }
  for (Index i = 0; i < strip.shape.columns; ++i)
    load_padded(codecs_, transposed(strip), i, rows_[i]);
}

void StripPass::store_columns(const MutableView& matrix) {
  const MutableView strip = matrix.rows(channels_.begin, channels_.size());
  if (is_interleaved(strip)) {
    return kernels_.join_columns(rows_, window_.width, strip.shape.columns,
                                 element_address(strip, 0));
  }
  for (Index i = 0; i < strip.shape.columns; ++i)
    store_floats(codecs_, rows_[i], transposed(strip), i);
}

void StripPass::load_weights(const ConvolutionOptions& options, Range channels) {
  channels_ = channels;
  window_.width = kernel_width(channels.size());
  window_.silu = options.silu;
  choose_rows(weights_, 0);
  load_columns(options.weights);
  std::fill_n(bias_, window_.width, 0.0F);
  if (options.bias)
    load_floats(codecs_, options.bias->columns(channels.begin, channels.size()), 0, bias_);
}

void StripPass::run(const ConvolutionSequence& sequence) {
  const auto& [before, after, snapshots] = sequence.state;
  const View x = sequence.x.columns(channels_.begin, channels_.size());
  const MutableView out = sequence.out.columns(channels_.begin, channels_.size());
  const Index length = x.shape.rows;
  choose_rows(inputs_, 0);
  if (before) {
    load_columns(*before);
  } else {
    std::fill_n(inputs_, window_.taps * window_.width, 0.0F);
  }
  for (Index token = 0; token < length; ++token) {
    const Range next = {std::min(token + 1, length - 1), std::min(token + 2, length)};
    Upcoming next_in(CacheHead{x}.memory(next));
    Upcoming next_out(CacheHead{out}.memory(next));
    load_padded(codecs_, x, token, rows_[window_.taps - 1]);
    kernels_.convolve(window_, token % window_.taps, out_, next_in, next_out);
    store_floats(codecs_, out_, out, token);
    std::rotate(rows_, rows_ + 1, rows_ + window_.taps);
    const Index left = length - token - 1;
    if (left > 0 && left <= std::ssize(snapshots)) store_columns(snapshots[left - 1]);
  }
  if (after) store_columns(*after);
}

void run_convolution(Team& team, std::span<const ConvolutionSequence> batch,
                     const ConvolutionOptions& options) {
  const Range channels = {0, options.weights.shape.rows};
  const Index taps = options.weights.shape.columns;
  if (channels.empty()) return;
  // Reading the weights and turning the state around costs as much as seven tokens do.
  double cycles = 0;
  for (const ConvolutionSequence& sequence : batch)
    cycles += double(sequence.x.shape.rows + 7) * double(channels.size()) * 2;
  const Range steps = {0, divide_up(channels.size(), state_step)};
  const Index workers = plan_workers(cycles, std::min(team.workers(), steps.size()));
  const WorkerMemory memory = team.in_workspace([&](Arena& arena) {
    return WorkerMemory(arena, workers, scratch_size<StripPass>(team, taps));
  });
  team.run(workers, [&](Index worker) {
    Arena arena = memory.of(worker);
    StripPass pass(arena, team, taps);
    const Range share = steps.share(worker, workers);
    const Range its = channels.intersect({share.begin * state_step, share.end * state_step});
    team.traced("convolution", worker, 0, {}, its, [&] {
      for (Index i = 0; i < divide_up(its.size(), StripPass::most_channels); ++i) {
        pass.load_weights(options, its.chunk(i, StripPass::most_channels));
        for (const ConvolutionSequence& sequence : batch) pass.run(sequence);
      }
    });
  });
}

}  // namespace tilefold::detail
