#include "checkpoint/projection.hpp"

#include <algorithm>

namespace tilefold::detail {
namespace {

void check_alike(const StoredWeights& one, const StoredWeights& other) {
  if (one.shape != other.shape) {
    fail("the checkpoint is inconsistent: ", one.data->label(), " and ", other.data->label(),
         " differ in shape");
  }
  if (one.format != other.format || one.group != other.group) {
    fail(one.data->label(), " and ", other.data->label(),
         " run as one matrix, so they must have one format and group size");
  }
}

}  // namespace

const StoredTensor* find_bias(const Store& store, const std::string& module) {
  constexpr std::string_view suffixes[] = {".bias", "_bias"};
  // OpenAI's mlp1_weight has mlp1_bias.
  const std::size_t end = module.ends_with("_weight") ? module.rfind('_') : module.size();
  return store.find(module.substr(0, end), suffixes);
}

void check_bias(const StoredTensor& bias, const StoredWeights& weights) {
  const Shape& shape = weights.shape;
  if (!float_format(bias.dtype) || bias.elements() != shape.matrices * shape.rows ||
      (!bias.shape.empty() && bias.shape.back() != shape.rows)) {
    fail("the checkpoint is inconsistent: the bias ", bias.label(),
         " is not a float for each row of ", weights.data->label());
  }
}

Projection::Projection(const Store& store, const Block& block,
                       std::initializer_list<std::string_view> leaves,
                       std::int64_t numbered_experts) {
  for (const std::string_view leaf : leaves) {
    if (leaf.empty()) continue;
    Part& part = parts_.emplace_back();
    for (std::int64_t expert = 0; expert < std::max<std::int64_t>(numbered_experts, 1); ++expert) {
      const std::string name = block.module(leaf, expert);
      part.push_back({find_weights(store, name), find_bias(store, name)});
      check_alike(first(), part.back().weights);
      if ((part.back().bias == nullptr) != (part.front().bias == nullptr)) {
        fail("the checkpoint is inconsistent: only one of ", quote(block.module(leaf, 0)), " and ",
             quote(name), " has a bias");
      }
    }
  }
  if (numbered_experts > 0 && first().shape.rank != 2) {
    fail(first().data->label(), " belongs to one expert, so it must be a matrix");
  }
}

Shape Projection::shape() const {
  const Shape& one = first().shape;
  return {one.matrices * std::ssize(parts_.front()), one.rows * std::ssize(parts_), one.columns};
}

std::int64_t Projection::size_bytes() const {
  std::int64_t size = 0;
  for (const Part& part : parts_) {
    for (const Module& module : part) size += module.weights.size_bytes();
  }
  return size;
}

bool Projection::has_bias() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.front().bias != nullptr; });
}

void Projection::transpose() {
  for (Part& part : parts_) {
    for (Module& module : part) module.weights.transpose();
  }
}

void Projection::check_biases() const {
  for (const Part& part : parts_) {
    for (const Module& module : part) {
      if (module.bias != nullptr) check_bias(*module.bias, module.weights);
    }
  }
}

void Projection::read(std::int64_t expert, const MutableView& out, ScaleRule rule,
                      const Context& context) const {
  const Shape& one = first().shape;
  std::int64_t row = 0;
  for (const Part& part : parts_) {
    const StoredWeights& weights = part[expert / one.matrices].weights;
    weights.read(expert % one.matrices, 0, out.rows(row, one.rows), rule, context);
    row += one.rows;
  }
}

std::optional<Tensor> Projection::read_bias(std::int64_t first_expert, std::int64_t count) const {
  if (!has_bias()) return std::nullopt;
  const Shape& one = first().shape;
  Tensor biases(Format::float32, {count, shape().rows});
  auto* next = static_cast<float*>(biases.view().data);
  for (std::int64_t expert = first_expert; expert < first_expert + count; ++expert) {
    for (const Part& part : parts_) {
      if (const StoredTensor* bias = part[expert / one.matrices].bias) {
        bias->read_floats(expert % one.matrices * one.rows, std::span(next, one.rows));
        bias->release(bias->bytes);
      }
      next += one.rows;
    }
  }
  return biases;
}

}  // namespace tilefold::detail
