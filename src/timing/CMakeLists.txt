# Timed workloads and the machine's limits, for `latentkv bench` and bench/.
add_library(latentkv_timing STATIC device_timing.cpp machine_limits.cpp timed_attention.cpp)
target_link_libraries(latentkv_timing PUBLIC latentkv_conformance)
set_source_files_properties(machine_limits.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
latentkv_configure(latentkv_timing KERNELS)
