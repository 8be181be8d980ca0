// llama_logits KEY=VALUE...: runs fixed tokens through a model with llama.cpp's library, and writes
// the float32 logits of [sequences, tokens, vocabulary] to `out`. The host's whole log goes to
// stderr. After the word `then`, more settings change the first ones for another run. It is built
// for each version of llama.cpp that is tested.
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-cpu.h"
#include "llama-cpp.h"
#include "process.hpp"

namespace {

// clang-format off
std::map<std::string, std::string> settings = {
    {"model", ""},
    {"out", ""},
    {"lora", ""},
    {"save", ""},           // Where to write the model again, from its tensors in memory.
    {"prompt", "40"},       // Tokens in the first call.
    {"steps", "8"},         // Tokens after it, one to a call.
    {"outputs", "1"},       // Whether the prompt gives logits. If not, they are written as zeros.
    {"sequences", "1"},     // Each has other tokens.
    {"unified", "0"},       // Whether they share one cache.
    {"ring", "0"},          // Whether a sliding window's cache is no larger than it needs to be.
    {"stranger", "0"},      // The tokens of a sequence that comes first, and leaves after the prompt.
    {"restore", "0"},       // Whether the cache is then saved, used for other tokens, and restored.
    {"shift", "0"},         // Tokens that are then cut from the context, if the model allows it.
    {"ubatch", "512"},
    {"threads", "2"},
    {"batch_threads", ""},  // Those for a prompt, if they are others.
    {"pool", "0"},          // The threads in a pool that the context is given, with these three:
    {"cpu", "-1"},          // The one processor that they may run on.
    {"priority", "0"},
    {"poll", "0"},
    {"census", "0"},        // Milliseconds to wait for the threads to sleep, before listing them.
    {"mmap", "1"},
    {"repack", "1"},
    {"flash", "-1"},        // Flash attention: automatic, off or on.
    {"cache", "1"},         // Its ggml_type.
    {"value_cache", "-1"},  // That of the values, if it is another.
    {"draft", "0"},         // Wrong tokens that follow each step's own, and are then taken back.
    {"fork", "0"},          // Whether each later sequence becomes a copy of the first after the prompt.
    {"pooling", "0"},       // A llama_pooling_type. With one, `out` gets each sequence's embedding.
    {"watch", "0"},         // Whether a callback looks at every node.
    {"abort", "0"},         // Whether the abort callback says so.
    {"backend", ""},        // A library to load before the others.
    {"search", "1"},        // Whether to look for back ends, as in GGML_BACKEND_PATH.
    {"gpu_layers", "0"},    // With 0, no GPU is used at all.
    {"cpu_moe", "0"},       // Whether the experts stay on the CPU.
    {"expert_cache", "0"},  // Bytes of them that a GPU caches. The CPU computes half of the misses.
    {"repeats", "1"},       // Of loading, running and freeing.
};
// clang-format on

int number(const char* key) { return std::stoi(settings.at(key)); }

void require(bool condition, const char* failure) {
  if (!condition) throw std::runtime_error(failure);
}

void print_memory(const std::string& kind) {
  std::fprintf(stderr, "%s: %s\n", kind.c_str(), process::status("/proc/self", kind).c_str());
}

/// ggml asks whether to abort after each node that it computes.
int nodes_of_ggml = 0;

using Pool = std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool*)>;

/// As llama.cpp's programs make theirs from `--cpu-mask`, `--prio` and `--poll`.
Pool make_pool() {
  const auto find = [](const char* name) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), name);
  };
  if (number("pool") == 0) return {nullptr, nullptr};
  ggml_threadpool_params parameters = ggml_threadpool_params_default(number("pool"));
  if (number("cpu") >= 0) parameters.cpumask[number("cpu")] = true;
  parameters.prio = ggml_sched_priority(number("priority"));
  parameters.poll = number("poll");
  return {
      reinterpret_cast<decltype(&ggml_threadpool_new)>(find("ggml_threadpool_new"))(&parameters),
      reinterpret_cast<decltype(&ggml_threadpool_free)>(find("ggml_threadpool_free"))};
}

void set_mmap(auto& parameters, bool on) {
  if constexpr (requires { parameters.use_mmap; }) {
    parameters.use_mmap = on;
  } else {
    using Mode = decltype(parameters.load_mode);
    parameters.load_mode = on ? Mode::LLAMA_LOAD_MODE_MMAP : Mode::LLAMA_LOAD_MODE_NONE;
  }
}

