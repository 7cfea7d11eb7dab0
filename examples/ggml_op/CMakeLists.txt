# Built where ggml is found: `scripts/ggml` installs it and prints the value for -Dggml_ROOT.
# find_package cannot compare versions, as ggml's version file has a name that CMake does not seek.
find_package(ggml CONFIG QUIET)
if(NOT TARGET ggml::ggml-cpu OR NOT "${GGML_VERSION}" VERSION_GREATER_EQUAL 0.12)
  message(STATUS "ggml 0.12 or later was not found, so the example ggml_op is left out")
  return()
endif()

add_library(ggml_mla_op STATIC mla_op.cpp)
target_include_directories(ggml_mla_op PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(ggml_mla_op PUBLIC latentkv::core ggml::ggml-cpu ggml::ggml-base)
latentkv_configure(ggml_mla_op KERNELS)

add_executable(ggml_op comparison.cpp main.cpp)
target_link_libraries(ggml_op PRIVATE ggml_mla_op latentkv_cli_support)
latentkv_configure(ggml_op GLUE)
