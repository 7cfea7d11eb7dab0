# Code that the examples share. It is installed as source, with src/program inside it, in the folder
# that the package's variable latentkv_EXAMPLES_COMMON_DIR names.
#
# This code is not a stable interface. To keep it, copy the installed folder into your project under
# the name `common`, and pass that copy to add_subdirectory.
if(NOT TARGET latentkv_program)
  find_package(Threads REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
  find_package(nlohmann_json CONFIG REQUIRED)
  add_subdirectory(program)
endif()

# The headers of this folder, for examples that load no model.
add_library(latentkv_example_headers INTERFACE)
target_include_directories(latentkv_example_headers INTERFACE ..)
target_link_libraries(latentkv_example_headers INTERFACE latentkv_program)

# Loads a model and runs its attention modules.
if(TARGET latentkv::io)
  add_library(latentkv_example_common STATIC attention_module.cpp model_files.cpp)
  target_link_libraries(latentkv_example_common PUBLIC latentkv_example_headers latentkv::io)
endif()
