# Options, exit codes and output, shared by the command and the examples. Not installed.
add_library(
  latentkv_cli_support STATIC backends.cpp
                              command_line.cpp memory_limit.cpp output.cpp)
target_include_directories(latentkv_cli_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(
  latentkv_cli_support
  PUBLIC latentkv::latentkv
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
latentkv_configure(latentkv_cli_support GLUE)

# The GPUs, apart from the rest so that the tests can link emulated ones in their place.
add_library(latentkv_cli_gpus STATIC gpus.cpp)
target_include_directories(latentkv_cli_gpus PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(latentkv_cli_gpus PUBLIC latentkv::core)
latentkv_configure(latentkv_cli_gpus GLUE)
if(TARGET latentkv::cuda)
  target_sources(latentkv_cli_gpus PRIVATE ../conformance/cuda_recorder.cpp)
  target_compile_definitions(latentkv_cli_gpus PRIVATE LATENTKV_HAS_CUDA)
  target_link_libraries(latentkv_cli_gpus PRIVATE latentkv::cuda ${LATENTKV_CUDA_RUNTIME})
endif()
if(TARGET latentkv::hip)
  target_sources(latentkv_cli_gpus PRIVATE ../conformance/hip_recorder.cpp)
  target_compile_definitions(latentkv_cli_gpus PRIVATE LATENTKV_HAS_HIP)
  target_link_libraries(latentkv_cli_gpus PRIVATE latentkv::hip hip::host)
endif()
target_link_libraries(latentkv_cli_support PRIVATE latentkv_cli_gpus)
