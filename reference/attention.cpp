#include "reference/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"

namespace tilefold::reference {
namespace {

struct AttendedRow {
  std::vector<double> values;
  std::vector<double> bounds;
};

std::vector<double> cached_row(const View& cache, std::int64_t head, std::int64_t row) {
  std::vector<double> values(cache.shape.columns);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = value_at(cache.matrix(head), row, std::int64_t(i));
  return values;
}

AttendedRow attend(const AttentionSequence& sequence, const AttentionOptions& options,
                   std::int64_t head, std::int64_t query) {
  constexpr double unit = 0x1p-24;
  const std::int64_t key_head =
      head / (sequence.query.shape.matrices / sequence.key.shape.matrices);
  const std::vector<double> q = elements_of_row(sequence.query.matrix(head), query);
  const auto width = double(q.size());
  const double scale = options.scale ? *options.scale : 1 / std::sqrt(width);
  const double slope = options.slopes ? value_at(*options.slopes, 0, head) : 1;
  const double cap = options.soft_cap;
  const std::vector<VisibleKey> keys = visible_keys(sequence, options, head, query);

  std::vector<double> scores;
  double score_error = 0;
  for (const VisibleKey& key : keys) {
    const std::vector<double> k = cached_row(sequence.key, key_head, key.index);
    double dot = 0;
    double magnitude = 0;
    for (std::size_t i = 0; i < q.size(); ++i) {
      dot += q[i] * k[i];
      magnitude += std::abs(q[i] * k[i]);
    }
    scores.push_back((cap > 0 ? cap * std::tanh(dot * scale / cap) : dot * scale) +
                     slope * key.bias);
    score_error = std::max(score_error, unit * ((width / 8 + 10) * std::abs(scale) * magnitude +
                                                2 * std::abs(slope * key.bias) + 8 * cap));
  }
  const double sink =
      options.sinks ? value_at(*options.sinks, 0, head) : -std::numeric_limits<double>::infinity();
  double top = sink;
  for (const double score : scores) top = std::max(top, score);
  double total = std::exp(sink - top);
  for (const double score : scores) total += std::exp(score - top);

  const auto n = double(keys.size());
  const double relative = std::expm1(2 * score_error) + (n / 256 + 140) * unit;
  double largest = 0;
  AttendedRow row;
  row.values.resize(sequence.value.shape.columns);
  row.bounds.resize(row.values.size());
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const double weight = std::exp(scores[j] - top) / total;
    const std::vector<double> v = cached_row(sequence.value, key_head, keys[j].index);
    for (std::size_t i = 0; i < v.size(); ++i) {
      row.values[i] += weight * v[i];
      row.bounds[i] += (relative * weight + 0x1p-90) * std::abs(v[i]);
      largest = std::max(largest, std::abs(v[i]));
    }
  }
  const double rounding = (std::min(n * 0x1p-20, 0x1p-13) + n * 0x1p-44) * largest + n * 0x1p-149;
  for (double& bound : row.bounds) bound += rounding;
  return row;
}

}  // namespace

std::vector<VisibleKey> visible_keys(const AttentionSequence& sequence,
                                     const AttentionOptions& options, std::int64_t head,
                                     std::int64_t query) {
  const std::int64_t count =
      sequence.cache_rows ? std::ssize(*sequence.cache_rows) : sequence.key.shape.rows;
  const std::int64_t own = query + count - sequence.query.shape.rows;
  const auto* mask = static_cast<const std::uint8_t*>(sequence.mask.data);
  const Strides& step = sequence.mask.strides;
  std::vector<VisibleKey> keys;
  for (std::int64_t key = 0; key < count; ++key) {
    if (options.causal && key > own) continue;
    if (options.window > 0 && own - key >= options.window) continue;
    if (mask != nullptr && mask[head * step.matrix + query * step.row + key * step.column] == 0) {
      continue;
    }
    double bias = 0;
    if (const auto& view = sequence.bias) {
      bias = value_at(view->matrix(view->shape.matrices == 1 ? 0 : head), query, key);
      if (bias <= -largest(view->format)) continue;
    }
    keys.push_back({sequence.cache_rows ? (*sequence.cache_rows)[key] : key, bias});
  }
  return keys;
}

std::string check_attention(const AttentionSequence& sequence, const AttentionOptions& options) {
  const View out = sequence.out;
  for (std::int64_t head = 0; head < out.shape.matrices; ++head) {
    for (std::int64_t query = 0; query < out.shape.rows; ++query) {
      const AttendedRow row = attend(sequence, options, head, query);
      for (std::int64_t i = 0; i < out.shape.columns; ++i) {
        const double got = value_at(out.matrix(head), query, i);
        if (got >= round_to(out.format, row.values[i] - row.bounds[i]) &&
            got <= round_to(out.format, row.values[i] + row.bounds[i])) {
          continue;
        }
        std::ostringstream text;
        text << "head " << head << ", query " << query << ", column " << i << " is " << got
             << ", not " << row.values[i] << " within " << row.bounds[i];
        return text.str();
      }
    }
  }
  return "";
}

}  // namespace tilefold::reference
