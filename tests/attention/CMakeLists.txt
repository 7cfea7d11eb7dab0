latentkv_add_test(conformance SOURCES conformance_test.cpp
                  LIBRARIES latentkv::latentkv latentkv_conformance)
latentkv_add_test(
  attention
  SOURCES allocation_test.cpp contract_test.cpp host_process_test.cpp pitfalls_test.cpp
  LIBRARIES latentkv_test_allocations latentkv::latentkv latentkv_conformance)
latentkv_add_test(precision SOURCES floating_point_test.cpp precision_test.cpp skipping_test.cpp
                  COMPUTES LIBRARIES latentkv::latentkv latentkv_conformance)
latentkv_add_test(sharding SOURCES sharding_test.cpp COMPUTES)
# Apart, as it is the one that ThreadSanitizer builds.
latentkv_add_test(threads SOURCES threads_test.cpp
                  LIBRARIES latentkv::latentkv latentkv_conformance Threads::Threads)
if(LATENTKV_ASSEMBLES_AMX)
  latentkv_add_test(amx SOURCES amx_test.cpp LIBRARIES latentkv::latentkv latentkv_conformance)
  set_tests_properties(amx PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endif()
# The longest test starts first.
set_tests_properties(conformance PROPERTIES COST 100)
