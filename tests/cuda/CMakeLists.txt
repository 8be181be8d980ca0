# The emulator stands where src/cuda/hopper does, so these need neither CUDA nor a GPU.
add_library(tilefold_cuda_emulated STATIC
  $<TARGET_OBJECTS:tilefold_cuda_operators> emulated_device.cpp emulated_kernels.cpp)
target_link_libraries(tilefold_cuda_emulated PUBLIC tilefold_internals tilefold_test_support)
target_compile_options(tilefold_cuda_emulated PRIVATE $<$<CONFIG:Release>:-O2>)
tilefold_in_batches(tilefold_cuda_emulated)

add_library(tilefold_cuda_tests OBJECT harness.cpp operators_test.cpp)
target_link_libraries(tilefold_cuda_tests PUBLIC tilefold_internals tilefold_trials)
tilefold_test_code(tilefold_cuda_tests)

tilefold_test(cuda_emulated_test SOURCES emulator_test.cpp
              LIBRARIES tilefold_cuda_tests tilefold_cuda_emulated)

if(TILEFOLD_PYTHON)
  # test_dispatch.py loads this in place of tilefold._cuda.
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  nanobind_add_module(_cuda_emulated NB_SUPPRESS_WARNINGS NB_DOMAIN tilefold
                      ${PROJECT_SOURCE_DIR}/python/src/cuda.cpp shared_host_memory.cpp)
  target_link_libraries(_cuda_emulated PRIVATE tilefold_cuda_emulated)
  set_target_properties(_cuda_emulated PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
endif()

if(NOT TILEFOLD_CUDA)
  return()
endif()

tilefold_test(cuda_test SOURCES hopper.cpp
              LIBRARIES tilefold_cuda_tests tilefold_cuda CUDA::cudart_static)
set_tests_properties(cuda_test PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

add_executable(cuda_timings timings.cpp hopper.cpp)
target_link_libraries(cuda_timings PRIVATE
  tilefold_internals tilefold_test_support tilefold_cuda CUDA::cudart_static CUDA::cublasLt)
tilefold_test_code(cuda_timings)

# A full toolkit has cuobjdump and nvdisasm, and so does requirements/cuda.txt beside CUTLASS.
find_program(TILEFOLD_CUOBJDUMP cuobjdump
             HINTS ${CUDAToolkit_BIN_DIR} ${cutlass_wheel}/../nvidia/cu13/bin)
if(TILEFOLD_CUOBJDUMP)
  add_test(NAME cuda_disassembly
           COMMAND ${TILEFOLD_PYTHON3} ${CMAKE_CURRENT_SOURCE_DIR}/check_disassembly.py
                   ${TILEFOLD_CUOBJDUMP} $<TARGET_FILE:tilefold_cuda>)
else()
  message(WARNING "Without cuobjdump, the CUDA kernels' machine code is not checked.")
endif()
