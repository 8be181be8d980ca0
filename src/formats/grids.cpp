#include "formats/grids.hpp"

#include "formats/grid_digits.hpp"

namespace tilefold::detail {
namespace {

template <Index Size>
constexpr CodeBook<Size> parse_grid(std::string_view text) {
  const Index weights = Index(text.size()) / Size - 1;
  const char* digits = text.data();
  CodeBook<Size> grid{};
  for (Index index = 0; index < Size; ++index, digits += weights + 1) {
    unsigned entry = 0;
    for (Index i = 0; i < weights; ++i) {
      const Index place = weights == 4 ? 12 - 4 * i : i % 2 * 8 + i / 4 * 4 + 2 - i % 4 / 2 * 2;
      entry |= (digits[i] - '0') << place;
    }
    grid.entries[index] = entry;
    grid.planes[0][index] = entry & 0xff;
    grid.planes[1][index] = entry >> 8;
  }
  return grid;
}

}  // namespace

alignas(cache_line) constinit const std::array<std::uint16_t, 32> spreaders = [] {
  std::array<std::uint16_t, 32> all{};
  all.fill(0x8421);
  return all;
}();

constinit const CodeBook<2048> iq1_grid = parse_grid<2048>(grid_digits::iq1);
constinit const CodeBook<256> iq2_xxs_grid = parse_grid<256>(grid_digits::iq2_xxs);
constinit const CodeBook<512> iq2_xs_grid = parse_grid<512>(grid_digits::iq2_xs);
constinit const CodeBook<1024> iq2_s_grid = parse_grid<1024>(grid_digits::iq2_s);
constinit const CodeBook<256> iq3_xxs_grid = parse_grid<256>(grid_digits::iq3_xxs);
constinit const CodeBook<512> iq3_s_grid = parse_grid<512>(grid_digits::iq3_s);

}  // namespace tilefold::detail
