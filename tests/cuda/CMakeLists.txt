# The emulator stands where src/cuda/hopper does, so these need neither CUDA nor a GPU.
add_library(tilefold_cuda_emulated STATIC
  $<TARGET_OBJECTS:tilefold_cuda_operators> emulated_device.cpp emulated_kernels.cpp)
target_link_libraries(tilefold_cuda_emulated PUBLIC tilefold_internals tilefold_test_support)
target_compile_options(tilefold_cuda_emulated PRIVATE $<$<CONFIG:Release>:-O2>)
tilefold_in_batches(tilefold_cuda_emulated)

add_library(tilefold_cuda_tests OBJECT experts_test.cpp harness.cpp operators_test.cpp)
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

tilefold_test(cuda_test SOURCES hopper.cpp hopper_test.cpp
              LIBRARIES tilefold_cuda_tests tilefold_cuda CUDA::cudart_static)
set_tests_properties(cuda_test PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

# What scripts/gpu-check runs.
add_custom_target(gpu_check_programs DEPENDS cuda_test)
function(tilefold_timings name source)
  add_executable(${name} ${source} hopper.cpp)
  target_link_libraries(${name} PRIVATE
    tilefold_internals tilefold_test_support tilefold_cuda CUDA::cudart_static ${ARGN})
  tilefold_test_code(${name})
  add_dependencies(gpu_check_programs ${name})
endfunction()
tilefold_timings(cuda_timings timings.cpp)

# cuBLASLt is the toolkit's, or else that of PyTorch's wheels, which have no unversioned name for it.
set(wheels ${cutlass_wheel}/../nvidia/cu${CUDAToolkit_VERSION_MAJOR} ${cutlass_wheel}/../nvidia/cublas)
find_path(TILEFOLD_CUBLASLT_INCLUDE_DIR cublasLt.h
          HINTS ${CUDAToolkit_INCLUDE_DIRS} ${wheels} PATH_SUFFIXES include)
find_library(TILEFOLD_CUBLASLT libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}
             HINTS ${CUDAToolkit_LIBRARY_DIR} ${wheels} PATH_SUFFIXES lib)
if(TILEFOLD_CUBLASLT AND TILEFOLD_CUBLASLT_INCLUDE_DIR)
  tilefold_timings(cublas_timings cublas_timings.cpp ${TILEFOLD_CUBLASLT})
  target_include_directories(cublas_timings SYSTEM PRIVATE
                             ${CUDAToolkit_INCLUDE_DIRS} ${TILEFOLD_CUBLASLT_INCLUDE_DIR})
endif()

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
