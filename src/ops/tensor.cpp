#include "formats/access.hpp"
#include "ops/check.hpp"

namespace tilefold {

Shape::Shape(std::initializer_list<std::int64_t> dimensions) : rank(int(dimensions.size())) {
  if (rank < 1 || rank > 3) detail::fail("a Shape has 1, 2 or 3 dimensions, not ", rank);
  const std::int64_t* last = dimensions.end() - 1;
  columns = last[0];
  rows = rank > 1 ? last[-1] : 1;
  matrices = rank > 2 ? last[-2] : 1;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  if (shape.rank > 2) text += std::to_string(shape.matrices) + ", ";
  if (shape.rank > 1) text += std::to_string(shape.rows) + ", ";
  return text + std::to_string(shape.columns) + "]";
}

Tensor::Tensor(Format format, const Shape& shape, std::int64_t group)
    : format_(format), shape_(shape), group_(group) {
  detail::check_layout({"Tensor", "the tensor", true},
                       View(format, shape, nullptr, nullptr, group));
  const std::int64_t rows = shape.matrices * shape.rows;
  data_.resize(rows * elements_per_row(format, shape.columns) * element_size(format));
  scales_.resize(rows * scales_per_row(format, shape.columns, group) * scale_size(format));
  extras_.resize(rows * extras_per_row(format, shape.columns, group) * extra_size(format));
  if (traits(format).packs_to != Format::nvfp4) return;
  for (std::size_t i = 0; i < extras_.size(); i += sizeof(float)) detail::write(&extras_[i], 1.0F);
}

}  // namespace tilefold
