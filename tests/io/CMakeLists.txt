set(sources config_rules_test.cpp config_formats_test.cpp checkpoint_test.cpp inspect_test.cpp
            families_test.cpp unread_keys_test.cpp)
latentkv_add_test(io SOURCES ${sources}
                  LIBRARIES latentkv_io_internals USES_TEST_DATA)
target_sources(test_io PRIVATE gguf_tensors_test.cpp quantised_test.cpp)
target_include_directories(test_io PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(test_io PRIVATE LATENTKV_COMMAND="$<TARGET_FILE:latentkv_cli>")
add_dependencies(test_io latentkv_cli)
