#include "key_selection.hpp"

#include <algorithm>
#include <numeric>

namespace tilefold::ggml {
namespace {

/// For a mask whose elements are `Bits`, and whose -Inf is `Hidden`.
template <typename Bits, Bits Hidden>
class Selector {
 public:
  Selector(const MaskedKeys& keys, std::int64_t slice, std::vector<Bits>& seen)
      : keys_(keys), slice_(slice), seen_(seen) {
    seen.resize(keys.keys);
  }

  /// Fills `runs` from `count` on, whose vectors keep their capacity.
  void append_runs(std::vector<KeySelection>& runs, std::size_t& count) {
    for (std::int64_t first = 0, end = 0; first < keys_.queries; first = end) {
      std::ranges::fill(seen_, 0);
      do {
        const Bits* row = mask_row(end++);
        std::ranges::transform(seen_, std::span(row, seen_.size()), seen_.begin(),
                               [](Bits seen, Bits bits) { return Bits(seen | (bits ^ Hidden)); });
      } while (end < keys_.queries && is_similar(mask_row(end)));
      KeySelection& run = count < runs.size() ? runs[count] : runs.emplace_back();
      ++count;
      run.slice = slice_;
      run.first_query = first;
      run.queries = end - first;
      run.rows.clear();
      run.mask.clear();
      select(run);
      run.is_causal = is_causal(run);
    }
  }

 private:
  const Bits* mask_row(std::int64_t query) const {
    const ggml_tensor& mask = *keys_.mask;
    const std::size_t offset = slice_ % mask.ne[3] * mask.nb[3] + query * mask.nb[1];
    return reinterpret_cast<const Bits*>(static_cast<const char*>(mask.data) + offset);
  }

  /// Whether a query sees most of what the run has seen so far, and not much else.
  bool is_similar(const Bits* row) const {
    std::int32_t both = 0;
    std::int32_t one = 0;
    for (std::size_t i = 0; i < seen_.size(); ++i) {
      both += (seen_[i] != 0) & (row[i] != Hidden);
      one += (seen_[i] != 0) ^ (row[i] != Hidden);
    }
    return one <= both / 2 + 32;
  }

  void select(KeySelection& run) const {
    const auto is_seen = [](Bits bits) { return bits != 0; };
    run.first_column = std::ranges::find_if(seen_, is_seen) - seen_.begin();
    run.keys = std::ranges::count_if(seen_, is_seen);
    const auto stretch = std::span(seen_).subspan(run.first_column, run.keys);
    const bool has_gaps = std::ranges::count_if(stretch, is_seen) < run.keys;
    if (!has_gaps && keys_.cells == nullptr) return;
    for (std::int32_t column = 0; column < keys_.keys; ++column) {
      if (is_seen(seen_[column])) run.rows.push_back(column);
    }
    if (has_gaps) copy_mask(run);
    if (keys_.cells == nullptr) return;
    const auto* cells =
        static_cast<const std::int32_t*>(keys_.cells->data) + slice_ * keys_.cells->ne[0];
    for (std::int32_t& row : run.rows) row = cells[row];
  }

  bool is_causal(const KeySelection& run) const {
    Bits wrong = 0;
    for (std::int64_t query = 0; query < run.queries && wrong == 0; ++query) {
      const Bits* row = run.mask.empty()
                            ? mask_row(run.first_query + query) + run.first_column
                            : reinterpret_cast<const Bits*>(run.mask.data()) + query * run.keys;
      const std::int64_t seen = std::max<std::int64_t>(0, run.keys - run.queries + query + 1);
      for (std::int64_t i = 0; i < seen; ++i) wrong |= row[i];
      for (std::int64_t i = seen; i < run.keys; ++i) wrong |= row[i] ^ Hidden;
    }
    return wrong == 0;
  }

  void copy_mask(KeySelection& run) const {
    run.mask.resize(run.queries * run.keys * sizeof(Bits));
    std::byte* to = run.mask.data();
    for (std::int64_t query = 0; query < run.queries; ++query) {
      const Bits* row = mask_row(run.first_query + query);
      for (const std::int32_t column : run.rows) {
        std::memcpy(to, row + column, sizeof(Bits));
        to += sizeof(Bits);
      }
    }
  }

  const MaskedKeys& keys_;
  std::int64_t slice_;
  /// Not zero where a query of the present run sees the column.
  std::vector<Bits>& seen_;
};

}  // namespace

const std::vector<KeySelection>& KeySelections::of(const MaskedKeys& keys) {
  if (kept_[0].keys != keys) std::swap(kept_[0], kept_[1]);
  Kept& kept = kept_[0];
  if (kept.keys == keys) return kept.runs;
  kept.keys = {};
  std::size_t count = 0;
  for (std::int64_t slice = 0; slice < keys.slices; ++slice) {
    if (keys.mask->type == GGML_TYPE_F16) {
      Selector<std::uint16_t, 0xfc00>(keys, slice, seen_halves_).append_runs(kept.runs, count);
    } else {
      Selector<std::uint32_t, 0xff800000>(keys, slice, seen_floats_).append_runs(kept.runs, count);
    }
  }
  kept.runs.resize(count);
  kept.keys = keys;
  return kept.runs;
}

}  // namespace tilefold::ggml
