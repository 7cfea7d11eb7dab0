cmake_minimum_required(VERSION 3.22)
project(distributed LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv)
  add_subdirectory(${latentkv_EXAMPLES_COMMON_DIR} common EXCLUDE_FROM_ALL)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  if(PROJECT_IS_TOP_LEVEL)
    message(FATAL_ERROR "MPI was not found. Install it (Debian and Ubuntu: apt-get install "
                        "libopenmpi-dev openmpi-bin).")
  endif()
  message(STATUS "MPI was not found, so the example distributed is left out")
  return()
endif()

add_executable(distributed main.cpp)
target_link_libraries(distributed PRIVATE latentkv_example_headers MPI::MPI_CXX)
