#include "reference/matmul.hpp"

#include <vector>

#include "reference/activations.hpp"
#include "reference/elements.hpp"
#include "reference/sums.hpp"

namespace tilefold::reference {
namespace {

struct Run {
  std::int64_t group;
  Slice slice;
};

std::vector<Run> runs_of(const Groups& groups) {
  const bool pairs = groups.kind == Groups::Kind::pairs;
  std::vector<Run> runs;
  std::int64_t begin = 0;
  for (std::int64_t i = pairs ? 1 : 0; i < std::ssize(groups.list); i += pairs ? 2 : 1) {
    const std::int64_t end = groups.list[i] + (groups.kind == Groups::Kind::ends ? 0 : begin);
    runs.push_back({pairs ? groups.list[i - 1] : i, {begin, end}});
    begin = end;
  }
  return runs;
}

// The arguments of one call, and the stages that follow from them.
struct Call {
  const View& a;
  const View& w;
  const MatmulOptions& options;
  Gated gated;
  Stage last;

  bool halves_columns() const {
    return is_gated(options.activation.kind) && last >= Stage::activation;
  }

  std::int64_t columns() const { return w.shape.rows / (halves_columns() ? 2 : 1); }

  // Multiplies the `rows` of `a` by `matrix` over the columns `k`, into `out` from `first_out`.
  void run(const Slice& rows, const View& matrix, const Slice& k, std::int64_t group, Expected& out,
           std::int64_t first_out) const {
    if (rows.begin == rows.end) return;
    std::vector<Row> a_rows;
    for (std::int64_t m = rows.begin; m < rows.end; ++m) {
      a_rows.push_back(read_activations(a, m, w, options.input_format, options.scale_rule));
    }
    Expected biased({rows.end - rows.begin, w.shape.rows});
    for (std::int64_t n = 0; n < w.shape.rows; ++n) {
      const Row w_row = read_row(matrix, n);
      for (std::int64_t m = 0; m < biased.shape.rows; ++m) {
        biased.at(m, n) = up_to_bias(a_rows[m], w_row, k, group, n);
      }
    }
    for (std::int64_t m = 0; m < biased.shape.rows; ++m) {
      for (std::int64_t n = 0; n < columns(); ++n) {
        out.at(first_out + m, n) = add_residual(activated(biased, m, n), first_out + m, n);
      }
    }
  }

  Estimate up_to_bias(const Row& a_row, const Row& w_row, const Slice& k, std::int64_t group,
                      std::int64_t n) const {
    const std::optional<View>& bias = options.bias;
    const double offset = bias ? value_at(*bias, bias->shape.rank == 1 ? 0 : group, n) : 0;
    const bool integer_bias = bias && bias->format == Format::int32;
    const Product product = multiply(a_row, w_row, k, integer_bias ? offset : 0);
    if (last == Stage::sum) return product.sum;
    if (last == Stage::scale || !bias || integer_bias) return product.scaled;
    return product.scaled + Estimate{offset};
  }

  Estimate activated(const Expected& x, std::int64_t m, std::int64_t n) const {
    if (last < Stage::activation) return x.at(m, n);
    if (!halves_columns()) return activate(options.activation, x.at(m, n));
    if (gated == Gated::interleaved) {
      return activate(options.activation, x.at(m, 2 * n), x.at(m, 2 * n + 1));
    }
    return activate(options.activation, x.at(m, n), x.at(m, columns() + n));
  }

  Estimate add_residual(const Estimate& x, std::int64_t row, std::int64_t n) const {
    if (last < Stage::residual || !options.residual) return x;
    return x + Estimate{value_at(*options.residual, row, n)};
  }
};

}  // namespace

Expected matmul(const View& a, const View& w, const MatmulOptions& options, Gated gated,
                Stage last) {
  return grouped_matmul(a, w, Groups::counts({&a.shape.rows, 1}), options, gated, last);
}

Expected grouped_matmul(const View& a, const View& w, const Groups& groups,
                        const MatmulOptions& options, Gated gated, Stage last) {
  const Call call{a, w, options, gated, last};
  Expected out({a.shape.rows, call.columns()});
  for (const auto& [expert, rows] : runs_of(groups)) {
    call.run(rows, w.matrix(expert), {0, a.shape.columns}, expert, out, rows.begin);
  }
  return out;
}

Expected grouped_matmul_k(const View& a, const View& w, const Groups& groups,
                          const MatmulOptions& options, Gated gated, Stage last) {
  const Call call{a, w, options, gated, last};
  Expected out({std::ssize(groups.list), a.shape.rows, call.columns()});
  for (const auto& [group, k] : runs_of(groups)) {
    call.run({0, a.shape.rows}, w, k, group, out, group * a.shape.rows);
  }
  return out;
}

}  // namespace tilefold::reference
