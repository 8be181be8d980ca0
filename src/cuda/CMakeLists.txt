# The operators are plain C++ over device.hpp and the two `launch` functions. The files in hopper/
# supply those with CUDA, and the tests supply them again on the host.
add_library(tilefold_cuda_operators OBJECT
  check.cpp
  experts.cpp
  initialize.cpp
  matmul.cpp
  memory.cpp
  multiply.cpp
  pack.cpp
  quantize.cpp
  queue.cpp
  self_check.cpp
)
target_link_libraries(tilefold_cuda_operators PRIVATE tilefold_internals)
tilefold_in_batches(tilefold_cuda_operators)

if(NOT TILEFOLD_CUDA)
  return()
endif()

add_library(tilefold_cuda
  $<TARGET_OBJECTS:tilefold_cuda_operators>
  hopper/device.cpp
  hopper/kernels.cu
  hopper/wide_product.cu
)
add_library(tilefold::cuda ALIAS tilefold_cuda)
target_include_directories(tilefold_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(tilefold_cuda SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
target_link_libraries(tilefold_cuda PUBLIC tilefold PRIVATE CUDA::cudart_static)
set_target_properties(tilefold_cuda PROPERTIES UNITY_BUILD OFF CUDA_RUNTIME_LIBRARY None)

set(cuda_flags
  -std=c++20 -gencode=arch=compute_90a,code=sm_90a
  # Device code calls the constexpr codecs and schedules that it shares with the CPU.
  --expt-relaxed-constexpr
  # The CPU's arithmetic, whatever CUDAFLAGS says: nothing is fused, flushed or approximated.
  --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
  # CUTLASS's assertions are calls, which would serialize its wgmma instructions.
  -DNDEBUG
  $<$<BOOL:${TILEFOLD_WERROR}>:--Werror=all-warnings>)
target_compile_options(tilefold_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
