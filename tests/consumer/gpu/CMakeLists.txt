# A consumer of one GPU back end: -DVENDOR=cuda or hip. It needs no GPU compiler of its own.
cmake_minimum_required(VERSION 3.22)
project(gpu_consumer LANGUAGES CXX)
enable_testing()

include(../get_latentkv.cmake)
get_latentkv(${VENDOR})

add_executable(on_gpu main.cpp)
target_link_libraries(on_gpu PRIVATE latentkv::${VENDOR})
target_compile_definitions(on_gpu PRIVATE OPEN_BACKEND=${VENDOR}_backend)
add_test(NAME on_gpu COMMAND on_gpu)
