# A host's project, built by .ci/consumer against an installed copy.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(latentkv 0.1 REQUIRED COMPONENTS core latentkv io)
enable_testing()

add_executable(prebuilt prebuilt.cpp)
target_link_libraries(prebuilt PRIVATE latentkv::latentkv latentkv::io)
add_test(NAME prebuilt COMMAND prebuilt ${CMAKE_CURRENT_SOURCE_DIR}/config.json)

add_executable(headers_only headers_only.cpp)
target_link_libraries(headers_only PRIVATE latentkv::core)
target_compile_options(headers_only PRIVATE -fno-exceptions -fno-rtti)
add_test(NAME headers_only COMMAND headers_only)
