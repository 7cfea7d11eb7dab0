add_executable(tiny_deepseek main.cpp decoder.cpp decoder_config.cpp feed_forward.cpp)
target_link_libraries(tiny_deepseek PRIVATE latentkv_example_common)
set_source_files_properties(
  main.cpp PROPERTIES COMPILE_DEFINITIONS DEFAULT_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/model")
latentkv_configure(tiny_deepseek GLUE)
