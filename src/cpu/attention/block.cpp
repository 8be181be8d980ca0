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

AttentionBlock::AttentionBlock(Arena& arena, const Team& team, const AttentionBlockSize& size,
                               const ChunkReader& reader)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa())),
      queries_(arena, team, size.rows, size.key_width),
      reader_(reader),
      visibility_(arena.take<Visibility>(size.rows)),
      head_options_(arena.take<HeadOptions>(size.rows)),
      softmax_(arena.take<Softmax>(size.rows)),
      tallies_(arena.take<Tally>(size.rows)),
      sums_{kernel_width(size.value_width), arena.take<SumGrid>(size.rows),
            arena.take<float>(size.rows * kernel_width(size.value_width)),
            arena.take<double>(size.rows * kernel_width(size.value_width)),
            arena.take<float>(size.rows * chunk_keys)},
      bias_(arena.take<float>(chunk_keys)),
      chunks_(arena.take<Chunk>(divide_up(size.keys, chunk_keys))),
      masses_(arena.take<float>(size.rows * divide_up(size.keys, chunk_keys))),
      scores_(
          arena.take<float>(QueryRows::score_rows(size.rows) * round_up(size.keys, chunk_keys))) {}

void AttentionBlock::begin(const AttentionTask& task, const AttentionOptions& options,
                           Parts parts) {
  task_ = task;
  parts_ = parts;
  const AttentionSequence& sequence = *task.sequence;
  scoring_ = {options.scale.value_or(float(1 / std::sqrt(double(sequence.key.shape.columns)))),
              options.soft_cap,
              hiding_bias(sequence.bias ? sequence.bias->format : Format::float32), 1};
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
  Index row = 0;
  for (Index query = task_.queries.begin; query < task_.queries.end; ++query) {
    for (Index head = task_.heads.begin; head < task_.heads.end; ++head, ++row) {
      const Index ahead = std::min(row + rows_ahead, task_.rows() - 1);
      fetch_row(sequence.query.matrix(task_.head(ahead)), task_.query(ahead));
      queries_.append(sequence.query.matrix(head), query);
      std::construct_at(visibility_ + row,
                        shared && head > task_.heads.begin
                            ? visibility_[row - 1]
                            : Visibility(sequence, options, head, query, task_.keys));
      HeadOptions& its = head_options_[row] = {-Limits::infinity(), 1};
      if (options.sinks) load_floats(codecs_, options.sinks->columns(head, 1), 0, &its.sink);
      if (options.slopes) load_floats(codecs_, options.slopes->columns(head, 1), 0, &its.slope);
      // Finite, so that a hidden key's -Inf stays that when the maximum is taken from it.
      std::ranges::fill(std::construct_at(softmax_ + row)->maxima,
                        std::max(Limits::lowest(), its.sink));
    }
  }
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

MemoryRows AttentionBlock::memory_of(Index step) const {
  if (step < chunk_count_) return keys_.memory(chunks_[step].keys);
  step -= chunk_count_;
  return step < chunk_count_ ? values_.memory(chunks_[step].keys) : MemoryRows{};
}

void AttentionBlock::score(Index chunk, Upcoming& upcoming) {
  const auto [keys, rows] = chunks_[chunk];
  queries_.score(rows, reader_.read(keys_, keys), reader_.scratch(), scores(chunk, rows.begin),
                 upcoming);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Visibility& visibility = visibility_[row];
    const Range seen = visibility.keys().intersect(keys);
    const bool as_before = row > rows.begin && visibility.has_bias_of(visibility_[row - 1]);
    if (!visibility.is_plain() && !as_before) visibility.load_bias(codecs_, keys, bias_);
    scoring_.slope = head_options_[row].slope;
    kernels_.adjust(scores(chunk, row), {seen.begin - keys.begin, seen.end - keys.begin},
                    visibility.is_plain() ? nullptr : bias_, scoring_, softmax_[row]);
  }
}

void AttentionBlock::weigh() {
  for (Index row = 0; row < task_.rows(); ++row) {
    float top = std::numeric_limits<float>::lowest();
    for (const AttentionBlock& part : parts_)
      top = std::max(top, kernels_.top_score(part.softmax_[row]));
    softmax_[row].top = top;
  }
  for (Index chunk = 0; chunk < chunk_count_; ++chunk) {
    const Range rows = chunks_[chunk].rows;
    kernels_.weigh(scores(chunk, rows.begin), rows.size(), chunk, softmax_ + rows.begin,
                   masses(chunk, rows.begin));
  }
  for (Index row = 0; row < task_.rows(); ++row) {
    const Softmax& softmax = softmax_[row];
    if (softmax.heaviest.chunks.empty() || softmax.lightest.chunks.empty()) continue;
    fetch_sample(row, softmax.heaviest.chunks.begin, softmax.heaviest_bits());
    fetch_sample(row, softmax.lightest.chunks.begin, softmax.lightest_bits());
  }
}

void AttentionBlock::fetch_sample(Index row, Index chunk, std::uint32_t bits) const {
  const std::uint64_t found = kernels_.find_weight(scores(chunk, row), bits);
  if (found == 0) return;
  const Index key = chunks_[chunk].keys.begin + std::countr_zero(found);
  Upcoming(values_.memory({key, key + 1})).fetch_all();
}

