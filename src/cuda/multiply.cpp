#include "cuda/multiply.hpp"

#include <algorithm>
#include <utility>

namespace tilefold::detail::gpu {
namespace {

/// Whether kernels and TMA can read a caller's rows where they are.
bool has_aligned_rows(const View& view) {
  const Index pitch = view.strides.row * element_size(view.format);
  const Index size = elements_per_row(view.format, view.shape.columns) * element_size(view.format);
  return view.strides.column == 1 && view.shape.columns % mx_block == 0 &&
         is_aligned(view.data, row_alignment) && pitch % row_alignment == 0 && pitch >= size &&
         pitch < Index{1} << 40;
}

Path path_of(const Multiplication& job) {
  const View& w = job.w.packed.values;
  return {job.a.values.format, job.a.values.group, job.input_format, w.format, w.group};
}

bool suits_tensor_cores(const Multiplication& job, const Path& path) {
  const Shape& w = job.w.packed.values.shape;
  return job.grouping != Grouping::along_k && !path.grouped() && w.columns >= mx_block &&
         job.rows > 0 && w.rows > 0 && (path.on_integers() || path.engine == Engine::bfloat16);
}

int planes_of(const Path& path) {
  return path.precise || (path.on_integers() && is_mx(path.a)) ? 2 : 1;
}

/// The narrow kernel reads the weights again, from the cache, for every 16 rows of a group. The
/// wide one reads them once, but MXFP4 costs it five times the traffic, for the expansion.
bool has_few_rows(const Multiplication& job, const Path& path) {
  const Index passes = path.w == Format::mxfp4 ? 4 : 1;
  return path.on_integers() &&
         job.rows * planes_of(path) <= passes * NarrowSums::height * job.w.shape.matrices;
}

Flaw flaw_of(const Path& path) { return path.on_integers() ? Flaw::unfolded : Flaw::extreme; }

bool needs_repair(const Multiplication& job, const Path& path) {
  return is_mx(path.a) || path.precise || (job.w.flaws & flaw_of(path)) != 0;
}

/// All but the tiles. The tensor cores read `staged`, and `scaled` has the scales of its rows.
Product product_of(const Multiplication& job, const Path& path, const View& staged,
                   const View& scaled) {
  const Packed& w = job.w.packed;
  const int planes = planes_of(path);
  Product product{.tiles = {},
                  .a = rows_of(staged, planes),
                  .planes = planes,
                  .w = w,
                  .epilogue = job.epilogue};
  if (scaled.format == Format::int8) {
    product.row_scales = static_cast<const float*>(scaled.scales);
    product.row_scale_stride = scaled.scale_strides.row;
    product.row_scales_first = is_mx(path.a);
  }
  if (path.w == Format::int8) {
    product.column_scales = static_cast<const float*>(w.values.scales);
  } else if (path.on_integers()) {
    product.column_scales = w.units;
  }
  return product;
}

/// Adds to `steps` what makes converted activations into rows that the tensor cores read.
Product stage_activations(Queue& queue, const Multiplication& job, const Path& path, const View& a,
                          PrepareOperands& steps) {
  const Index rows = a.shape.rows;
  std::uint8_t* flaws = is_mx(path.a) ? queue.take<std::uint8_t>(rows) : nullptr;
  if (path.on_integers() && is_mx(path.a)) {
    steps.fold = {a, queue.take_matrix(Format::int8, rows, a.shape.columns, 2), flaws};
    return product_of(job, path, steps.fold.planes, steps.fold.planes);
  }
  if (path.on_integers() || path.a == Format::bfloat16) return product_of(job, path, a, a);
  const MutableView floats = queue.take_matrix(Format::bfloat16, rows, a.shape.columns);
  steps.decode = {.in = a, .out = floats, .int8_scales = false, .flaws = flaws};
  return product_of(job, path, floats, a);
}

/// What converts floats into new, aligned rows of the path's format.
ConvertRows conversion(Queue& queue, const Multiplication& job, const Path& path,
                       const RowSource& source, Index rows) {
  const Index k = job.w.shape.columns;
  if (!path.precise)
    return {source, queue.take_matrix(path.a, rows, k, 1, path.a_group), job.scale_rule};
  // An empty row still has its one scale.
  MutableView out = queue.take_matrix(path.a, rows, k, 2, k == 0 ? 0 : mx_block);
  out.group = 0;
  return {source, out, job.scale_rule, true, queue.take<std::uint8_t>(rows)};
}

const std::uint8_t* flaws_of(const PrepareOperands& steps) {
  if (steps.convert.flaws != nullptr) return steps.convert.flaws;
  return steps.fold.flaws != nullptr ? steps.fold.flaws : steps.decode.flaws;
}

/// Weights that must be expanded are taken a few matrices at a time, to bound the workspace.
Index matrices_at_once(const Weights& w, Format format) {
  if (w.packed.values.format == format) return w.shape.matrices;
  const Index bytes = w.shape.rows * round_up(w.shape.columns, k_padding) * element_size(format);
  return std::clamp<Index>(w.device->memory / 256 / bytes, 1, std::max<Index>(w.shape.matrices, 1));
}

/// Calls `use` with the NarrowProduct for the weights. Any but MXFP4 count as int8.
template <typename Use>
void with_narrow(const Product& product, const Use& use) {
  if (product.w.values.format == Format::mxfp4) return use(NarrowProduct<Format::mxfp4>{product});
  use(NarrowProduct<Format::int8>{product});
}

class Pipeline {
 public:
  Pipeline(Queue& queue, const Multiplication& job)
      : queue_(queue),
        job_(job),
        w_(job.w.packed),
        k_(w_.values.shape.columns),
        matrices_(job.w.shape.matrices),
        path_(path_of(job)),
        a_(convert_activations()) {}

