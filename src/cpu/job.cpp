#include "cpu/job.hpp"

#include <memory>
#include <optional>
#include <utility>

#include "cpu/epilogue.hpp"
#include "cpu/numa.hpp"

namespace tilefold::detail {

/// One worker's scratch for one operation at a time.
class Job::Worker {
 public:
  Worker(const Job& job, Index index) : job_(job), index_(index) {}

  static Index scratch(const Team& team, const Operation& op) {
    return scratch_size<Tools>(team, op);
  }

  void multiply(const Item& work) {
    if (work.panels.empty()) return;
    const Part& part = work.part;
    const Range rows = work.rows;
    const bool whole = work.is_whole_strip;
    const Operation& op = begin(part, whole ? rows.begin : shared);
    const Range columns = {work.panels.begin * panel_width,
                           std::min(work.panels.end * panel_width, op.w->shape.rows)};
    Epilogue& epilogue = tools_->epilogue;
    Route route;
    const auto multiply_batch = [&](MatmulKernel& kernel, const Weights& w, Range batch, bool up) {
      const Index shift = rows.begin - tools_->rows.begin;
      Index current = -1;
      epilogue.fetch_output(rows, batch);
      route.then(kernel.multiply(
          w, part.w_matrix, batch, [&](Index panel, Range tile, const ScaleJob& sums) {
            if (std::exchange(current, panel) != panel) {
              epilogue.begin_panel(panel, up, rows.begin - (panel - batch.begin) * rows.size());
            }
            epilogue.apply(tile.begin + shift, sums);
          }));
    };
    const auto multiply_all = [&] {
      stage(rows, part.k);
      const Index most = std::min(op.blocking.batch_panels,
                                  op.blocking.batch_rows / std::max<Index>(rows.size(), 1));
      const Index batches = divide_up(work.panels.size(), most);
      for (Index index = 0; index < batches; ++index) {
        const Range batch = work.panels.share(index, batches);
        multiply_batch(*tools_->kernel, *op.w, batch, false);
        if (op.up != nullptr) multiply_batch(*tools_->up_kernel, *op.up, batch, true);
      }
      if (whole) epilogue.row_pass(rows);
    };
    job_.team_.traced("multiply", index_, part.group, rows, columns, multiply_all, route);
  }

  void finish(const Part& part, Range rows) {
    begin(part, shared);
    tools_->epilogue.row_pass(rows);
  }

 private:
  static constexpr Index shared = -1;

  struct Tools {
    Tools(Arena& arena, const Team& team, const Operation& op)
        : up_op(op.up_apart(team)),
          kernel(op.kernel.make(arena, team, op)),
          up_kernel(up_op ? up_op->kernel.make(arena, team, *up_op) : kernel),
          epilogue(arena, team, op) {}

    std::optional<Operation> up_op;
    MatmulKernel* kernel;
    MatmulKernel* up_kernel;
    Epilogue epilogue;
    /// What the kernels have staged.
    Range rows;
    Range k;
  };

  /// Keeps what is staged if it is the same, unless the tuning says otherwise. The experts of one
  /// token each have a row of their own, but the same values.
  void stage(Range rows, Range k) {
    const Range staged = tools_->rows;
    const bool is_same =
        rows == staged || (rows.size() == 1 && staged.size() == 1 &&
                           current_->a.row(rows.begin) == current_->a.row(staged.begin));
    if (job_.team_.tuning().resident_a && is_same && k == tools_->k) return;
    tools_->kernel->stage(rows, k);
    if (tools_->up_op) tools_->up_kernel->stage(rows, k);
    tools_->rows = rows;
    tools_->k = k;
  }

  /// Results wait among all the rows, or from `first_row` on in this worker's own few.
  const Operation& begin(const Part& part, Index first_row) {
    const Entry& entry = job_.entries_[part.operation];
    const Operation& op = entry.op;
    if (current_ != &op) {
      Arena arena = job_.memory_.of(index_);
      tools_.emplace(arena, job_.team_, op);
      current_ = &op;
    }
    WaitingRows waiting = {entry.waiting, WaitingRows::stride_for(op, job_.team_.tuning()),
                           -part.out_matrix * op.size.m};
    if (first_row != shared &&
        entry.waiting_rows >= job_.team_.workers() * op.blocking.block_rows) {
      waiting.values += index_ * op.blocking.block_rows * waiting.stride;
      waiting.first_row = first_row;
    }
    tools_->epilogue.begin_part(part, waiting);
    return op;
  }

