// Other libraries, loaded as plug-ins so that the command links none of them. The C interface is in
// peers/interface.h.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bench/peers/interface.h"
#include "tilefold/tensor.hpp"

namespace tilefold::bench {

/// Loads a plug-in for the life of the process, or throws Error.
const TilefoldPeer& load_peer(const std::string& file);

/// A peer's own copy of some weights. Views must be contiguous.
class PeerWeights {
 public:
  /// One for each peer that has tuned code for a matmul, or with `down` for an expert layer.
  static std::vector<PeerWeights> load(std::span<const TilefoldPeer* const> peers,
                                       const View& weights, const std::optional<View>& down = {});

  const TilefoldPeer& library() const { return *peer_; }
  std::string name() const;

  /// Returns a description of the code that will run, unless the peer declines.
  std::optional<std::string> prepare(const View& a, std::int64_t top_k, int threads);
  void run(const std::int32_t* ids = nullptr) { peer_->run(handle_.get(), ids); }
  std::vector<float> row(std::int64_t index) const;

 private:
  PeerWeights(const TilefoldPeer& peer, void* handle, std::int64_t columns)
      : peer_(&peer), handle_(handle, peer.unload), columns_(columns) {}

  const TilefoldPeer* peer_;
  std::unique_ptr<void, void (*)(void*)> handle_;
  std::int64_t columns_;
};

/// Peers round their activations in their own ways, so their results need only be near ours.
/// Says so if this relative error is too large.
std::optional<std::string> peer_fault(double error);

}  // namespace tilefold::bench
