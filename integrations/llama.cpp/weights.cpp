#include "weights.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string_view>

#include "graph.hpp"
#include "memory.hpp"

namespace tilefold::ggml {
namespace {

constexpr WeightType types[] = {
    {GGML_TYPE_Q4_0, "q4_0", Format::q4_0},         {GGML_TYPE_Q4_1, "q4_1", Format::q4_1},
    {GGML_TYPE_Q5_0, "q5_0", Format::q5_0},         {GGML_TYPE_Q5_1, "q5_1", Format::q5_1},
    {GGML_TYPE_Q8_0, "q8_0", Format::q8_0},         {GGML_TYPE_Q4_K, "q4_K", Format::q4_k},
    {GGML_TYPE_Q5_K, "q5_K", Format::q5_k},         {GGML_TYPE_Q6_K, "q6_K", Format::q6_k},
    {GGML_TYPE_IQ4_NL, "iq4_nl", Format::iq4_nl},   {GGML_TYPE_IQ4_XS, "iq4_xs", Format::iq4_xs},
    {GGML_TYPE_MXFP4, "mxfp4", Format::ggml_mxfp4}, {GGML_TYPE_NVFP4, "nvfp4", Format::ggml_nvfp4},
};

const WeightType* find_type(const ggml_tensor& tensor) {
  const auto* found = std::ranges::find(types, tensor.type, &WeightType::type);
  return found == std::end(types) ? nullptr : found;
}

PackedWeights pack_tensor(const ggml_tensor& tensor, const void* blocks) {
  const bool gated = std::string_view(tensor.name).find("ffn_gate_up") != std::string_view::npos;
  return pack(View(find_type(tensor)->format,
                   {tensor.ne[2] * tensor.ne[3], tensor.ne[1], tensor.ne[0]}, blocks),
              {gated && tensor.ne[1] % 2 == 0 ? Gated::halves : Gated::none});
}

struct Record {
  std::shared_ptr<Weight> weight;
  FileBytes original;
  /// How much has arrived of a tensor that comes in pieces.
  std::size_t received = 0;
};

/// What has been loaded since the last report.
struct Tally {
  std::mutex mutex;
  std::map<std::string, int> types;
  std::map<std::string, int> roles;
  std::size_t bytes = 0;
  int unpacked = 0;
  std::string reason;
} tally;

std::atomic<std::int64_t> packed_count;

/// "ffn_up" for "blk.3.ffn_up.weight".
std::string role_of(std::string_view name) {
  if (name.ends_with(".weight")) name.remove_suffix(7);
  return std::string(name.substr(name.rfind('.') + 1));
}

/// Its address range has a place for every tensor, so that a model too large fails at once. The
/// place of a packed tensor is given back, and guarded against reading.
class Buffer {
 public:
  explicit Buffer(Mapping memory) : memory_(std::move(memory)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    for (const auto& [tensor, record] : records_) packed_count -= record.weight ? 1 : 0;
  }

  static Buffer& of(ggml_backend_buffer_t buffer) { return *static_cast<Buffer*>(buffer->context); }

  std::byte* base() const { return memory_.get(); }

  void write(ggml_tensor& tensor, const void* data, std::size_t offset, std::size_t size) {
    const std::size_t total = ggml_nbytes(&tensor);
    const bool packs = tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
                       tensor.view_src == nullptr && can_pack(tensor);
    if (is_opaque(tensor)) {
      if (!packs || size != total) stop(tensor, "it cannot be changed in part");
      unpack(tensor);
    }
    if (packs && size == total && try_to_pack(tensor, data)) return;
    std::memcpy(static_cast<std::byte*>(tensor.data) + offset, data, size);
    if (!packs || size == total) return;
    guarded(false, [&] {
      Record& record = record_of(tensor);
      record.received += size;
      return record.received == total && try_to_pack(tensor, tensor.data);
    });
  }

  void read(const ggml_tensor& tensor, void* data, std::size_t offset, std::size_t size) {
    const auto* bytes = static_cast<const std::byte*>(tensor.data);
    if (is_opaque(tensor)) {
      bytes = static_cast<const Record*>(owner_of(tensor).extra)->original.data();
      if (bytes == nullptr) stop(tensor, "it can be read back only if the model is loaded by mmap");
      bytes += tensor.view_offs;
    }
    std::memcpy(data, bytes + offset, size);
  }

  void clear(std::uint8_t value) {
    for (auto& [tensor, record] : records_) {
      if (record.weight) unpack(*const_cast<ggml_tensor*>(tensor));
    }
    std::memset(base(), value, memory_.get_deleter().size);
  }

 private:
  [[noreturn]] static void stop(const ggml_tensor& tensor, const char* reason) {
    GGML_ABORT("tilefold: %s is packed, so %s", tensor.name, reason);
  }

  Record& record_of(const ggml_tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    return records_[&tensor];
  }

