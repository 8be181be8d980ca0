#include "ascend/host/memories.hpp"

#include <cstring>
#include <utility>

namespace tilefold::ascend::detail {
namespace {

constexpr int no_allocation = 0;

std::string noise_of(Index bytes, std::mt19937_64& random) {
  std::string noise(round_up(bytes, sizeof(Word)), 0);
  for (std::size_t at = 0; at < noise.size(); at += sizeof(Word)) {
    const Word word = random();
    std::memcpy(&noise[at], &word, sizeof word);
  }
  noise.resize(bytes);
  return noise;
}

const char* advice_on_overflow(Memory memory) {
  if (memory == Memory::global) {
    return "Check that argument's shape and the grid in the manifest, and the kernel's edge tiles";
  }
  if (memory != Memory::l0b) return "Try smaller tiles, or shallower slices of K";
  return "The device library overflows L0B if a tile of [N, K] weights is narrower than its "
         "buffer. Try emitting the kernel again, or loading whole tiles, or int8 slices of K that "
         "are at least twice as deep as a tile is wide";
}

}  // namespace

Memories::Memories(Recording& recording, std::span<const Argument> arguments,
                   std::vector<std::string>& contents, std::uint64_t seed, bool multiplies)
    : recording_(recording),
      noise_(seed),
      contents_(contents),
      arguments_(arguments.size()),
      local_(recording.cores()),
      multiplies_(multiplies) {
  contents.resize(arguments.size());
  // A short string holds its bytes within itself, so they would move when a memory is added, which
  // an instruction may do between reading an argument and using it.
  contents.reserve(arguments.size() + local_.size() * local_.front().size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Argument& it = arguments[i];
    const Index bytes = it.scalar ? 0 : it.bytes();
    if (it.role != Role::input && contents[i].empty()) contents[i] = noise_of(bytes, noise_);
    contents[i].resize(bytes);
    const Index width = it.shape.size() > 1 ? it.shape.back() * it.element_bytes() : block_bytes;
    recording.allocations.push_back({it.name,
                                     {manifest_name, 1},
                                     Memory::global,
                                     Format::int8,
                                     divide_up(bytes, width),
                                     width,
                                     it.role});
  }
}

void Memories::begin(int core) {
  core_ = core;
  runs_.clear();
}

int Memories::local_allocation(Memory memory) {
  int& allocation = local_[core_].at(static_cast<std::size_t>(memory));
  if (allocation != no_allocation) return allocation;
  if ((memory == Memory::ub) != (recording_.kind(core_) == CoreKind::vector)) {
    fail("a ", recording_.kind(core_), " core has no ", memory);
  }
  const Index capacity = recording_.chip.capacity(memory);
  allocation = static_cast<int>(recording_.allocations.size());
  recording_.allocations.push_back({.name = concatenate(memory),
                                    .line = {lowered_name, 1},
                                    .memory = memory,
                                    .format = Format::int8,
                                    .height = capacity / block_bytes,
                                    .width = block_bytes,
                                    .core = core_,
                                    .is_whole_memory = true});
  contents_.push_back(noise_of(capacity, noise_));
  return allocation;
}

std::byte* Memories::write_to_vector_core(int which, Word address, Index bytes) {
  if (!recording_.chip.l0c_to_ub) fail("FIXPIPE cannot write to UB on ", recording_.chip.name);
  const int cube = std::exchange(core_, recording_.vector_core(recording_.cluster(core_), which));
  std::byte* place = write(Memory::ub, address, bytes);
  core_ = cube;
  return place;
}

bool Memories::is_input(Word address) const {
  const Word argument = (address >> argument_shift) - 1;
  return argument < arguments_ && recording_.allocations[argument].role == Role::input;
}

std::byte* Memories::touch(Memory memory, Word address, Index bytes, bool writes) {
  const char* verb = writes ? "writes " : "reads ";
  auto offset = static_cast<Index>(address);
  int allocation = 0;
  if (memory == Memory::global) {
    // The nearest argument, so that an access just before one is reported as that.
    const Word place = (address + (Word{1} << (argument_shift - 1))) >> argument_shift;
    if (place - 1 >= arguments_) fail("it ", verb, "global memory outside every argument");
    allocation = static_cast<int>(place - 1);
    offset = static_cast<Index>(address - (place << argument_shift));
  } else {
    allocation = local_allocation(memory);
  }
  std::string& contents = contents_[allocation];
  const Allocation& whole = recording_.allocations[allocation];
  if (offset < 0 || offset > std::ssize(contents) - bytes) {
    fail("it ", verb, bytes, " bytes at ", offset, " of '", whole.name, "', which has ",
         contents.size(), ". ", advice_on_overflow(memory));
  }
  if (writes && whole.role == Role::input) fail("it writes '", whole.name, "', which is an input");
  // Operands are mostly walked in step, so one of the last runs continues.
  const auto recent = std::span(runs_).last(std::min<std::size_t>(runs_.size(), 3));
  const auto continued = std::ranges::find_if(recent, [&](const Run& run) {
    return run.end == offset && run.allocation == allocation && run.reads != writes;
  });
  if (continued != recent.end()) {
    continued->end += bytes;
  } else if (bytes > 0) {
    runs_.push_back({!writes, allocation, offset, offset + bytes});
  }
  return reinterpret_cast<std::byte*>(contents.data()) + offset;
}

void Memories::add_rectangles(const Run& run, std::size_t first_operand) {
  const Index width = recording_.allocations[run.allocation].width;
  std::vector<Buffer>& operands = recording_.operands;
  for (Index at = run.begin; at < run.end;) {
    const Index column = at % width;
    const Index across = std::min(width - column, run.end - at);
    const Buffer part{run.allocation, at / width, column,
                      across == width ? (run.end - at) / width : 1, across};
    at += part.height * part.width;
    Buffer* above = operands.size() > first_operand ? &operands.back() : nullptr;
    if (above != nullptr && above->allocation == part.allocation &&
        columns_of(*above) == columns_of(part) && rows_of(*above).end == part.first_row) {
      above->height += part.height;
    } else {
      operands.push_back(part);
    }
  }
}

void Memories::end(Instruction& instruction) {
  std::ranges::sort(runs_);
  const std::size_t first = recording_.operands.size();
  std::size_t first_read = first;
  for (std::size_t i = 0; i < runs_.size();) {
    Run run = runs_[i];
    for (++i; i < runs_.size() && runs_[i].reads == run.reads &&
              runs_[i].allocation == run.allocation && runs_[i].begin <= run.end;
         ++i) {
      run.end = std::max(run.end, runs_[i].end);
    }
    add_rectangles(run, run.reads ? first_read : first);
    if (!run.reads) first_read = recording_.operands.size();
  }
  if (recording_.operands.size() > 2 * max_instructions) {
    fail("the kernel's accesses are more than the model can hold");
  }
  instruction.first_operand = static_cast<int>(first);
  instruction.operand_count = static_cast<int>(recording_.operands.size() - first);
  instruction.outputs = static_cast<int>(first_read - first);
}

}  // namespace tilefold::ascend::detail
