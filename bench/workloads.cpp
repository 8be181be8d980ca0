#include "bench/workloads.hpp"

#include <algorithm>
#include <numeric>

#include "bench/words.hpp"
#include "cpu/scaled_tiles.hpp"
#include "formats/weights.hpp"
#include "plan/path.hpp"
#include "tilefold/error.hpp"

namespace tilefold::bench {
namespace {

Shape expert_shape(const Model& model, Projection projection) {
  if (projection == Projection::down) return {model.hidden, model.intermediate};
  return {2 * model.intermediate, model.hidden};
}

Data expert_data(Projection projection, std::int64_t expert) {
  const auto seed = static_cast<std::uint64_t>(expert) * 2 + static_cast<std::uint64_t>(projection);
  return {.distribution = Distribution::student_t4, .scale = weight_scale, .seed = 1000 + seed};
}

PackedWeights pack_projection(const Model& model, Projection projection, Encoding encoding,
                              Gated gated, const Context& context) {
  Tensor matrix(encoding.format, expert_shape(model, projection), encoding.group);
  const auto next = [&](std::int64_t expert) -> View {
    fill(matrix, expert_data(projection, expert), context);
    return matrix;
  };
  return pack(model.experts, next, {.gated = gated}, context);
}

/// Draws an index in proportion to `odds`, and takes it out of later draws.
std::int32_t draw_without_replacement(std::vector<double>& odds, Random& random) {
  double left = random.uniform() * std::accumulate(odds.begin(), odds.end(), 0.0);
  std::size_t chosen = 0;
  for (std::size_t i = 0; i < odds.size() && left >= 0; ++i) {
    if (odds[i] > 0) chosen = i;
    left -= odds[i];
  }
  odds[chosen] = 0;
  return static_cast<std::int32_t>(chosen);
}

/// Whether each expert has a token.
std::vector<bool> experts_hit(std::span<const std::int32_t> ids, std::int64_t experts) {
  std::vector<bool> hit(experts);
  for (const std::int32_t id : ids) {
    if (id >= 0 && id < experts) hit[id] = true;
  }
  return hit;
}

/// No work yet, for the ceilings of the path that these operands take.
Work no_work(Format weights, InputFormat input) {
  const detail::Path path(Format::float32, 0, input, weights, 0);
  if (!path.on_integers()) return {.peak = Peak::bfloat16};
  const bool is_narrow = detail::is_scaled(weights)
                             ? detail::portable_scaled.of(weights).coding.largest < 64
                             : path.w != Format::int8;
  return {.peak = Peak::int8, .fits_narrow = is_narrow};
}

}  // namespace

std::string label(const MatmulShape& shape) {
  return std::to_string(shape.m) + "x" + std::to_string(shape.n) + "x" + std::to_string(shape.k);
}

std::string label(const Encoding& encoding) {
  return std::string(to_string(encoding.format)) +
         (encoding.group > 0 ? "-group" + std::to_string(encoding.group) : "");
}

const Model& find_model(std::string_view name) {
  for (const Model& model : models) {
    if (model.name == name) return model;
  }
  throw Error("unknown model \"" + std::string(name) + "\"; the models are " +
              joined(names_in(models)));
}

Tensor generate_expert(const Model& model, Projection projection, std::int64_t expert,
                       Format format, const Context& context) {
  return generate(format, expert_shape(model, projection), expert_data(projection, expert),
                  context);
}

Tensor generate_experts(const Model& model, Projection projection, Encoding encoding,
                        const Context& context) {
  const Shape shape = expert_shape(model, projection);
  Tensor all(encoding.format, {model.experts, shape.rows, shape.columns}, encoding.group);
  for (std::int64_t expert = 0; expert < model.experts; ++expert) {
    fill(all.view().matrix(expert), expert_data(projection, expert), context);
  }
  return all;
}

Experts generate_layer(const Model& model, Encoding encoding, const ExpertsOptions& options,
                       const Context& context) {
  return {pack_projection(model, Projection::gate_up, encoding, Gated::halves, context),
          pack_projection(model, Projection::down, encoding, Gated::none, context), options};
}

Tensor generate_tokens(std::int64_t tokens, std::int64_t hidden, const Context& context) {
  return generate(Format::float32, {tokens, hidden},
                  {.distribution = Distribution::student_t4, .outlier_columns = true}, context);
}

Routes generate_routes(const Model& model, std::int64_t tokens, Skew skew) {
  Random random(static_cast<std::uint64_t>(tokens));
  std::vector<double> popularity(model.experts, 1.0);
  if (skew == Skew::skewed) {
    for (std::size_t rank = 0; rank < popularity.size(); ++rank) {
      popularity[rank] = 1.0 / static_cast<double>(rank + 1);
      std::swap(popularity[rank], popularity[random.next() % (rank + 1)]);
    }
  }
  Routes routes{{}, {}, model.top_k};
  const auto sum_of_ranks = static_cast<float>(model.top_k * (model.top_k + 1)) / 2;
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::vector<double> odds = popularity;
    for (std::int64_t slot = 0; slot < model.top_k; ++slot) {
      routes.ids.push_back(draw_without_replacement(odds, random));
      routes.weights.push_back(static_cast<float>(model.top_k - slot) / sum_of_ranks);
    }
  }
  return routes;
}

