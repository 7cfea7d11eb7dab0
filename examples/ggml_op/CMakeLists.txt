cmake_minimum_required(VERSION 3.22)
project(ggml_op LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv)
  add_subdirectory(${latentkv_EXAMPLES_COMMON_DIR} common EXCLUDE_FROM_ALL)
endif()

# latentkv's scripts/ggml installs ggml and prints the value for -Dggml_ROOT. The version is
# compared here because find_package does not recognise the name of ggml's version file.
find_package(ggml CONFIG QUIET)
if(NOT TARGET ggml::ggml-cpu OR NOT "${GGML_VERSION}" VERSION_GREATER_EQUAL 0.12)
  if(PROJECT_IS_TOP_LEVEL)
    message(FATAL_ERROR "ggml 0.12 or later was not found. Pass its prefix as -Dggml_ROOT.")
  endif()
  message(STATUS "ggml 0.12 or later was not found, so the example ggml_op is left out")
  return()
endif()

add_library(ggml_mla_op STATIC mla_op.cpp)
target_link_libraries(ggml_mla_op PUBLIC latentkv::core ggml::ggml-cpu ggml::ggml-base)

add_executable(ggml_op comparison.cpp main.cpp)
target_link_libraries(ggml_op PRIVATE ggml_mla_op latentkv_example_headers)
