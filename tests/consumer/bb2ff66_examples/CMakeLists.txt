# Builds the examples of commit bb2ff66, unchanged, against the installed package. .ci/examples puts
# this file at the root of an archive of that commit, which holds none of the library's headers.
cmake_minimum_required(VERSION 3.22)
project(bb2ff66_examples LANGUAGES C CXX)

find_package(latentkv REQUIRED COMPONENTS latentkv io c)
find_package(Threads REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The examples' CMakeLists.txt files expect this function and this target.
function(latentkv_configure target)
endfunction()

add_library(
  latentkv_cli_support STATIC
  src/cli/support/backends.cpp src/cli/support/command_line.cpp src/cli/support/gpus.cpp
  src/cli/support/memory_limit.cpp src/cli/support/output.cpp)
target_include_directories(latentkv_cli_support PUBLIC src/cli PRIVATE src)
target_link_libraries(
  latentkv_cli_support
  PUBLIC latentkv::latentkv
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)

add_subdirectory(examples)