void set_expert_cache(auto& parameters, int bytes) {
  if constexpr (requires { parameters.moe_cache_cpu_share; }) {
    parameters.moe_cache_size = bytes;
    parameters.moe_cache_cpu_share = 0.5F;
  } else {
    require(false, "this llama.cpp has no expert cache");
  }
}

void set_snapshots(auto& parameters, int count) {
  if constexpr (requires { parameters.n_rs_seq; }) parameters.n_rs_seq = count;
}

llama_model_ptr load() {
  static ggml_backend_dev_t no_devices = nullptr;
  static const llama_model_tensor_buft_override experts[] = {
      {"_exps\\.", ggml_backend_cpu_buffer_type()}, {}};
  llama_model_params parameters = llama_model_default_params();
  parameters.n_gpu_layers = number("gpu_layers");
  if (parameters.n_gpu_layers == 0) parameters.devices = &no_devices;
  if (number("cpu_moe") != 0) parameters.tensor_buft_overrides = experts;
  parameters.use_extra_bufts = number("repack") != 0;
  parameters.progress_callback = [](float, void*) { return true; };
  set_mmap(parameters, number("mmap") != 0);
  llama_model_ptr model(llama_model_load_from_file(settings["model"].c_str(), parameters));
  require(model != nullptr, "the model did not load");
  return model;
}

llama_context_ptr make_context(llama_model* model) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_seq_max = number("sequences") + (number("stranger") > 0 ? 1 : 0);
  parameters.swa_full = number("ring") == 0;
  parameters.n_ctx = (number("prompt") + number("steps") + number("draft")) * parameters.n_seq_max;
  parameters.n_ubatch = number("ubatch");
  parameters.kv_unified = number("unified") != 0;
  parameters.n_threads = parameters.n_threads_batch = number("threads");
  if (!settings["batch_threads"].empty()) parameters.n_threads_batch = number("batch_threads");
  parameters.flash_attn_type = llama_flash_attn_type(number("flash"));
  parameters.type_k = parameters.type_v = ggml_type(number("cache"));
  if (number("value_cache") >= 0) parameters.type_v = ggml_type(number("value_cache"));
  if (number("draft") > 0) set_snapshots(parameters, number("draft"));
  parameters.pooling_type = static_cast<enum llama_pooling_type>(number("pooling"));
  parameters.embeddings = number("pooling") != 0;
  if (number("watch") != 0) parameters.cb_eval = [](ggml_tensor*, bool, void*) { return true; };
  parameters.abort_callback = [](void*) { return ++nodes_of_ggml, false; };
  if (number("abort") != 0) parameters.abort_callback = [](void*) { return true; };
  if (number("expert_cache") > 0) set_expert_cache(parameters, number("expert_cache"));
  llama_context_ptr context(llama_init_from_model(model, parameters));
  require(context != nullptr, "there is no context");
  return context;
}

