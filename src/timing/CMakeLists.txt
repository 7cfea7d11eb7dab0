# The machine's limits and timed workloads, for `latentkv bench` and bench/.
add_library(latentkv_machine_limits STATIC machine_limits.cpp)
target_include_directories(latentkv_machine_limits PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(latentkv_machine_limits PUBLIC latentkv::core)
target_compile_options(latentkv_machine_limits PRIVATE -ffp-contract=fast)
latentkv_configure(latentkv_machine_limits PROBES)

add_library(latentkv_timing STATIC device_timing.cpp timed_attention.cpp)
target_link_libraries(latentkv_timing PUBLIC latentkv_conformance latentkv_machine_limits)
latentkv_configure(latentkv_timing KERNELS)

# Benchmarks of whole layers and of the cache. docs/performance.md describes them.
foreach(name long_context steps)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE latentkv_timing latentkv::latentkv)
  latentkv_configure(bench_${name} KERNELS)
endforeach()
