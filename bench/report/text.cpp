#include "bench/report/present.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace tilefold::bench {
namespace {

/// Rows of cells, in columns that appear as they are first named.
class Grid {
 public:
  void add_row() { rows_.emplace_back(); }

  void set(const std::string& column, const std::string& text) {
    if (std::ranges::find(columns_, column) == columns_.end()) columns_.push_back(column);
    rows_.back()[column] = text;
  }

  /// The first column is aligned left and the others right.
  std::string text() {
    std::vector<std::string> lines(rows_.size() + 1);
    for (const std::string& column : columns_) {
      std::size_t width = column.size();
      for (auto& row : rows_) width = std::max(width, row[column].size());
      for (std::size_t i = 0; i < lines.size(); ++i) {
        const std::string& cell = i == 0 ? column : rows_[i - 1][column];
        const std::string padding(width - cell.size(), ' ');
        lines[i].append("  ").append(column == columns_.front() ? cell + padding : padding + cell);
      }
    }
    std::string all;
    for (const std::string& line : lines) {
      all.append(line, 0, line.find_last_not_of(' ') + 1).append("\n");
    }
    return all;
  }

 private:
  std::vector<std::string> columns_;
  std::vector<std::map<std::string, std::string>> rows_;
};

std::string ratio_column(const Rival& rival) { return rival.name + "/ours"; }

std::string lead_text(const Result& result, const Rival& rival) {
  if (rival.fault) return "wrong";
  return fixed(result.lead_over(rival), 2);
}

/// The ceiling that sets the floor, as measured in this result's race.
std::string bound_text(const Result& result) {
  if (is_memory_bound(result.work, result.ceilings)) {
    return fixed(result.ceilings.bandwidth / 1e9, 1) + " GB/s";
  }
  return fixed(peak_rate(result.work.peak, result.ceilings) / 1e9, 0) + " Gop/s";
}

void add_floor(Grid& grid, const Result& result) {
  grid.set("bound", bound_text(result));
  grid.set("floor/time", whole_percent(result.floor_share()));
  if (const auto share = result.narrow_floor_share())
    grid.set("narrow/time", whole_percent(*share));
}

void add_result(Grid& grid, const Result& result, bool has_floor) {
  const double seconds = result.timing.seconds;
  grid.add_row();
  grid.set("case", result.name);
  grid.set("ms", significant(seconds * 1e3));
  grid.set("spread", whole_percent(result.timing.spread));
  if (result.work.operations > 0) {
    grid.set("Gop/s", significant(result.work.operations / seconds / 1e9));
  }
  grid.set("GB/s", fixed(result.work.bytes / seconds / 1e9, 1));
  if (has_floor) add_floor(grid, result);
  for (const Rival& rival : result.rivals) {
    grid.set(ratio_column(rival), lead_text(result, rival));
  }
  for (const Figure& figure : result.figures) grid.set(figure.name, fixed(figure.value, 3));
  if (result.fault) grid.set("check", "WRONG");
}

void add_means(Grid& grid, const Table& table) {
  std::vector<double> shares;
  std::map<std::string, std::vector<double>> leads;
  for (const Result& result : table.results) {
    shares.push_back(result.floor_share());
    for (const Rival& rival : result.rivals) {
      if (!rival.fault) leads[ratio_column(rival)].push_back(result.lead_over(rival));
    }
  }
  if (!table.has_floor() && leads.empty()) return;
  grid.add_row();
  grid.set("case", "geometric mean of " + std::to_string(table.results.size()));
  if (table.has_floor()) grid.set("floor/time", whole_percent(geometric_mean(shares)));
  for (const auto& [column, values] : leads) grid.set(column, fixed(geometric_mean(values), 2));
}

/// What code the peers ran, and what was wrong with their results.
std::string peer_notes(const Table& table) {
  std::set<std::string> notes;
  for (const Result& result : table.results) {
    for (const Rival& rival : result.rivals) {
      if (rival.is_peer) notes.insert(rival.name + " ran " + rival.path);
      if (!rival.caveat.empty()) notes.insert(rival.name + " " + rival.caveat);
      if (rival.fault) notes.insert(rival.name + " on " + result.name + ": " + *rival.fault);
    }
  }
  std::string text;
  for (const std::string& note : notes) text.append("  ").append(note).append("\n");
  return text;
}

}  // namespace

std::string machine_text(const Report& report) {
  return joined({report.processor, report.isa, counted(report.threads, "thread")});
}

std::string to_text(const Ceilings& ceilings) {
  const std::string narrow =
      ceilings.narrow > 0 ? fixed(ceilings.narrow / 1e9, 0) + " Gop/s narrow, " : "";
  return fixed(ceilings.int8 / 1e9, 0) + " Gop/s int8, " + narrow +
         fixed(ceilings.bfloat16 / 1e9, 0) + " Gop/s bfloat16, " +
         fixed(ceilings.bandwidth / 1e9, 1) + " GB/s";
}

std::string to_text(const Table& table) {
  Grid grid;
  for (const Result& result : table.results) {
    if (result.listed || result.fault) add_result(grid, result, table.has_floor());
  }
  if (table.results.size() > 1) add_means(grid, table);
  return table.title + "\n" + grid.text() + peer_notes(table);
}

std::string to_text(const Ladder& ladder) {
  Grid grid;
  for (std::size_t rung = 0; rung < ladder.rungs.size(); ++rung) {
    const Gain gain = gain_of(ladder, rung);
    grid.add_row();
    grid.set("floor/time", ladder.rungs[rung].name);
    for (const Result& result : ladder.rungs[rung].results) {
      grid.set(result.name, result.fault ? "WRONG" : whole_percent(result.floor_share()));
    }
    grid.set("mean", whole_percent(gain.floor_share));
    if (rung == 0) continue;
    grid.set("speedup", fixed(gain.speedup, 3));
    grid.set("spread", whole_percent(gain.noise));
    grid.set("verdict", gain.verdict());
  }
  return ladder.title + "\n" + grid.text();
}

}  // namespace tilefold::bench
