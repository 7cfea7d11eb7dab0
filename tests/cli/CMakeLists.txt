latentkv_add_test(cli SOURCES programs_test.cpp LIBRARIES latentkv_io_internals latentkv::latentkv)
target_include_directories(test_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(
  test_cli
  PRIVATE LATENTKV_COMMAND="$<TARGET_FILE:latentkv_cli>" MINIMAL="$<TARGET_FILE:minimal>"
          SERVING_LOOP="$<TARGET_FILE:serving_loop>" SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(test_cli latentkv_cli minimal serving_loop)

# The selftest on a real GPU. Only a missing device, driver or back end skips it.
foreach(vendor IN ITEMS cuda hip)
  add_test(NAME device.${vendor} COMMAND latentkv_cli selftest --backend ${vendor})
  set_tests_properties(device.${vendor} PROPERTIES SKIP_REGULAR_EXPRESSION
                                                   "no ${vendor} (device|back end)")
endforeach()
