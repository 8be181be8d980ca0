#include "tests/support/isas.hpp"

#include <cstdlib>
#include <sstream>

namespace tilefold::test {

std::vector<Isa> tested_isas() {
  const char* list = std::getenv("TILEFOLD_TEST_ISAS");
  std::istringstream names(list == nullptr ? "" : list);
  std::vector<Isa> listed;
  for (std::string name; names >> name;) listed.push_back(parse_isa(name));
  return listed.empty() ? supported_isas() : listed;
}

}  // namespace tilefold::test