class Batch {
 public:
  explicit Batch(int capacity) : batch_(llama_batch_init(capacity, 0, 1)) {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { llama_batch_free(batch_); }

  void add(llama_seq_id sequence, llama_pos position, llama_token token, bool output) {
    const int index = batch_.n_tokens++;
    batch_.token[index] = token;
    batch_.pos[index] = position;
    batch_.n_seq_id[index] = 1;
    batch_.seq_id[index][0] = sequence;
    batch_.logits[index] = output ? 1 : 0;
  }

  void encode(llama_context* context) {
    require(llama_encode(context, batch_) == 0, "encoding failed");
  }

  void decode(llama_context* context) {
    const int status = llama_decode(context, batch_);
    require(status == 0, status == 2 ? "decoding was aborted" : "decoding failed");
  }

 private:
  llama_batch batch_;
};

void add_other_tokens(llama_context* context, llama_seq_id sequence, int count) {
  Batch batch(count);
  for (llama_pos position = 0; position < count; ++position)
    batch.add(sequence, position, 5, false);
  batch.decode(context);
}

/// Returns how far the later tokens have moved.
int shift_context(llama_context* context) {
  llama_memory_t memory = llama_get_memory(context);
  const int count = number("shift");
  if (count == 0 || !llama_memory_can_shift(memory) ||
      !llama_memory_seq_rm(memory, 0, 2, 2 + count))
    return 0;
  llama_memory_seq_add(memory, 0, 2 + count, -1, -count);
  return count;
}

/// What a busy server does to its cache between a request's prompt and its answer.
void disturb_cache(llama_context* context) {
  llama_memory_t memory = llama_get_memory(context);
  if (number("stranger") > 0) llama_memory_seq_rm(memory, number("sequences"), -1, -1);
  for (int sequence = 1; number("fork") != 0 && sequence < number("sequences"); ++sequence) {
    llama_memory_seq_rm(memory, sequence, -1, -1);
    llama_memory_seq_cp(memory, 0, sequence, -1, -1);
  }
  if (number("restore") == 0) return;
  std::vector<std::uint8_t> state(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, state.data(), state.size(), 0);
  llama_memory_seq_rm(memory, 0, -1, -1);
  add_other_tokens(context, 0, number("prompt") / 2);
  llama_memory_seq_rm(memory, 0, -1, -1);
  require(llama_state_seq_set_data(context, state.data(), state.size(), 0) > 0,
          "nothing was restored");
}

/// Appends the results of `count` tokens of each sequence. Their positions lie `moved` further
/// back.
void decode(llama_context* context, int first, int count, int moved,
            std::vector<std::vector<float>>& results) {
  const llama_model* model = llama_get_model(context);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  const int sequences = number("sequences");
  const int length = count + (first == 0 ? 0 : number("draft"));
  const bool outputs = first > 0 || number("outputs") != 0;
  Batch batch(length * sequences);
  // The last sequence comes first, so that the first one's place in the batch depends on the
  // others.
  for (int sequence = sequences; sequence-- > 0;) {
    for (int i = first; i < first + length; ++i) {
      const int token = i < first + count ? (i * 37 + sequence * 101) % vocabulary : 7;
      batch.add(sequence, i - moved, token, outputs);
    }
  }
  if (first == 0 && llama_model_has_encoder(model)) batch.encode(context);
  nodes_of_ggml = 0;
  process::allocations = 0;
  batch.decode(context);
  std::fprintf(stderr, "decoded: %d nodes, %ld allocations\n", nodes_of_ggml,
               process::allocations.load());

  const bool pools = number("pooling") != 0;
  const std::vector<float> zeros(pools ? llama_model_n_embd(model) : vocabulary);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int i = 0; i < count; ++i) {
      const float* row =
          !outputs ? zeros.data()
          : pools  ? llama_get_embeddings_seq(context, sequence)
                   : llama_get_logits_ith(context, (sequences - 1 - sequence) * length + i);
      require(row != nullptr, "there are no logits");
      results[sequence].insert(results[sequence].end(), row, row + zeros.size());
    }
    require(length == count ||
                llama_memory_seq_rm(llama_get_memory(context), sequence, first + count - moved, -1),
            "the draft was not taken back");
  }
}

void run() {
  const llama_model_ptr model = load();
  if (!settings["save"].empty()) llama_model_save_to_file(model.get(), settings["save"].c_str());
  const Pool pool = make_pool();
  const llama_context_ptr context = make_context(model.get());
  if (pool) llama_attach_threadpool(context.get(), pool.get(), nullptr);
  if (!settings["lora"].empty()) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model.get(), settings["lora"].c_str());
    float scale = 1;
    require(adapter != nullptr && llama_set_adapters_lora(context.get(), &adapter, 1, &scale) == 0,
            "the adapter did not load");
  }

  const int tokens = number("prompt") + number("steps");
  std::vector<std::vector<float>> logits(number("sequences"));
  if (number("stranger") > 0)
    add_other_tokens(context.get(), number("sequences"), number("stranger"));
  for (int first = 0, count = number("prompt"), moved = 0; first < tokens;
       first += count, count = 1) {
    if (first == number("prompt")) {
      disturb_cache(context.get());
      moved = shift_context(context.get());
    }
    decode(context.get(), first, count, moved, logits);
  }
  print_memory("RssAnon");
  if (number("census") > 0) process::list_threads(std::chrono::milliseconds(number("census")));
  std::ofstream out(settings["out"], std::ios::binary);
  for (const std::vector<float>& rows : logits)
    out.write(reinterpret_cast<const char*>(rows.data()),
              std::streamsize(rows.size() * sizeof(float)));
}

}  // namespace

int main(int count, char** arguments) try {
  std::vector<std::map<std::string, std::string>> runs = {settings};
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const std::size_t split = argument.find('=');
    if (argument == "then") {
      runs.push_back(runs[0]);
    } else {
      runs.back().at(argument.substr(0, split)) = argument.substr(split + 1);
    }
  }
  if (!runs[0]["backend"].empty()) ggml_backend_load(runs[0]["backend"].c_str());
  if (runs[0]["search"] != "0") ggml_backend_load_all();
  llama_backend_init();
  for (const auto& each : runs) {
    settings = each;
    for (int repeat = 0; repeat < number("repeats"); ++repeat) {
      run();
      print_memory("VmSize");
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama_logits: %s\n", error.what());
  return 1;
}
