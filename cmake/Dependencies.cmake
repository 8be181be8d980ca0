# Each dependency is taken from the system if it is there, and otherwise from a pinned download.

include(FetchContent)

macro(tilefold_dependency package version repository tag)
  find_package(${package} ${version} QUIET)
  if(NOT ${package}_FOUND)
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
tilefold_dependency(nlohmann_json 3.10 https://github.com/nlohmann/json v3.11.3)
if(TILEFOLD_CLI)
  tilefold_dependency(CLI11 2.1 https://github.com/CLIUtils/CLI11 v2.4.2)
endif()
if(TILEFOLD_TESTS)
  set(INSTALL_GTEST OFF)
  tilefold_dependency(GTest 1.11 https://github.com/google/googletest v1.14.0)
endif()
