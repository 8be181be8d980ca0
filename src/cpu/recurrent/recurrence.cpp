#include "cpu/recurrent/recurrence.hpp"

#include <cmath>

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "plan/planner.hpp"

namespace tilefold::detail {
namespace {

/// The tokens that are converted at a time, for all the blocks of a head.
constexpr Index chunk_tokens = 64;

/// One head's `[tokens, columns]` of a view of `[T, H, D]`, or `[1, tokens]` of one of `[T, H]`.
template <typename Void>
BasicView<Void> tokens_of_head(const BasicView<Void>& view, Index head, Range tokens) {
  BasicView<Void> result = view.shape.rank == 3 ? view.matrix(tokens.begin).rows(head, 1)
                                                : view.rows(tokens.begin, 1).columns(head, 1);
  if (view.shape.rank == 3) {
    result.shape.rows = tokens.size();
    result.strides.row = view.strides.matrix;
  } else {
    result.shape.columns = tokens.size();
    result.strides.column = view.strides.row;
  }
  return result;
}

void load_all_rows(const Kernels& codecs, const View& matrix, float* to) {
  for (Index row = 0; row < matrix.shape.rows; ++row) {
    if (row + rows_ahead < matrix.shape.rows) fetch_row(matrix, row + rows_ahead);
    load_padded(codecs, matrix, row, to + row * kernel_width(matrix.shape.columns));
  }
}

float number_of_head(const Kernels& codecs, const std::optional<View>& numbers, Index head) {
  float number = 0;
  if (numbers) load_floats(codecs, numbers->columns(head, 1), 0, &number);
  return number;
}

}  // namespace

HeadPass::HeadPass(Arena& arena, const Team& team, Index rows, Index width)
    : codecs_(team.kernels()),
      floats_(attention_kernels(team.isa())),
      kernels_(floats_.recurrent),
      memory_{.width = kernel_width(width),
              .queries = arena.take<float>(chunk_tokens * kernel_width(width)),
              .keys = arena.take<float>(chunk_tokens * kernel_width(width)),
              .probes = arena.take<float>(chunk_tokens * kernel_width(width)),
              .column_decays = arena.take<float>(chunk_tokens * kernel_width(width)),
              .decays = arena.take<float>(chunk_tokens),
              .strengths = arena.take<float>(chunk_tokens),
              .value_width = 0,
              .values = arena.take<float>(chunk_tokens * kernel_width(rows)),
              .outs = arena.take<float>(chunk_tokens * kernel_width(rows)),
              .scale = 1,
              .skip = 0},
      own_state_(arena.take<float>(kernel_width(rows) * kernel_width(width))) {}

void HeadPass::run(const DeltaSequence& sequence, const RecurrenceRule& rule, Index head,
                   Range rows) {
  sequence_ = &sequence;
  rule_ = &rule;
  head_ = head;
  rows_ = rows;
  tokens_ = memory_;
  if (!rule.is_delta) tokens_.probes = nullptr;
  if (sequence.gate.shape.rank < 3) tokens_.column_decays = nullptr;
  tokens_.value_width = kernel_width(rows.size());
  tokens_.scale =
      rule.delta.scale.value_or(float(1 / std::sqrt(double(sequence.key.shape.columns))));
  tokens_.skip = number_of_head(codecs_, rule.skip, head);
  load_state();

  const Range all = {0, sequence.value.shape.matrices};
  const Range blocks = {0, tokens_.value_width};
  for (Index chunk = 0; chunk < divide_up(all.size(), chunk_tokens); ++chunk) {
    const Range tokens = all.chunk(chunk, chunk_tokens);
    load_scalars(tokens);
    load_rows(tokens);
    for (Index i = 0; i < divide_up(blocks.size(), state_block_rows); ++i) {
      advance_block(tokens, blocks.chunk(i, state_block_rows));
    }
    const MutableView out =
        tokens_of_head(sequence.out, head, tokens).columns(rows.begin, rows.size());
    for (Index i = 0; i < tokens.size(); ++i) {
      if (i + rows_ahead < tokens.size()) fetch_row(out, i + rows_ahead);
      store_floats(codecs_, tokens_.outs + i * tokens_.value_width, out, i);
    }
  }
  const std::optional<MutableView>& after = sequence.state.after;
  if (after && !is_usable_in_place(*after)) store_state(*after, blocks);
}

bool HeadPass::is_usable_in_place(const View& state) const {
  return state.strides.column == 1 && state.shape.columns == tokens_.width &&
         rows_.size() == tokens_.value_width && sequence_->value.shape.matrices > 0;
}

void HeadPass::load_state() {
  constexpr Index size = sizeof(float);
  const auto& [before, after, snapshots] = sequence_->state;
  const bool is_own = !after || !is_usable_in_place(*after);
  state_ = {reinterpret_cast<std::byte*>(own_state_), tokens_.width * size};
  if (!is_own) state_ = {element_address(part_of(*after), 0), after->strides.row * size};
  if (before && is_usable_in_place(*before)) {
    first_state_ = {element_address(part_of(*before), 0), before->strides.row * size};
    return;
  }
  first_state_ = {reinterpret_cast<const std::byte*>(own_state_), tokens_.width * size};
  std::fill_n(own_state_, tokens_.value_width * tokens_.width, 0.0F);
  if (before) load_all_rows(codecs_, part_of(*before), own_state_);
}

void HeadPass::store_state(const MutableView& state, Range block) const {
  const MutableView part = part_of(state);
  for (Index row = block.begin; row < std::min(block.end, rows_.size()); ++row) {
    copy_items(element_address(part, row), part.strides.column, state_.from(row).data, 1,
               part.shape.columns, sizeof(float));
  }
}

void HeadPass::load_scalars(Range tokens) {
  const DeltaOptions& options = rule_->delta;
  const Index width = kernel_width(tokens.size());
  if (rule_->is_delta) {
    load_padded(codecs_, tokens_of_head(sequence_->beta, head_, tokens), 0, tokens_.strengths);
    if (options.sigmoid_beta) floats_.apply_pointwise(Pointwise::sigmoid, tokens_.strengths, width);
  }
  if (tokens_.column_decays != nullptr) return;
  const std::span gates(tokens_.decays, width);
  load_padded(codecs_, tokens_of_head(sequence_->gate, head_, tokens), 0, gates.data());
  if (options.rates) {
    const float bias = number_of_head(codecs_, options.gate_bias, head_);
    const float rate = number_of_head(codecs_, options.rates, head_);
    for (float& gate : gates) gate += bias;
    if (rule_->softplus) floats_.apply_pointwise(Pointwise::softplus, gates.data(), width);
    for (float& gate : gates) gate = std::clamp(gate, rule_->least_step, rule_->most_step);
    if (!rule_->is_delta) std::ranges::copy(gates, tokens_.strengths);
    for (float& gate : gates) gate *= rate;
  }
  kernels_.to_decays(gates.data(), width);
}

void HeadPass::load_rows(Range tokens) {
  const DeltaSequence& sequence = *sequence_;
  const Index width = tokens_.width;
  const Index key_heads = sequence.key.shape.rows;
  const Index key_head = rule_->delta.cyclic_heads
                             ? head_ % key_heads
                             : head_ / (sequence.value.shape.rows / key_heads);
  load_all_rows(codecs_, tokens_of_head(sequence.query, key_head, tokens), tokens_.queries);
  load_all_rows(codecs_, tokens_of_head(sequence.key, key_head, tokens), tokens_.keys);
  load_all_rows(codecs_,
                tokens_of_head(sequence.value, head_, tokens).columns(rows_.begin, rows_.size()),
                tokens_.values);
  if (tokens_.column_decays != nullptr) {
    load_all_rows(codecs_, tokens_of_head(sequence.gate, head_, tokens), tokens_.column_decays);
    kernels_.to_decays(tokens_.column_decays, tokens.size() * width);
  }
  if (rule_->is_delta) kernels_.prepare_keys(tokens_, tokens.size(), rule_->delta.norm_epsilon);
}

/// Stops at each token after which a snapshot is due.
void HeadPass::advance_block(Range tokens, Range block) {
  const std::span<const MutableView> snapshots = sequence_->state.snapshots;
  const Index length = sequence_->value.shape.matrices;
  const FloatRows<std::byte> state = state_.from(block.begin);
  for (Index first = tokens.begin, end = 0; first < tokens.end; first = end) {
    end = std::clamp(length - std::ssize(snapshots), first + 1, tokens.end);
    const FloatRows<const std::byte> latest = {state.data, state.stride};
    kernels_.advance(tokens_, {first - tokens.begin, end - tokens.begin}, block,
                     first == 0 ? first_state_.from(block.begin) : latest, state);
    const Index left = length - end;
    if (left > 0 && left <= std::ssize(snapshots)) store_state(snapshots[left - 1], block);
  }
}

void run_recurrence(Team& team, Index sequences, FunctionRef<DeltaSequence(Index)> sequence_at,
                    const RecurrenceRule& rule) {
  const DeltaSequence first = sequence_at(0);
  const Index heads = first.value.shape.rows;
  const Range rows = {0, first.value.shape.columns};
  const Index width = first.key.shape.columns;
  // Reading a state costs as much as four tokens do, and a cycle takes eight elements.
  double tokens = 0;
  for (Index i = 0; i < sequences; ++i) tokens += double(sequence_at(i).value.shape.matrices + 4);
  const double cycles = tokens * double(heads) * double(rows.size() * width) / 8;
  Index workers = plan_workers(cycles, team.workers());
  const Index whole_tasks = sequences * heads;
  const Index wanted_parts = whole_tasks % workers == 0 ? 1 : divide_up(2 * workers, whole_tasks);
  const Index part_rows = round_up(divide_up(rows.size(), wanted_parts), state_step);
  const Index parts = divide_up(rows.size(), part_rows);
  const Range tasks = {0, whole_tasks * parts};
  workers = std::min(workers, tasks.size());
  const WorkerMemory memory = team.in_workspace([&](Arena& arena) {
    return WorkerMemory(arena, workers, scratch_size<HeadPass>(team, part_rows, width));
  });
  // A worker has the same heads of every sequence, and of every call, whose states it may still
  // have in cache.
  team.run(workers, [&](Index worker) {
    Arena arena = memory.of(worker);
    HeadPass pass(arena, team, part_rows, width);
    const Range share = tasks.share(worker, workers);
    for (Index task = share.begin; task < share.end; ++task) {
      const Index sequence = task % sequences;
      const Index head = task / sequences / parts;
      const Range its = rows.chunk(task / sequences % parts, part_rows);
      team.traced("recurrence", worker, sequence, its, {head, head + 1},
                  [&] { pass.run(sequence_at(sequence), rule, head, its); });
    }
  });
}

}  // namespace tilefold::detail
