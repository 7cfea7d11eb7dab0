latentkv_add_test(examples SOURCES examples_test.cpp
                  LIBRARIES latentkv_example_common latentkv_io_internals USES_TEST_DATA)
target_sources(test_examples PRIVATE deepseek_v4_test.cpp weight_formats_test.cpp)
target_include_directories(test_examples PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(
  test_examples
  PRIVATE ATTENTION_LAYER="$<TARGET_FILE:attention_layer>"
          TINY_DEEPSEEK="$<TARGET_FILE:tiny_deepseek>"
          BYTE_MODEL="${PROJECT_SOURCE_DIR}/examples/tiny_deepseek/model")
add_dependencies(test_examples attention_layer tiny_deepseek)
