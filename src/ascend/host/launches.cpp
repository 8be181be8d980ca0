#include "ascend/host/launches.hpp"

namespace tilefold::ascend::detail {
namespace {

std::string bytes_of_word(Word word) { return {reinterpret_cast<const char*>(&word), sizeof word}; }

class Exchanger {
 public:
  Exchanger(const Manifest& manifest, const ExchangePlan& plan,
            const std::vector<std::string>& inputs)
      : manifest_(manifest),
        plan_(plan),
        inputs_(inputs),
        rows_(manifest.place_of("a")),
        scales_(manifest.place_of("a_scales")),
        ring_(manifest.place_of("received")) {
    const Argument& a = manifest.arguments[rows_];
    const bool is_matrix = a.shape.size() == 2 && a.shape[0] % plan.ranks == 0;
    if (!is_matrix || a.element_bytes() != 1 ||
        manifest.arguments[scales_].bytes() % plan.ranks != 0 ||
        divide_up(a.shape[0] / plan.ranks, plan.chunk_rows) != plan.chunks ||
        manifest.arguments[ring_].shape !=
            std::vector{plan.depth, plan.ranks - 1, plan.chunk_rows, a.shape[1]}) {
      fail(manifest_name,
           ": the exchange does not agree with the shapes of 'a', 'a_scales' and 'received'");
    }
  }

  /// A rank's arguments once the scales have arrived. Its ring is stale.
  std::vector<std::string> begin(Index rank) const {
    std::vector<std::string> contents;
    contents.reserve(inputs_.size());
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const bool is_shared = copies_in_file(manifest_, manifest_.arguments[i]) == 1;
      contents.push_back(is_shared ? inputs_[i] : share(inputs_[i], rank));
    }
    contents[scales_].clear();
    for (Index source = 0; source < plan_.ranks; ++source)
      contents[scales_] += block(scales_, source, rank);
    contents[ring_].assign(manifest_.arguments[ring_].bytes(), '\x55');
    return contents;
  }

  void receive(Index rank, Index chunk, std::vector<std::string>& contents) const {
    const Index bytes = plan_.chunk_rows * manifest_.arguments[rows_].shape[1];
    Index place = chunk % plan_.depth * (plan_.ranks - 1);
    for (Index source = 0; source < plan_.ranks && !inputs_[rows_].empty(); ++source) {
      if (source != rank)
        block(rows_, source, rank).copy(&contents[ring_][bytes * place++], bytes, chunk * bytes);
    }
    contents[manifest_.place_of("rank")] = bytes_of_word(rank);
    contents[manifest_.place_of("chunk")] = bytes_of_word(chunk);
  }

 private:
  std::string share(const std::string& all, Index rank) const {
    const std::size_t bytes = all.size() / plan_.ranks;
    return all.substr(rank * bytes, bytes);
  }
  /// The part of one rank's argument that is meant for another.
  std::string block(std::size_t argument, Index from, Index to) const {
    return share(share(inputs_[argument], from), to);
  }

  const Manifest& manifest_;
  const ExchangePlan& plan_;
  const std::vector<std::string>& inputs_;
  std::size_t rows_, scales_, ring_;
};

}  // namespace

Index copies_in_file(const Manifest& manifest, const Argument& argument) {
  if (argument.scalar) return 0;
  if (!manifest.exchange || argument.name == "schedule") return 1;
  return argument.name == "received" ? 0 : manifest.exchange->ranks;
}

std::vector<std::string> run_launches(const HostKernel& kernel, const Chip& chip,
                                      const std::vector<std::string>& inputs,
                                      const RunOptions& options,
                                      const std::function<void(const HostRun&)>& launched) {
  const auto launch = [&](std::vector<std::string>& contents) {
    HostRun run = run_on_host(kernel, chip, std::move(contents), options);
    if (launched) launched(run);
    contents = std::move(run.contents);
    return run.ended;
  };
  const Manifest& manifest = kernel.manifest();
  if (!manifest.exchange) {
    std::vector<std::string> contents = inputs;
    launch(contents);
    return contents;
  }
  const ExchangePlan& plan = *manifest.exchange;
  const Exchanger exchanger(manifest, plan, inputs);
  std::vector<std::string> all(inputs.size());
  for (Index rank = 0; rank < plan.ranks; ++rank) {
    std::vector<std::string> contents = exchanger.begin(rank);
    for (Index chunk = 0; chunk < plan.chunks; ++chunk) {
      exchanger.receive(rank, chunk, contents);
      if (!launch(contents)) return all;
    }
    for (std::size_t i = 0; i < all.size(); ++i) all[i] += contents[i];
  }
  return all;
}

}  // namespace tilefold::ascend::detail
