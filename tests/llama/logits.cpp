// llama_logits KEY=VALUE...: runs fixed tokens through a model with llama.cpp's library, and writes
// the float32 logits of [sequences, tokens, vocabulary] to `out`. The host's whole log goes to
// stderr.
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-backend-impl.h"
#include "llama-cpp.h"

namespace {

std::map<std::string, std::string> settings = {
    {"model", ""},         {"out", ""},      {"lora", ""},
    {"save", ""},        // Where to write the model again, from its tensors in memory.
    {"prompt", "40"},    // Tokens in the first call.
    {"steps", "8"},      // Tokens after it, one to a call.
    {"sequences", "1"},  // Each has other tokens.
    {"unified", "0"},    // Whether they share one cache.
    {"ring", "0"},       // Whether a sliding window's cache is no larger than it needs to be.
    {"stranger", "0"},   // The tokens of a sequence that comes first, and leaves after the prompt.
    {"restore", "0"},    // Whether the cache is then saved, used for other tokens, and restored.
    {"ubatch", "512"},     {"threads", "2"}, {"mmap", "1"},
    {"flash", "-1"},        // Flash attention: automatic, off or on.
    {"cache", "1"},         // Its ggml_type.
    {"value_cache", "-1"},  // That of the values, if it is another.
    {"draft", "0"},         // Wrong tokens that follow each step's own, and are then taken back.
    {"fork", "0"},     // Whether each later sequence becomes a copy of the first after the prompt.
    {"pooling", "0"},  // A llama_pooling_type. With one, `out` gets each sequence's embedding.
    {"watch", "0"},    // Whether a callback looks at every node.
    {"abort", "0"},    // Whether the abort callback says so.
    {"gpu", "0"},      // Whether to register a GPU that can do nothing.
    {"spare_mib", "0"},    // The address space that loading may take, if it is limited.
    {"reserve_mib", "0"},  // A buffer for weights to allocate first, which is never touched.
    {"repeats", "1"},      // Of loading, running and freeing.
};

int number(const char* key) { return std::stoi(settings.at(key)); }

void require(bool condition, const char* failure) {
  if (!condition) throw std::runtime_error(failure);
}

long address_space() {
  long pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

void register_gpu() {
  static ggml_backend_device device{};
  device.iface.get_name = device.iface.get_description = [](ggml_backend_dev_t) { return "GPU"; };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  ggml_backend_device_register(&device);
}

llama_model_ptr load() {
  ggml_backend_dev_t no_devices = nullptr;
  llama_model_params parameters = llama_model_default_params();
  parameters.devices = &no_devices;
  // ggml's AMX kernels for repacked weights crash on some processors.
  parameters.use_extra_bufts = false;
  parameters.load_mode = number("mmap") != 0 ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
  rlimit original{};
  getrlimit(RLIMIT_AS, &original);
  rlimit limit = original;
  if (number("spare_mib") > 0) limit.rlim_cur = address_space() + (long{number("spare_mib")} << 20);
  setrlimit(RLIMIT_AS, &limit);
  llama_model_ptr model(llama_model_load_from_file(settings["model"].c_str(), parameters));
  setrlimit(RLIMIT_AS, &original);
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
  parameters.flash_attn_type = llama_flash_attn_type(number("flash"));
  parameters.type_k = parameters.type_v = ggml_type(number("cache"));
  if (number("value_cache") >= 0) parameters.type_v = ggml_type(number("value_cache"));
  parameters.n_rs_seq = number("draft");
  parameters.pooling_type = static_cast<enum llama_pooling_type>(number("pooling"));
  parameters.embeddings = number("pooling") != 0;
  if (number("watch") != 0) parameters.cb_eval = [](ggml_tensor*, bool, void*) { return true; };
  if (number("abort") != 0) parameters.abort_callback = [](void*) { return true; };
  llama_context_ptr context(llama_init_from_model(model, parameters));
  require(context != nullptr, "there is no context");
  return context;
}

/// Some models have a position on each of several axes.
std::array<llama_pos, 4> positions_of(llama_pos position) {
  return {position, position, position, 0};
}

void add_other_tokens(llama_context* context, llama_seq_id sequence, int count) {
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  for (llama_pos position = 0; position < count; ++position) {
    const int index = llama_batch_ext_add_token(batch.get(), sequence, 5);
    require(llama_batch_ext_set_pos(batch.get(), index, positions_of(position).data()),
            "the batch is too large");
  }
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "decoding failed");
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

/// Appends the results of `count` tokens of each sequence.
void decode(llama_context* context, int first, int count, int drafted,
            std::vector<std::vector<float>>& results) {
  const llama_model* model = llama_get_model(context);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  // The last sequence comes first, so that the first one's place in the batch depends on the
  // others.
  std::vector<int> starts(results.size());
  for (int sequence = number("sequences"); sequence-- > 0;) {
    for (llama_pos position = first; position < first + count + drafted; ++position) {
      const int token =
          position < first + count ? (position * 37 + sequence * 101) % vocabulary : 7;
      const int index = llama_batch_ext_add_token(batch.get(), sequence, token);
      require(llama_batch_ext_set_pos(batch.get(), index, positions_of(position).data()) &&
                  llama_batch_ext_set_output_logits(batch.get(), index, true),
              "the batch is too large");
      if (position == first) starts[sequence] = index;
    }
  }
  const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
  require(status == 0, status == 2 ? "decoding was aborted" : "decoding failed");
  const bool pools = number("pooling") != 0;
  for (int sequence = 0; sequence < number("sequences"); ++sequence) {
    for (int i = 0; i < count; ++i) {
      const float* row = pools ? llama_get_embeddings_seq(context, sequence)
                               : llama_get_logits_ith(context, starts[sequence] + i);
      results[sequence].insert(results[sequence].end(), row,
                               row + (pools ? llama_model_n_embd(model) : vocabulary));
    }
    require(
        drafted == 0 || llama_memory_seq_rm(llama_get_memory(context), sequence, first + count, -1),
        "the draft was not taken back");
  }
}

void run() {
  const llama_model_ptr model = load();
  if (!settings["save"].empty()) llama_model_save_to_file(model.get(), settings["save"].c_str());
  const llama_context_ptr context = make_context(model.get());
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
  for (int first = 0, count = number("prompt"); first < tokens; first += count, count = 1) {
    if (first == number("prompt")) disturb_cache(context.get());
    decode(context.get(), first, count, first == 0 ? 0 : number("draft"), logits);
  }
  std::ofstream out(settings["out"], std::ios::binary);
  for (const std::vector<float>& rows : logits)
    out.write(reinterpret_cast<const char*>(rows.data()),
              std::streamsize(rows.size() * sizeof(float)));
}

}  // namespace

int main(int count, char** arguments) try {
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const std::size_t split = argument.find('=');
    settings.at(argument.substr(0, split)) = argument.substr(split + 1);
  }
  if (number("gpu") != 0) register_gpu();
  ggml_backend_load_all();
  llama_backend_init();
  if (number("reserve_mib") > 0) {
    ggml_backend_buffer_type_t type =
        ggml_backend_dev_buffer_type(ggml_backend_dev_by_name("Tilefold"));
    require(
        ggml_backend_buft_alloc_buffer(type, std::size_t(number("reserve_mib")) << 20) != nullptr,
        "there is no buffer");
  }
  for (int repeat = 0; repeat < number("repeats"); ++repeat) {
    run();
    std::fprintf(stderr, "address space: %ld KiB\n", address_space() >> 10);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama_logits: %s\n", error.what());
  return 1;
}
