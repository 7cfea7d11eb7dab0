cmake_minimum_required(VERSION 3.22)
project(serving_loop LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv)
  add_subdirectory(${latentkv_EXAMPLES_COMMON_DIR} common EXCLUDE_FROM_ALL)
endif()

add_executable(serving_loop main.cpp)
target_link_libraries(serving_loop PRIVATE latentkv_program)