  /// If this fails, the tensor stays as it is, and ggml multiplies it.
  bool try_to_pack(ggml_tensor& tensor, const void* blocks) {
    try {
      Record& record = record_of(tensor);
      record.weight = std::make_shared<Weight>(Weight{pack_tensor(tensor, blocks)});
      record.original = FileBytes(blocks, ggml_nbytes(&tensor));
      tensor.extra = &record;
      ++packed_count;
      renew(tensor.data, ggml_nbytes(&tensor), false);
      const std::scoped_lock lock(tally.mutex);
      ++tally.types[find_type(tensor)->name];
      ++tally.roles[role_of(tensor.name)];
      tally.bytes += record.weight->packed.size_bytes();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(tally.mutex);
      ++tally.unpacked;
      tally.reason = error.what();
    }
    return tensor.extra != nullptr;
  }

  /// Makes the tensor ordinary memory again, without its values.
  void unpack(ggml_tensor& tensor) {
    if (!renew(tensor.data, ggml_nbytes(&tensor), true))
      stop(tensor, "replacing it needs more memory");
    record_of(tensor) = {};
    tensor.extra = nullptr;
    --packed_count;
  }

  Mapping memory_;
  std::mutex mutex_;
  std::map<const ggml_tensor*, Record> records_;
};

ggml_backend_buffer_t make_buffer(ggml_backend_buffer_type_t type, std::size_t size) {
  Mapping memory = reserve(size);
  if (!memory) {
    throw std::runtime_error("there is no memory for " + std::to_string(size >> 20) +
                             " MiB of weights");
  }
  ggml_backend_buffer_i calls{};
  calls.free_buffer = [](ggml_backend_buffer_t self) noexcept { delete &Buffer::of(self); };
  calls.get_base = [](ggml_backend_buffer_t self) noexcept -> void* {
    return Buffer::of(self).base();
  };
  calls.set_tensor = [](ggml_backend_buffer_t self, ggml_tensor* tensor, const void* data,
                        std::size_t offset, std::size_t bytes) noexcept {
    Buffer::of(self).write(*tensor, data, offset, bytes);
  };
  calls.get_tensor = [](ggml_backend_buffer_t self, const ggml_tensor* tensor, void* data,
                        std::size_t offset, std::size_t bytes) noexcept {
    Buffer::of(self).read(*tensor, data, offset, bytes);
  };
  calls.clear = [](ggml_backend_buffer_t self, std::uint8_t value) noexcept {
    Buffer::of(self).clear(value);
  };
  return ggml_backend_buffer_init(type, calls, new Buffer(std::move(memory)), size);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t size) noexcept {
  return guarded<ggml_backend_buffer_t>(nullptr, [&] { return make_buffer(type, size); });
}

std::string listed(const std::map<std::string, int>& counts) {
  std::string text;
  for (const auto& [name, count] : counts)
    text += (text.empty() ? "" : ", ") + std::to_string(count) + " " + name;
  return text;
}

}  // namespace

std::span<const WeightType> weight_types() { return types; }

ggml_backend_buffer_type_t weights_buffer_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type type = [device] {
    ggml_backend_buffer_type result{};
    result.iface.get_name = [](ggml_backend_buffer_type_t) { return "Tilefold"; };
    result.iface.alloc_buffer = allocate;
    result.iface.get_alignment = [](ggml_backend_buffer_type_t) -> std::size_t { return 64; };
    result.device = device;
    return result;
  }();
  return &type;
}

bool can_pack(const ggml_tensor& tensor) {
  return find_type(tensor) != nullptr && ggml_is_contiguous(&tensor) && !ggml_is_empty(&tensor) &&
         tensor.ne[0] <= max_k && tensor.ne[2] * tensor.ne[3] <= max_groups;
}

bool in_our_buffer(const ggml_tensor& tensor) {
  const ggml_backend_buffer* buffer = owner_of(tensor).buffer;
  return buffer != nullptr && buffer->buft->iface.alloc_buffer == allocate;
}

bool is_opaque(const ggml_tensor& tensor) {
  return in_our_buffer(tensor) && owner_of(tensor).extra != nullptr;
}

bool is_weight(const ggml_tensor& tensor) {
  if (is_opaque(tensor)) return tensor.view_src == nullptr;
  return under_test() && can_pack(tensor) && owner_of(tensor).op == GGML_OP_NONE;
}

std::shared_ptr<Weight> weight_of(const ggml_tensor& tensor) {
  if (is_opaque(tensor)) return static_cast<const Record*>(tensor.extra)->weight;
  return std::make_shared<Weight>(Weight{pack_tensor(tensor, tensor.data)});
}

bool any_weights() { return packed_count > 0; }

void report_weights() {
  const std::scoped_lock lock(tally.mutex);
  if (!tally.types.empty()) {
    // As a warning, because llama-server hides anything less.
    log(GGML_LOG_LEVEL_WARN, "took " + listed(tally.roles) + " (" + listed(tally.types) + "), " +
                                 std::to_string(tally.bytes >> 20) + " MiB for " +
                                 std::string(to_string(isa())));
  }
  if (tally.unpacked > 0) {
    log(GGML_LOG_LEVEL_WARN,
        std::to_string(tally.unpacked) +
            " tensors could not be packed, and stay with ggml: " + tally.reason);
  }
  tally.types.clear();
  tally.roles.clear();
  tally.bytes = 0;
  tally.unpacked = 0;
}

}  // namespace tilefold::ggml