  void run() {
    if (!suits_tensor_cores(job_, path_)) {
      return sum_directly(list_tiles(direct_height, {0, matrices_}), 0);
    }
    PrepareOperands steps;
    Product product = stage_activations(queue_, job_, path_, a_, steps);
    if (steps.fold.blocks() > 0) queue_.launch(steps.fold);
    if (steps.decode.blocks() > 0) queue_.launch(steps.decode);
    if (!path_.precise) a_flaws_ = flaws_of(steps);
    if (has_few_rows(job_, path_)) return run_narrow(product);
    run_wide(product);
  }

 private:
  static constexpr Index direct_height = 32;

  /// The activations as docs/numerics.md has them, in aligned rows.
  View convert_activations() {
    const RowSource& source = job_.a;
    const View& given = source.values;
    if (is_float(given.format)) {
      const ConvertRows convert = conversion(queue_, job_, path_, source, job_.rows);
      if (given.format == path_.a && source.is_plain() && has_aligned_rows(given)) return given;
      queue_.launch(convert);
      a_flaws_ = convert.flaws;
      return convert.out;
    }
    const MutableView own = queue_.take_matrix(path_.a, job_.rows, k_);
    if (source.is_plain() && has_aligned_rows(given)) return given;
    queue_.launch(CopyCodes{given, own});
    View copied = given;
    copied.data = own.data;
    copied.strides = own.strides;
    return copied;
  }

  void run_narrow(Product& product) {
    product.tiles = list_tiles(NarrowSums::height / product.planes, {0, matrices_});
    with_narrow(product, [&](const auto& kernel) { queue_.launch(kernel); });
    repair(product.tiles);
  }

  void run_wide(Product& product) {
    const Format format = path_.on_integers() ? Format::int8 : Format::bfloat16;
    const bool expands = path_.w != format;
    const Index step = matrices_at_once(job_.w, format);
    for (Index i = 0; i * step < matrices_; ++i) {
      queue_.with_scratch([&] {
        const Range matrices = Range{0, matrices_}.chunk(i, step);
        product.tiles = list_tiles(WideProduct::Sums::height / product.planes, matrices);
        const Rows b = expands ? expand(format, matrices) : w_.rows();
        if (product.tiles.max_count == 0) return;
        queue_.launch(WideProduct{product, b, matrices.begin, path_.on_integers()});
        repair(product.tiles);
      });
    }
  }

  Rows expand(Format format, Range matrices) {
    const MutableView out = queue_.take_matrix(format, matrices.size() * w_.n, k_);
    const MatrixRows which{matrices.begin * w_.n, w_.n, used_};
    if (format == Format::int8) {
      queue_.launch(ExpandWeights{w_, which, out});
    } else {
      queue_.launch(DecodeRows{.in = w_.values, .out = out, .int8_scales = false, .which = which});
    }
    return rows_of(out);
  }

