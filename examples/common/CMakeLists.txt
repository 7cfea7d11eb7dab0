# What the two model examples share.
add_library(latentkv_example_common STATIC attention_module.cpp model_files.cpp)
target_include_directories(latentkv_example_common PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(latentkv_example_common PUBLIC latentkv_cli_support latentkv::io)
latentkv_configure(latentkv_example_common GLUE)
