# Options, exit codes and output, shared by the command and the examples. Not installed.
add_library(latentkv_cli_support STATIC support/command_line.cpp support/output.cpp)
target_include_directories(
  latentkv_cli_support
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
  PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(
  latentkv_cli_support
  PUBLIC latentkv::core
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
# Its dependencies are slow to optimise, and its speed does not matter.
target_compile_options(latentkv_cli_support PRIVATE $<$<CONFIG:Release>:-O1>)
latentkv_configure(latentkv_cli_support)
