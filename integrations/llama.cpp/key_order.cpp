#include "key_order.hpp"

#include <algorithm>
#include <string_view>

namespace tilefold::ggml {
namespace {

constexpr std::uint16_t float16_minus_infinity = 0xfc00;

const std::uint16_t* mask_row(const ggml_tensor& mask, std::int64_t slice, std::int64_t query) {
  const std::size_t offset = slice % mask.ne[3] * mask.nb[3] + query * mask.nb[1];
  return reinterpret_cast<const std::uint16_t*>(static_cast<const char*>(mask.data) + offset);
}

/// The row of the cache that a column of the mask stands for. Padding is negative.
std::int32_t row_of_column(const ggml_tensor& attention, std::int64_t slice, std::int32_t column) {
  const ggml_tensor* list = attention.src[5];
  if (list == nullptr) return column;
  return static_cast<const std::int32_t*>(list->data)[slice * list->ne[0] + column];
}

std::vector<std::int32_t> visible_columns(const ggml_tensor& attention, const KeySelection& run) {
  const ggml_tensor& mask = *attention.src[3];
  const std::int64_t count = attention.src[5] == nullptr ? attention.src[1]->ne[1] : mask.ne[0];
  std::vector<std::uint16_t> seen(count);
  for (std::int64_t query = 0; query < run.queries; ++query) {
    const std::uint16_t* row = mask_row(mask, run.slice, run.first_query + query);
    for (std::int64_t i = 0; i < count; ++i) seen[i] |= row[i] ^ float16_minus_infinity;
  }
  std::vector<std::int32_t> columns;
  for (std::int32_t i = 0; i < count; ++i) {
    if (seen[i] != 0 && row_of_column(attention, run.slice, i) >= 0) columns.push_back(i);
  }
  return columns;
}

void take_columns(const ggml_tensor& attention, std::span<const std::int32_t> columns,
                  KeySelection& run) {
  for (const std::int32_t each : columns)
    run.rows.push_back(row_of_column(attention, run.slice, each));
  run.first_column = columns.empty() ? 0 : columns[0];
  const auto jumps = [](std::int32_t a, std::int32_t b) { return b != a + 1; };
  if (std::ranges::adjacent_find(columns, jumps) == columns.end()) return;
  run.mask.resize(run.queries * columns.size());
  std::uint16_t* to = run.mask.data();
  for (std::int64_t query = 0; query < run.queries; ++query) {
    const std::uint16_t* row = mask_row(*attention.src[3], run.slice, run.first_query + query);
    for (const std::int32_t each : columns) *to++ = row[each];
  }
}

/// Of the first head's key in a cell.
std::size_t hash_of_cell(const ggml_tensor& keys, std::int64_t cell) {
  const ggml_tensor& cache = owner_of(keys);
  return std::hash<std::string_view>()(
      {static_cast<const char*>(cache.data) + cell * cache.nb[1], keys.ne[0] * keys.nb[0]});
}

}  // namespace

NewTokens NewTokens::find(const ggml_tensor& attention, std::span<ggml_tensor* const> earlier) {
  const ggml_tensor& keys = *attention.src[1];
  const ggml_tensor& cache = owner_of(keys);
  const std::int64_t count = attention.src[0]->ne[1] * attention.src[0]->ne[3];
  if (keys.nb[1] != cache.nb[1] || keys.ne[0] > cache.ne[0] || !ggml_is_contiguous(&cache))
    return {};
  const auto holds = [count](const ggml_tensor& list, ggml_type type) {
    return list.type == type && ggml_is_contiguous(&list) && list.ne[0] >= count;
  };
  NewTokens found;
  for (auto node = earlier.rbegin(); node != earlier.rend(); ++node) {
    const ggml_tensor* list = (*node)->src[1];
    if ((*node)->op == GGML_OP_ROPE && holds(*list, GGML_TYPE_I32) && found.positions == nullptr) {
      found.positions = list;
    }
    if ((*node)->op == GGML_OP_SET_ROWS && &owner_of(**node) == &cache &&
        holds(*list, GGML_TYPE_I64) && list->ne[0] == count) {
      found.cells = list;
    }
    if (found.cells != nullptr && found.positions != nullptr) return found;
  }
  return {};
}

void KeyOrder::note(const ggml_tensor& keys, const NewTokens& tokens) {
  cells_.resize(ggml_nrows(&owner_of(keys)));
  const auto* cells = static_cast<const std::int64_t*>(tokens.cells->data);
  const auto* positions = static_cast<const std::int32_t*>(tokens.positions->data);
  for (std::int64_t token = 0; token < tokens.cells->ne[0]; ++token) {
    Cell& cell = cells_.at(cells[token]);
    cell = {positions[token], hash_of_cell(keys, cells[token])};
  }
}

void KeyOrder::sort(const ggml_tensor& attention, std::int64_t slice,
                    std::vector<std::int32_t>& columns) const {
  const ggml_tensor& keys = *attention.src[1];
  const auto first =
      std::int64_t((keys.view_offs + slice_of(keys, attention, slice) * keys.nb[3]) / keys.nb[1]);
  const auto cell_of = [&](std::int32_t column) {
    return first + row_of_column(attention, slice, column);
  };
  const auto position_of = [&](std::int32_t column) { return cells_.at(cell_of(column)).position; };
  if (std::ranges::is_sorted(columns, {}, position_of)) return;

  // Cells that the host wrote keep their order, ahead of every known cell that lies after them.
  std::vector<std::pair<std::int32_t, std::int32_t>> order(columns.size());
  std::optional<std::int32_t> lowest;
  for (std::size_t i = columns.size(); i-- > 0;) {
    const Cell& cell = cells_.at(cell_of(columns[i]));
    const bool known = cell.hash == hash_of_cell(keys, cell_of(columns[i]));
    if (known) lowest = std::min(lowest.value_or(cell.position), cell.position);
    order[i] = {known ? cell.position : lowest.value_or(-1), columns[i]};
  }
  std::ranges::sort(order);
  std::ranges::transform(order, columns.begin(), &std::pair<std::int32_t, std::int32_t>::second);
}

std::vector<KeySelection> KeyOrder::select(const ggml_tensor& attention, const NewTokens& tokens) {
  const bool placed = tokens.cells != nullptr;
  if (placed) note(*attention.src[1], tokens);
  const std::int64_t queries = attention.src[0]->ne[1];
  std::vector<KeySelection> runs;
  for (std::int64_t slice = 0; slice < attention.src[0]->ne[3]; ++slice) {
    // A slice may mix sequences. A wrong guess at where one ends costs only time.
    const auto continues = [&](std::int64_t query) {
      if (!placed) return true;
      const auto* position =
          static_cast<const std::int32_t*>(tokens.positions->data) + slice * queries + query;
      return std::int64_t{position[0]} - position[-1] <= 1 && position[0] >= position[-1];
    };
    for (std::int64_t first = 0, end = 1; first < queries; first = end++) {
      while (end < queries && continues(end)) ++end;
      KeySelection& run = runs.emplace_back(KeySelection{slice, first, end - first, {}, {}, 0});
      std::vector<std::int32_t> columns = visible_columns(attention, run);
      if (placed) sort(attention, slice, columns);
      take_columns(attention, columns, run);
    }
  }
  return runs;
}

}  // namespace tilefold::ggml
