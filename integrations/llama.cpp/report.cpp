#include "report.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "host.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

std::atomic<bool> reporting = false;

/// The ops whose code in ggml gives a token other bits alone than in a batch.
bool depends_on_batch(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_MUL_MAT:
      return ggml_get_op_params_i32(&node, 1) == GGML_HINT_NONE;
    case GGML_OP_MUL_MAT_ID:
    case GGML_OP_FLASH_ATTN_EXT:
      return true;
    default:
      return false;
  }
}

/// Whether it is a weight that the scheduler copies to a GPU for this batch alone.
bool is_uploaded(const ggml_tensor& w) {
  // Float32 is rather one of the graph's inputs.
  return w.op == GGML_OP_NONE && w.type != GGML_TYPE_F32 && !is_readable(w) &&
         ggml_backend_buffer_get_usage(w.buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

/// Who multiplies by the node's weights, and why, or nothing if we do.
std::string keeper_of(const ggml_tensor& node, bool is_ours) {
  const ggml_tensor& w = owner_of(*node.src[0]);
  if (!is_readable(node))
    return std::string("are on ") + ggml_backend_buffer_name(owner_of(node).buffer);
  if (is_ours) return "";
  if (!is_readable(w)) {
    return std::string("stay with ggml, which repacked them as ") +
           ggml_backend_buffer_name(w.buffer);
  }
  if (!format_of(w.type))
    return std::string("stay with ggml, for their type ") + ggml_type_name(w.type);
  return "stay with ggml, for their shape or their input's type";
}

/// Only none is 0%, and only all is 100%.
std::string share_text(std::size_t part, std::size_t whole) {
  const long rounded = std::lround(100.0 * double(part) / double(whole));
  return std::to_string(std::clamp(rounded, part > 0 ? 1L : 0L, part < whole ? 99L : 100L)) + "%";
}

class Survey {
 public:
  void add(const ggml_tensor& node, bool is_ours) {
    if (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID) {
      const ggml_tensor& w = owner_of(*node.src[0]);
      offloaded_ |= is_uploaded(w);
      if (is_of_model(w) && weights_.insert(&w).second) {
        bytes_[keeper_of(node, is_ours)] += ggml_nbytes(&w);
        total_ += ggml_nbytes(&w);
      }
    }
    if (!depends_on_batch(node)) return;
    if (!is_readable(node)) {
      others_["a GPU"];
    } else if (!is_ours) {
      others_[std::string("ggml's ") + ggml_op_name(node.op.number)].insert(ggml_get_name(&node));
    }
  }

  /// A prompt that goes to a GPU says nothing of decoding.
  bool is_telling() const { return total_ > 0 && !offloaded_; }

  std::string text() {
    std::string line = "multiplies " + share_text(bytes_[""], total_) + " of the weights, with " +
                       std::string(to_string(isa()));
    for (const auto& [keeper, bytes] : bytes_) {
      if (!keeper.empty()) line += "; " + share_text(bytes, total_) + " " + keeper;
    }
    if (others_.empty()) return line + "; the same bits in any batch";
    const char* separator = "; the bits may vary with the batch, because of ";
    for (const auto& [other, nodes] : others_) {
      line += std::exchange(separator, " and ") + other;
      if (!nodes.empty()) line += " in the node '" + *nodes.begin() + "'";
      if (nodes.size() > 1) line += " and " + std::to_string(nodes.size() - 1) + " more";
    }
    return line;
  }

 private:
  std::set<const ggml_tensor*> weights_;
  std::map<std::string, std::size_t> bytes_;
  std::size_t total_ = 0;
  /// What else has bits that depend on the batch, and the names of its nodes.
  std::map<std::string, std::set<std::string>> others_;
  bool offloaded_ = false;
};

}  // namespace

void set_reporting(bool on) { reporting = on; }

bool report(const ggml_cgraph& part, const std::vector<Piece>& pieces) {
  if (!reporting) return true;
  std::map<const ggml_tensor*, bool> planned;
  for (const Piece& piece : pieces) {
    for (int i = piece.begin; i < piece.end; ++i) {
      if (computes(*part.nodes[i])) planned[part.nodes[i]] = piece.op != nullptr;
    }
  }
  Survey survey;
  const ggml_hash_set& tensors = part.visited_hash_set;
  for (std::size_t slot = 0; slot < tensors.size; ++slot) {
    if (!tensors.holds(slot)) continue;
    const ggml_tensor& node = *tensors.keys[slot];
    const auto found = planned.find(&node);
    survey.add(node, found != planned.end() ? found->second : has_op(node));
  }
  if (!survey.is_telling()) return false;

  // llama-bench makes a context for each test, and a draft model's alternate with its target's.
  static std::mutex mutex;
  static std::set<std::string> told;
  const std::scoped_lock lock(mutex);
  if (const auto [line, is_new] = told.insert(survey.text()); is_new) tell(line->c_str());
  return true;
}

}  // namespace tilefold::ggml
