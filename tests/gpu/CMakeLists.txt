# The GPU kernels, run on the CPU. These tests need no GPU and no GPU compiler.
find_package(Boost QUIET COMPONENTS context)
if(NOT Boost_FOUND)
  message(STATUS "The GPU emulator needs Boost.Context (libboost-context-dev): its tests skip")
  add_test(NAME gpu COMMAND ${CMAKE_COMMAND} -E echo "skipped: no Boost.Context")
  set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  return()
endif()

add_library(
  latentkv_emulator STATIC
  emulator/nvidia.cpp
  emulator/cdna.cpp
  emulator/rdna3.cpp
  emulator/rdna4.cpp
  emulator/generic.cpp
  emulator/grid.cpp
  emulator/instructions.cpp
  emulator/memory.cpp
  emulator/runtime.cpp
  emulator/sm90/barriers.cpp
  emulator/sm90/block.cpp
  emulator/sm90/races.cpp
  emulator/sm90/wgmma.cpp)
target_include_directories(latentkv_emulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
                                                    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(latentkv_emulator PUBLIC latentkv::core PRIVATE Boost::context)
latentkv_configure(latentkv_emulator CHECKS)

latentkv_add_test(gpu_emulator SOURCES emulator_test.cpp lane_layouts_test.cpp
                  LIBRARIES latentkv_emulator USES_TEST_DATA)
latentkv_add_test(gpu_hopper_emulator SOURCES hopper_emulator_test.cpp
                  hopper_emulator_faults_test.cpp wgmma_descriptors_test.cpp
                  LIBRARIES latentkv_emulator)
latentkv_add_test(gpu_operations SOURCES operations_test.cpp
                  LIBRARIES latentkv_emulator latentkv_conformance COMPUTES)
latentkv_add_test(gpu_hopper SOURCES hopper_test.cpp hopper_mutations_test.cpp
                  LIBRARIES latentkv_emulator latentkv_conformance)
latentkv_add_test(gpu_layers SOURCES layers_test.cpp LIBRARIES latentkv_emulator latentkv::latentkv
                  COMPUTES)

foreach(name IN ITEMS attention contract invariance invariant_schedule mutations traffic)
  latentkv_add_test(gpu_${name} SOURCES ${name}_test.cpp
                    LIBRARIES latentkv_emulator latentkv_conformance COMPUTES)
endforeach()
latentkv_add_test(gpu_amd_chips SOURCES amd_chips_test.cpp
                  LIBRARIES latentkv_emulator latentkv_conformance COMPUTES)

find_package(Threads REQUIRED)
latentkv_add_test(gpu_runtime SOURCES runtime_test.cpp
                  LIBRARIES latentkv_emulator latentkv_conformance Threads::Threads)

# The programs' own objects, linked with the emulator in place of the GPUs.
add_library(latentkv_emulated_backends OBJECT emulated_backends.cpp)
target_link_libraries(latentkv_emulated_backends PUBLIC latentkv_emulator latentkv_example_common)
latentkv_configure(latentkv_emulated_backends GLUE)
latentkv_add_test(gpu_programs SOURCES commands_test.cpp examples_test.cpp
                  LIBRARIES latentkv_emulator latentkv_example_common latentkv_io_internals
                  USES_TEST_DATA)
target_include_directories(test_gpu_programs PRIVATE ${PROJECT_SOURCE_DIR}/src)
foreach(program IN ITEMS attention_layer tiny_deepseek latentkv_cli)
  add_executable(emulated_${program} $<TARGET_OBJECTS:${program}>)
  target_link_libraries(emulated_${program} PRIVATE latentkv_emulated_backends
                                                    $<TARGET_PROPERTY:${program},LINK_LIBRARIES>)
  set_target_properties(emulated_${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                       ${PROJECT_BINARY_DIR}/tests)
  latentkv_configure(emulated_${program} GLUE)
  add_dependencies(emulated_${program} ${program})
  add_dependencies(test_gpu_programs emulated_${program})
  string(TOUPPER ${program} macro)
  target_compile_definitions(test_gpu_programs PRIVATE ${macro}="$<TARGET_FILE:emulated_${program}>")
endforeach()
add_test(NAME gpu_script COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/script_test.sh
                                 $<TARGET_FILE:emulated_latentkv_cli>)
