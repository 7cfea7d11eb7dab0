cmake_minimum_required(VERSION 3.22)
project(tiny_deepseek LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv io)
  add_subdirectory(${latentkv_EXAMPLES_COMMON_DIR} common EXCLUDE_FROM_ALL)
endif()

add_executable(tiny_deepseek main.cpp decoder.cpp decoder_config.cpp feed_forward.cpp)
target_link_libraries(tiny_deepseek PRIVATE latentkv_example_common)
target_compile_definitions(tiny_deepseek PRIVATE DEFAULT_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/model")