std::vector<Routes> rotations(const Routes& routes, std::int64_t experts) {
  // The experts stand in a ring, those in use first, and each copy turns it by that many.
  const std::vector<bool> hit = experts_hit(routes.ids, experts);
  std::vector<std::int32_t> ring(experts);
  std::iota(ring.begin(), ring.end(), 0);
  const std::int64_t used =
      std::stable_partition(ring.begin(), ring.end(), [&](std::int32_t id) { return hit[id]; }) -
      ring.begin();
  std::vector<std::int64_t> place(experts);
  for (std::int64_t i = 0; i < experts; ++i) place[ring[i]] = i;

  std::vector<Routes> copies(experts / std::gcd(experts, used), routes);
  std::int64_t turn = 0;
  for (Routes& copy : copies) {
    for (std::int32_t& id : copy.ids) {
      if (id >= 0 && id < experts) id = ring[(place[id] + turn) % experts];
    }
    turn += used;
  }
  return copies;
}

double checkpoint_bytes(Format format, const Shape& shape, std::int64_t group) {
  // A checkpoint has the scales of int4 in 16 bits, and its zero points in 4.
  const double scale = format == Format::uint4  ? 2.5
                       : format == Format::int4 ? 2
                                                : double(scale_size(format));
  const double row = double(elements_per_row(format, shape.columns) * element_size(format)) +
                     double(scales_per_row(format, shape.columns, group)) * scale;
  return row * static_cast<double>(shape.rows * shape.matrices);
}

Work matmul_work(const MatmulShape& shape, Encoding weights, InputFormat input) {
  Work work = no_work(weights.format, input);
  work.operations = 2.0 * static_cast<double>(shape.m) * static_cast<double>(shape.n * shape.k);
  work.bytes = checkpoint_bytes(weights.format, {shape.n, shape.k}, weights.group);
  return work;
}

Work experts_work(const Experts& layer, const Routing& routing) {
  const std::int64_t experts = layer.expert_count();
  const auto hit = std::ranges::count(experts_hit(routing.ids, experts), true);
  const auto slots =
      std::ranges::count_if(routing.ids, [&](std::int32_t id) { return id >= 0 && id < experts; });
  Work work = no_work(layer.gate_up().internals().format, layer.options().input_format);
  std::vector<PackedWeights> parts = layer.gate_up().parts();
  parts.push_back(layer.down());
  for (const PackedWeights& weights : parts) {
    const Shape& shape = weights.shape();
    work.operations += 2.0 * static_cast<double>(slots * shape.rows * shape.columns);
    work.bytes += checkpoint_bytes(weights.internals().format, {hit, shape.rows, shape.columns},
                                   weights.group());
  }
  return work;
}

}  // namespace tilefold::bench
