latentkv_add_test(
  cache
  SOURCES cache_model_test.cpp formats_test.cpp paging_test.cpp saved_sequence_test.cpp
  LIBRARIES latentkv_test_allocations latentkv::latentkv latentkv_io_internals latentkv_conformance COMPUTES)
