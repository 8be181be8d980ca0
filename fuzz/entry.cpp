// libFuzzer's entry point, compiled once for each target.
#include "fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace tilefold::fuzz;
  succeeds([&] { TILEFOLD_FUZZ_TARGET(std::as_bytes(std::span(data, size))); });
  return 0;
}
