# Timed workloads and the machine's limits, for `latentkv bench` and bench/.
add_library(latentkv_timing STATIC device_timing.cpp machine_limits.cpp timed_attention.cpp)
target_link_libraries(latentkv_timing PUBLIC latentkv_conformance)
target_compile_options(latentkv_timing PRIVATE $<$<CONFIG:Release>:-O2>)
set_source_files_properties(machine_limits.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
latentkv_configure(latentkv_timing)