void AttentionBlock::take_tallies() {
  for (Index row = 0; row < task_.rows(); ++row) {
    const Softmax& softmax = softmax_[row];
    const Tally::Sample heaviest = sample(row, softmax.heaviest, softmax.heaviest_bits());
    // If all the weights are equal, as for a query of zeros, every value is a sample.
    const Tally::Sample lightest = softmax.lightest_bits() == softmax.heaviest_bits()
                                       ? Tally::Sample{softmax.lightest.rank, heaviest.magnitude}
                                       : sample(row, softmax.lightest, softmax.lightest_bits());
    tallies_[row] = {softmax.units, std::reduce(softmax.counts, softmax.counts + width_step),
                     heaviest, lightest};
  }
}

Tally::Sample AttentionBlock::sample(Index row, const ExtremeWeight& extreme, std::uint32_t bits) {
  Tally::Sample result = {extreme.rank};
  for (Index chunk = extreme.chunks.begin; chunk < extreme.chunks.end; ++chunk) {
    if (!chunks_[chunk].has_row(row)) continue;
    const std::uint64_t found = kernels_.find_weight(scores(chunk, row), bits);
    result.magnitude = larger_magnitude(
        result.magnitude, reader_.largest_magnitude(values_, chunks_[chunk].keys.begin, found));
  }
  return result;
}

Tally AttentionBlock::whole_tally(Index row) const {
  Tally tally;
  for (const AttentionBlock& part : parts_) tally.add(part.tallies_[row]);
  return tally;
}

void AttentionBlock::begin_values() {
  for (Index row = 0; row < task_.rows(); ++row) sums_.grids[row] = {whole_tally(row).spacing()};
  kernels_.clear_sums(sums_, task_.rows());
  value_bound_ = 0;
}

void AttentionBlock::add_values(Index chunk, Upcoming& upcoming) {
  const auto [keys, rows] = chunks_[chunk];
  if (!std::isfinite(value_bound_)) return;
  const float bound = kernels_.add_values(reader_.read(values_, keys), scores(chunk, rows.begin),
                                          masses(chunk, rows.begin), rows.size(), reader_.scratch(),
                                          sums_.from(rows.begin), upcoming);
  value_bound_ = larger_magnitude(value_bound_, bound);
}

/// Calls `visit(weight, value)` for each of a row's nonzero weights, in all the parts.
template <typename Visit>
void AttentionBlock::for_each_term(Index row, const Visit& visit) {
  for (const AttentionBlock& part : parts_) {
    for (Index chunk = 0; chunk < part.chunk_count_; ++chunk) {
      const Range keys = part.chunks_[chunk].keys;
      const float* weights = part.scores(chunk, row);
      for (Index i = 0; part.chunks_[chunk].has_row(row) && i < keys.size(); ++i) {
        if (weights[i] != 0) visit(weights[i], reader_.read_floats(values_, keys.begin + i));
      }
    }
  }
}

/// For values that hold Inf or NaN, or that dwarf the samples. If those are all hidden from the
/// row, this gives the same bits as the tiles.
void AttentionBlock::add_values_with_care(Index row, const Tally& tally, double* exact) {
  float largest = 0;
  for_each_term(row, [&](float, const float* value) {
    for (const float x : std::span(value, sums_.width)) {
      if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
    }
  });
  const double spacing = std::max(tally.spacing(), tally.least_spacing(largest));
  std::fill_n(exact, sums_.width, 0.0);
  for_each_term(row, [&](float weight, const float* value) {
    kernels_.add_exactly(value, sums_.width, weight, spacing, exact);
  });
}

void AttentionBlock::finish() {
  float bound = 0;
  for (const AttentionBlock& part : parts_) bound = larger_magnitude(bound, part.value_bound_);
  const Range rows = Range{0, task_.rows()}.share(this - parts_.data(), std::ssize(parts_));
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index ahead = std::min(row + rows_ahead, rows.end - 1);
    fetch_row(task_.sequence->out.matrix(task_.head(ahead)), task_.query(ahead));
    const Tally tally = whole_tally(row);
    double* exact = sums_.from(row).exact;
    if (std::isfinite(bound) && tally.least_spacing(bound) <= sums_.grids[row].spacing) {
      for (const AttentionBlock& part : parts_) {
        if (&part == this) continue;
        const double* theirs = part.sums_.from(row).exact;
        for (Index i = 0; i < sums_.width; ++i) exact[i] += theirs[i];
      }
    } else if (!tally.has_nan()) {
      add_values_with_care(row, tally, exact);
    }
    double units = double(tally.units);
    if (const float sink = head_options_[row].sink;
        sink != -std::numeric_limits<float>::infinity()) {
      units += kernels_.units_of_exponent(sink - softmax_[row].top);
    }
    // The top score has the weight 1, so only a query that sees no key has a total of zero.
    const double factor = tally.has_nan() ? std::nan("")
                          : units == 0    ? 0
                                          : 1 / (units * weight_unit);
    kernels_.normalize(exact, sums_.width, factor, reader_.scratch());
    store_floats(codecs_, reader_.scratch(), task_.sequence->out.matrix(task_.head(row)),
                 task_.query(row));
  }
}

}  // namespace tilefold::detail
