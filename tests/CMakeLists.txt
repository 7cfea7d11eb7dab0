get_filename_component(default_data ${PROJECT_SOURCE_DIR}/../shared/data ABSOLUTE)
if(NOT EXISTS ${default_data})
  set(default_data "")
endif()
set(LATENTKV_TEST_DATA "${default_data}"
    CACHE PATH "Folder of published configs and reference checkpoints; its tests skip without it")

if(LATENTKV_SANITIZE)
  add_compile_definitions(LATENTKV_SANITIZED)
endif()

add_library(latentkv_test_main INTERFACE)
target_link_libraries(latentkv_test_main INTERFACE latentkv::core)
target_include_directories(latentkv_test_main INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(
  latentkv_test_main INTERFACE LATENTKV_TEST_DATA="${LATENTKV_TEST_DATA}"
                               LATENTKV_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# The runner is slow to compile, so Catch2's own is used where it comes prebuilt.
if(TARGET Catch2::Catch2WithMain)
  target_link_libraries(latentkv_test_main INTERFACE Catch2::Catch2WithMain)
else()
  add_library(latentkv_test_runner STATIC support/main.cpp)
  target_link_libraries(latentkv_test_runner PUBLIC latentkv::core Catch2::Catch2)
  latentkv_configure(latentkv_test_runner ASSERTIONS)
  target_link_libraries(latentkv_test_main INTERFACE latentkv_test_runner)
endif()

# Replaces operator new, to count allocations and make them fail.
add_library(latentkv_test_allocations OBJECT support/allocations.cpp)
target_link_libraries(latentkv_test_allocations PRIVATE latentkv::core)
target_include_directories(latentkv_test_allocations PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
latentkv_configure(latentkv_test_allocations CHECKS)

# latentkv_add_test(<name> SOURCES ... [LIBRARIES ...] [USES_TEST_DATA] [COMPUTES])
#
# Builds test_<name>. With USES_TEST_DATA its cases tagged [data] form a second test, <name>.data,
# which is reported as skipped when LATENTKV_TEST_DATA is not set. COMPUTES is for a test whose own
# code does enough arithmetic to be worth optimising.
function(latentkv_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "USES_TEST_DATA;COMPUTES" "" "SOURCES;LIBRARIES")
  add_executable(test_${name} ${arg_SOURCES})
  target_link_libraries(test_${name} PRIVATE latentkv_test_main ${arg_LIBRARIES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(arg_COMPUTES)
    latentkv_configure(test_${name} CHECKS)
  else()
    latentkv_configure(test_${name} ASSERTIONS)
  endif()
  add_test(NAME ${name} COMMAND test_${name} "~[data]")
  if(arg_USES_TEST_DATA AND LATENTKV_TEST_DATA)
    add_test(NAME ${name}.data COMMAND test_${name} "[data]")
  elseif(arg_USES_TEST_DATA)
    add_test(NAME ${name}.data COMMAND ${CMAKE_COMMAND} -E echo "skipped: no LATENTKV_TEST_DATA")
    set_tests_properties(${name}.data PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  endif()
endfunction()

add_subdirectory(core)
add_subdirectory(config)
add_subdirectory(io)
add_subdirectory(cache)
add_subdirectory(attention)
add_subdirectory(c_api)
add_subdirectory(cli)
add_subdirectory(layer)
add_subdirectory(examples)
add_subdirectory(gpu)
add_subdirectory(integrations)
add_subdirectory(fuzz)
