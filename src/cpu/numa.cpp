#include "cpu/numa.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "cpu/team.hpp"

namespace tilefold::detail {
namespace {

bool has_default_policy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode == MPOL_DEFAULT;
}

/// Moves the pages whose middle lies in `bytes`. Whatever the system refuses stays where it is.
void move_pages(std::span<const std::byte> bytes, int node) {
  constexpr Index batch = 512;
  const Index page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<std::intptr_t>(bytes.data());
  const Index end = (address + std::ssize(bytes) + page / 2) / page;
  std::array<std::intptr_t, batch> pages{};
  std::array<int, batch> targets{};
  std::array<int, batch> outcomes{};
  targets.fill(node);
  for (Index first = (address + page / 2) / page; first < end; first += batch) {
    const Index count = std::min(batch, end - first);
    for (Index i = 0; i < count; ++i) pages[i] = (first + i) * page;
    syscall(SYS_move_pages, 0, count, pages.data(), targets.data(), outcomes.data(), MPOL_MF_MOVE);
  }
}

}  // namespace

int current_node() {
  unsigned node = 0;
  syscall(SYS_getcpu, nullptr, &node, nullptr);
  return int(node);
}

Nodes::Nodes(const std::vector<int>& numbers) {
  const std::set<int> distinct(numbers.begin(), numbers.end());
  numbers_.assign(distinct.begin(), distinct.end());
}

Index Nodes::index_of(int number) const {
  return (std::ranges::find(numbers_, number) - numbers_.begin()) % count();
}

void Nodes::place(const Team& team, const Weights& weights) {
  const void* address = weights.is_in_rows() ? weights.rows.data : weights.storage.data();
  if (const std::scoped_lock lock(mutex_); !placed_.insert(address).second) return;
  if (!has_default_policy()) return;
  const Index matrices = weights.shape.matrices;
  const Range slices = {0, count() * matrices};
  team.run(team.workers(), [&](Index worker) {
    const Range share = slices.share(worker, team.workers());
    for (Index slice = share.begin; slice < share.end; ++slice) {
      const Index node = slice / matrices;
      const Index matrix = slice % matrices;
      const Range panels = node_slice(weights.order.panels(), matrix, node, count());
      for (const auto bytes : weights.memory_of(matrix, panels)) move_pages(bytes, numbers_[node]);
    }
  });
}

}  // namespace tilefold::detail
