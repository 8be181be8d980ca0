cmake_minimum_required(VERSION 3.22)
project(tilefold VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Exact low-bit matrix multiplication for LLM inference")

option(TILEFOLD_CLI "Build the tilefold command" ${PROJECT_IS_TOP_LEVEL})
option(TILEFOLD_TESTS "Build the tests and examples" OFF)
option(TILEFOLD_WERROR "Treat warnings as errors" OFF)
set(TILEFOLD_SANITIZE "" CACHE STRING "Sanitizers, as in -fsanitize=")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(src)
