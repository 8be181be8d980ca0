// One call of a spread expert layer:
//
//   census     the ranks tell each other how many tokens and rows are coming
//   dispatch   tokens are converted and sent, and meanwhile experts start on this rank's own
//   waves      the experts run a few at a time, and each wave's results leave during the next
//   sum        each token's results are added in slot order, wherever they were computed
#include <algorithm>
#include <numeric>
#include <optional>
#include <sstream>

#include "checkpoint/fingerprint.hpp"
#include "distributed/chunks.hpp"
#include "distributed/exchange.hpp"
#include "distributed/token_pool.hpp"
#include "distributed/traffic.hpp"
#include "ops/check_experts.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold {
namespace detail {
namespace {

constexpr const char* layer_op = "Experts";

/// Results return in messages of at most this many rows, and a wave may end after any such piece.
constexpr Index piece_rows = 256;
/// Only the last wave's return is exposed. Below some size, though, a wave has nothing to hide.
constexpr Index most_waves = 16;
constexpr Index least_wave_bytes = Index{128} << 10;

class SpreadCall {
 public:
  SpreadCall(Communicator& communicator, const Experts& layer, std::span<const Index> firsts,
             const Departures& departures, std::span<const Index> census, Index tokens, Index slots,
             const Context& context)
      : communicator_(communicator),
        rank_(communicator.rank()),
        layer_(layer),
        firsts_(firsts),
        departures_(departures),
        arrivals_(census, communicator.size(), rank_, layer.expert_count(), tokens,
                  departures.places_for(rank_)),
        exchange_(communicator, context, 4),
        team_(layer_op, context),
        own_rows_(departures.rows_of({0, firsts.back()}).size()),
        moved_(own_rows_),
        row_of_slot_(slots),
        ends_(layer.expert_count()) {
    communicator.in_buffers([this](Arena& arena) {
      pool_.emplace(arena, layer_, arrivals_.pool_size());
      parcels_ = arena.take<std::byte>(departures_.tokens_to_send() * pool_->record_bytes());
      const Shape shape = {own_rows_ + arrivals_.rows(), layer_.hidden_size()};
      results_ = {arena.take<float>(padded(shape.rows * shape.columns)), shape};
      sum_.emplace(arena, team_, layer_.hidden_size());
    });
    for (Index expert = 0; expert < layer.expert_count(); ++expert) {
      (arrivals_.foreign_rows(expert) > 0 ? shared_ : private_).push_back(expert);
    }
    std::erase_if(private_, [this](Index expert) { return arrivals_.own_rows(expert) == 0; });
    const Index bytes = Index(layer.gate_up().size_bytes() + layer.down().size_bytes());
    const Hardware hardware = team_.hardware({});
    reading_time_ = std::chrono::duration<double>(
        double(bytes) / double(std::max<Index>(layer.expert_count(), 1)) /
        (hardware.bandwidth_per_worker() * double(hardware.workers) * cycles_per_second));
  }

  void run(const View& x) {
    exchange_.run(layer_op, [&] { schedule(x); });
  }

  /// Allocates nothing, because the other ranks would no longer hear of a failure.
  void sum(const Routing& routing, const MutableView& out) {
    // This rank's own results stay where they were computed.
    std::iota(moved_.begin(), moved_.end(), 0);
    for (const Errand& errand : arrivals_.errands()) {
      if (errand.rank != rank_) continue;
      const Index expert = firsts_[rank_] + errand.expert;
      const Range rows = departures_.rows_of({expert, expert + 1});
      std::iota(moved_.begin() + rows.begin, moved_.begin() + rows.end,
                own_rows_ + errand.rows.begin);
    }
    std::ranges::transform(
        std::span(departures_.sorted().row_of_slot(), row_of_slot_.size()), row_of_slot_.begin(),
        [this](Index row) { return row == SortedSlots::skipped ? row : moved_[row]; });
    sum_->run(results_, row_of_slot_.data(), routing, out);
  }

 private:
  Lane& tokens_in() { return exchange_.lane(0); }
  Lane& tokens_out() { return exchange_.lane(1); }
  Lane& results_in() { return exchange_.lane(2); }
  Lane& results_out() { return exchange_.lane(3); }

  Index row_bytes() const { return layer_.hidden_size() * Index{sizeof(float)}; }
  MutableView computed(Range rows) const {
    return results_.rows(own_rows_ + rows.begin, rows.size());
  }

  void schedule(const View& x) {
    expect_tokens();
    dispatch(x);
    expect_results();
    start_early();
    exchange_.wait(tokens_in());

    results_out().open("send results");
    Index foreign_rows = 0;
    for (const Index expert : shared_) {
      for_each_peer(communicator_, [&](int peer) { arrivals_.admit(expert, peer); });
      arrivals_.admit(expert, rank_);
      foreign_rows += arrivals_.foreign_rows(expert);
    }
    compute(std::clamp<Index>(foreign_rows * row_bytes() / least_wave_bytes, 1, most_waves));
    // What no other rank waits for comes last, and covers the return of the rest.
    for (const Index expert : private_) arrivals_.admit(expert, rank_);
    compute(1);
  }