  const Job& job_;
  Index index_;
  const Operation* current_ = nullptr;
  std::optional<Tools> tools_;
};

Job::Job(Arena& arena, const Team& team, Index count, FunctionRef<Operation(Index)> describe,
         Index max_parts, Arena* buffers)
    : team_(team),
      entries_(arena.take<Entry>(count), arena.only_counts() ? 0 : count),
      parts_(arena.take<Part>(max_parts)),
      grids_(arena.take<Grid>(max_parts * team.nodes())),
      queues_(arena.take<Queue>(team.workers())) {
  if (buffers == nullptr) buffers = &arena;
  Index scratch = 0;
  for (Index index = 0; index < count; ++index) {
    const Entry entry = lay_out(*buffers, describe(index));
    scratch = std::max(scratch, Worker::scratch(team, entry.op));
    if (!arena.only_counts()) std::construct_at(&entries_[index], entry);
  }
  memory_ = WorkerMemory(*buffers, team.workers(), scratch);
}

Job::Entry Job::lay_out(Arena& arena, const Operation& op) const {
  const Index team_rows = team_.workers() * op.blocking.block_rows;
  Index encoded_rows = 0;
  if (op.path.on_integers() && op.a.view.format != Format::int8 && op.a.encoded == nullptr &&
      !op.a.incomplete) {
    encoded_rows = op.a.view.shape.rows;
    if (op.size.m <= encoded_rows) encoded_rows = std::min(encoded_rows, team_rows);
  }
  Index waiting_rows = 0;
  if (op.has_row_pass()) {
    waiting_rows = plan_waiting_rows(op.out.shape.matrices * op.size.m, team_rows,
                                     team_.tuning().row_schedule);
  }
  return {
      op, arena.take<std::byte>(encoded_rows * EncodedRow::bytes(op.path, op.size.k)), encoded_rows,
      arena.take<float>(waiting_rows * WaitingRows::stride_for(op, team_.tuning())), waiting_rows};
}

void Job::add(const Part& part) {
  if (part.rows.empty()) return;
  Part& place = parts_[part_count_];
  // The slices of NUMA nodes depend on the matrix.
  if (++part_count_ > planned_parts_ || slices_ > 1 || place.operation != part.operation ||
      place.rows.size() != part.rows.size() || place.k.size() != part.k.size())
    planned_parts_ = 0;
  place = part;
}

Range Job::slice_of(Index grid) const {
  const Part& part = parts_[grid % part_count_];
  return node_slice(entries_[part.operation].op.w->order.panels(), part.w_matrix,
                    grid / part_count_, slices_);
}

Job::Item Job::item(const Work& work) const {
  const Part& part = parts_[work.grid % part_count_];
  const Index first = slices_ == 1 ? 0 : slice_of(work.grid).begin;
  return {part,
          {part.rows.begin + work.rows.begin, part.rows.begin + work.rows.end},
          {first + work.panels.begin, first + work.panels.end},
          grids_[work.grid].whole_strips};
}

/// The first of some steps, and those that continue it while it is short. `steps` becomes those.
Job::Item Job::joined(const Schedule::Share& share, Range& steps) const {
  Work work = schedule_->work(share, steps.begin);
  const Index most = plan_joined_panels(grids_[work.grid]);
  Index end = steps.begin + 1;
  for (; end < steps.end && work.panels.size() < most; ++end) {
    const Work next = schedule_->work(share, end);
    if (next.grid != work.grid || next.rows != work.rows || next.panels.begin != work.panels.end)
      break;
    work.panels.end = next.panels.end;
  }
  steps.end = end;
  return item(work);
}

/// The Schedule cuts the grids into runs of equal cost, so with a node's slices side by side, they
/// go to that node's workers.
Job::Outline Job::plan() {
  const auto needs_rows = [](const Entry& entry) { return entry.op.has_row_pass(); };
  slices_ = std::ranges::any_of(entries_, needs_rows) ? 1 : team_.nodes();
  for (Entry& entry : entries_) entry.strips = 0;
  const std::span<Grid> grids(grids_, slices_ * part_count_);
  for (Index index = 0; index < std::ssize(grids); ++index) {
    const Part& part = parts_[index % part_count_];
    Entry& entry = entries_[part.operation];
    grids[index] = entry.op.grid(team_, part.rows.size(), part.k.size(), slice_of(index).size());
    if (index < part_count_) entry.strips += grids[index].strips();
  }
  workers_ = plan_workers(grids, team_.workers());
  if (workers_ > 1) workers_ = std::min(round_up(workers_, slices_), team_.workers());
  plan_tiles(grids, workers_);
  for (Index index = 0; index < part_count_; ++index) {
    const Entry& entry = entries_[parts_[index].operation];
    Grid& grid = grids[index];
    grid.whole_strips = entry.op.has_row_pass() && grid.panels > 0 &&
                        plan_whole_strips(entry.strips, workers_, team_.tuning().row_schedule);
    if (grid.whole_strips) grid.tile_panels = grid.panels;
  }
  schedule_.emplace(grids, workers_, team_.tuning());
  planned_parts_ = part_count_;
  return {workers_, grids};
}

void Job::execute() {
  if (part_count_ == 0) return;
  for (Entry& entry : entries_) {
    for (const Weights* weights : {entry.op.w, entry.op.up}) {
      if (slices_ > 1 && weights != nullptr) team_.place(*weights);
    }
    encode(entry);
  }
  multiply();
  finish();
}

void Job::run() {
  if (part_count_ == 0) return;
  if (planned_parts_ != part_count_) plan();
  execute();
  clear();
}

void Job::fetch_plan() const {
  fetch_lines(addresses_of(entries_.data(), std::ssize(entries_)));
  fetch_lines(addresses_of(parts_, planned_parts_));
  fetch_lines(addresses_of(grids_, planned_parts_ * slices_));
  fetch_lines(addresses_of(queues_, workers_));
  for (const Entry& entry : entries_) {
    fetch_lines(addresses_of(entry.op.options));
    fetch_lines(addresses_of(entry.op.w));
    if (entry.op.up != nullptr) fetch_lines(addresses_of(entry.op.up));
  }
}

FirstReads Job::first_reads(Index task) const {
  FirstReads reads;
  const Schedule::Share share = schedule_->share(task);
  if (share.steps == 0) return reads;
  Range steps = {0, share.steps};
  const Item first = joined(share, steps);
  const Operation& op = entries_[first.part.operation].op;
  std::ranges::copy(op.w->memory_of(first.part.w_matrix, first.panels), reads.begin());
  if (op.up != nullptr)
    std::ranges::copy(op.up->memory_of(first.part.w_matrix, first.panels), &reads[strands]);
  return reads;
}

void Job::encode(Entry& entry) {
  Operation& op = entry.op;
  const Index rows = op.a.view.shape.rows;
  if (op.a.encoded == entry.encoded) op.a.encoded = nullptr;
  const bool repeated =
      (rows > 1 && op.size.m > rows) || plan_encoding(entry.strips, workers_, rows * op.size.k);
  if (entry.strips == 0 || rows > entry.encoded_rows || !repeated) return;
  const Index bytes = EncodedRow::bytes(op.path, op.size.k);
  team_.run_rows("encode", rows, conversion_cycles(op.size.k), [&](Index worker, Range share) {
    Arena arena = memory_.of(worker);
    RowReader reader(arena, team_.kernels(), op.path, op.size.k, op.mostly_folded);
    for (Index row = share.begin; row < share.end; ++row) {
      reader.encode(op.a, row, {entry.encoded + row * bytes, op.path, op.size.k});
    }
  });
  op.a.encoded = entry.encoded;
}

/// A worker takes its own steps from the front, and the others' from the back, so that two workers
/// meet in a share only once. Whoever takes the last step says so, since with many workers it would
/// take long for each to find that out by claiming. Every item starts its streams of weights cold,
/// so the owner takes up to two thirds of what is left at once.
void Job::drain(Worker& worker, Index owner, bool is_own) const {
  constexpr std::uint64_t front = 1;
  constexpr std::uint64_t back = front << 32;
  constexpr std::uint64_t empty = front << 63;
  std::atomic<std::uint64_t>& queue = queues_[owner].claimed;
  if (queue.load(std::memory_order_relaxed) >= empty) return;
  const Schedule::Share share = schedule_->share(owner);
  for (Range left = {0, share.steps}; !left.empty();) {
    Range wanted = {left.begin, left.begin + (is_own ? left.size() * 2 / 3 : 0)};
    if (wanted.size() > 1) joined(share, wanted);
    const Index count = std::max<Index>(wanted.size(), 1);
    const std::uint64_t claimed =
        queue.fetch_add(is_own ? count * front : back, std::memory_order_relaxed) % empty;
    left = {Index(claimed % back), share.steps - Index(claimed / back)};
    Range steps = left;
    if (is_own) {
      left.begin += count;
      steps.end = std::min(steps.end, left.begin);
    } else {
      steps.begin = std::max(steps.begin, --left.end);
    }
    if (left.empty()) queue.fetch_or(empty, std::memory_order_relaxed);
    if (!steps.empty()) worker.multiply(joined(share, steps));
  }
}

void Job::multiply() {
  for (Index index = 0; index < workers_; ++index) new (&queues_[index]) Queue{0};
  team_.run(workers_, [&](Index index) {
    Worker worker(*this, index);
    const Index turns = team_.tuning().work_stealing ? workers_ : 1;
    const Victims victims(index, workers_, slices_);
    for (Index turn = 0; turn < turns; ++turn) drain(worker, victims.at(turn), turn == 0);
  });
}

void Job::finish() {
  const auto waiting_rows = [this](Index part) {
    const bool waits =
        entries_[parts_[part].operation].op.has_row_pass() && !grids_[part].whole_strips;
    return waits ? parts_[part].rows.size() : 0;
  };
  Index rows = 0;
  Index columns = 0;
  for (Index part = 0; part < part_count_; ++part) {
    rows += waiting_rows(part);
    columns = std::max(columns, entries_[parts_[part].operation].op.out.shape.columns);
  }
  team_.run_rows("finish", rows, conversion_cycles(columns), [&](Index index, Range share) {
    Worker worker(*this, index);
    for (Index part = 0, first = 0; first < share.end; first += waiting_rows(part++)) {
      const Range mine = share.intersect({first, first + waiting_rows(part)});
      const Index shift = parts_[part].rows.begin - first;
      if (!mine.empty()) worker.finish(parts_[part], {mine.begin + shift, mine.end + shift});
    }
  });
}

}  // namespace tilefold::detail
