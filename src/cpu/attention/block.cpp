#include "cpu/attention/block.hpp"

#include <cmath>
#include <limits>
#include <memory>

#include "cpu/row_codec.hpp"

namespace tilefold::detail {
namespace {

/// The smallest range that holds both.
Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

}  // namespace

AttentionBlock::AttentionBlock(Arena& arena, const Team& team, const AttentionBlockSize& size)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa())),
      sum_width_(kernel_width(size.value_width)),
      queries_(arena, team, size.rows, size.key_width),
      reader_(arena, team, std::max(size.key_width, size.value_width)),
      visibility_(arena.take<Visibility>(size.rows)),
      softmax_(arena.take<Softmax>(size.rows)),
      sinks_(arena.take<float>(size.rows)),
      sums_(arena.take<float>(size.rows * sum_width_)),
      bias_(arena.take<float>(chunk_keys)),
      chunks_(arena.take<Chunk>(divide_up(size.keys, chunk_keys))),
      scores_(
          arena.take<float>(QueryRows::score_rows(size.rows) * round_up(size.keys, chunk_keys))) {}

void AttentionBlock::begin(const AttentionTask& task, const AttentionOptions& options) {
  task_ = task;
  const AttentionSequence& sequence = *task.sequence;
  scoring_ = {options.scale.value_or(float(1 / std::sqrt(double(sequence.key.shape.columns)))),
              options.soft_cap,
              hiding_bias(sequence.bias ? sequence.bias->format : Format::float32)};
  if (sequence.key_count() > 0) {
    const std::int32_t* list = sequence.cache_rows ? sequence.cache_rows->data() : nullptr;
    keys_ = {sequence.key.matrix(task.key_head), list};
    values_ = {sequence.value.matrix(task.key_head), list};
  }
  begin_rows(options);
  find_chunks();
}

void AttentionBlock::begin_rows(const AttentionOptions& options) {
  using Limits = std::numeric_limits<float>;
  const AttentionSequence& sequence = *task_.sequence;
  const bool shared = Visibility::is_shared_by_heads(sequence);
  queries_.clear();
  for (Index row = 0; row < task_.rows(); ++row) {
    const Index head = task_.head(row);
    const Index query = task_.query(row);
    queries_.append(sequence.query.matrix(head), query);
    std::construct_at(visibility_ + row, shared && head > task_.heads.begin
                                             ? visibility_[row - 1]
                                             : Visibility(sequence, options, head, query));
    sinks_[row] = -Limits::infinity();
    if (options.sinks) load_floats(codecs_, options.sinks->columns(head, 1), 0, sinks_ + row);
    // Finite, so that a hidden key's -Inf stays that when the maximum is taken from it.
    std::ranges::fill(softmax_[row].maxima, std::max(Limits::lowest(), sinks_[row]));
    std::ranges::fill(softmax_[row].totals, 0);
  }
  std::fill_n(sums_, task_.rows() * sum_width_, 0.0F);
}

void AttentionBlock::find_chunks() {
  Range seen;
  for (Index row = 0; row < task_.rows(); ++row) seen = hull(seen, visibility_[row].keys());
  chunk_count_ = 0;
  for (Index i = 0; i < divide_up(seen.size(), chunk_keys); ++i) {
    const Range keys = seen.chunk(i, chunk_keys);
    Range rows = {0, task_.rows()};
    while (!rows.empty() && !visibility_[rows.begin].may_see(keys)) ++rows.begin;
    while (!rows.empty() && !visibility_[rows.end - 1].may_see(keys)) --rows.end;
    if (!rows.empty()) chunks_[chunk_count_++] = {keys, rows};
  }
}

const void* AttentionBlock::address(Index step) const {
  return step < chunk_count_ ? keys_.address(chunks_[step].keys.begin)
                             : values_.address(chunks_[step - chunk_count_].keys.begin);
}

void AttentionBlock::step(Index index, const void* next) {
  if (index < chunk_count_) return score(index, next);
  for (Softmax& softmax : std::span(softmax_, index == chunk_count_ ? task_.rows() : 0)) {
    softmax.maxima[0] = std::ranges::max(softmax.maxima);
  }
  add_values(index - chunk_count_, next);
}

void AttentionBlock::score(Index chunk, const void* next) {
  const auto [keys, rows] = chunks_[chunk];
  queries_.score(rows, reader_.read(keys_, keys, next), reader_.scratch(),
                 scores(chunk, rows.begin));
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Visibility& visibility = visibility_[row];
    const Range seen = visibility.keys().intersect(keys);
    if (!visibility.is_plain()) visibility.load_bias(codecs_, keys, bias_);
    kernels_.adjust(scores(chunk, row), {seen.begin - keys.begin, seen.end - keys.begin},
                    visibility.is_plain() ? nullptr : bias_, scoring_, softmax_[row]);
  }
}

void AttentionBlock::add_values(Index chunk, const void* next) {
  const auto [keys, rows] = chunks_[chunk];
  float* weights = scores(chunk, rows.begin);
  kernels_.weigh(weights, rows.size(), softmax_ + rows.begin);
  kernels_.add_values(reader_.read(values_, keys, next), weights, rows.size(), reader_.scratch(),
                      sums_ + rows.begin * sum_width_);
}

/// Leaves out the keys whose weight is zero, instead of multiplying by it.
void AttentionBlock::add_values_with_care(Index row) {
  float* sums = sums_ + row * sum_width_;
  std::fill_n(sums, sum_width_, 0.0F);
  for (Index i = 0; i < chunk_count_; ++i) {
    const auto [keys, rows] = chunks_[i];
    if (row < rows.begin || row >= rows.end) continue;
    const float* weights = scores(i, row);
    for (Index first = 0; first < keys.size();) {
      const Index end = std::find(weights + first, weights + keys.size(), 0.0F) - weights;
      if (end > first) {
        const Range run = {keys.begin + first, keys.begin + end};
        kernels_.add_values(reader_.read(values_, run, values_.address(run.begin)), weights + first,
                            1, reader_.scratch(), sums);
      }
      first = end + 1;
    }
  }
}

void AttentionBlock::finish() {
  for (Index row = 0; row < task_.rows(); ++row) {
    float* sums = sums_ + row * sum_width_;
    // Zero times a hidden value adds nothing, unless that is Inf or NaN, and then the result shows
    // it.
    if (!kernels_.normalize(sums, sum_width_, sinks_[row], softmax_[row])) {
      add_values_with_care(row);
      kernels_.normalize(sums, sum_width_, sinks_[row], softmax_[row]);
    }
    store_floats(codecs_, sums, task_.sequence->out.matrix(task_.head(row)), task_.query(row));
  }
}

}  // namespace tilefold::detail
