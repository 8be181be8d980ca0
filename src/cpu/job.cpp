#include "cpu/job.hpp"

#include <memory>
#include <optional>
#include <utility>

#include "cpu/epilogue.hpp"

namespace tilefold::detail {

/// One worker's scratch for one operation at a time.
class Job::Worker {
 public:
  Worker(const Job& job, Index index) : job_(job), index_(index) {}

  static Index scratch(const Team& team, const Operation& op) {
    return scratch_size<Tools>(team, op);
  }

  void multiply(const Work& work) {
    if (work.panels.empty()) return;
    const Part& part = job_.parts_[work.grid];
    const Range rows = {part.rows.begin + work.rows.begin, part.rows.begin + work.rows.end};
    const bool whole = job_.grids_[work.grid].whole_strips;
    const Operation& op = begin(part, whole ? rows.begin : shared);
    const Range columns = {work.panels.begin * panel_width,
                           std::min(work.panels.end * panel_width, op.w->shape.rows)};
    Epilogue& epilogue = tools_->epilogue;
    Route route;
    const auto multiply_batch = [&](MatmulKernel& kernel, const Weights& w, Range batch, bool up) {
      Index current = -1;
      route.then(kernel.multiply(
          w, part.w_matrix, batch, [&](Index panel, Range tile, const ScaleJob& sums) {
            if (std::exchange(current, panel) != panel) {
              epilogue.begin_panel(panel, up, rows.begin - (panel - batch.begin) * rows.size());
            }
            epilogue.apply(tile, sums);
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

  /// Keeps what is staged if it is the same, unless the tuning says otherwise.
  void stage(Range rows, Range k) {
    if (job_.team_.tuning().resident_a && rows == tools_->rows && k == tools_->k) return;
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
      grids_(arena.take<Grid>(max_parts)),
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
  if (!part.rows.empty()) parts_[part_count_++] = part;
}

Job::Outline Job::plan() {
  for (Entry& entry : entries_) entry.strips = 0;
  for (Index index = 0; index < part_count_; ++index) {
    const Part& part = parts_[index];
    Entry& entry = entries_[part.operation];
    const Grid& grid = grids_[index] = entry.op.grid(team_, part.rows.size(), part.k.size());
    entry.strips += grid.strips();
  }
  const std::span<Grid> grids(grids_, part_count_);
  const Index workers = plan_workers(grids, team_.workers());
  plan_tiles(grids, workers);
  for (Index index = 0; index < part_count_; ++index) {
    const Entry& entry = entries_[parts_[index].operation];
    Grid& grid = grids_[index];
    grid.whole_strips = entry.op.has_row_pass() && grid.panels > 0 &&
                        plan_whole_strips(entry.strips, workers, team_.tuning().row_schedule);
    if (grid.whole_strips) grid.tile_panels = grid.panels;
  }
  return {workers, grids};
}

void Job::run() {
  if (part_count_ == 0) return;
  const Index workers = plan().workers;
  for (Entry& entry : entries_) encode(entry, workers);
  multiply(workers);
  finish();
  part_count_ = 0;
}

void Job::encode(Entry& entry, Index workers) {
  Operation& op = entry.op;
  const Index rows = op.a.view.shape.rows;
  if (op.a.encoded == entry.encoded) op.a.encoded = nullptr;
  const bool repeated = op.size.m > rows || plan_encoding(entry.strips, workers, rows * op.size.k);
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

/// A worker takes its own steps from the front, and then the others' from the back, so that two
/// workers meet in a share only once.
void Job::multiply(Index workers) {
  constexpr std::uint64_t front = 1;
  constexpr std::uint64_t back = front << 32;
  const Schedule schedule({grids_, std::size_t(part_count_)}, workers, team_.tuning());
  for (Index index = 0; index < workers; ++index) {
    new (&queues_[index]) Queue{schedule.share(index), 0};
  }
  team_.run(workers, [&](Index index) {
    Worker worker(*this, index);
    for (Index turn = 0; turn < (team_.tuning().work_stealing ? workers : 1); ++turn) {
      Queue& queue = queues_[(index + turn) % workers];
      while (true) {
        const std::uint64_t claimed =
            queue.claimed.fetch_add(turn == 0 ? front : back, std::memory_order_relaxed);
        const auto first = Index(claimed % back);
        const Index last = queue.share.steps - 1 - Index(claimed / back);
        if (first > last) break;
        worker.multiply(schedule.work(queue.share, turn == 0 ? first : last));
      }
    }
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
