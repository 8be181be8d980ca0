#pragma once

#include <stdexcept>

namespace tilefold {

/// Bad input. The message names the operator, the argument and its values, and the operator has
/// written nothing.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace tilefold
