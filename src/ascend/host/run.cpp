// Each core's scalar unit is the retargeted kernel itself, on a stack of its own. It issues
// instructions through the hook, and gives way where the hardware would hold it.
#include "ascend/host/run.hpp"

#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "ascend/host/pipes.hpp"
#include "ascend/host/vector_function.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr std::size_t stack_bytes = 1 << 20;

/// Reports and timelines outlive the kernel whose names they show.
const char* lasting(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> texts;
  const std::scoped_lock lock(mutex);
  return texts.insert(text).first->c_str();
}

Pipe pipe_coded(Word code) {
  constexpr std::array pipes = {Pipe::scalar, Pipe::vector, Pipe::mmad,
                                Pipe::mte1,   Pipe::mte2,   Pipe::mte3};
  if (code < pipes.size()) return pipes.at(code);
  if (code >= pipe_codes.size() || pipe_codes.at(code) != "FIX") fail("there is no such pipe");
  return Pipe::fixpipe;
}

struct ScalarUnit {
  ucontext_t context = {};
  std::unique_ptr<std::array<char, stack_bytes>> stack;
  bool ended = false;
  Registers registers;
  VectorFunction function;
  Line line = {lowered_name, 1};
  Word block = 0;
  /// A wait belongs to a barrier if the core has just set that flag for its own kind.
  std::map<int, Reach> barriers;
};

class Launch {
 public:
  Launch(const HostKernel& kernel, std::span<const Argument> arguments, const RunOptions& options,
         HostRun& result)
      : kernel_(kernel),
        options_(options),
        arguments_(arguments),
        result_(result),
        recording_(result.program.internals()),
        memories_(recording_, arguments, result.contents, options.seed, options.multiplies),
        pipes_(recording_, memories_, options.seed),
        units_(recording_.cores()),
        is_mixed_(kernel.entry(CoreKind::cube) != nullptr),
        scalar_work_(name_work("scalar access")) {
    const int blocks = kernel.manifest().blocks();
    recording_.launched = {
        std::min(blocks, recording_.launched[0]),
        std::min(blocks * (is_mixed_ ? vectors_per_cube : 1), recording_.launched[1])};
  }

  bool run() {
    current = this;
    kernel_.set_hook([](const char* name, const Word* x) { return current->hook(name, x); });
    const bool ended = pipes_.run([this](int core) { return resume(core); });
    pipes_.finish();
    return ended;
  }

 private:
  using Handler = std::function<Word(const Word*)>;

  static inline thread_local Launch* current = nullptr;

  ScalarUnit& unit() { return units_[core_]; }
  CoreKind kind() const { return recording_.kind(core_); }
  /// The cores of this kind that share a block.
  int subblocks() const { return is_mixed_ && kind() == CoreKind::vector ? vectors_per_cube : 1; }

  void run_blocks() {
    const HostKernel::Entry entry = kernel_.entry(kind());
    const int step = recording_.launched.at(static_cast<std::size_t>(kind())) / subblocks();
    for (unit().block = recording_.index(core_) / subblocks();
         entry != nullptr && unit().block < Word(kernel_.manifest().blocks());
         unit().block += step) {
      entry();
    }
    unit().ended = true;
  }

  bool resume(int core) {
    core_ = core;
    ScalarUnit& it = unit();
    if (!it.stack) {
      it.stack = std::make_unique_for_overwrite<std::array<char, stack_bytes>>();
      getcontext(&it.context);
      it.context.uc_stack = {.ss_sp = it.stack->data(), .ss_flags = 0, .ss_size = stack_bytes};
      it.context.uc_link = &scheduler_;
      makecontext(
          &it.context, [] { current->run_blocks(); }, 0);
    }
    swapcontext(&scheduler_, &it.context);
    if (!error_.empty()) fail(place_of(recording_, core, it.line), ": ", error_);
    return !it.ended;
  }

  /// Until the scalar pipe is empty and has its turn again.
  void give_way() { swapcontext(&unit().context, &scheduler_); }

  /// An exception cannot pass through the kernel's frames, so a core that fails is left standing.
  Word hook(const char* name, const Word* x) {
    try {
      Handler& handler = handlers_[name];
      if (!handler) handler = handler_for(name);
      return handler(x);
    } catch (const std::exception& error) {
      error_ = concatenate(name, ": ", error.what());
    }
    give_way();
    return 0;
  }

  int name_work(const std::string& name) {
    recording_.vector_work.push_back({lasting(name), {}});
    return static_cast<int>(recording_.vector_work.size()) - 1;
  }

  Word synchronize(Op op, Pipe pipe, Word id = 0, Pipe peer = {}, Reach reach = {}) {
    Instruction instruction{op, pipe, core_, unit().line, static_cast<int>(id), peer};
    instruction.reach = reach;
    if (options_.omit && options_.omit(instruction, kind())) return 0;
    pipes_.issue(instruction);
    if (pipe == Pipe::scalar) give_way();
    return 0;
  }

