# A project of its own, which scripts/check-packages builds against the installed library.
cmake_minimum_required(VERSION 3.22)
project(uses_tilefold LANGUAGES CXX)

find_package(tilefold 0.1 REQUIRED COMPONENTS checkpoint)

enable_testing()
file(GLOB programs *.cpp)
foreach(program IN LISTS programs)
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE tilefold::tilefold tilefold::checkpoint)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
