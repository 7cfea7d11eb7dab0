cmake_minimum_required(VERSION 3.22)
project(minimal LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(latentkv REQUIRED COMPONENTS latentkv)
endif()

add_executable(minimal main.cpp)
target_link_libraries(minimal PRIVATE latentkv::latentkv)