  /// Returns the place on the host.
  Word scalar_access(Word space, Word address, Index bytes, bool writes) {
    if (space != global_space && space != ub_space)
      fail("the scalar unit cannot reach that memory");
    const Memory memory = space == global_space ? Memory::global : Memory::ub;
    // Nothing can race with a read of an input.
    const bool matters = writes || memory == Memory::ub || !memories_.is_input(address);
    if (matters) give_way();
    memories_.begin(core_);
    const std::byte* place =
        writes ? memories_.write(memory, address, bytes) : memories_.read(memory, address, bytes);
    if (matters) {
      Instruction access{Op::compute, Pipe::scalar, core_, unit().line, scalar_work_};
      memories_.end(access);
      pipes_.note(access);
    }
    return reinterpret_cast<Word>(place);
  }

  /// What the scalar unit does itself. Lower case is for the IR's operations.
  Handler scalar_handler(const std::string& name) {
    using X = const Word*;
    const auto is = [&](auto... names) { return ((name == names) || ...); };
    const auto setter = [this](Word Registers::*target) {
      return [this, target](X x) { return unit().registers.*target = x[0]; };
    };
    const auto getter = [this](Word Registers::*source) {
      return [this, source](X) { return unit().registers.*source; };
    };
    if (is("line")) return [this](X x) { return Word(unit().line.number = int(x[0])); };
    if (is("argument")) return [this](X x) { return arguments_[x[0]].scalar.value_or(0); };
    if (is("scalar"))
      return [this](X x) { return scalar_access(x[0], x[1], Index(x[2]), x[3] != 0); };
    if (is("set_flag", "SET.FLAG.IMM", "SET.FLAG.REG")) {
      return [this](X x) { return synchronize(Op::set, pipe_coded(x[0]), x[2], pipe_coded(x[1])); };
    }
    if (is("wait_flag", "WAIT.FLAG.IMM", "WAIT.FLAG.REG")) {
      return
          [this](X x) { return synchronize(Op::wait, pipe_coded(x[1]), x[2], pipe_coded(x[0])); };
    }
    if (is("pipe_barrier", "BARRIER")) {
      return [this](X x) {
        return pipe_codes.at(x[0]) == "ALL" ? synchronize(Op::drain, Pipe::scalar)
                                            : synchronize(Op::pipe_barrier, pipe_coded(x[0]));
      };
    }
    if (is("sync_block_set")) {
      return [this](X x) {
        const Reach reach = unit().barriers[int(x[1])] = static_cast<Reach>(x[2]);
        return synchronize(Op::cross_core_set, pipe_coded(x[0]), x[1], {}, reach);
      };
    }
    if (is("sync_block_wait")) {
      return [this](X x) {
        const Reach reach = std::exchange(unit().barriers[int(x[1])], Reach::cluster);
        return synchronize(Op::cross_core_wait, pipe_coded(x[0]), x[1], {}, reach);
      };
    }
    if (is("get_block_idx", "GET.BLOCK.IDX")) return [this](X) { return unit().block; };
    if (is("get_block_num", "GET.BLOCK.NUM"))
      return [this](X) { return Word(kernel_.manifest().blocks()); };
    if (is("get_sub_block_num", "GET.SUBBLOCKDIM")) return [this](X) { return Word(subblocks()); };
    if (is("get_sub_block_idx", "GET.SUBBLOCKID")) {
      return [this](X) { return Word(recording_.index(core_) % subblocks()); };
    }
    if (is("set_mask_norm")) {
      return [this](X) { return unit().registers.control &= ~(Word{1} << count_mode_bit); };
    }
    // The scalar unit has no cache here, so it has nothing to write back.
    if (is("dcci", "DCCI")) return [](X) { return Word{0}; };
    if (is("TRAP")) return [](X) -> Word { fail("the device library refuses its arguments"); };
    if (is("SBITSET0")) return [](X x) { return x[0] & ~(Word{1} << x[1] % 64); };
    if (is("SBITSET1")) return [](X x) { return x[0] | Word{1} << x[1] % 64; };
    if (is("GET.CTRL")) return getter(&Registers::control);
    if (is("GET.ACC.VAL")) return getter(&Registers::accumulator);
    if (is("GET.MAX.MIN.CNT")) return getter(&Registers::extreme);
    if (is("GET.RSVD.CNT")) return getter(&Registers::gathered);
    if (is("SET.CTRL")) return setter(&Registers::control);
    if (is("SET.MOV.PAD.VAL")) return setter(&Registers::pad_value);
    if (is("SET.ND.PARA")) return setter(&Registers::matrices);
    if (is("MOVEMASK")) return [this](X x) { return unit().registers.mask.at(x[0]) = x[1]; };
    if (is("SET.FMATRIX", "SET.FMATRIX.B")) {
      return [this, which = int(is("SET.FMATRIX.B"))](X x) {
        return unit().registers.features.at(which) = x[0];
      };
    }
    if (is("MOVEVA")) {
      return [this](X x) {
        unit().registers.addresses.at(x[0] * 8 + x[1]) = x[2];
        return unit().registers.addresses.at(x[0] * 8 + x[1] + 1) = x[3];
      };
    }
    return {};
  }

