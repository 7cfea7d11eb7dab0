set(sources attention_test.cpp boundary_test.cpp config_test.cpp constants_test.cpp
            operations_test.cpp page_table_test.cpp serving_test.cpp)
latentkv_add_test(c_api SOURCES ${sources} frozen_abi.c
                  LIBRARIES latentkv_test_allocations latentkv::c latentkv::io Threads::Threads)
set_source_files_properties(
  constants_test.cpp
  PROPERTIES COMPILE_DEFINITIONS LATENTKV_C_HEADER="${PROJECT_SOURCE_DIR}/include/latentkv/latentkv.h")
# Padding could not later become a field, as callers leave it undefined.
set_source_files_properties(frozen_abi.c PROPERTIES COMPILE_OPTIONS "-std=c99;-Werror=padded")
foreach(backend IN ITEMS cpu reference)
  add_test(NAME c_decode.${backend} COMMAND c_decode ${backend})
endforeach()
target_include_directories(test_c_api PRIVATE ${PROJECT_SOURCE_DIR}/src)
