#include "ascend/emit/cube.hpp"

namespace tilefold::ascend::detail {

Value fill_l1(Writer& writer, const Value& like, int stages,
              const std::function<void(const Writer::Window&)>& fill) {
  const std::string type = like.type("memref");
  const std::string buffer = writer.define(like.name + "_buffer", "memref.alloc() : " + type);
  writer.line("annotation.mark %", buffer, " {hivm.multi_buffer = ", stages, " : i32} : ", type);
  fill({buffer, type});
  Value loaded = like;
  loaded.name = writer.define(
      like.name, concatenate("bufferization.to_tensor %", buffer, " restrict : ", type));
  return loaded;
}

void load_as_nz(Writer& writer, const Writer::Window& from, const Writer::Window& to) {
  writer.line("hivm.hir.nd2nz {dst_continuous} ins(%", from.name, " : ", from.type, ") outs(%",
              to.name, " : ", to.type, ")");
}

Value part_of(Writer& writer, const Value& whole, std::size_t dimension, const std::string& first,
              const Extent& count) {
  const std::string at = writer.index(whole.name + "_first", first);
  Value part = whole;
  part.sizes[dimension] = count.used.empty() ? count.size : dynamic_size;
  std::string offsets;
  std::string sizes;
  std::string steps;
  for (std::size_t i = 0; i < part.sizes.size(); ++i) {
    const char* comma = i == 0 ? "" : ", ";
    offsets += concatenate(comma, i == dimension ? "%" + at : "0");
    sizes += concatenate(
        comma, part.sizes[i] == dynamic_size ? "%" + count.used : concatenate(part.sizes[i]));
    steps += concatenate(comma, 1);
  }
  part.name =
      writer.define(whole.name + "_part",
                    concatenate("tensor.extract_slice %", whole.name, "[", offsets, "] [", sizes,
                                "] [", steps, "] : ", whole.type(), " to ", part.type()));
  return part;
}

std::string used_size(Writer& writer, const Extent& extent) {
  return extent.used.empty() ? writer.index({}, concatenate(extent.size)) : extent.used;
}

Activations::Activations(KernelSource& kernel, const std::string& type, const std::string& element)
    : kernel_(kernel),
      writer_(kernel.writer),
      per_byte_(kernel.shape.format == Format::mxfp4 ? 2 : 1),
      type_(type),
      a_(kernel.declare(
          {"a",
           type,
           {kernel.ranks() * kernel.shape.m, kernel.shape.k / kernel.ranks() / per_byte_}},
          element)) {}

void Activations::declare_ring() {
  if (const auto& it = kernel_.exchange) {
    ring_ = kernel_.declare(
        {"received", type_, {it->depth, it->ranks - 1, it->chunk_rows, a_.row_length}}, a_.element);
  }
}

Value Activations::buffer(const Extent& bytes) const {
  return {
      "a_slice",
      {divide_up(bytes.size, fractal_width), kernel_.tiling.rows / fractal, fractal, fractal_width},
      a_.element};
}

Value Activations::load(const std::function<Writer::Window(const std::vector<Extent>&)>& source,
                        const Extent& bytes, int stages) {
  return fill_l1(writer_, buffer(bytes), stages, [&](const Writer::Window& to) {
    load_as_nz(writer_, source({{kernel_.tiling.rows, "rows"}, bytes}), to);
  });
}

Value Activations::load(const Stretch& stretch, int stages) {
  const Extent bytes = extent_of(writer_, stretch, per_byte_);
  const auto rows_from = [&](const Array& array, const std::string& row, const Writer::Window& to) {
    const std::string column =
        concatenate(stretch.begin, " floordiv ", per_byte_,
                    kernel_.exchange ? concatenate(" - part * ", a_.row_length) : "");
    load_as_nz(writer_,
               writer_.window("a_slice", array,
                              concatenate("(", row, ") * ", a_.row_length, " + ", column),
                              {{kernel_.tiling.rows, "rows"}, bytes}),
               to);
  };
  return fill_l1(writer_, buffer(bytes), stages, [&](const Writer::Window& to) {
    const auto& it = kernel_.exchange;
    if (!it) return rows_from(a_, "first_row", to);
    writer_.branch(
        writer_.equal("is_own", "part", "own_rank"),
        [&] { rows_from(a_, concatenate("own_rank * ", kernel_.shape.m, " + first_row"), to); },
        [&] {
          writer_.comment("The ring has no place for this rank, so the later ones move up.");
          writer_.least("peer", "part, " + writer_.greatest("earlier", "part - 1, own_rank"));
          rows_from(ring_,
                    concatenate("((own_chunk mod ", it->depth, ") * ", it->ranks - 1, " + peer) * ",
                                it->chunk_rows, " + row_in_chunk"),
                    to);
        });
  });
}

Value Activations::slice_of(const Value& resident, const Stretch& slice) {
  const Index values = fractal_width * per_byte_;
  return part_of(writer_, resident, 0, concatenate(slice.begin, " floordiv ", values),
                 extent_of(writer_, slice, values));
}

}  // namespace tilefold::ascend::detail
