# Seeded problems and the conformance suite, for `latentkv selftest`, the tests and the benchmarks.
add_library(latentkv_conformance STATIC attention_cases.cpp cache_cases.cpp kernel_cases.cpp
                                        operation_cases.cpp problem.cpp)
target_include_directories(latentkv_conformance PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(latentkv_conformance PUBLIC latentkv::core)
latentkv_configure(latentkv_conformance KERNELS)
