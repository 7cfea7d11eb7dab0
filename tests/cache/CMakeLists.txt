latentkv_add_test(cache SOURCES formats_test.cpp paging_test.cpp
                  LIBRARIES latentkv::latentkv latentkv::io latentkv_conformance COMPUTES)
