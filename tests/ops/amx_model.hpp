// A model of the AMX instructions in plain C++, so that the kernel is tested on any processor.
#pragma once

#include <atomic>

#include "cpu/amx_tiles.hpp"

namespace tilefold::test {

/// While it lives, Isa::amx is the portable instruction set with the model as its matrix unit.
class AmxModel {
 public:
  AmxModel();
  ~AmxModel();
  AmxModel(const AmxModel&) = delete;
  AmxModel& operator=(const AmxModel&) = delete;

  /// What the system answers, and how often it has been asked.
  static inline std::atomic<bool> grants;
  static inline std::atomic<int> requests;

 private:
  detail::Kernels kernels_;
};

}  // namespace tilefold::test
