#include "bench/peer.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "checkpoint/text.hpp"
#include "support/fail.hpp"

namespace tilefold::bench {
namespace {

/// The relative RMS difference allowed. Two 8-bit roundings of one layer differ by a few percent.
constexpr double peer_tolerance = 0.15;

/// A View in the terms of the C interface.
TilefoldPeerTensor peer_tensor(const View& view) {
  const Shape& shape = view.shape;
  return {
      traits(view.format).name, shape.matrices, shape.rows, shape.columns, view.data, view.scales};
}

}  // namespace

const TilefoldPeer& load_peer(const std::string& file) {
  // An absolute path, since dlopen would look for a bare name in the system's folders. Lazily,
  // since a library built without some feature may still refer to it.
  void* library = dlopen(std::filesystem::absolute(file).c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) detail::fail("bench: cannot load the peer: ", dlerror());
  const auto entry = reinterpret_cast<decltype(&tilefold_peer)>(dlsym(library, "tilefold_peer"));
  const TilefoldPeer* peer = entry == nullptr ? nullptr : entry();
  if (peer == nullptr || peer->version != tilefold_peer_version) {
    detail::fail("bench: ", detail::quote(file), " is not a peer plug-in of version ",
                 int{tilefold_peer_version});
  }
  return *peer;
}

std::vector<PeerWeights> PeerWeights::load(std::span<const TilefoldPeer* const> peers,
                                           const View& weights, const std::optional<View>& down) {
  if (weights.group > 0) return {};  // the interface has no groups
  const TilefoldPeerTensor first = peer_tensor(weights);
  const TilefoldPeerTensor last = peer_tensor(down.value_or(weights));
  std::vector<PeerWeights> loaded;
  for (const TilefoldPeer* peer : peers) {
    void* handle = peer->load(&first, down ? &last : nullptr);
    if (handle != nullptr) loaded.push_back(PeerWeights(*peer, handle, last.rows));
  }
  return loaded;
}

std::string PeerWeights::name() const { return detail::printable(peer_->name); }

std::optional<std::string> PeerWeights::prepare(const View& a, std::int64_t top_k, int threads) {
  const TilefoldPeerTensor tensor = peer_tensor(a);
  const char* path = peer_->prepare(handle_.get(), &tensor, top_k, threads);
  if (path == nullptr) return {};
  return detail::printable(path);
}

std::vector<float> PeerWeights::row(std::int64_t index) const {
  std::vector<float> values(columns_);
  peer_->read_row(handle_.get(), index, values.data());
  return values;
}

std::optional<std::string> peer_fault(double error) {
  if (error <= peer_tolerance) return {};
  return "relative error " + std::to_string(error);
}

}  // namespace tilefold::bench
