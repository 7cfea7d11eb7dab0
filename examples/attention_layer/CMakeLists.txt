cmake_minimum_required(VERSION 3.22)
project(attention_layer LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv io)
  add_subdirectory(${latentkv_EXAMPLES_COMMON_DIR} common EXCLUDE_FROM_ALL)
endif()

add_executable(attention_layer main.cpp)
target_link_libraries(attention_layer PRIVATE latentkv_example_common)
