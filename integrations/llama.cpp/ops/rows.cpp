// The small nodes of a layer that keep all workers waiting longest if ggml computes them. Its norm
// adds up one square at a time, its choice of a few experts sorts them all, and it can neither
// share the sigmoids of one row among workers nor multiply a row by one number in vectors.
#include <array>
#include <cmath>

#include "recorder.hpp"

namespace tilefold::ggml {
namespace {

bool is_norm(const ggml_tensor& node) {
  return has_float_rows(*node.src[0]) && even_rows(*node.src[0]);
}

/// Float32 squares are summed in float64, as in ggml.
float inverse_rms(std::span<const float> row, float epsilon) {
  std::array<double, 16> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= row.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane)
      sums[lane] += row[i + lane] * row[i + lane];
  }
  double total = 0;
  for (; i < row.size(); ++i) total += row[i] * row[i];
  for (const double sum : sums) total += sum;
  return 1 / std::sqrt(float(total / double(row.size())) + epsilon);
}

/// RMS_NORM and the MUL by its gains.
std::optional<Match> match_norm(Cursor& cursor) {
  const ggml_tensor* norm = cursor.take(GGML_OP_RMS_NORM);
  const ggml_tensor* out = cursor.take(GGML_OP_MUL);
  if (out == nullptr || out->src[0] != norm || !cursor.only_last_is_needed()) return std::nullopt;
  const ggml_tensor* x = norm->src[0];
  const ggml_tensor* gains = out->src[1];
  if (!has_float_rows(*gains) || !ggml_is_vector(gains) || gains->ne[0] != x->ne[0] ||
      cursor.took(owner_of(*gains))) {
    return std::nullopt;
  }
  const auto record = [=](Recorder& recorder) {
    const View rows = *even_rows(*x);
    const auto change = [from = static_cast<const float*>(rows.data), stride = rows.strides.row,
                         to = static_cast<float*>(out->data), width = std::size_t(x->ne[0]),
                         factors = static_cast<const float*>(gains->data),
                         epsilon = ggml_get_op_params_f32(norm, 0)](std::int64_t first,
                                                                    std::int64_t end) {
      for (std::int64_t index = first; index < end; ++index) {
        const std::span row(from + index * stride, width);
        const float scale = inverse_rms(row, epsilon);
        float* result = to + index * width;
        for (std::size_t i = 0; i < width; ++i) result[i] = row[i] * scale * factors[i];
      }
    };
    recorder.share(rows.shape.rows, x->ne[0], change,
                   {std::array{bytes_of(*x), bytes_of(*gains)}, std::array{bytes_of(*out)}});
  };
  const bool is_in_place = x->data == out->data && ggml_is_contiguous(x);
  return Match{.record = record, .input = is_in_place ? nullptr : x, .kept = {gains}};
}

bool is_descending_sort(const ggml_tensor& node) {
  return ggml_get_op_params_i32(&node, 0) == GGML_SORT_ORDER_DESC && has_float_rows(*node.src[0]) &&
         even_rows(*node.src[0]) && ggml_is_contiguous(&node);
}

/// The places of the largest values, from the largest down. Of equal ones, the first comes first.
void find_largest(std::span<const float> values, std::span<std::int32_t> places) {
  for (std::size_t next = 0; next < values.size(); ++next) {
    std::size_t rank = std::min(next, places.size());
    for (; rank > 0 && values[next] > values[places[rank - 1]]; --rank) {
      if (rank < places.size()) places[rank] = places[rank - 1];
    }
    if (rank < places.size()) places[rank] = std::int32_t(next);
  }
}

/// An ARGSORT of which only the first few of each row are read.
std::optional<Match> match_top_k(Cursor& cursor) {
  constexpr std::int64_t most = 32;
  const ggml_tensor* sort = cursor.take(GGML_OP_ARGSORT);
  const ggml_tensor* top = cursor.only_view_of_last();
  if (top == nullptr || top->view_offs != 0 || top->ne[0] > std::min(most, sort->ne[0]) ||
      !std::equal(top->nb, std::end(top->nb), sort->nb)) {
    return std::nullopt;
  }
  const ggml_tensor* x = sort->src[0];
  const auto record = [=](Recorder& recorder) {
    const View rows = *even_rows(*x);
    const auto choose = [from = static_cast<const float*>(rows.data), stride = rows.strides.row,
                         to = static_cast<std::int32_t*>(sort->data), width = std::size_t(x->ne[0]),
                         count = std::size_t(top->ne[0])](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row)
        find_largest({from + row * stride, width}, {to + row * width, count});
    };
    recorder.share(rows.shape.rows, 4 * x->ne[0], choose,
                   {std::array{bytes_of(*x)}, std::array{bytes_of(*sort)}});
  };
  return Match{.record = record, .input = x};
}

bool is_sigmoid(const ggml_tensor& node) {
  return ggml_get_unary_op(&node) == GGML_UNARY_OP_SIGMOID && has_float_rows(*node.src[0]) &&
         ggml_is_contiguous(node.src[0]);
}

/// A sigmoid and the MUL by it. There is a gate for each element, or one for each row.
std::optional<Match> match_gate(Cursor& cursor) {
  const ggml_tensor* sigmoid = cursor.take(GGML_OP_UNARY);
  const ggml_tensor* out = cursor.take(GGML_OP_MUL);
  if (out == nullptr || out->src[1] != sigmoid || !cursor.only_last_is_needed())
    return std::nullopt;
  const ggml_tensor* x = out->src[0];
  const ggml_tensor* gates = sigmoid->src[0];
  if (!has_float_rows(*x) || !ggml_is_contiguous(x) || cursor.took(owner_of(*x)) ||
      (gates->ne[0] != 1 && gates->ne[0] != x->ne[0]) ||
      !std::equal(x->ne + 1, std::end(x->ne), gates->ne + 1)) {
    return std::nullopt;
  }
  const std::int64_t width = x->ne[0] / gates->ne[0];
  const auto record = [=](Recorder& recorder) {
    const auto apply = [from = static_cast<const float*>(x->data),
                        to = static_cast<float*>(out->data),
                        logits = static_cast<const float*>(gates->data),
                        width](std::int64_t first, std::int64_t end) {
      for (std::int64_t gate = first; gate < end; ++gate) {
        const float factor = 1 / (1 + std::exp(-logits[gate]));
        for (std::int64_t i = gate * width; i < (gate + 1) * width; ++i) to[i] = from[i] * factor;
      }
    };
    constexpr std::int64_t sigmoid_cost = 16;
    recorder.share(ggml_nelements(gates), width + sigmoid_cost, apply,
                   {std::array{bytes_of(*x), bytes_of(*gates)}, std::array{bytes_of(*out)}});
  };
  Match match = {.record = record, .input = x->data == out->data ? nullptr : x};
  if (width > 1 || gates->data != out->data) match.kept = {gates};
  return match;
}

}  // namespace

const Op scaled_norm = {"norm", GGML_OP_RMS_NORM, is_norm, match_norm};
const Op top_k = {"top k", GGML_OP_ARGSORT, is_descending_sort, match_top_k};
const Op sigmoid_gate = {"gate", GGML_OP_UNARY, is_sigmoid, match_gate};

}  // namespace tilefold::ggml
