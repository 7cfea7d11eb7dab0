# Built where MPI is found. Debian and Ubuntu: apt-get install libopenmpi-dev openmpi-bin
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(STATUS "MPI was not found, so the example distributed is left out")
  return()
endif()

add_executable(distributed main.cpp)
target_include_directories(distributed PRIVATE ..)
target_link_libraries(distributed PRIVATE latentkv_cli_support MPI::MPI_CXX)
latentkv_configure(distributed GLUE)
