# A consumer that enables only C, which .ci/consumer builds outside the checkout, with
# examples/c_decode/main.c copied beside this file.
cmake_minimum_required(VERSION 3.22)
project(c_consumer VERSION 7.8 LANGUAGES C)
enable_testing()

include(../get_latentkv.cmake)
get_latentkv(c)

add_executable(c_decode main.c)
target_link_libraries(c_decode PRIVATE latentkv::c m)
add_test(NAME c_decode COMMAND c_decode)
