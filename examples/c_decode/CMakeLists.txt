cmake_minimum_required(VERSION 3.22)
project(c_decode LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS c)
endif()

add_executable(c_decode main.c)
set_target_properties(c_decode PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_link_libraries(c_decode PRIVATE latentkv::c m)
