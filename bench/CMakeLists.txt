# The library that compare.py loads. A project of its own, configured by bench/run.
cmake_minimum_required(VERSION 3.22)
project(latentkv_bench LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(BUILD_SHARED_LIBS OFF)
find_package(OpenMP REQUIRED)

# latentkv is built as its users get it: no flags for this CPU.
set(LATENTKV_BUILD_IO OFF)
add_subdirectory(.. latentkv)
add_subdirectory(../src/conformance conformance)
add_subdirectory(../src/timing timing)

set(GGML_NATIVE ON CACHE BOOL "")
set(GGML_LLAMAFILE ON CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")
add_subdirectory(${GGML_SOURCE} ggml)
target_compile_options(ggml-cpu PRIVATE -w)

# ggml's matrix products are about a third faster when built by Clang 14 than by GCC 12, and its
# flash attention is slower. So Clang builds the products' file alone, unless it does not know the
# CPU: its code is then half as fast as GCC's.
find_program(CLANG clang++ REQUIRED)
execute_process(COMMAND ${CLANG} -march=native "-###" -c -x c++ /dev/null ERROR_VARIABLE clang_flags)
if(NOT clang_flags MATCHES "\"-target-cpu\" \"x86-64\"")
  set_property(TARGET ggml-cpu PROPERTY CXX_COMPILER_LAUNCHER
                                        ${CMAKE_CURRENT_SOURCE_DIR}/replace-compiler sgemm.cpp ${CLANG})
endif()

add_library(bench_kernels MODULE ggml_baseline.cpp latentkv_jobs.cpp)
target_link_libraries(bench_kernels PRIVATE latentkv::latentkv latentkv_timing ggml
                                            OpenMP::OpenMP_CXX)
target_include_directories(bench_kernels SYSTEM PRIVATE ${GGML_SOURCE}/include)
latentkv_configure(bench_kernels KERNELS)
