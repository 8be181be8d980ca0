#include "cpu/kernel/kernel.hpp"

#include "cpu/amx_tiles.hpp"

namespace tilefold::detail {

Route PanelKernel::multiply(const Weights& w, Index matrix, Range panels, Consumer consume) {
  Route route;
  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    route.then(multiply_panel(
        w, matrix, panel, [&](Range rows, const ScaleJob& sums) { consume(panel, rows, sums); }));
  }
  return route;
}

KernelChoice choose_kernel(const Kernels& kernels, const Path& path, const Weights& w, Index rows) {
  const bool has_amx = kernels.amx != nullptr;
  if (!path.on_integers()) {
    if (is_scaled(path.w)) return decoded_kernel(kernels, path);
    if (!w.is_in_rows()) return float_kernel(kernels, path);
    const bool on_amx = has_amx && kernels[path.borrowed_engine()].shape.a_words == amx_row_words;
    return on_amx ? decoded_kernel(kernels, path) : lengthwise_kernel(kernels, path);
  }
  const bool has_steps = path.segment() == mx_block || path.segment() == nv_block;
  if (path.engine == Engine::scaled || (has_steps && !path.exact_mx())) {
    return scaled_kernel(kernels, path, rows);
  }
  const bool on_amx = has_amx && rows >= fewest_amx_rows && !path.grouped();
  return on_amx ? amx_kernel(path) : integer_kernel(kernels, path);
}

}  // namespace tilefold::detail