  /// `id` is the place of its name.
  void issue(Work work, int id) {
    if (work.op == Op::set || work.op == Op::wait) {
      synchronize(work.op, work.pipe, work.event, work.peer);
      return;
    }
    Instruction instruction{work.op, work.pipe, core_, unit().line, id};
    instruction.unit_flag = work.unit_flag;
    instruction.atomic = work.atomic;
    instruction.work = work.amount;
    result_.multiply_adds += work.multiply_adds;
    if (work.op == Op::mmad) result_.format = work.format;
    pipes_.issue(instruction, std::move(work.effect));
  }

  Handler library_handler(const std::string& name) {
    const LibraryCall call = library_call(name);
    if (!call) fail("the runner does not know this function of the 950's library");
    return [this, call, id = name_work(name)](const Word* x) {
      for (Work& work : call(x)) issue(std::move(work), id);
      return Word{0};
    };
  }

  Handler register_handler(const std::string& name) {
    if (name == "return") {
      return [this, id = name_work("vector function")](const Word*) {
        issue(unit().function.finish(), id);
        give_way();
        return Word{0};
      };
    }
    const VectorFunction::Intrinsic intrinsic = VectorFunction::intrinsic(name);
    if (intrinsic == nullptr) fail("the runner does not know this intrinsic");
    return [this, intrinsic](const Word* x) { return intrinsic(unit().function, x); };
  }

  Handler handler_for(const std::string& name) {
    if (Handler handler = scalar_handler(name)) return handler;
    if (name.starts_with(library_prefix))
      return library_handler(name.substr(library_prefix.size()));
    if (name.starts_with(register_prefix))
      return register_handler(name.substr(register_prefix.size()));
    std::vector<std::string> parts;
    std::istringstream text(name);
    for (std::string part; std::getline(text, part, '.');) parts.push_back(part);
    for (const auto find : {transfer_decoder, cube_decoder, vector_decoder}) {
      const Decoder decode = find(parts);
      if (!decode) continue;
      return [this, decode, id = name_work(name)](const Word* x) {
        issue(decode(x, unit().registers), id);
        return Word{0};
      };
    }
    fail("the runner does not know this instruction");
  }

  const HostKernel& kernel_;
  const RunOptions& options_;
  std::span<const Argument> arguments_;
  HostRun& result_;
  Recording& recording_;
  Memories memories_;
  Pipes pipes_;
  std::vector<ScalarUnit> units_;
  bool is_mixed_;
  int scalar_work_;
  /// By the address of the name, which the kernel keeps.
  std::unordered_map<const char*, Handler> handlers_;
  ucontext_t scheduler_ = {};
  int core_ = 0;
  std::string error_;
};

void compare(Agreement& agreement, const Argument& argument, std::string_view actual,
             std::string_view expected) {
  using Kind = Element::Kind;
  const Element element{argument.type == "bfloat16"          ? Kind::bfloat
                        : argument.type.starts_with("float") ? Kind::ieee
                        : argument.type.starts_with("int")   ? Kind::signed_integer
                                                             : Kind::unsigned_integer,
                        argument.element_bytes()};
  const auto bits = [&](std::string_view bytes, Index i) {
    return element.load(reinterpret_cast<const std::byte*>(&bytes.at(i * element.bytes)));
  };
  const bool is_exact = argument.atol == 0 && argument.rtol == 0;
  for (Index i = 0; i < std::ssize(actual) / element.bytes; ++i, ++agreement.values) {
    const double got = element.decode(bits(actual, i));
    const double wanted = element.decode(bits(expected, i));
    if (bits(actual, i) == bits(expected, i) || (std::isnan(got) && std::isnan(wanted))) continue;
    ++agreement.different;
    const bool close = std::isfinite(wanted) &&
                       std::abs(got - wanted) <= argument.atol + argument.rtol * std::abs(wanted);
    agreement.wrong += is_exact || !close ? 1 : 0;
  }
}

}  // namespace

HostRun run_on_host(const HostKernel& kernel, const Chip& chip, std::vector<std::string> inputs,
                    const RunOptions& options) {
  std::vector<Argument> arguments = kernel.manifest().arguments;
  for (std::size_t i = 0; i < std::min(inputs.size(), arguments.size()); ++i) {
    if (std::optional<Word>& bits = arguments[i].scalar; bits && !inputs[i].empty()) {
      std::memcpy(&bits.emplace(0), inputs[i].data(), std::min(inputs[i].size(), sizeof(Word)));
    }
  }
  arguments.push_back(
      {"the compiler's workspace", "int8", {kernel.workspace_bytes()}, Role::scratch});
  HostRun result{Program(chip), std::move(inputs)};
  result.ended = Launch(kernel, arguments, options, result).run();
  result.contents.resize(arguments.size() - 1);
  return result;
}

void Agreement::add(const Manifest& manifest, std::span<const std::string> actual,
                    std::span<const std::string> expected) {
  for (std::size_t i = 0; i < manifest.arguments.size(); ++i) {
    const Argument& argument = manifest.arguments[i];
    if (argument.role == Role::output) compare(*this, argument, actual[i], expected[i]);
  }
}

}  // namespace tilefold::ascend::detail
