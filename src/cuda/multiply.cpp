#include "cuda/multiply.hpp"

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

Rows rows_of(const View& view, int planes = 1) {
  return {view.data, view.strides.row * element_size(view.format) / planes,
          view.shape.rows * planes};
}

class Pipeline {
 public:
  Pipeline(Queue& queue, const Multiplication& job)
      : queue_(queue),
        job_(job),
        w_(job.w.packed),
        k_(w_.values.shape.columns),
        matrices_(job.w.shape.matrices),
        path_(job.a.values.format, job.a.values.group, job.input_format, w_.values.format,
              w_.values.group),
        a_(convert_activations()) {}

  void run() {
    if (!suits_tensor_cores()) return sum_directly(list_tiles(direct_height, {0, matrices_}), 0);
    Product product = describe_product();
    if (has_few_rows(product.planes)) return run_narrow(product);
    run_wide(product);
  }

 private:
  static constexpr Index direct_height = 32;

  /// The activations as docs/numerics.md has them, in aligned rows.
  View convert_activations() {
    const RowSource& source = job_.a;
    const View& given = source.values;
    MutableView own = queue_.take_matrix(path_.a, job_.rows, k_, path_.precise ? 2 : 1);
    const bool as_given = given.format == path_.a && source.is_plain() && has_aligned_rows(given);
    if (as_given) return given;
    if (is_float(given.format)) {
      queue_.launch(ConvertRows{source, own, job_.scale_rule, path_.precise});
      return own;
    }
    queue_.launch(CopyCodes{given, own});
    View copied = given;
    copied.data = own.data;
    copied.strides = own.strides;
    return copied;
  }

  bool suits_tensor_cores() const {
    return job_.grouping != Grouping::along_k && path_.engine != Engine::float32 &&
           !path_.grouped() && k_ >= mx_block && job_.rows > 0 && w_.values.shape.rows > 0;
  }

  /// The narrow kernel reads the weights again, from the cache, for every 16 rows of a group. The
  /// wide one reads them once, but MXFP4 costs it five times the traffic, for the expansion.
  bool has_few_rows(int planes) const {
    const Index passes = path_.engine == Engine::mxfp4 ? 4 : 1;
    return path_.on_integers() && job_.rows * planes <= passes * NarrowSums::height * matrices_;
  }

  Product describe_product() {
    Product product{.tiles = {}, .a = {}, .w = w_, .epilogue = job_.epilogue};
    View staged = a_;
    const bool folds = path_.on_integers() && is_mx(path_.a);
    product.planes = folds || path_.precise ? 2 : 1;
    if (is_mx(path_.a)) a_flaws_ = queue_.take<std::uint8_t>(job_.rows);
    if (folds) {
      const MutableView planes = queue_.take_matrix(Format::int8, job_.rows, k_, 2);
      queue_.launch(FoldRows{a_, planes, a_flaws_});
      staged = planes;
    } else if (!path_.on_integers() && path_.a != Format::bfloat16) {
      const MutableView floats = queue_.take_matrix(Format::bfloat16, job_.rows, k_);
      queue_.launch(DecodeRows{.in = a_, .out = floats, .int8_scales = false, .flaws = a_flaws_});
      staged = floats;
    }
    product.a = rows_of(staged, product.planes);
    if (const View& scaled = folds ? staged : a_; scaled.format == Format::int8) {
      product.row_scales = static_cast<const float*>(scaled.scales);
      product.row_scale_stride = scaled.scale_strides.row;
      product.row_scales_first = folds;
    }
    if (path_.w == Format::int8) {
      product.column_scales = static_cast<const float*>(w_.values.scales);
    } else if (path_.engine == Engine::mxfp4) {
      product.column_scales = w_.units;
    }
    return product;
  }

  void run_narrow(Product& product) {
    product.tiles = list_tiles(NarrowSums::height / product.planes, {0, matrices_});
    if (path_.engine == Engine::mxfp4) {
      queue_.launch(NarrowProduct<Format::mxfp4>{product});
    } else {
      queue_.launch(NarrowProduct<Format::int8>{product});
    }
    repair(product.tiles);
  }

  /// Weights that must be expanded are taken a few matrices at a time, to bound the workspace.
  void run_wide(Product& product) {
    const Format format = path_.on_integers() ? Format::int8 : Format::bfloat16;
    const bool expands = path_.w != format;
    const Index matrix_bytes = w_.n * round_up(k_, k_padding) * element_size(format);
    const Index budget = job_.w.device->memory / 256;
    const Index step = expands ? std::max<Index>(budget / matrix_bytes, 1) : matrices_;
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
      // Each group that has rows starts a tile with one of them, and fills tiles with the rest.
      const Index starts = std::min(groups.count, rows);
      tiles.max_count = starts == 0 ? 0 : starts + (rows - starts) / height;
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
    const Flaw flaw = path_.on_integers() ? Flaw::unfolded : Flaw::extreme;
    if (is_mx(path_.a) || (job_.w.flaws & flaw) != 0) sum_directly(tiles, flaw);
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
  View a_;
  std::uint8_t* a_flaws_ = nullptr;
  const std::uint8_t* used_ = nullptr;
  const Range* slices_ = nullptr;
};

}  // namespace

void multiply(Queue& queue, const Multiplication& job) {
  queue.with_scratch([&] { Pipeline(queue, job).run(); });
}

}  // namespace tilefold::detail::gpu