  Tiles list_tiles(Index height, Range matrices) {
    const Index rows = job_.rows;
    const GroupList& groups = job_.groups;
    Tiles tiles{rows, height, divide_up(rows, height)};
    ListTiles kernel{.groups = groups, .status = queue_.status(), .valid_rows = job_.valid_rows};
    if (job_.grouping == Grouping::none) return tiles;
    if (job_.grouping == Grouping::along_k) {
      slices_ = kernel.slices = queue_.take<Range>(groups.count);
      kernel.output_rows = groups.count * rows;
    } else {
      tiles = Tiles::of_groups(rows, height, groups.count);
      tiles.list = kernel.tiles = queue_.take<RowTile>(tiles.max_count);
      tiles.listed = kernel.tile_count = queue_.take<Index>(1);
      used_ = kernel.used = queue_.take<std::uint8_t>(matrices.size());
      kernel.matrices = matrices;
      kernel.height = height;
    }
    queue_.launch(kernel);
    return tiles;
  }

  void repair(const Tiles& tiles) {
    if (needs_repair(job_, path_)) sum_directly(tiles, flaw_of(path_));
  }

  void sum_directly(const Tiles& tiles, std::uint8_t repairs) {
    const Index slice_count = job_.grouping == Grouping::along_k ? job_.groups.count : 1;
    queue_.launch(
        DirectSums{path_, tiles, a_, w_, job_.epilogue, slices_, slice_count, repairs, a_flaws_});
  }

  Queue& queue_;
  const Multiplication& job_;
  const Packed& w_;
  Index k_;
  Index matrices_;
  Path path_;
  /// Converting the activations sets this.
  const std::uint8_t* a_flaws_ = nullptr;
  View a_;
  const std::uint8_t* used_ = nullptr;
  const Range* slices_ = nullptr;
};

}  // namespace

Index fused_height(const Multiplication& job, Index tokens) {
  const Path path = path_of(job);
  if (job.rows == 0 || job.w.shape.rows == 0 || job.w.shape.matrices == 0) return 0;
  if (!suits_tensor_cores(job, path)) return NarrowSums::height;
  if (has_few_rows(job, path)) return NarrowSums::height / planes_of(path);
  // TMA cannot gather, and need not if all the rows are of one token.
  const bool fits = job.rows <= matrices_at_once(job.w, Format::bfloat16);
  return !path.on_integers() && tokens == 1 && fits ? 1 : 0;
}

FusedSteps::FusedSteps(Queue& queue, const Multiplication& job, const Tiles& tiles,
                       const std::int32_t* ids) {
  const Path path = path_of(job);
  const Packed& w = job.w.packed;
  const Index k = job.w.shape.columns;
  const bool directly = !suits_tensor_cores(job, path);
  const bool wide = !directly && !path.on_integers();
  RowSource source = job.a;
  const std::int32_t* gather = std::exchange(source.gather, nullptr);
  if (gather != nullptr) source.valid_rows = nullptr;
  if (wide) gather = nullptr;
  if (wide && source.values.shape.rows < job.rows) {  // A copy of the token for each slot.
    source.values.shape.rows = job.rows;
    source.values.strides.row = 0;
  }
  prepare.convert = conversion(queue, job, path, source, source.values.shape.rows);
  const MutableView a = prepare.convert.out;
  product.w = w;
  if (!directly) product = stage_activations(queue, job, path, a, prepare);
  product.tiles = tiles;
  product.gather = gather;
  if (directly || needs_repair(job, path)) {
    sequel.direct = {.path = path,
                     .tiles = tiles,
                     .a = a,
                     .w = w,
                     .epilogue = job.epilogue,
                     .repairs = std::uint8_t(directly ? 0 : flaw_of(path)),
                     .a_flaws = flaws_of(prepare),
                     .gather = gather};
  }
  if (wide) b = w.rows();
  if (wide && path.w != Format::bfloat16) {
    const MutableView out = queue.take_matrix(Format::bfloat16, job.rows * w.n, k);
    const MatrixRows which{.n = w.n, .ids = ids, .matrices = job.w.shape.matrices};
    prepare.expand_weights = {.in = w.values, .out = out, .int8_scales = false, .which = which};
    b = rows_of(out);
  }
}

void FusedSteps::launch_product(const Queue& queue) const {
  if (b) {
    return queue.launch(WideProduct{.product = product,
                                    .b = *b,
                                    .integers = false,
                                    .b_by_rows = prepare.expand_weights.blocks() > 0,
                                    .sequel = sequel});
  }
  with_narrow(product, [&]<Format F>(const NarrowProduct<F>& narrow) {
    if (sequel.direct.blocks() > 0) return queue.launch(NarrowWithSequel<F, true>{narrow, sequel});
    queue.launch(NarrowWithSequel<F, false>{narrow, sequel});
  });
}

void multiply(Queue& queue, const Multiplication& job) {
  queue.with_scratch([&] { Pipeline(queue, job).run(); });
}

}  // namespace tilefold::detail::gpu
