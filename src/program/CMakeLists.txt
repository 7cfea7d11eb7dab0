# Option parsing, exit codes, output and the choice of back end, for the command and the examples.
# This folder is installed as source inside examples/common, so it uses only the public API.
add_library(latentkv_program STATIC backends.cpp command_line.cpp memory_limit.cpp output.cpp)
target_include_directories(latentkv_program PUBLIC ..)
target_link_libraries(
  latentkv_program
  PUBLIC latentkv::latentkv nlohmann_json::nlohmann_json
  PRIVATE latentkv_program_gpus CLI11::CLI11 Threads::Threads)

# A separate library, so that the tests can link emulated GPUs in its place.
add_library(latentkv_program_gpus STATIC gpus.cpp)
target_include_directories(latentkv_program_gpus PRIVATE ..)
target_link_libraries(latentkv_program_gpus PRIVATE latentkv::core)
foreach(vendor IN ITEMS cuda hip)
  # An installed package has the target even on a machine that lacks the vendor's runtime.
  if(DEFINED latentkv_${vendor}_FOUND AND NOT latentkv_${vendor}_FOUND)
    continue()
  endif()
  if(TARGET latentkv::${vendor})
    string(TOUPPER LATENTKV_HAS_${vendor} definition)
    target_compile_definitions(latentkv_program_gpus PRIVATE ${definition})
    target_link_libraries(latentkv_program_gpus PRIVATE latentkv::${vendor})
  endif()
endforeach()

if(COMMAND latentkv_configure)  # Defined only in latentkv's own build.
  latentkv_configure(latentkv_program GLUE)
  latentkv_configure(latentkv_program_gpus GLUE)
endif()
