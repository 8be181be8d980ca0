#include "plan/hardware.hpp"

#include <fstream>
#include <string>

namespace tilefold::detail {
namespace {

Caches read_caches() {
  Caches caches;
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int level = 0;
    std::string type;
    Index kibibytes = 0;
    std::ifstream(folder + "/level") >> level;
    std::ifstream(folder + "/type") >> type;
    std::ifstream(folder + "/size") >> kibibytes;
    if (kibibytes <= 0) return caches;
    if (level == 1 && type == "Data") caches.l1 = kibibytes << 10;
    if (level == 2) caches.l2 = kibibytes << 10;
    if (level == 3) caches.l3 = kibibytes << 10;
  }
}

}  // namespace

const Caches& host_caches() {
  static const Caches caches = read_caches();
  return caches;
}

}  // namespace tilefold::detail
