#include "cpu/kernel/kernel.hpp"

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
  if (!path.on_integers()) {
    return w.is_in_rows() || is_scaled(path.w) ? decoded_kernel(kernels, path)
                                               : float_kernel(kernels, path);
  }
  if (path.engine == Engine::scaled) return scaled_kernel(kernels, path, rows);
  if (suits_amx(kernels, path, rows)) return amx_kernel(path);
  if (path.exact_mx() || path.precise) return mx_kernel(kernels, path);
  const bool has_steps = path.segment() == mx_block || path.segment() == nv_block;
  return has_steps ? scaled_kernel(kernels, path, rows) : int8_kernel(kernels);
}

}  // namespace tilefold::detail
