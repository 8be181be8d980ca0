#include "checkpoint/projection.hpp"

#include <algorithm>

namespace tilefold::detail {
namespace {

void check_alike(const StoredWeights& one, const StoredWeights& other) {
  if (one.shape != other.shape) {
    fail("the checkpoint is inconsistent: ", one.data->label(), " and ", other.data->label(),
         " differ in shape");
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

Projection::Projection(Ledger& ledger, const Block& block,
                       std::initializer_list<std::string_view> leaves,
                       std::int64_t numbered_experts) {
  for (const std::string_view leaf : leaves) {
    if (leaf.empty()) continue;
    Part& part = parts_.emplace_back();
    for (std::int64_t expert = 0; expert < std::max<std::int64_t>(numbered_experts, 1); ++expert) {
      const std::string name = block.module(leaf, expert);
      part.push_back({ledger.take_weights(name), ledger.take(find_bias(ledger.store(), name))});
      const StoredWeights& weights = part.back().weights;
      check_alike(first(), weights);
      // In a GGUF file gate and up may each have their own type, and are then joined.
      const bool joinable = is_blocks(first().format) && is_blocks(weights.format);
      check_same_format(joinable ? part.front().weights : first(), weights);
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

std::vector<Projection> Projection::by_format() const {
  if (parts_.back().front().weights.format == first().format) return {*this};
  std::vector<Projection> each(parts_.size(), *this);
  for (std::size_t i = 0; i < parts_.size(); ++i) each[i].parts_ = {parts_[i]};
  return each;
}

Shape Projection::shape() const {
  const Shape& one = first().shape;
  return {one.matrices * std::ssize(parts_.front()), one.rows * std::ssize(parts_), one.columns};
}

std::vector<StoredWeights> Projection::all() const {
  std::vector<StoredWeights> weights;
  for (const Part& part : parts_) {
    for (const Module& module : part) weights.push_back(module.weights);
  }
  return weights;
}

std::int64_t Projection::size_bytes() const {
  std::int64_t size = 0;
  for (const StoredWeights& weights : all()) size += weights.size_bytes();
  return size;
}

bool Projection::has_bias() const {
  return common_bias_ != nullptr ||
         std::ranges::any_of(parts_, [](const Part& part) { return part.front().bias != nullptr; });
}

void Projection::transpose() {
  for (Part& part : parts_) {
    for (Module& module : part) module.weights.transpose();
  }
}

void Projection::share_bias(const StoredTensor& bias) {
  if (has_bias() || !float_format(bias.dtype) || bias.shape != Dimensions{shape().rows}) {
    fail("the checkpoint is inconsistent: ", bias.label(), " is not the only bias of ",
         first().data->label(), ", with a float for each row");
  }
  common_bias_ = &bias;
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
    if (common_bias_ != nullptr) common_bias_->read_floats(0, std::span(next, shape().rows));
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
