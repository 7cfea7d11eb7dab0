# A consumer's C++ project, which .ci/consumer builds outside the checkout.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)
enable_testing()

include(get_latentkv.cmake)
get_latentkv(latentkv io)

add_executable(prebuilt prebuilt.cpp)
target_link_libraries(prebuilt PRIVATE latentkv::latentkv)
if(TARGET latentkv::io)
  target_link_libraries(prebuilt PRIVATE latentkv::io)
  target_compile_definitions(prebuilt PRIVATE CONFIG_PATH="${PROJECT_SOURCE_DIR}/config.json")
endif()
add_test(NAME prebuilt COMMAND prebuilt)