  void expect_tokens() {
    tokens_in().open("receive tokens");
    for_each_peer(communicator_, [&](int peer) {
      const std::span<Index> places = arrivals_.places_from(peer);
      const Range tokens = arrivals_.pool_of(peer);
      tokens_in().receive(peer, places.data(), Index(places.size_bytes()));
      tokens_in().receive(peer, pool_->record(tokens.begin), tokens.size() * pool_->record_bytes());
    });
  }

  void dispatch(const View& x) {
    exchange_.work(0, [&](const Context& context) {
      Team team(layer_op, context);
      pool_->fill(team, x);
    });
    // The other ranks will multiply whatever they get.
    if (exchange_.failed()) std::fill(pool_->record(0), pool_->record(x.shape.rows), std::byte{0});
    tokens_out().open("send tokens");
    std::byte* end = parcels_;
    for_each_peer(communicator_, [&](int peer) {
      const std::byte* parcel = end;
      for (const Index token : departures_.tokens_for(peer)) {
        end = std::copy_n(pool_->record(token), pool_->record_bytes(), end);
      }
      const std::span<const Index> places = departures_.places_for(peer);
      tokens_out().send(peer, places.data(), Index(places.size_bytes()));
      tokens_out().send(peer, parcel, end - parcel);
    });
  }

  void expect_results() {
    results_in().open("receive results");
    for_each_peer(communicator_, [&](int peer) {
      for (Index expert = firsts_[peer]; expert < firsts_[peer + 1]; ++expert) {
        const Range rows = departures_.rows_of({expert, expert + 1});
        for (Index index = 0; index < divide_up(rows.size(), piece_rows); ++index) {
          const Range piece = rows.chunk(index, piece_rows);
          results_in().receive(peer, results_.rows(piece.begin, 0).data,
                               piece.size() * row_bytes());
        }
      }
    });
  }

  /// Works on this rank's own tokens until the others have come. An expert that those need too will
  /// be read twice, so that begins only once waiting has cost as much as a reading.
  void start_early() {
    const auto deadline = std::chrono::steady_clock::now() + reading_time_;
    for (const Index expert : private_) {
      arrivals_.admit(expert, rank_);
      compute(1);
      if (exchange_.ended(tokens_in())) return;
    }
    for (const Index expert : shared_) {
      do {
        if (exchange_.ended(tokens_in())) return;
      } while (std::chrono::steady_clock::now() < deadline);
      arrivals_.admit(expert, rank_);
      compute(1);
    }
  }

  /// Runs the rows that have been admitted since the last time, and sends their results home.
  void compute(Index waves) {
    const std::span<const Errand> errands = arrivals_.errands().subspan(errands_done_);
    errands_done_ += std::ssize(errands);
    std::vector<Errand> pieces;
    // A wave may end after an expert, or after enough of its rows that reading it again is cheap.
    std::vector<Index> cuts = {0};
    for (const Errand& errand : errands) {
      for (Index index = 0; index < divide_up(errand.rows.size(), piece_rows); ++index) {
        const Range rows = errand.rows.chunk(index, piece_rows);
        if (!pieces.empty() && (pieces.back().expert != errand.expert ||
                                rows.end - pieces[cuts.back()].rows.begin > piece_rows)) {
          cuts.push_back(std::ssize(pieces));
        }
        pieces.push_back({errand.expert, errand.rank, rows});
      }
    }
    if (pieces.empty()) return;
    const Range stretches = {0, std::ssize(cuts)};
    cuts.push_back(std::ssize(pieces));
    waves = std::min(waves, stretches.size());
    for (Index wave = 0; wave < waves; ++wave) {
      const Range share = stretches.share(wave, waves);
      run_wave(std::span(pieces).first(cuts[share.end]).subspan(cuts[share.begin]));
    }
  }

  void run_wave(std::span<const Errand> pieces) {
    const Range rows = {pieces.front().rows.begin, pieces.back().rows.end};
    std::ranges::fill(ends_, 0);
    for (const Errand& piece : pieces) ends_[piece.expert] += piece.rows.size();
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    exchange_.work(rows.begin, [&](const Context& context) {
      Team team(layer_op, context);
      const Source tokens = pool_->source(arrivals_.token_of_row() + rows.begin);
      team.in_workspace([&](Arena& arena) {
            return ExpertRows(arena, team, layer_, tokens, rows.size(), computed(rows));
          })
          .run(ends_);
    });
    for (const Errand& piece : pieces) {
      if (piece.rank == rank_) continue;
      results_out().send(piece.rank, computed(piece.rows).data, piece.rows.size() * row_bytes());
    }
  }

