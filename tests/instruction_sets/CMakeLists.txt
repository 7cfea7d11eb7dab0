# The conformance suite on instruction sets that the build machine may lack: AVX-512 and AMX in
# software on x86-64, or NEON when cross-compiled. A project of its own, built by
# .ci/instruction-sets.
cmake_minimum_required(VERSION 3.22)
project(instruction_sets LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(LATENTKV_BUILD_IO OFF)
set(LATENTKV_OPENMP OFF)
set(LATENTKV_WARNINGS_AS_ERRORS ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_subdirectory(${root} latentkv EXCLUDE_FROM_ALL)
add_subdirectory(${root}/src/conformance conformance)
enable_testing()

function(add_suite name)
  add_executable(${name} main.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE latentkv_conformance)
  target_compile_options(${name} PRIVATE -ffp-contract=off)
  latentkv_configure(${name} CHECKS)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_suite(neon prebuilt_neon.cpp)
  target_link_libraries(neon PRIVATE latentkv::latentkv)
else()
  # SIMDe builds each 512-bit operation from two AVX2 ones.
  set_source_files_properties(emulated_avx512.cpp emulated_amx.cpp
                              PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-Wno-psabi")
  add_suite(amx emulated_amx.cpp)
  foreach(target IN ITEMS AVX512 AVX512_VNNI)
    string(TOLOWER ${target} name)
    add_suite(${name} emulated_avx512.cpp)
    target_compile_definitions(${name} PRIVATE LATENTKV_TARGET=LATENTKV_TARGET_${target})
  endforeach()
endif()
