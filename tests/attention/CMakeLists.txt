latentkv_add_test(conformance SOURCES conformance_test.cpp LIBRARIES latentkv::latentkv
                                                                     latentkv_conformance)
latentkv_add_test(attention SOURCES contract_test.cpp pitfalls_test.cpp
                  LIBRARIES latentkv::latentkv latentkv_conformance)
# Apart, as it replaces the allocator and is the one that ThreadSanitizer builds.
latentkv_add_test(threads SOURCES threads_test.cpp ../support/allocations.cpp
                  LIBRARIES latentkv::latentkv latentkv_conformance Threads::Threads)