  Communicator& communicator_;
  int rank_;
  const Experts& layer_;
  std::span<const Index> firsts_;
  const Departures& departures_;
  Arrivals arrivals_;
  Exchange exchange_;
  Team team_;
  /// `results_` holds this rank's sorted slots, and after them the rows that it computes.
  Index own_rows_;
  MutableView results_;
  /// Where in `results_` each sorted slot ends up, and each slot of the routing.
  std::vector<Index> moved_;
  std::vector<Index> row_of_slot_;
  std::optional<WeightedSum> sum_;
  std::optional<TokenPool> pool_;
  std::byte* parcels_ = nullptr;
  /// The experts that have rows from other ranks, and those that have only this rank's.
  std::vector<Index> shared_;
  std::vector<Index> private_;
  std::chrono::duration<double> reading_time_{};
  Index errands_done_ = 0;
  std::vector<Index> ends_;
};

std::string describe_layer(const Experts& layer) {
  const ExpertsOptions options = layer.options();
  std::ostringstream text;
  text << " with hidden size " << layer.hidden_size() << ", intermediate size "
       << layer.intermediate_size() << ", weights of " << to_string(layer.gate_up().format())
       << " and " << to_string(layer.down().format()) << ", groups of " << layer.gate_up().group()
       << " and " << layer.down().group() << ", " << to_string(options.activation.kind) << " ("
       << options.activation.alpha << ", " << options.activation.limit << ", "
       << options.activation.shift << "), input format " << to_string(options.input_format)
       << ", scale rule " << to_string(options.scale_rule)
       << (options.weigh_inputs ? ", weights on the inputs" : "");
  return text.str();
}

}  // namespace
}  // namespace detail

namespace distributed {

using namespace detail;

Experts::Experts(tilefold::Experts local, MPI_Comm comm) : local_(std::move(local)), comm_(comm) {
  const Communicator& communicator = Communicator::of(comm, layer_op);
  rank_ = communicator.rank();
  communicator.agree("the constructor of Experts", [&] {
    firsts_.resize(communicator.size() + 1);
    terms_ = describe_layer(local_);
    return Terms{terms_};
  });
  const Index count = local_.expert_count();
  MPI_Allgather(&count, 1, MPI_INT64_T, &firsts_[1], 1, MPI_INT64_T, communicator.handle());
  terms_ += ", and shares of";
  for (int rank = 0; rank < communicator.size(); ++rank) {
    terms_ += ' ' + std::to_string(firsts_[rank + 1]);
    firsts_[rank + 1] += firsts_[rank];
  }
}

void Experts::operator()(const View& x, const Routing& routing, const MutableView& out,
                         const Context& context) const {
  Communicator& communicator = Communicator::of(comm_, layer_op);
  std::optional<Departures> departures;
  std::vector<Index> census;
  std::vector<std::byte> weighted_memory;
  View tokens = x;
  Routing summed = routing;
  communicator.agree(layer_op, [&] {
    check_layer_call(layer_op, local_.gate_up(), local_.down(), x, routing, out);
    check_expert_ids(layer_op, routing, expert_count());
    Routing sent = routing;
    if (local_.options().weigh_inputs) {
      const auto make = [&](Arena& arena) {
        return WeightedInputs(arena, std::ssize(routing.ids), local_.hidden_size());
      };
      weighted_memory.resize(Team::workspace_size(make));
      Context own = context;
      own.workspace = weighted_memory;
      Team team(layer_op, own);
      const WeightedInputs weighted = team.in_workspace(make);
      tokens = weighted.tokens();
      summed = weighted.fill(team, x, routing);
      sent = {summed.ids, summed.weights, 1};
    }
    departures.emplace(firsts_, rank_, sent, tokens.shape.rows);
    census.resize(departures->census().size());
    return Terms{terms_};
  });
  const int line = int(census.size()) / communicator.size();
  MPI_Alltoall(departures->census().data(), line, MPI_INT64_T, census.data(), line, MPI_INT64_T,
               communicator.handle());

  std::optional<SpreadCall> call;
  communicator.agree(layer_op, [&] {
    call.emplace(communicator, local_, firsts_, *departures, census, tokens.shape.rows,
                 std::ssize(routing.ids), context);
    return Terms{};
  });
  call->run(tokens);
  call->sum(summed, out);
}

Experts load_experts(const std::filesystem::path& path, std::int64_t layer, MPI_Comm comm,
                     const LoadOptions& options, const Context& context,
                     const ModelSettings& settings) {
  constexpr const char* op = "load_experts";
  const Communicator& communicator = Communicator::of(comm, op);
  std::optional<tilefold::Experts> local;
  communicator.agree(op, [&] {
    const Checkpoint checkpoint(path, {}, settings);
    const Index total = checkpoint.describe(layer).expert_count;
    const Index first = options.first_expert;
    if (first < 0 || first > total) fail(op, ": there is no expert ", first, " among ", total);
    const Index count = options.expert_count.value_or(total - first);
    if (count < 0 || count > total - first) {
      fail(op, ": there are not ", count, " experts from ", first, " on among ", total);
    }
    const Range share = Range{first, first + count}.share(communicator.rank(), communicator.size());
    LoadOptions own = options;
    own.first_expert = share.begin;
    own.expert_count = share.size();
    local = checkpoint.load_experts(layer, own, context);
    return Terms{" on " + std::to_string(count) + " experts from " + std::to_string(first) +
                 " on of " + fingerprint(checkpoint, layer)};
  });
  return {std::move(*local), comm};
}

}  // namespace distributed
}  // namespace tilefold
